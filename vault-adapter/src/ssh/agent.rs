//! The owner's SSH agent. No cell reaches it, and it is asked only for its keys and to sign.

use std::io::ErrorKind::{ConnectionRefused, NotFound};
use std::path::PathBuf;
use std::time::Duration;

use russh::keys::agent::client::AgentClient;
use russh::keys::agent::{AgentIdentity, AgentSessionBinding};
use russh::keys::{self, HashAlg};
use tokio::net::UnixStream;
use tokio::time::timeout;

use crate::error::{Problem, SshProblem};
use crate::store::agent::{VARIABLE, socket};

/// Long enough for the owner to confirm, or to touch a hardware key.
const TIME_LIMIT: Duration = Duration::from_secs(25);

/// One of the agent's keys, or all of them.
pub(crate) struct AgentKey {
    socket: PathBuf,
    fingerprint: Option<String>,
}

pub(super) struct Agent(AgentClient<UnixStream>);

impl AgentKey {
    /// Fails unless the agent holds it now.
    pub(super) async fn find(fingerprint: Option<String>) -> Result<Self, Problem> {
        let key = Self { socket: socket().ok_or_else(|| Problem::Unset(VARIABLE.into()))?, fingerprint };
        key.open(None).await?;
        Ok(key)
    }

    /// With the identities that it stands for, never none. A key that `ssh-add -h` has confined to some hosts
    /// signs only on a connection that is bound to a `session` with one of them.
    pub(super) async fn open(
        &self,
        session: Option<&AgentSessionBinding>,
    ) -> Result<(Agent, Vec<AgentIdentity>), SshProblem> {
        let listing = async {
            let mut agent = AgentClient::connect_uds(&self.socket).await?;
            if let Some(session) = session {
                // Other agents lack the extension. A key that needs it then refuses to sign.
                agent.bind_session(session, false).await.ok();
            }
            agent.request_identities().await.map(|identities| (Agent(agent), identities))
        };
        let listed = timeout(TIME_LIMIT, listing).await.map_err(|_| SshProblem::AgentSilent)?;
        let (agent, mut identities) = listed.map_err(|cause| match cause {
            keys::Error::IO(cause) if matches!(cause.kind(), NotFound | ConnectionRefused) => {
                SshProblem::NoAgent
            }
            cause => SshProblem::AgentUnreachable(cause.to_string()),
        })?;
        if let Some(wanted) = &self.fingerprint {
            identities.retain(|it| it.public_key().fingerprint(HashAlg::Sha256).to_string() == *wanted);
        }
        match (identities.is_empty(), &self.fingerprint) {
            (true, Some(_)) => Err(SshProblem::NotInAgent),
            (true, None) => Err(SshProblem::EmptyAgent),
            (false, _) => Ok((agent, identities)),
        }
    }
}

impl Agent {
    pub(super) async fn append_signature(
        &mut self,
        identity: &AgentIdentity,
        hash: Option<HashAlg>,
        message: Vec<u8>,
    ) -> Result<Vec<u8>, SshProblem> {
        let signed = timeout(TIME_LIMIT, self.0.sign_request(identity, hash, message)).await;
        signed.map_err(|_| SshProblem::AgentSilent)?.map_err(|_| SshProblem::AgentRefused)
    }
}
