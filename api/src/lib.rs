//! The gateway's HTTP API. The same routes are served on each control socket, and on `serve --api`.
//!
//! | Module | Job |
//! |---|---|
//! | `routes` | One function for each route. The OpenAPI document is made from them. Start here. |
//! | `access` | Who is calling. A route gets the service only by naming the role that it needs. |
//! | `input`, `error` | Reading a request within limits, and the one form of every failure |
//! | `transport` | The Unix socket, the TCP port, and `cellgate console` |
//! | `client` | How the commands call it |
//! | `relay` | The routes that `cellgate console` passes on to the processes that hold cells |

#![forbid(unsafe_code)]

mod access;
mod client;
mod error;
mod input;
mod relay;
mod routes;
mod transport;

pub use client::Control;
pub use routes::cells::Guest;
pub use routes::questions::Reply;
pub use transport::{ApiPort, Console, carry};
