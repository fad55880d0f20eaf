//! What open cells run under: `/v1/limits`, and a cell's policy.

use cellgate_gateway::PolicyOverview;
use cellgate_proxy::Spent;
use serde::Serialize;
use utoipa::ToSchema;

use super::cells::CellPath;
use crate::access::Reader;
use crate::error::{Json, Result};
use crate::input::Named;

/// One total of a `[[limit]]`, or a rule's `upload_limit`.
#[derive(Serialize, ToSchema)]
struct Limit {
    cell: String,
    /// The name of the limit, or of the rule.
    name: String,
    /// `requests`, `tokens` or `bytes`.
    unit: &'static str,
    /// Null if its count cannot be read.
    used: Option<u64>,
    total: u64,
    /// How soon it starts again, such as `1d`.
    per: Option<String>,
    /// The label whose cells share it.
    shared_by: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Limits {
    limits: Vec<Limit>,
}

/// It leaves out private addresses, and where secrets are kept.
#[derive(Serialize, ToSchema)]
pub(super) struct PolicyInForce {
    /// What the cell may reach, a line for each rule.
    overview: String,
    /// The signs that `[[on]]` notifies of.
    notifies: Vec<String>,
    /// The signs for which it revokes.
    revokes: Vec<String>,
}

/// Lists how much each cell that is open at this gateway has spent of each of its limits.
#[utoipa::path(get, path = "/v1/limits", tag = "cells", responses((status = OK, description = "The limits", body = Limits)))]
pub(super) async fn list_limits(reader: Reader) -> Json<Limits> {
    let limit = |(cell, Spent { name, unit, used, total, per, shared_by, .. })| Limit {
        cell,
        name,
        unit,
        used,
        total,
        per,
        shared_by,
    };
    Json(Limits { limits: reader.spent().into_iter().map(limit).collect() })
}

/// Describes the policy that is in force for an open cell.
#[utoipa::path(get, path = "/v1/cells/{name}/policy", tag = "cells", params(CellPath),
    responses((status = OK, description = "The policy", body = PolicyInForce)))]
pub(super) async fn get_policy(reader: Reader, Named(name): Named) -> Result<Json<PolicyInForce>> {
    let PolicyOverview { overview, notifies, revokes } = reader.fleet_wide().policy_of(&name).await?;
    Ok(Json(PolicyInForce { overview, notifies, revokes }))
}
