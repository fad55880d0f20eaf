//! `/v1/tokens`

use cellgate_gateway::Role;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::cells::Removed;
use crate::access::Admin;
use crate::error::{Json, Result};
use crate::input::{Body, Named};

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct TokenRequest {
    /// What the log will call its holder.
    #[schema(pattern = "^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$")]
    pub(crate) name: String,
    #[schema(value_type = String, pattern = "^(admin|approver|reader)$")]
    pub(crate) role: Role,
}

#[derive(Deserialize, Serialize, ToSchema)]
pub(crate) struct NewToken {
    /// It cannot be had again.
    pub(crate) token: String,
}

#[derive(Serialize, ToSchema)]
struct Token {
    name: String,
    role: &'static str,
    created: String,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Tokens {
    tokens: Vec<Token>,
}

/// Makes a token. Needs an admin.
#[utoipa::path(post, path = "/v1/tokens", tag = "tokens", request_body = TokenRequest,
    responses((status = OK, description = "The token", body = NewToken)))]
pub(super) async fn create_token(admin: Admin, Body(wanted): Body<TokenRequest>) -> Result<Json<NewToken>> {
    Ok(Json(NewToken { token: admin.store().create_token(&wanted.name, wanted.role)? }))
}

/// Lists the tokens' names and roles. Needs an admin.
#[utoipa::path(get, path = "/v1/tokens", tag = "tokens",
    responses((status = OK, description = "The tokens", body = Tokens)))]
pub(super) async fn list_tokens(admin: Admin) -> Result<Json<Tokens>> {
    let tokens = admin.store().tokens()?.into_iter();
    let tokens =
        tokens.map(|it| Token { name: it.name.to_string(), role: it.role.as_str(), created: it.created });
    Ok(Json(Tokens { tokens: tokens.collect() }))
}

/// Ends a token, and the streams that it has open. Needs an admin.
#[utoipa::path(delete, path = "/v1/tokens/{name}", tag = "tokens",
    params(("name" = String, Path, description = "The token's name")),
    responses((status = OK, description = "It no longer works", body = Removed)))]
pub(super) async fn revoke_token(admin: Admin, Named(name): Named) -> Result<Json<Removed>> {
    admin.store().revoke_token(&name)?;
    Ok(Json(Removed { name }))
}
