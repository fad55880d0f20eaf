//! Access tokens of a Google service account (RFC 7523).

use cellgate_policy_lang::GoogleAccount;
use jiff::Timestamp;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::json;

use super::{Minted, jwt, oauth2};
use crate::client::{Client, RETRIES};
use crate::error::Problem;

#[derive(Deserialize)]
struct KeyFile {
    client_email: String,
    private_key: SecretString,
    private_key_id: Option<String>,
    token_uri: String,
}

pub(crate) async fn mint(
    client: &Client,
    account: &GoogleAccount,
    json: &SecretString,
) -> Result<Minted, Problem> {
    let key = serde_json::from_str::<KeyFile>(json.expose_secret()).ok();
    let key = key.filter(|key| key.token_uri.starts_with("https://")).ok_or(Problem::NotServiceAccount)?;

    let now = Timestamp::now().as_second();
    let mut claims = json!({
        "iss": key.client_email,
        "aud": key.token_uri,
        "scope": account.scopes.join(" "),
        "iat": now,
        "exp": now + 600,
    });
    if let Some((claims, subject)) = claims.as_object_mut().zip(account.subject.as_deref()) {
        claims.insert("sub".into(), subject.into());
    }
    let assertion = jwt::sign(&key.private_key, key.private_key_id.as_deref(), &claims)?;
    let form = [("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"), ("assertion", &assertion)];
    oauth2::redeem(client, oauth2::form_post(&key.token_uri, &form)?, RETRIES).await?.minted()
}
