//! The record of every decision: JSON Lines, each line chained to the one before by its hash.

#![forbid(unsafe_code)]

mod chain;
mod reader;
mod record;
mod writer;

pub use reader::{ReadError, read};
pub use record::{Decision, Event, Record};
pub use writer::{Log, LogError, Written};
