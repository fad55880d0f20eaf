//! The one pipeline that a cell's traffic passes through, and the cell's DNS.
//!
//! ```text
//! Flow ─▶ decide ── deny ──▶ record ─▶ explain, or reset                          refusal.rs
//!           ├─ host and port only ─▶ record ─▶ dial ─▶ check SNI ─▶ splice        pass_through.rs
//!           └─ secret or HTTP rule ─▶ end TLS ─▶ for each request:                intercept.rs
//!                decide ─▶ record ─▶ dial, verify ─▶ inject ─▶ scrub              http/exchange.rs
//! ```
//!
//! Three values carry the order. Only the policy makes a `Permit`; only the journal turns one into a
//! `Clearance`, by writing its record; and only a `Clearance` opens a connection.

#![forbid(unsafe_code)]

mod budget;
mod client;
mod dns;
mod fault;
mod http;
mod intercept;
mod journal;
mod loggable;
mod opening;
mod pass_through;
mod pipeline;
mod refusal;
mod scrub;
mod splice;
mod tally;
mod tasks;
mod upstream;

pub use pipeline::{Flow, Parts, Proxy};
pub use tally::{Refused, RefusedSummary};

type BoxError = Box<dyn std::error::Error + Send + Sync>;
