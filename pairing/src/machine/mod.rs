//! A paired machine's side. It makes cells and identifies their programs, and decides nothing.

mod connection;
mod enrol;
mod forward;
mod join;
mod outbox;
mod uplink;

pub use self::join::{Pairing, pair};
pub use self::uplink::prepare_run;
