//! Logs in to Vault, and renews the token for as long as the session lives.

use std::path::{Path, PathBuf};
use std::time::Duration;

use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::Data;
use super::api::{Api, setting};
use crate::client::{Client, Reply};
use crate::error::Problem;
use crate::store::file;

const SERVICE_ACCOUNT_TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

pub(in crate::store) struct Session {
    api: Api,
    _renewal: AbortOnDropHandle<()>,
}

#[derive(Deserialize)]
struct Authenticated {
    auth: Lease,
}

#[derive(Deserialize)]
struct Lease {
    client_token: Option<SecretString>,
    #[serde(alias = "ttl")]
    lease_duration: u64,
    #[serde(default)]
    renewable: bool,
}

impl Session {
    pub(super) async fn log_in(client: &Client) -> Result<Self, Problem> {
        let mut api = Api::from_environment(client)?;
        api.token = Some(token(&api).await?);
        let renewal = tokio::spawn(keep_alive(api.clone()));
        Ok(Self { api, _renewal: AbortOnDropHandle::new(renewal) })
    }

    pub(super) async fn get(&self, path: &str) -> Result<Reply, Problem> {
        self.api.call(path, None).await
    }

    pub(super) async fn is_valid(&self) -> bool {
        look_up(&self.api).await.is_some()
    }
}

/// The files that a login may read, of those that exist.
pub(super) fn token_files() -> Vec<PathBuf> {
    let service_account = setting("KUBERNETES_ROLE").map(|_| service_account_file());
    [saved_token_file(), service_account].into_iter().flatten().filter(|path| path.exists()).collect()
}

async fn token(api: &Api) -> Result<SecretString, Problem> {
    if let Some(token) = setting("TOKEN") {
        return Ok(token.into());
    }
    if let Some(role_id) = setting("ROLE_ID") {
        return exchange(api, "approle", json!({ "role_id": role_id, "secret_id": setting("SECRET_ID") }))
            .await;
    }
    if let Some(role) = setting("KUBERNETES_ROLE") {
        let jwt = read_login(&service_account_file()).await?;
        #[expect(clippy::disallowed_methods, reason = "Vault takes it in exchange for a token")]
        let body = json!({ "role": role, "jwt": jwt.expose_secret() });
        return exchange(api, "kubernetes", body).await;
    }
    read_login(&saved_token_file().filter(|path| path.exists()).ok_or(Problem::NoVaultLogin)?).await
}

async fn read_login(path: &Path) -> Result<SecretString, Problem> {
    let blame =
        |problem| Problem::Companion { origin: path.display().to_string(), problem: Box::new(problem) };
    file::read(path).await.map_err(blame)
}

async fn exchange(api: &Api, method: &str, credentials: Value) -> Result<SecretString, Problem> {
    let mount = setting("AUTH_MOUNT").unwrap_or_else(|| method.into());
    let reply = api.call(&format!("auth/{mount}/login"), Some(credentials)).await?;
    let token = reply.json().ok().and_then(|Authenticated { auth }| auth.client_token);
    token.ok_or_else(|| {
        reply.refusal("the login failed; check the role, its credentials and VAULT_AUTH_MOUNT")
    })
}

/// Renews at half of the time left, so a failure is retried ever sooner until the token runs out.
async fn keep_alive(api: Api) {
    let Some(lease) = look_up(&api).await.filter(|lease| lease.renewable) else { return };
    let mut left = Duration::from_secs(lease.lease_duration);
    while left >= Duration::from_secs(1) {
        tokio::time::sleep(left / 2).await;
        let reply = api.call("auth/token/renew-self", Some(json!({}))).await;
        let renewed = reply.and_then(|reply| reply.json::<Authenticated>());
        left = renewed.map_or(left / 2, |renewed| Duration::from_secs(renewed.auth.lease_duration));
    }
}

async fn look_up(api: &Api) -> Option<Lease> {
    let reply = api.call("auth/token/lookup-self", None).await.ok()?;
    reply.json::<Data<Lease>>().ok().map(|lookup| lookup.data)
}

/// Where `vault login` leaves its token.
fn saved_token_file() -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(".vault-token"))
}

fn service_account_file() -> PathBuf {
    setting("KUBERNETES_TOKEN_FILE").unwrap_or_else(|| SERVICE_ACCOUNT_TOKEN.into()).into()
}
