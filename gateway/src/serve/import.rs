//! `cellgate fleet import`.

use tokio::runtime::Runtime;

use crate::error::{GatewayError, failed_to};
use crate::files::state_dir;
use crate::service::FleetOptions;

/// Moves the state directory's pairing key, machines, tokens, invitations and counts into a fleet's database. No
/// gateway may be using the directory. Gives a line for each thing that it moved.
pub fn move_into_fleet(options: &FleetOptions) -> Result<Vec<String>, GatewayError> {
    let state = state_dir()?;
    let (_lock, runtime) = (super::lock(&state)?, Runtime::new().map_err(failed_to("start threads"))?);
    runtime.block_on(options.open(&state))?.import(true)
}
