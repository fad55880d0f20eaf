//! Installation tokens of a GitHub App.

use cellgate_policy_lang::GitHubApp;
use http::header::{ACCEPT, AUTHORIZATION};
use http::{HeaderValue, StatusCode};
use jiff::Timestamp;
use secrecy::SecretString;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Minted, jwt};
use crate::client::{self, Client, RETRIES, Reply};
use crate::error::Problem;
use crate::expiry::time_until;
use crate::slot::header;

#[derive(Deserialize)]
struct Answer {
    token: SecretString,
    expires_at: String,
}

pub(crate) async fn mint(client: &Client, app: &GitHubApp, key: &SecretString) -> Result<Minted, Problem> {
    // GitHub refuses a token from the future or one good for over ten minutes, so both ends allow for drift.
    let now = Timestamp::now().as_second();
    let proof = jwt::sign(key, None, &json!({ "iss": app.app_id, "iat": now - 60, "exp": now + 480 }))?;

    let api = app.api_url.trim_end_matches('/');
    let url = format!("{api}/app/installations/{}/access_tokens", app.installation_id);
    let mut request = client::post(&url, "application/json", narrowing(app).to_string())?;
    request.headers_mut().insert(AUTHORIZATION, header::prefixed("Bearer ", &proof)?);
    request.headers_mut().insert(ACCEPT, HeaderValue::from_static("application/vnd.github+json"));

    let reply = client.send_again_while(Reply::is_passing, RETRIES, request).await?;
    if !reply.status.is_success() {
        return Err(reply.refusal(match reply.status {
            StatusCode::NOT_FOUND => "check `installation_id` and `api_url`",
            StatusCode::UNPROCESSABLE_ENTITY => {
                "the installation lacks one of `repositories` or `permissions`"
            }
            _ => "check `app_id`, the private key and this machine's clock",
        }));
    }
    let Answer { token, expires_at } = reply.json()?;
    Ok(Minted { token, valid_for: time_until(&expires_at) })
}

fn narrowing(app: &GitHubApp) -> Value {
    let mut body = Map::new();
    if !app.repositories.is_empty() {
        body.insert("repositories".into(), json!(app.repositories));
    }
    if !app.permissions.is_empty() {
        body.insert("permissions".into(), json!(app.permissions));
    }
    body.into()
}
