//! The record of every decision: JSON Lines, each line chained to the one before by its hash.

#![forbid(unsafe_code)]

mod archive;
mod attempts;
mod chain;
mod key;
mod lines;
mod parts;
mod reader;
mod record;
mod replay;
mod suggest;
mod text;
mod verify;
mod writer;

pub use archive::{Archive, logs_in};
pub use attempts::Attempts;
pub use key::{InvalidKey, PublicKey, SigningKey};
pub use lines::Position;
pub use reader::{ReadError, read};
pub use record::{Decision, Event, Record};
pub use replay::Replay;
pub use suggest::Suggestion;
pub use verify::{Trust, Verification};
pub use writer::{Log, LogError, LogOptions, Observer, Written};
