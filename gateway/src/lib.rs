//! The life of a cell: joins it to its proxy, its secrets and its log.

#![forbid(unsafe_code)]

mod error;
mod intake;
mod name;
mod publish;
mod record;
mod run;
mod state;
mod trajectory;

pub use error::GatewayError;
pub use name::CellName;
pub use run::{Report, Run, RunOptions};
pub use state::state_dir;
