//! Finds or obtains a token for Vault, and keeps it alive.

use std::path::{Path, PathBuf};
use std::time::Duration;

use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::{Value, json};

use super::api::{Api, login_setting, setting};
use crate::error::Problem;
use crate::store::file;

const SERVICE_ACCOUNT_TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

pub(super) enum Login {
    /// The owner's token, which outlives the cell.
    Borrowed(SecretString),
    /// One that was made for this cell.
    Own(SecretString),
    /// Enough for a Vault Proxy or Agent that adds its own token.
    Anonymous,
}

#[derive(Deserialize)]
struct Answer {
    auth: Option<Token>,
    data: Option<Token>,
}

#[derive(Deserialize)]
struct Token {
    client_token: Option<SecretString>,
    /// Zero if it never expires.
    #[serde(alias = "ttl", default)]
    lease_duration: u32,
    #[serde(default)]
    renewable: bool,
}

pub(super) async fn log_in(api: &Api) -> Result<Login, Problem> {
    if let Some(token) = login_setting("TOKEN")? {
        return Ok(Login::Borrowed(token.into()));
    }
    if let Some(role_id) = login_setting("ROLE_ID")? {
        let body = json!({ "role_id": role_id, "secret_id": login_setting("SECRET_ID")? });
        return exchange(api, "approle", body).await;
    }
    if let Some(role) = setting("KUBERNETES_ROLE") {
        let jwt = read_login(&service_account_file()).await?;
        #[expect(clippy::disallowed_methods, reason = "Vault takes it in exchange for a token")]
        let body = json!({ "role": role, "jwt": jwt.expose_secret() });
        return exchange(api, "kubernetes", body).await;
    }
    match saved_token_file().filter(|path| path.exists()) {
        Some(path) => read_login(&path).await.map(Login::Borrowed),
        None => Ok(Login::Anonymous),
    }
}

/// The files that a login may read, of those that exist.
pub(super) fn token_files() -> Vec<PathBuf> {
    let service_account = setting("KUBERNETES_ROLE").map(|_| service_account_file());
    [saved_token_file(), service_account].into_iter().flatten().filter(|path| path.exists()).collect()
}

/// Renews at half of the time left, so a failure is retried ever sooner until the token runs out.
pub(super) async fn keep_alive(api: Api) {
    let Some(token) = look_up(&api).await.filter(|token| token.renewable) else { return };
    let mut left = Duration::from_secs(token.lease_duration.into());
    while left >= Duration::from_secs(1) {
        tokio::time::sleep(left / 2).await;
        let reply = api.call("auth/token/renew-self", Some(json!({}))).await;
        let renewed = reply.and_then(|reply| reply.json::<Answer>()).ok().and_then(|answer| answer.auth);
        left = renewed.map_or(left / 2, |token| Duration::from_secs(token.lease_duration.into()));
    }
}

/// `None` if the token does not expire, or Vault does not say.
pub(super) async fn time_left(api: &Api) -> Option<Duration> {
    let reply = api.call("auth/token/lookup-self", None).await.ok()?;
    let answer: Value = reply.json().ok()?;
    let seconds = answer.pointer("/data/ttl")?.as_u64()?;
    // A token in its last second has a `ttl` of zero too.
    let expires = seconds > 0 || answer.pointer("/data/expire_time").is_some_and(Value::is_string);
    expires.then(|| Duration::from_secs(seconds))
}

async fn look_up(api: &Api) -> Option<Token> {
    api.call("auth/token/lookup-self", None).await.ok()?.json::<Answer>().ok()?.data
}

async fn read_login(path: &Path) -> Result<SecretString, Problem> {
    let blame =
        |problem| Problem::Companion { origin: path.display().to_string(), problem: Box::new(problem) };
    file::read(path).await.map_err(blame)
}

async fn exchange(api: &Api, method: &str, credentials: Value) -> Result<Login, Problem> {
    let mount = setting("AUTH_MOUNT").unwrap_or_else(|| method.into());
    let reply = api.call(&format!("auth/{mount}/login"), Some(credentials)).await?;
    let token = reply.json::<Answer>().ok().and_then(|answer| answer.auth?.client_token);
    token.map(Login::Own).ok_or_else(|| {
        reply.refusal("the login failed; check the role, its credentials and VAULT_AUTH_MOUNT")
    })
}

/// Where `vault login` leaves its token.
fn saved_token_file() -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(".vault-token"))
}

fn service_account_file() -> PathBuf {
    setting("KUBERNETES_TOKEN_FILE").unwrap_or_else(|| SERVICE_ACCOUNT_TOKEN.into()).into()
}
