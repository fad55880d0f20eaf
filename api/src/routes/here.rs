//! `/v1/owner/here`: this gateway alone. A container runtime must not take another node's cell for its own.

use cellgate_gateway::Status;

use super::cells::{CellPath, Removed};
use crate::access::Owner;
use crate::error::{Json, Result};
use crate::input::Named;

/// The CNI plugin's garbage collection, and commands that look for a project's cell.
#[utoipa::path(get, path = "/v1/owner/here/status", tag = "owner",
    responses((status = OK, description = "The cells and machines that are open here", body = Object)))]
pub(super) async fn status_here(owner: Owner) -> Json<Status> {
    Json(owner.status().await)
}

/// The container runtimes, for a sandbox that has gone.
#[utoipa::path(delete, path = "/v1/owner/here/cells/{name}", tag = "owner", params(CellPath),
    responses((status = OK, description = "The cell has gone", body = Removed)))]
pub(super) async fn detach_here(owner: Owner, Named(name): Named) -> Result<Json<Removed>> {
    owner.detach(&name).await?;
    Ok(Json(Removed { name }))
}
