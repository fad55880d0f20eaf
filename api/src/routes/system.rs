//! The gateway as a whole.

use cellgate_gateway::{ErrorKind, Status};
use serde::Serialize;
use utoipa::ToSchema;

use crate::access::{Probe, Reader};
use crate::error::{Failure, Json, Result};

#[derive(Serialize, ToSchema)]
pub(super) struct Health {
    /// Always `ok`.
    status: &'static str,
}

/// Gives what `cellgate status --json` prints.
#[utoipa::path(get, path = "/v1/status", tag = "gateway",
    responses((status = OK, description = "Every cell and machine, in full", body = Object)))]
pub(super) async fn status(reader: Reader) -> Json<Status> {
    Json(reader.fleet_wide().status().await)
}

/// Says that the process answers. Needs no token.
#[utoipa::path(get, path = "/healthz", tag = "gateway", responses((status = OK, description = "It does", body = Health)))]
pub(super) async fn health() -> Json<Health> {
    Json(Health { status: "ok" })
}

/// Says whether it takes new cells, and every declared cell is open. If not, the status is 503. Needs no token.
#[utoipa::path(get, path = "/readyz", tag = "gateway", responses((status = OK, description = "It is ready", body = Health)))]
pub(super) async fn readiness(probe: Probe) -> Result<Json<Health>> {
    if probe.is_ready {
        return Ok(health().await);
    }
    Err(Failure::of_kind(
        ErrorKind::Unavailable,
        "the gateway is stopping or has lost its database, or a declared cell is not open",
    ))
}
