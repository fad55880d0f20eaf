//! The record of every decision: JSON Lines, each line chained to the one before by its hash.
//!
//! | Module | Job |
//! |---|---|
//! | `writer` | Appends records, signs checkpoints, rotates. |
//! | `archive`, `key`, `parts` | What is kept on disk beside a log. |
//! | `lines`, `reader` | Read one log back, through its parts. |
//! | `verify` | Checks the chain and the signatures. |
//! | `review` | Merges and filters logs, and lists their records. |
//! | `summary`, `report` | Condense them, as text or as a page. |
//! | `export` | CSV, OCSF and OTLP. |
//! | `attempts`, `replay`, `suggest` | Put logged attempts to a policy. |

#![forbid(unsafe_code)]

mod archive;
mod attempts;
mod chain;
mod export;
mod key;
mod lines;
mod parts;
mod reader;
mod record;
mod replay;
mod report;
mod review;
mod suggest;
mod summary;
mod text;
mod verify;
mod writer;

pub use archive::{Archive, logs_in};
pub use attempts::Attempts;
pub use export::{OtlpBatch, OtlpEncoding, write_csv, write_ocsf};
pub use key::{InvalidKey, PublicKey, SigningKey};
pub use lines::Position;
pub use reader::{ReadError, read};
pub use record::{Decision, Event, Record};
pub use replay::Replay;
pub use report::Report;
pub use review::{Filter, InvalidFilter, Listing, Moment, Pattern, Records, ReviewError};
pub use suggest::Suggestion;
pub use summary::Summary;
pub use verify::{Trust, Verification};
pub use writer::{Deferred, Log, LogError, LogOptions, Observer, Written};
