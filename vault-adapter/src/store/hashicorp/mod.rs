//! `vault:MOUNT/PATH#FIELD`: the key/value engines of HashiCorp Vault and OpenBao.

mod api;
mod session;

use std::path::PathBuf;
use std::sync::Arc;

use http::StatusCode;
use percent_encoding::utf8_percent_encode;
use secrecy::SecretString;
use serde::Deserialize;
use serde_json::{Map, Value};
use tokio::sync::Mutex;

use self::session::Session;
use super::Store;
use crate::BoxFuture;
use crate::client::Client;
use crate::error::Problem;
use crate::slot::RESERVED;

/// One login serves all of a cell's secrets.
pub(super) type SharedSession = Mutex<Option<Arc<Session>>>;

pub(super) struct KeyValue<'a> {
    pub(super) client: &'a Client,
    pub(super) session: &'a SharedSession,
    pub(super) path: &'a str,
    pub(super) field: &'a str,
}

#[derive(Deserialize)]
struct Data<T> {
    data: T,
}

#[derive(Deserialize)]
struct Mount {
    /// With a trailing slash.
    path: String,
    #[serde(default)]
    options: Value,
}

impl Store for KeyValue<'_> {
    fn read(&self) -> BoxFuture<'_, Result<SecretString, Problem>> {
        Box::pin(async {
            let session = self.session(None).await?;
            match self.read_with(&session).await {
                // Vault answers alike for a token that has run out and one that lacks the right.
                Err(Problem::Refused { status: StatusCode::FORBIDDEN, .. }) if !session.is_valid().await => {
                    self.read_with(&*self.session(Some(&session)).await?).await
                }
                other => other,
            }
        })
    }

    fn private_paths(&self) -> Vec<PathBuf> {
        session::token_files()
    }

    fn private_variables(&self) -> Vec<String> {
        let names = |name| api::VARIABLE_PREFIXES.map(|prefix| format!("{prefix}{name}"));
        ["TOKEN", "ROLE_ID", "SECRET_ID"].into_iter().flat_map(names).collect()
    }
}

impl KeyValue<'_> {
    /// Logs in if there is no session yet, or only the `expired` one.
    async fn session(&self, expired: Option<&Arc<Session>>) -> Result<Arc<Session>, Problem> {
        let mut shared = self.session.lock().await;
        match &*shared {
            Some(session) if !expired.is_some_and(|expired| Arc::ptr_eq(expired, session)) => {
                Ok(session.clone())
            }
            _ => Ok(shared.insert(Arc::new(Session::log_in(self.client).await?)).clone()),
        }
    }

    async fn read_with(&self, session: &Session) -> Result<SecretString, Problem> {
        // Open to any token with some right in the mount; `vault kv get` asks the same.
        let mount: Mount = get(session, &format!("sys/internal/ui/mounts/{}", self.path)).await?;
        let fields: Map<String, Value> = if mount.options.get("version").is_some_and(|version| version == "2")
        {
            let within = self.path.strip_prefix(&mount.path).ok_or(Problem::NoSuchSecret)?;
            get::<Data<_>>(session, &format!("{}data/{within}", mount.path)).await?.data
        } else {
            get(session, self.path).await?
        };
        super::field(&fields, self.field)
    }
}

async fn get<T: serde::de::DeserializeOwned>(session: &Session, path: &str) -> Result<T, Problem> {
    let segments: Vec<_> =
        path.split('/').map(|part| utf8_percent_encode(part, RESERVED).to_string()).collect();
    let reply = session.get(&segments.join("/")).await?;
    match reply.status {
        StatusCode::OK => Ok(reply.json::<Data<T>>()?.data),
        StatusCode::NOT_FOUND => Err(Problem::NoSuchSecret),
        _ => {
            Err(reply
                .refusal("check that the mount exists, and that the token is valid and may read the path"))
        }
    }
}
