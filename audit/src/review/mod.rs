//! Reading logs as a reviewer does: many at once, in order of time, and only what matters.

mod entry;
mod filter;
mod listing;
mod moment;
mod records;
mod step;
mod unanswered;

pub(crate) use self::entry::Entry;
pub use self::filter::{Filter, InvalidFilter, Pattern};
pub(crate) use self::filter::{any_matches, spellings_of_cell, spellings_of_program};
pub use self::listing::Listing;
pub use self::moment::Moment;
pub(crate) use self::records::Seen;
pub use self::records::{Records, ReviewError};
pub(crate) use self::step::{Step, Tone};
pub(crate) use self::unanswered::Unanswered;
