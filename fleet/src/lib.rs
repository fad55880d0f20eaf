//! What the gateways of a fleet share in PostgreSQL. It holds every statement, and decides nothing.
//!
//! | Module | Job |
//! |---|---|
//! | `address` | The URL, and what it says of TLS |
//! | `pool` | Connections, and the time limit on each use of one |
//! | `key` | Encrypts and authenticates what is stored. The database never sees the key. |
//! | `database` | Opens it, and brings the schema in `migrations/` up to date. Start here. |
//! | `tables` | The statements, a file for each subject |
//!
//! Gateways never talk to each other. All that orders their actions is the database's row locks.

#![forbid(unsafe_code)]

mod address;
mod database;
mod error;
mod key;
mod pool;
mod tables;

pub use address::Address;
pub use database::Database;
pub use error::DatabaseError;
pub use key::FleetKey;
pub use tables::counts::CountChange;
pub use tables::gateways::{Member, Sent};
pub use tables::invitations::Admission;
pub use tables::machines::{Enrolled, Hold, Machine, NewMachine};
pub use tables::records::{Batch, Page, Reported, Stream};
pub use tables::usage::{Tally, Used};
pub use tables::view::{Selection, Shown, ShownCell, ShownMachine};

type Result<T> = std::result::Result<T, DatabaseError>;
