//! The one pipeline that a cell's traffic passes through, and the cell's DNS.
//!
//! ```text
//! Flow ─▶ decide ── deny ──▶ record ─▶ explain, or reset                          refusal.rs
//!           ├─ ask ─▶ record ─▶ hold ─▶ decide again                              approval/
//!           ├─ host and port only ─▶ record ─▶ dial ─▶ check SNI ─▶ splice        pass_through.rs
//!           └─ secret or HTTP rule ─▶ end TLS ─▶ for each request:                intercept.rs
//!                decide ─▶ record ─▶ dial, verify ─▶ inject ─▶ scrub              http/exchange.rs
//! ```
//!
//! Three values carry the order. Only the policy makes a `Permit`; only the journal turns one into a
//! `Clearance`, by writing its record; and only a `Clearance` opens a connection.

#![forbid(unsafe_code)]

mod approval;
mod budget;
mod client;
mod counts;
mod dns;
mod fault;
mod flow;
mod http;
mod intercept;
mod journal;
mod opening;
mod pace;
mod pass_through;
mod pipeline;
mod refusal;
mod regime;
mod relay;
mod scrub;
mod splice;
mod tally;
mod tasks;
mod upstream;

pub use approval::{Answer, Pending};
pub use counts::Counts;
pub use dns::Dns;
pub use flow::{Flow, Tunnel};
pub use pipeline::{Proxy, Settings};
pub use regime::Terms;
pub use tally::{Refused, RefusedSummary};

type BoxError = Box<dyn std::error::Error + Send + Sync>;
