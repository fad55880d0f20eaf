//! `vault:MOUNT/PATH#FIELD`: the secrets engines of HashiCorp Vault and OpenBao.

mod api;
mod leases;
mod login;
mod read;
mod session;

use std::path::PathBuf;
use std::sync::Arc;

use http::StatusCode;
use tokio::sync::Mutex;

use self::session::Session;
use super::{Store, Stored};
use crate::BoxFuture;
use crate::client::Client;
use crate::error::Problem;

/// One login serves all of a cell's secrets.
pub(super) type SharedSession = Mutex<Option<Arc<Session>>>;

pub(super) struct Field<'a> {
    pub(super) client: &'a Client,
    pub(super) session: &'a SharedSession,
    pub(super) path: &'a str,
    pub(super) field: &'a str,
}

impl Store for Field<'_> {
    fn read(&self) -> BoxFuture<'_, Result<Stored, Problem>> {
        Box::pin(async {
            let session = self.session(None).await?;
            let (fields, lease) = match session.read(self.path).await {
                // Vault answers alike for a token that has run out and one that lacks the right.
                Err(Problem::Refused { status: StatusCode::FORBIDDEN, .. }) if session.has_ended().await => {
                    self.session(Some(&session)).await?.read(self.path).await?
                }
                Err(Problem::LeaseOver) if session.is_ending().await => {
                    self.session(Some(&session)).await?.read(self.path).await?
                }
                other => other?,
            };
            Ok(Stored { value: super::field(&fields, self.field)?, lease })
        })
    }

    fn private_paths(&self) -> Vec<PathBuf> {
        login::token_files()
    }

    fn private_variables(&self) -> Vec<String> {
        let names = |name| api::VARIABLE_PREFIXES.map(|prefix| format!("{prefix}{name}"));
        ["TOKEN", "ROLE_ID", "SECRET_ID"].into_iter().flat_map(names).collect()
    }
}

impl Field<'_> {
    /// Logs in if there is no session yet, or only the `ended` one.
    async fn session(&self, ended: Option<&Arc<Session>>) -> Result<Arc<Session>, Problem> {
        let mut shared = self.session.lock().await;
        if let Some(ended) = shared.take_if(|session| ended.is_some_and(|ended| Arc::ptr_eq(ended, session)))
        {
            ended.close().await;
        }
        match &*shared {
            Some(session) => Ok(Arc::clone(session)),
            None => Ok(Arc::clone(shared.insert(Arc::new(Session::open(self.client).await?)))),
        }
    }
}

/// A login that is under way is left to close itself when it is dropped.
pub(super) async fn close(shared: &SharedSession) {
    if let Some(session) = shared.try_lock().ok().and_then(|mut shared| shared.take()) {
        session.close().await;
    }
}
