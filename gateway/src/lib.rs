//! The life of cells: joins each to its proxy, its secrets and its log, and takes the owner's orders.
//!
//! A `Gate` is one cell's proxy, policy and log. [`Run`] puts one in front of a cell of its own making, and
//! [`Gateway`] in front of each [`Source`] that is attached. [`Control`] reaches the gates of both.
//! On a paired machine, [`Run`] makes the cell and its gate is on the gateway.

#![forbid(unsafe_code)]

mod control;
mod error;
mod exposure;
mod gate;
mod history;
mod intake;
mod machine;
mod name;
mod notify;
mod outlet;
mod own_limits;
mod pairing;
mod policy_source;
mod port;
mod publish;
mod record;
mod run;
mod serve;
mod source;
mod state;
pub mod stored;
mod threads;
mod trajectory;
mod unseen;
mod visitors;

pub use control::{
    CellState, CellStatus, Control, JoinRequest, Kit, MachineState, MachineStatus, Question, Reloaded, Status,
};
pub use error::GatewayError;
pub use history::end_write_periods;
pub use machine::{Pairing, pair};
pub use name::CellName;
pub use notify::Asking;
pub use pairing::PairingUrl;
pub use policy_source::PolicySource;
pub use record::ship_logs;
pub use run::{Report, Run, RunOptions};
pub use serve::{Attached, Attachment, Gateway, ServeOptions};
pub use source::{Container, Listen, Netns, Source};
pub use state::state_dir;
