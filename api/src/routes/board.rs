//! What the console shows of the records: `/v1/overview`, `/v1/stories` and `/v1/me`.

use std::io;

use axum::response::{IntoResponse, Response};
use cellgate_audit::{Chain, Scope, ShownStory};
use cellgate_gateway::ErrorKind;
use cellgate_policy_lang::printable;
use http::StatusCode;
use serde::Serialize;
use tokio::task::block_in_place;
use utoipa::{IntoParams, ToSchema};

use crate::access::Reader;
use crate::error::{Failure, Json, Result};
use crate::input::{Named, Query};

/// In `cell`, `program` and `host`, `*` stands for any text.
#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "it only describes the query")]
struct Filters {
    /// A cell's name, or either half of `MACHINE/CELL`.
    #[param(nullable = false)]
    cell: Option<Vec<String>>,
    /// `KEY=VALUE`. A cell must have each.
    #[param(nullable = false)]
    label: Option<Vec<String>>,
    /// The path or the file name of a program or its script.
    #[param(nullable = false)]
    program: Option<Vec<String>>,
    /// A name or an address.
    #[param(nullable = false)]
    host: Option<Vec<String>>,
    /// A reason, or a sign.
    #[param(nullable = false)]
    reason: Option<Vec<String>>,
    /// A time in RFC 3339, or an age such as `90m`.
    #[param(nullable = false)]
    since: Option<String>,
    /// The same.
    #[param(nullable = false)]
    until: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Chains {
    /// Each has `log`, `verdict`, and a `state`: `intact`, `running`, `unclosed`, `broken` or `elsewhere`.
    #[schema(value_type = Vec<Object>)]
    chains: Vec<Chain>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Me {
    /// What the log calls the caller.
    name: String,
    /// `reader`, `approver` or `admin`.
    role: &'static str,
}

/// Sums the records that pass the filters: `totals`, a `timeline`, `groups` of decisions with the gravest first, and `cells`.
#[utoipa::path(get, path = "/v1/overview", tag = "review",
    params(Filters, ("unless" = Option<String>, Query, nullable = false, description = "The `version` of an earlier answer.")),
    responses(
        (status = OK, description = "The sums", body = Object),
        (status = NO_CONTENT, description = "No record has come since that version"),
    ))]
pub(super) async fn overview(reader: Reader, mut query: Query) -> Result<Response> {
    let (unless, scope) = (query.one("unless")?, scope(query)?);
    let overview =
        block_in_place(|| reader.board().overview(&scope, unless.as_deref())).map_err(unreadable)?;
    Ok(overview.map_or(StatusCode::NO_CONTENT.into_response(), |overview| Json(overview).into_response()))
}

/// Gives a cell's `steps` in order: the first and last of each kind, and those around each sign of attack.
#[utoipa::path(get, path = "/v1/stories/{name}", tag = "review",
    params(("name" = String, Path, description = "A cell that has records"), Filters),
    responses((status = OK, description = "The steps", body = Object)))]
pub(super) async fn story(reader: Reader, Named(name): Named, query: Query) -> Result<Json<ShownStory>> {
    let scope = scope(query)?;
    let story = block_in_place(|| reader.board().story(&name, &scope)).map_err(unreadable)?;
    story.map(Json).ok_or_else(|| no_records(&name))
}

/// Verifies a cell's log, from its first line. One that is being written need not be closed.
#[utoipa::path(get, path = "/v1/stories/{name}/chains", tag = "review",
    params(("name" = String, Path, description = "A cell that has records")),
    responses((status = OK, description = "The verdict on each of its logs", body = Chains)))]
pub(super) async fn chains(reader: Reader, Named(name): Named) -> Result<Json<Chains>> {
    let chains = block_in_place(|| reader.board().chains(&name, &reader.trust()?).map_err(unreadable))?;
    if chains.is_empty() { Err(no_records(&name)) } else { Ok(Json(Chains { chains })) }
}

/// Says who the caller is.
#[utoipa::path(get, path = "/v1/me", tag = "tokens", responses((status = OK, description = "The caller", body = Me)))]
pub(super) async fn me(reader: Reader) -> Json<Me> {
    Json(Me { name: reader.name(), role: reader.role().as_str() })
}

fn scope(mut query: Query) -> Result<Scope> {
    const MAX_VALUES: usize = 64;
    let mut scope = Scope::default();
    for filter in Scope::FILTERS {
        let values = query.all(filter);
        if values.len() > MAX_VALUES {
            return Err(Failure::invalid(format!("give `{filter}` at most {MAX_VALUES} times")));
        }
        values.iter().try_for_each(|value| scope.add(filter, value)).map_err(Failure::invalid)?;
    }
    query.finish().map(|()| scope)
}

pub(super) fn unreadable(cause: io::Error) -> Failure {
    Failure::of_kind(ErrorKind::Failed, format!("cannot read the records: {cause}"))
}

pub(super) fn no_records(cell: &str) -> Failure {
    Failure::of_kind(ErrorKind::NotFound, format!("no record is of a cell named `{}`", printable(cell)))
}
