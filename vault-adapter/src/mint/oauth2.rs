//! Requests to an OAuth 2.0 token endpoint (RFC 6749).

use std::time::Duration;

use bytes::Bytes;
use cellgate_policy_lang::{ClientAuth, OAuth2};
use http::Request;
use http::header::AUTHORIZATION;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::Value;

use super::{Minted, jwt};
use crate::client::{self, Client, RETRIES, Reply};
use crate::error::Problem;
use crate::expiry::time_until;
use crate::slot::header;

/// The types whose tokens need a proof with each request, or are not for access at all. Any other word, such
/// as Slack's `bot` or Apigee's `BearerToken`, is an issuer's own name for a bearer token.
const NOT_BEARER: [&str; 4] = ["DPoP", "mac", "PoP", "N_A"];

/// Every field is lenient, so that an oddity in one cannot lose a rotated refresh token.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Answer {
    access_token: Option<SecretString>,
    pub(super) refresh_token: Option<SecretString>,
    pub(super) id_token: Value,
    token_type: Value,
    expires_in: Value,
    expires_at: Value,
    expires_on: Value,
    error: Value,
}

/// Uses the refresh token grant if there is a refresh token, and else client credentials.
pub(crate) async fn exchange(
    client: &Client,
    settings: &OAuth2,
    client_secret: Option<&SecretString>,
    refresh_token: Option<&SecretString>,
) -> Result<Answer, Problem> {
    let scope = settings.scopes.join(" ");
    let mut form = vec![("grant_type", settings.grant.as_str())];
    form.extend(refresh_token.map(|token| ("refresh_token", token.expose_secret())));
    form.extend((!scope.is_empty()).then_some(("scope", scope.as_str())));
    form.extend(settings.parameters.iter().map(|(name, value)| (name.as_str(), value.as_str())));

    let request = match (client_secret.map(ExposeSecret::expose_secret), settings.client_auth) {
        (Some(secret), ClientAuth::Basic) => {
            let encode = |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
            let login = header::basic(&[&encode(&settings.client_id), ":", &encode(secret)])?;
            let mut request = form_post(&settings.token_url, &form)?;
            request.headers_mut().insert(AUTHORIZATION, login);
            request
        }
        (secret, _) => {
            form.push(("client_id", &settings.client_id));
            form.extend(secret.map(|secret| ("client_secret", secret)));
            form_post(&settings.token_url, &form)?
        }
    };
    // A refresh token may have been spent by a request that seemed to fail.
    redeem(client, request, if refresh_token.is_some() { 0 } else { RETRIES }).await
}

pub(super) fn form_post(url: &str, form: &[(&str, &str)]) -> Result<Request<Bytes>, Problem> {
    let body = form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish();
    client::post(url, "application/x-www-form-urlencoded", body)
}

pub(super) async fn redeem(
    client: &Client,
    request: Request<Bytes>,
    retries: u32,
) -> Result<Answer, Problem> {
    let reply = client.send_again_while(Reply::is_passing, retries, request).await?;
    let answer: Answer =
        if reply.status.is_success() { reply.json()? } else { reply.json().unwrap_or_default() };
    // GitHub reports errors with status 200.
    if reply.status.is_success() && answer.error.is_null() {
        return Ok(answer);
    }
    Err(reply.refusal(match answer.error.as_str() {
        Some("invalid_client") => "invalid_client; check `client_id`, the client's secret and `client_auth`",
        Some("invalid_grant") => {
            "invalid_grant; the credential is expired, spent or revoked, so supply a new one"
        }
        Some("invalid_scope") => "invalid_scope; check `scopes`",
        Some("unauthorized_client" | "unsupported_grant_type") => "enable this grant type for the client",
        _ => "check the token endpoint's URL and the client's settings",
    }))
}

impl Answer {
    pub(crate) fn minted(self) -> Result<Minted, Problem> {
        let kind = self.token_type.as_str().unwrap_or_default();
        if let Some(kind) = NOT_BEARER.iter().find(|known| known.eq_ignore_ascii_case(kind)) {
            return Err(Problem::NotBearer(kind));
        }
        let token = self.access_token.ok_or(Problem::NoAccessToken)?;
        let until = |time: &Value| match seconds(time) {
            Some(time) => Some(span(time - jiff::Timestamp::now().as_duration().as_secs_f64())),
            None => time_until(time.as_str()?),
        };
        let valid_for = seconds(&self.expires_in)
            .map(span)
            .or_else(|| [&self.expires_at, &self.expires_on].into_iter().find_map(until))
            .or_else(|| until(jwt::unverified_claims(&token)?.get("exp")?));
        Ok(Minted { token, valid_for })
    }
}

/// Issuers send whole numbers, fractions and strings. Zero is how some say that a token does not expire.
fn seconds(value: &Value) -> Option<f64> {
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
    number.filter(|number| number.is_normal())
}

pub(super) fn span(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
}
