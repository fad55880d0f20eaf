//! `/v1/owner`: what names the gateway's own files and ports, and so is served on its Unix socket alone.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use cellgate_gateway::{Allow, Allowed, Attached, Attachment, PolicySource, Upgraded};
use cellgate_policy_lang::Publication;
use http::StatusCode;
use http::header::UPGRADE;
use hyper_util::rt::TokioIo;
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

use super::cells::CellPath;
use crate::access::Owner;
use crate::error::{Json, Result};
use crate::input::{Body, MAX_OWNERS_BODY, Named};

pub(crate) const SHELL_PROTOCOL: &str = "cellgate-shell";

#[derive(Deserialize, Serialize)]
pub(crate) struct AttachRequest {
    pub(crate) attachment: Attachment,
    pub(crate) secrets: BTreeMap<String, String>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct PublishRequest {
    pub(crate) port: Publication,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct MachineTerms {
    pub(crate) policy: PolicySource,
    pub(crate) log: Option<PathBuf>,
    pub(crate) accepted: Option<String>,
}

/// `cellgate attach`, and the container runtimes.
#[utoipa::path(post, path = "/v1/owner/cells", tag = "owner", request_body = Object,
    responses((status = OK, description = "The cell is open", body = Object)))]
pub(super) async fn attach(
    owner: Owner,
    Body(wanted): Body<AttachRequest, MAX_OWNERS_BODY>,
) -> Result<Json<Attached>> {
    Ok(Json(owner.attach(wanted.attachment, wanted.secrets.into_iter().collect()).await?))
}

/// `cellgate upgrade`.
#[utoipa::path(post, path = "/v1/owner/upgrade", tag = "owner",
    responses((status = OK, description = "The new binary is serving", body = Object)))]
pub(super) async fn upgrade(owner: Owner) -> Result<Json<Upgraded>> {
    Ok(Json(owner.upgrade().await?))
}

/// `cellgate allow`.
#[utoipa::path(post, path = "/v1/owner/cells/{name}/allow", tag = "owner", params(CellPath), request_body = Object,
    responses((status = OK, description = "What came of it", body = Object)))]
pub(super) async fn allow(
    owner: Owner,
    Named(name): Named,
    Body(allow): Body<Allow>,
) -> Result<Json<Allowed>> {
    Ok(Json(owner.fleet_wide().allow(&name, &allow).await?))
}

/// `cellgate publish`.
#[utoipa::path(post, path = "/v1/owner/cells/{name}/publish", tag = "owner", params(CellPath), request_body = Object,
    responses((status = OK, description = "The port that it got", body = Object)))]
pub(super) async fn publish(
    owner: Owner,
    Named(name): Named,
    Body(wanted): Body<PublishRequest>,
) -> Result<Json<PublishRequest>> {
    Ok(Json(PublishRequest { port: owner.publish(&name, wanted.port)? }))
}

/// `cellgate approve`, for a machine that asks to join.
#[utoipa::path(post, path = "/v1/owner/machines/{id}", tag = "owner", request_body = Object,
    params(("id" = String, Path, description = "The request to join")),
    responses((status = OK, description = "The machine is approved", body = Object)))]
pub(super) async fn approve_machine(
    owner: Owner,
    Named(id): Named,
    Body(terms): Body<MachineTerms, MAX_OWNERS_BODY>,
) -> Result<Json<Attached>> {
    Ok(Json(owner.approve_machine(&id, terms.policy, terms.log, terms.accepted).await?))
}

/// `cellgate shell`. After the answer and one more byte, the connection belongs to the cell's pid 1.
#[utoipa::path(post, path = "/v1/owner/cells/{name}/shell", tag = "owner", params(CellPath),
    responses((status = SWITCHING_PROTOCOLS, description = "The connection is the shell's")))]
pub(super) async fn shell(owner: Owner, Named(name): Named, request: Request) -> Result<Response> {
    let way_in = owner.way_in(&name)?;
    tokio::spawn(async move {
        let upgraded = hyper::upgrade::on(request).await.ok()?.downcast::<TokioIo<UnixStream>>().ok()?;
        let mut stream = upgraded.io.into_inner().into_std().ok()?;
        // Only now may the client send its descriptors, which hyper would drop.
        stream.set_nonblocking(false).and_then(|()| stream.write_all(b"\n")).ok()?;
        tokio::task::spawn_blocking(move || way_in.admit_shell(&stream)).await.ok()
    });
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(UPGRADE, SHELL_PROTOCOL)]).into_response())
}
