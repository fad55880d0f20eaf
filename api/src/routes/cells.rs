//! `/v1/cells`

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::path::PathBuf;

use cellgate_gateway::{
    Attachment, CellStatus, ErrorKind, Expiry, GuestConfig, Labels, Listen, Netns, PolicySource, Reloaded,
    Source,
};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::access::{Admin, Reader};
use crate::error::{Failure, Json, Result};
use crate::input::{Body, Named, Query, unquoted, whole};

#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
#[expect(dead_code, reason = "it only describes the path")]
pub(super) struct CellPath {
    /// The cell's name.
    #[param(pattern = "^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$", example = "job-1")]
    name: String,
}

/// A cell as it should be. It has exactly one of `netns`, `interface` and `listen`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct CellRequest {
    /// The text of a policy, in TOML.
    #[schema(example = "version = 1")]
    policy: String,
    /// The value of each secret that has `from = "supplied"`. An update keeps those that it leaves out.
    #[serde(default, deserialize_with = "unquoted")]
    secrets: BTreeMap<String, String>,
    /// At most 32. Changing them restarts the cell, which cuts its connections.
    #[serde(default)]
    #[schema(value_type = BTreeMap<String, String>)]
    labels: Labels,
    /// How long from now the cell ends by itself. Without it, it stays.
    #[serde(default, deserialize_with = "whole")]
    ttl: Option<Lifetime>,
    /// The absolute path of a network namespace, on the gateway.
    #[schema(value_type = Option<String>)]
    netns: Option<PathBuf>,
    /// A tap, veth or bridge of the gateway.
    interface: Option<String>,
    /// Where to be an HTTP and SOCKS5 proxy. Port 0 picks a free one.
    #[schema(value_type = Option<String>, example = "127.0.0.1:0")]
    listen: Option<SocketAddr>,
    /// With `listen`: serve whoever has the password in `env`, in place of the gateway's own user.
    #[serde(default)]
    token: bool,
    /// How many connections it may have open.
    #[schema(value_type = Option<u16>, minimum = 1, maximum = 65535)]
    #[serde(default, deserialize_with = "whole")]
    max_connections: Option<NonZeroU16>,
}

/// A number of seconds, or a time such as `15m`, `2h` or `7d`.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "`ttl` must be a whole number of seconds, or a time such as \"15m\"")]
pub(super) enum Lifetime {
    Seconds(u64),
    Text(String),
}

/// One cell, or one paired machine.
#[derive(Serialize, ToSchema)]
pub(super) struct Cell {
    name: String,
    /// `running`, `revoked` or `closed`.
    state: &'static str,
    labels: BTreeMap<String, String>,
    /// In a fleet, the gateway that serves it. A machine may have several, joined by commas, or none.
    #[serde(skip_serializing_if = "Option::is_none")]
    gateway: Option<String>,
    /// Where its traffic comes from, with any port that the gateway chose.
    source: String,
    /// Why it is closed, or what else its owner should know.
    message: Option<String>,
    /// When this process began to serve it.
    started: Option<String>,
    /// When it ends by itself.
    expires: Option<String>,
    /// How many connections it has open.
    connections: usize,
    /// How many of its questions await an answer.
    pending: usize,
    /// Connections and requests that were allowed since `started`.
    allowed: u64,
    /// Those that were refused.
    refused: u64,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Cells {
    cells: Vec<Cell>,
}

/// A cell that is ready for its sandbox.
#[derive(Serialize, ToSchema)]
pub(super) struct MadeCell {
    #[serde(flatten)]
    cell: Cell,
    /// The certificate that the sandbox must trust.
    ca_pem: String,
    /// The variables that it needs: placeholders, and proxy settings.
    env: BTreeMap<String, String>,
    /// Rules that can never match, and the like.
    warnings: Vec<String>,
}

/// What to put into a sandbox. None of it is a secret's value.
#[derive(Deserialize, Serialize, ToSchema)]
pub struct Guest {
    /// The certificate that the sandbox must trust.
    pub ca_pem: String,
    /// That and every root that the gateway trusts.
    pub bundle_pem: String,
    /// Lines for the cell's `known_hosts`, if cellgate logs in over SSH for it.
    pub known_hosts: String,
    /// The variables that make clients read such a bundle.
    pub bundle_variables: Vec<String>,
    /// Placeholders, and proxy settings.
    pub env: BTreeMap<String, String>,
    /// Placeholders in files, by their path in the sandbox's home.
    pub files: BTreeMap<String, String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct SecretValue {
    #[serde(deserialize_with = "unquoted")]
    value: String,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ReloadRequest {
    /// The fingerprint that a `policy_not_accepted` gave. Only the gateway's owner may send it, on the Unix socket.
    pub(crate) accept: Option<String>,
}

/// What a change did.
#[derive(Serialize, ToSchema)]
pub(super) struct Changed {
    /// As `policy diff` prints them.
    changes: String,
    /// How many open connections it cut.
    cut: usize,
    warnings: Vec<String>,
}

#[derive(Deserialize, Serialize, ToSchema)]
pub(crate) struct Revoked {
    /// How many open connections it cut.
    pub(crate) cut: usize,
    /// In a fleet, the gateways that have yet to hear of it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) warnings: Vec<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Removed {
    pub(super) name: String,
}

/// Makes a cell, or brings the one of this name into line. Needs an admin.
#[utoipa::path(put, path = "/v1/cells/{name}", tag = "cells", params(CellPath), request_body = CellRequest,
    responses((status = OK, description = "The cell is open", body = MadeCell)))]
pub(super) async fn put_cell(
    admin: Admin,
    Named(name): Named,
    Body(wanted): Body<CellRequest>,
) -> Result<Json<MadeCell>> {
    let source = match (wanted.netns, wanted.interface, wanted.listen) {
        (None, None, Some(address)) => Source::Listen(Listen::new(address, wanted.token)),
        (_, _, None) if wanted.token => return Err(Failure::invalid("`token` goes only with `listen`")),
        (Some(path), None, None) if path.is_absolute() => Source::Netns(Netns::at(&path)),
        (Some(_), None, None) => return Err(Failure::invalid("`netns` must be an absolute path")),
        (None, Some(interface), None) => Source::Interface(interface),
        _ => return Err(Failure::invalid("give exactly one of `netns`, `interface` and `listen`")),
    };
    let mut attachment = Attachment::new(name.parse()?, PolicySource::of_tenant(wanted.policy), source);
    attachment.labels = wanted.labels;
    attachment.max_connections = wanted.max_connections.map(|most| most.get().into());
    attachment.expires = wanted.ttl.map(Lifetime::end).transpose()?;
    let made = admin.fleet_wide().put(attachment, wanted.secrets.into_iter().collect()).await?;
    let (ca_pem, env) = (made.guest.ca, made.guest.variables.into_iter().collect());
    Ok(Json(MadeCell {
        cell: admin.fleet_wide().cell(&name).await?.into(),
        ca_pem,
        env,
        warnings: made.warnings,
    }))
}

/// Lists the cells and the approved machines, by name.
#[utoipa::path(get, path = "/v1/cells", tag = "cells",
    params(("label" = Option<Vec<String>>, Query, nullable = false, description = "`KEY=VALUE`. A cell must have each.")),
    responses((status = OK, description = "The cells", body = Cells)))]
pub(super) async fn list_cells(reader: Reader, mut query: Query) -> Result<Json<Cells>> {
    let wanted = Labels::parse(&query.all("label"))?;
    query.finish()?;
    let cells = reader.fleet_wide().cells(&wanted).await?.into_iter().map(Cell::from).collect();
    Ok(Json(Cells { cells }))
}

/// Shows one cell.
#[utoipa::path(get, path = "/v1/cells/{name}", tag = "cells", params(CellPath),
    responses((status = OK, description = "The cell", body = Cell)))]
pub(super) async fn get_cell(reader: Reader, Named(name): Named) -> Result<Json<Cell>> {
    Ok(Json(reader.fleet_wide().cell(&name).await?.into()))
}

/// Cuts a cell's connections, and removes all of it but its log. Needs an admin.
#[utoipa::path(delete, path = "/v1/cells/{name}", tag = "cells", params(CellPath),
    responses((status = OK, description = "The cell has gone", body = Removed)))]
pub(super) async fn delete_cell(admin: Admin, Named(name): Named) -> Result<Json<Removed>> {
    admin.fleet_wide().detach(&name).await?;
    Ok(Json(Removed { name }))
}

/// Gives what a cell's sandbox needs. Needs an admin, since that can include the password of its proxy port.
#[utoipa::path(get, path = "/v1/cells/{name}/guest", tag = "cells", params(CellPath),
    responses((status = OK, description = "Certificates and placeholders", body = Guest)))]
pub(super) async fn get_guest(admin: Admin, Named(name): Named) -> Result<Json<Guest>> {
    Ok(Json(admin.fleet_wide().guest_config(&name).await?.into()))
}

/// Replaces the value of a supplied secret. No route gives a value back. Needs an admin.
#[utoipa::path(put, path = "/v1/cells/{name}/secrets/{secret}", tag = "cells", request_body = SecretValue,
    params(CellPath, ("secret" = String, Path, description = "The secret's name")),
    responses((status = OK, description = "The next request carries it", body = Changed)))]
pub(super) async fn put_secret(
    admin: Admin,
    Named((name, secret)): Named<(String, String)>,
    Body(SecretValue { value }): Body<SecretValue>,
) -> Result<Json<Changed>> {
    Ok(Json(admin.fleet_wide().rotate(&name, &secret, value).await?.into()))
}

/// Reads a cell's policy and secrets again, and opens it if it is closed. Needs an admin.
#[utoipa::path(post, path = "/v1/cells/{name}/reload", tag = "cells", params(CellPath),
    request_body = Option<ReloadRequest>,
    responses((status = OK, description = "It is in force", body = Changed)))]
pub(super) async fn reload_cell(
    admin: Admin,
    Named(name): Named,
    Body(request): Body<ReloadRequest>,
) -> Result<Json<Changed>> {
    if request.accept.is_some() && !admin.is_owner() {
        let why = "a token cannot accept a policy that a cell may have widened. Run `cellgate reload` on the gateway";
        return Err(Failure::of_kind(ErrorKind::Forbidden, why));
    }
    Ok(Json(admin.fleet_wide().reload(&name, request.accept.as_deref()).await?.into()))
}

/// Cuts a cell off, at once and for its life. Needs an admin.
#[utoipa::path(post, path = "/v1/cells/{name}/revoke", tag = "cells", params(CellPath),
    responses((status = OK, description = "It is cut off", body = Revoked)))]
pub(super) async fn revoke_cell(admin: Admin, Named(name): Named) -> Result<Json<Revoked>> {
    let (cut, warnings) = admin.fleet_wide().revoke(&name, &admin.name()).await?;
    Ok(Json(Revoked { cut, warnings }))
}

impl Lifetime {
    pub(super) fn end(self) -> Result<Expiry> {
        Ok(match self {
            Self::Seconds(seconds) => Expiry::after(&seconds.to_string())?,
            Self::Text(text) => Expiry::after(&text)?,
        })
    }
}

impl From<CellStatus> for Cell {
    fn from(status: CellStatus) -> Self {
        let CellStatus { name, source, started, expires, connections, pending, counts, .. } = status;
        Self {
            name,
            state: status.state.as_str(),
            labels: (*status.labels).clone(),
            gateway: status.gateway,
            source,
            message: status.message.or(status.warning),
            started,
            expires,
            connections,
            pending,
            allowed: counts.allowed,
            refused: counts.refused.values().sum(),
        }
    }
}

impl From<Reloaded> for Changed {
    fn from(Reloaded { changes, cut, warnings }: Reloaded) -> Self {
        Self { changes, cut, warnings }
    }
}

impl From<GuestConfig> for Guest {
    fn from(
        GuestConfig { ca, bundle, bundle_variables, variables, home_files, known_hosts }: GuestConfig,
    ) -> Self {
        let as_text = |(path, bytes): (PathBuf, Vec<u8>)| {
            (path.to_string_lossy().into_owned(), String::from_utf8_lossy(&bytes).into_owned())
        };
        let (env, files) = (variables.into_iter().collect(), home_files.into_iter().map(as_text).collect());
        Self { ca_pem: ca, bundle_pem: bundle, known_hosts, bundle_variables, env, files }
    }
}

impl From<Guest> for GuestConfig {
    fn from(Guest { ca_pem, bundle_pem, known_hosts, bundle_variables, env, files }: Guest) -> Self {
        let home_files = files.into_iter().map(|(path, text)| (path.into(), text.into())).collect();
        Self {
            ca: ca_pem,
            bundle: bundle_pem,
            bundle_variables,
            variables: env.into_iter().collect(),
            home_files,
            known_hosts,
        }
    }
}
