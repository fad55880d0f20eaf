//! A paired machine's side. It makes cells and identifies their programs, and decides nothing.

mod connection;
mod credentials;
mod forward;
mod outbox;
mod uplink;

pub use self::credentials::{Pairing, pair};
pub(crate) use self::uplink::Uplink;
