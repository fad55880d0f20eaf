//! A cell's dealings with Vault, from the login until all that was taken out is given back.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::StatusCode;
use serde_json::json;
use tokio::runtime::{Builder, Handle, RuntimeFlavor};
use tokio_util::task::AbortOnDropHandle;

use super::api::Api;
use super::leases::{self, Leases};
use super::login::{self, Login};
use super::read::Fields;
use crate::client::Client;
use crate::error::Problem;

/// How long the end of a cell waits for Vault. What is not given back by then runs out by itself.
const CLOSING_TIME: Duration = Duration::from_secs(3);

pub(in crate::store) struct Session {
    api: Api,
    owns_token: bool,
    leases: Leases,
    is_closed: AtomicBool,
    _renewal: Option<AbortOnDropHandle<()>>,
}

impl Session {
    pub(super) async fn open(client: &Client) -> Result<Self, Problem> {
        let mut api = Api::from_environment(client)?;
        let login = login::log_in(&api).await?;
        let owns_token = matches!(login, Login::Own(_));
        if let Login::Own(token) | Login::Borrowed(token) = login {
            api.token = Some(token);
        }
        let renewal = api.token.is_some().then(|| tokio::spawn(login::keep_alive(api.clone())));
        let (leases, is_closed) = Default::default();
        Ok(Self { api, owns_token, leases, is_closed, _renewal: renewal.map(AbortOnDropHandle::new) })
    }

    /// The fields at `path`, and how much longer they are good.
    pub(super) async fn read(&self, path: &str) -> Result<(Fields, Option<Duration>), Problem> {
        match self.leases.read(&self.api, path).await {
            Err(Problem::Refused { status: StatusCode::FORBIDDEN | StatusCode::BAD_REQUEST, .. })
                if self.api.token.is_none() && self.has_ended().await =>
            {
                Err(Problem::NoVaultLogin)
            }
            other => other,
        }
    }

    /// Whether Vault does not know its token.
    pub(super) async fn has_ended(&self) -> bool {
        let reply = self.api.call("auth/token/lookup-self", None).await;
        reply.is_ok_and(|reply| matches!(reply.status, StatusCode::FORBIDDEN | StatusCode::BAD_REQUEST))
    }

    /// Whether its token is in its last moments, and would take a new lease with it.
    pub(super) async fn is_ending(&self) -> bool {
        login::time_left(&self.api).await.is_some_and(|left| left <= Duration::from_secs(1))
    }

    pub(super) async fn close(&self) {
        let giving_back = async {
            // Vault revokes a token's leases with it.
            if self.owns_token {
                let revoked = self.api.call("auth/token/revoke-self", Some(json!({}))).await;
                if revoked.is_ok_and(|reply| reply.status.is_success()) {
                    return;
                }
            }
            for id in self.leases.outstanding() {
                leases::give_back(&self.api, &id).await;
            }
        };
        drop(tokio::time::timeout(CLOSING_TIME, giving_back).await);
        self.is_closed.store(true, Relaxed);
    }
}

/// For a cell that failed to start, and a policy that was replaced. The runtime may be on its way out,
/// so this has one of its own.
impl Drop for Session {
    fn drop(&mut self) {
        if self.is_closed.load(Relaxed) || (!self.owns_token && self.leases.outstanding().is_empty()) {
            return;
        }
        let close = || {
            let runtime = Builder::new_current_thread().enable_all().build().ok()?;
            runtime.block_on(self.close());
            runtime.shutdown_background();
            Some(())
        };
        let wait =
            || std::thread::scope(|scope| drop(std::thread::Builder::new().spawn_scoped(scope, close)));
        match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
            Ok(RuntimeFlavor::MultiThread) => tokio::task::block_in_place(wait),
            _ => wait(),
        }
    }
}
