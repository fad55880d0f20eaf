//! SSH keys, held here or in the owner's agent. Each signs two things only: a login, and a git object.

mod agent;
mod commit_key;
mod held;

use std::sync::Arc;
use std::time::Duration;

use cellgate_policy_lang::{Secret, SecretSource};
use russh::client::{Handle, Handler};
use russh::keys::agent::AgentIdentity;
use russh::keys::ssh_key::{LineEnding, Signature, SshSig};
use russh::keys::{HashAlg, PublicKey};
use russh::{SendError, Signer};
use secrecy::SecretString;

use self::agent::{Agent, AgentKey};
pub(crate) use self::commit_key::commit_key;
use self::held::HeldKey;
use crate::error::{Problem, SshProblem, VaultError};
use crate::store::Stores;

/// Keeps a signature from counting for anything but git.
const GIT_NAMESPACE: &str = "git";

pub(crate) enum SshKey {
    Held(Arc<HeldKey>),
    InAgent(AgentKey),
}

/// A key that is ready to sign.
enum OpenKey {
    Held(Arc<HeldKey>),
    InAgent(Agent),
}

/// The key that signs a cell's git objects, once it has been found to be there.
pub struct ObjectSigner {
    secret: Secret,
    key: OpenKey,
    public: PublicKey,
}

impl SshKey {
    /// From the first of `sources` that has one, with its lease. `remember` is given each text to be masked.
    pub(crate) async fn fetch(
        stores: &Stores,
        sources: &SecretSource,
        remember: impl Fn(&SecretString),
    ) -> Result<(Self, Option<Duration>), Problem> {
        let mut absence = Problem::NoneHoldsIt;
        for source in sources.alternatives() {
            let found = match source {
                SecretSource::SshAgent(fingerprint) => {
                    AgentKey::find(fingerprint.clone()).await.map(|key| (Self::InAgent(key), None))
                }
                _ => stores.open(source).read().await.and_then(|stored| {
                    let key = HeldKey::read(&stored.value, source, &remember)?;
                    Ok((Self::Held(Arc::new(key)), stored.lease))
                }),
            };
            match found {
                Err(problem) if problem.is_absence() => absence = problem,
                found => return found,
            }
        }
        Err(absence)
    }

    /// Offers each of its identities in turn. False if the server takes none.
    pub(crate) async fn log_in<H: Handler>(
        &self,
        session: &mut Handle<H>,
        user: &str,
    ) -> Result<bool, Problem> {
        let (mut key, identities) = match self {
            Self::Held(key) => (OpenKey::Held(Arc::clone(key)), key.identities()),
            Self::InAgent(key) => {
                let (agent, identities) = key.open(session.agent_session_binding()).await?;
                (OpenKey::InAgent(agent), identities)
            }
        };
        for identity in identities {
            let mut hash = None;
            if identity.public_key().algorithm().is_rsa() {
                // Never SHA-1, even for a server that lists nothing better.
                let best = session.best_supported_rsa_hash().await.ok().flatten().flatten();
                hash = best.or(Some(HashAlg::Sha256));
            }
            let answer = match identity {
                AgentIdentity::PublicKey { key: public, .. } => {
                    session.authenticate_publickey_with(user, public, hash, &mut key).await
                }
                AgentIdentity::Certificate { certificate, .. } => {
                    session.authenticate_certificate_with(user, certificate, hash, &mut key).await
                }
            };
            match answer {
                Ok(answer) if answer.success() => return Ok(true),
                Ok(_) | Err(SshProblem::Disconnected) => {}
                Err(problem) => return Err(problem.into()),
            }
        }
        Ok(false)
    }

    pub(crate) async fn for_objects(&self, secret: &Secret) -> Result<ObjectSigner, Problem> {
        let (key, identities) = match self {
            Self::Held(key) => (OpenKey::Held(Arc::clone(key)), key.identities()),
            Self::InAgent(key) => key.open(None).await.map(|(agent, all)| (OpenKey::InAgent(agent), all))?,
        };
        let public = identities.first().ok_or(SshProblem::EmptyAgent)?.public_key().into_owned();
        Ok(ObjectSigner { secret: secret.clone(), key, public })
    }
}

impl ObjectSigner {
    /// The name of its secret.
    pub fn secret(&self) -> &str {
        self.secret.name()
    }

    /// As `ssh-keygen -l` prints it.
    pub fn fingerprint(&self) -> String {
        self.public.fingerprint(HashAlg::Sha256).to_string()
    }

    /// The armoured signature, as `ssh-keygen -Y sign -n git` would give it.
    pub async fn sign(mut self, object: &[u8]) -> Result<String, VaultError> {
        let signed = self.signature(object).await;
        signed.map_err(|problem| VaultError::new(&self.secret, problem.into()))
    }

    async fn signature(&mut self, object: &[u8]) -> Result<String, SshProblem> {
        let hash = self.public.algorithm().is_rsa().then_some(HashAlg::Sha512);
        let signed = SshSig::signed_data(GIT_NAMESPACE, HashAlg::Sha512, object)?;
        let length = signed.len();
        let answer = self.key.auth_sign(&self.public.clone().into(), hash, signed).await?;
        let signature = Signature::try_from(answer.get(length + size_of::<u32>()..).unwrap_or_default())?;
        let signature =
            SshSig::new(self.public.key_data().clone(), GIT_NAMESPACE, HashAlg::Sha512, signature)?;
        Ok(signature.to_pem(LineEnding::LF)?)
    }
}

impl Signer for OpenKey {
    type Error = SshProblem;

    /// Gives `message`, and then the signature with its length.
    async fn auth_sign(
        &mut self,
        identity: &AgentIdentity,
        hash: Option<HashAlg>,
        message: Vec<u8>,
    ) -> Result<Vec<u8>, SshProblem> {
        match self {
            Self::Held(key) => key.append_signature(hash, message),
            Self::InAgent(agent) => agent.append_signature(identity, hash, message).await,
        }
    }
}

impl From<SendError> for SshProblem {
    fn from(_: SendError) -> Self {
        Self::Disconnected
    }
}
