//! Paired machines: a machine makes cells and holds no secret, and its gateway decides their traffic.
//!
//! `protocol` is what the two say to each other. `machine` is one end. `server` is the other, and carries a
//! machine's requests to the gateway's [`Service`](cellgate_gateway::Service).

#![forbid(unsafe_code)]

mod error;
mod machine;
mod protocol;
mod server;

pub use error::PairingError;
pub use machine::{Pairing, pair, prepare_run};
pub use protocol::PairingUrl;
pub use server::PairingPort;
