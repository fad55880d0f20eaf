//! The record of every decision: JSON Lines, each line chained to the one before by its hash.

#![forbid(unsafe_code)]

mod attempts;
mod chain;
mod reader;
mod record;
mod replay;
mod suggest;
mod writer;

pub use attempts::Attempts;
pub use reader::{ReadError, read};
pub use record::{Decision, Event, Record};
pub use replay::Replay;
pub use suggest::Suggestion;
pub use writer::{Log, LogError, Written};
