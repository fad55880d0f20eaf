//! Which key `[cell] sign_commits` means.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cellgate_policy_lang::{CommitKey, Policy, Secret, SecretSource};
use russh::keys::{HashAlg, PublicKey};
use secrecy::ExposeSecret;

use crate::error::{Problem, SshProblem, VaultError};
use crate::store::Stores;

/// A secret of `policy`, or one that stands for a key of the owner's. `None` if the cell may not sign.
pub(crate) async fn commit_key(policy: &Policy, stores: &Stores) -> Result<Option<Arc<Secret>>, VaultError> {
    let blame = |problem| VaultError::of_setting("[cell] sign_commits", problem);
    match policy.cell().sign_commits() {
        None => Ok(None),
        Some(CommitKey::Secret(name)) => Ok(policy.secrets().iter().find(|it| it.name() == name).cloned()),
        Some(CommitKey::Owners) => {
            let declared: Vec<_> =
                policy.secrets().iter().filter(|secret| policy.is_ssh_key(secret)).collect();
            let source = match (named_by_git(stores).await.map_err(blame)?, declared.as_slice()) {
                (Some(source), _) => source,
                (None, &[only]) => return Ok(Some(Arc::clone(only))),
                (None, []) if crate::store::agent::socket().is_some() => SecretSource::SshAgent(None),
                (None, _) => return Err(blame(SshProblem::NoCommitKey.into())),
            };
            Ok(Some(Arc::new(Secret::for_commits(source))))
        }
    }
}

/// `user.signingkey`, if it is an SSH key. A repository's own settings do not count, since a cell can change them.
async fn named_by_git(stores: &Stores) -> Result<Option<SecretSource>, Problem> {
    let arguments = ["config", "--null", "--show-scope", "--get-all", "user.signingkey"].map(String::from);
    let listing = match stores.run_here("git".as_ref(), &arguments).await {
        Err(Problem::CommandFailed(status)) if status.code() == Some(1) => return Ok(None),
        Err(Problem::CommandNotFound) => return Ok(None),
        listing => {
            listing.map_err(|it| Problem::Companion { origin: "git config".into(), problem: it.into() })?
        }
    };
    #[expect(clippy::disallowed_methods, reason = "this names a key, and is not one")]
    let fields: Vec<_> = listing.expose_secret().split('\0').collect();
    let mut owners = fields.chunks_exact(2).filter(|entry| matches!(entry, ["system" | "global", _]));
    Ok(owners.next_back().and_then(|entry| source_of(entry.last()?)))
}

/// As ssh-keygen does, this asks the agent before it reads a private key. `None` for a key of GnuPG's.
fn source_of(setting: &str) -> Option<SecretSource> {
    let in_agent = |public: &str| {
        let fingerprint = PublicKey::from_openssh(public.trim()).ok()?.fingerprint(HashAlg::Sha256);
        Some(SecretSource::SshAgent(Some(fingerprint.to_string())))
    };
    if let Some(source) = in_agent(setting.trim_start_matches("key::")) {
        return Some(source);
    }
    let private = setting.strip_suffix(".pub").unwrap_or(setting);
    let private: PathBuf = match private.strip_prefix("~/") {
        Some(rest) => std::env::home_dir()?.join(rest),
        None => Some(Path::new(private)).filter(|path| path.is_absolute())?.into(),
    };
    let public = std::fs::read_to_string(private.with_added_extension("pub")).unwrap_or_default();
    let has_file = private.exists();
    Some(match in_agent(&public) {
        Some(agent) if has_file => SecretSource::FirstOf(vec![agent, SecretSource::File(private)]),
        Some(agent) => agent,
        None => SecretSource::File(private),
    })
}
