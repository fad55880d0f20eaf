//! The record of every decision: JSON Lines, each line chained to the one before by its hash.
//!
//! | Module | Job |
//! |---|---|
//! | `record` | What a line holds, and the constructors of those that can be written. |
//! | `writer` | Appends records, signs checkpoints, rotates, and keeps a log within its size. |
//! | `archive`, `key`, `parts` | What is kept on disk beside a log. |
//! | `lines`, `parse`, `reader`, `gaps` | Read one log back, through its parts, and notice what it lacks. |
//! | `verify` | Checks the chain and the signatures. |
//! | `review` | Merges and filters logs, and lists their records. |
//! | `bursts` | Finds bursts of odd names, as they happen and afterwards. |
//! | `feed` | Numbers the records of all logs, so that a reader can resume. |
//! | `summary`, `board` | Condense them: as text, or for the console and the report. |
//! | `usage` | Totals them by cell or by label. |
//! | `export` | CSV, OCSF and OTLP. |
//! | `attempts`, `replay`, `suggest` | Put logged attempts to a policy. |

#![forbid(unsafe_code)]

mod archive;
mod attempts;
mod board;
mod bursts;
mod chain;
mod export;
mod feed;
mod gaps;
mod key;
mod lines;
mod parse;
mod parts;
mod reader;
mod record;
mod replay;
mod review;
mod suggest;
mod summary;
mod text;
mod usage;
mod verify;
mod writer;

pub use archive::{Archive, logs_in};
pub use attempts::{ADDED, Attempts};
pub use board::{
    Chain, LiveBoard, LogFolder, Overview, RecordSource, Report, Scope, ShownGroup, ShownStory, record_review,
};
pub use bursts::RecentNames;
pub use export::{Export, ExportFormat, ExportPlace, OtlpEncoding, OtlpRecord, write_csv, write_ocsf};
pub use feed::{CursorError, Feed, FeedReader};
pub use gaps::Gaps;
pub use key::{InvalidKey, PublicKey, SigningKey};
pub use lines::Position;
pub use parse::ReadError;
pub use reader::{last_reported, read};
pub use record::{
    Decision, Event, ExecChange, FileChange, NewRecord, Outcome, Process, Record, Refused, Reply, Review,
    Ruling, Tokens, Traffic, log_name,
};
pub use replay::Replay;
pub use review::{Filter, InvalidFilter, Listing, Moment, Pattern, Records, ReviewError};
pub use suggest::Suggestion;
pub use summary::Summary;
pub use usage::{MinuteUsage, Usage, UsageBy, UsageRow};
pub use verify::{Trust, Verification};
pub use writer::{Deferred, Log, LogError, LogOptions, Observer, Relay, Written};
