//! `/v1/usage`

use cellgate_audit::{Archive, Filter, Moment, Records, UsageBy, UsageRow};
use cellgate_gateway::ErrorKind;
use serde::Serialize;
use tokio::task::block_in_place;
use utoipa::ToSchema;

use crate::access::Reader;
use crate::error::{Failure, Json, Result};
use crate::input::Query;

#[derive(Serialize, ToSchema)]
pub(super) struct Usage {
    /// Sorted by name.
    usage: Vec<Totals>,
    /// Damaged lines and gaps in the logs, which make the totals too low.
    warnings: Vec<String>,
}

/// What one cell has used, or all cells with one value of a label.
#[derive(Serialize, ToSchema)]
struct Totals {
    /// The cell's name or the label's value. It is empty for cells that lack the label.
    name: String,
    /// HTTP requests that were allowed.
    requests: u64,
    /// Connections and logins that were allowed, and not read as HTTP.
    connections: u64,
    /// All that was denied.
    denied: u64,
    bytes_out: u64,
    bytes_in: u64,
    /// Tokens that models read.
    tokens_in: u64,
    /// Tokens that models wrote.
    tokens_out: u64,
}

/// Totals the logs in the state directory, those of ended cells included, as `cellgate usage` does.
///
/// In a fleet it totals those of every gateway, and `since` counts from the start of its minute.
#[utoipa::path(get, path = "/v1/usage", tag = "events",
    params(
        ("by" = Option<String>, Query, nullable = false, pattern = "^(cell|label:.+)$", description = "`cell`, which is the default, or `label:KEY`."),
        ("since" = Option<String>, Query, nullable = false, example = "7d", description = "A time in RFC 3339, or an age such as `90m`."),
    ),
    responses((status = OK, description = "The totals", body = Usage)))]
pub(super) async fn usage(reader: Reader, mut query: Query) -> Result<Json<Usage>> {
    let by = query.one("by")?.map(|text| text.parse::<UsageBy>()).transpose().map_err(Failure::invalid)?;
    let since =
        query.one("since")?.map(|text| text.parse::<Moment>()).transpose().map_err(Failure::invalid)?;
    query.finish()?;
    let by = by.unwrap_or_default();
    if let Some(rows) = reader.fleet_wide().usage(&by, since).await? {
        return Ok(Json(Usage { usage: rows.into_iter().map(Totals::from).collect(), warnings: Vec::new() }));
    }
    let total = || {
        let mut records = Records::new(Filter::default(), false);
        Archive::new(reader.state_dir()).logs()?.iter().try_for_each(|log| records.add(log))?;
        let rows = cellgate_audit::Usage::of(&mut records, &by, since)?.usage;
        let usage = rows.into_iter().map(Totals::from).collect();
        Ok::<_, Box<dyn std::error::Error>>(Usage { usage, warnings: records.take_warnings() })
    };
    block_in_place(total).map(Json).map_err(|cause| Failure::of_kind(ErrorKind::Failed, cause))
}

impl From<UsageRow> for Totals {
    fn from(row: UsageRow) -> Self {
        let UsageRow { name, requests, connections, denied, bytes_out, bytes_in, tokens_in, tokens_out } =
            row;
        Self { name, requests, connections, denied, bytes_out, bytes_in, tokens_in, tokens_out }
    }
}
