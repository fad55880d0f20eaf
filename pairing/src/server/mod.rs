//! The gateway's end: the pairing port.

mod link;
mod listener;
mod receipts;

pub use self::listener::PairingPort;
