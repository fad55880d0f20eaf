//! The sealed lab. Each test is an `async fn(Lab)` that runs in its own network, mount and pid
//! namespaces, with no route out, and with or without root.
//!
//! ```text
//!  the cell                         the lab's loopback
//!  agent ──▶ cellgate run ──▶ DNS on :53 (`*.test` is 127.0.0.1) and the test's origins
//!    └── hands each socket that it connects to the test, which then speaks as that program
//! ```
//!
//! A suite's `main` is `cellgate_lab::main(suite, env!("CARGO_BIN_EXE_cellgate"), [module::tests(), ..])`, and each
//! module ends in `tests![first, second]`. A test left off that list is dead code, which the linter refuses.

#![forbid(unsafe_code)]
#![allow(
    clippy::disallowed_methods,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::unwrap_used,
    reason = "test support fails by panicking, and dials its own servers"
)]

mod agent;
mod cell;
mod client;
mod dns;
mod guest;
mod harness;
mod lab;
mod memory;
mod origin;
mod outage;
mod pki;
mod seal;
mod wait;

pub use cell::Cell;
pub use client::{Answer, Connection, Http, request};
pub use guest::Net;
pub use harness::{Suite, Test, main};
pub use lab::{Finished, KEY, Lab, Owner, Server, allow};
pub use memory::{descendants, writable_memory};
pub use origin::{Body, Origin, Seen, full, streamed};
pub use outage::deafen;
pub use wait::until;
