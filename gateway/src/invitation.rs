//! Invitations, with which machines enrol themselves. Only their hashes are kept.

use std::num::NonZeroU32;
use std::path::Path;

use cellgate_policy_lang::Policy;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::attachment::Expiry;
use crate::error::GatewayError;
use crate::history::History;
use crate::labels::Labels;
use crate::oidc::OidcTrust;
use crate::policy_source::{LastGood, PolicySource, fingerprint, load_roots};
use crate::process::random;
use crate::token::{has_hash, hash};

const PREFIX: &str = "cgi_";
const ID_BYTES: usize = 6;
const DEFAULT_LIFETIME: &str = "1h";

/// What the owner asks for in making an invitation.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct InvitationRequest {
    /// That of each machine that it enrols.
    pub policy: PolicySource,
    /// Each such machine has them.
    pub labels: Labels,
    /// How many machines. By default one, or any number for an issuer.
    pub uses: Option<NonZeroU32>,
    /// By default in an hour, or never for an issuer.
    pub expires: Option<Expiry>,
    /// Its machines are forgotten when they leave. An issuer's always are.
    pub is_ephemeral: bool,
    /// Whose tokens to take, in place of one that cellgate makes.
    pub oidc: Option<OidcTrust>,
    /// The fingerprint that an earlier refusal of the policy gave.
    pub accepted: Option<String>,
}

/// What is known of an invitation, short of its hash.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Invitation {
    /// It is no secret.
    pub id: String,
    /// Its policy file and presets.
    pub policy: String,
    /// Each of its machines has them.
    pub labels: Labels,
    /// `None` for any number.
    pub uses_left: Option<u32>,
    /// RFC 3339.
    pub created: String,
    /// RFC 3339.
    pub expires: Option<String>,
    /// Its machines are forgotten when they leave.
    pub ephemeral: bool,
    /// Whose tokens stand in for it.
    pub oidc: Option<OidcTrust>,
}

/// An invitation that has just been made.
#[derive(Deserialize, Serialize)]
#[non_exhaustive]
pub struct Invited {
    /// What a machine must show. It cannot be had again. An issuer's has none.
    pub invitation: Option<String>,
    /// The rest.
    #[serde(flatten)]
    pub about: Invitation,
}

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct StoredInvitation {
    pub(crate) about: Invitation,
    sha256: Option<String>,
    pub(crate) expires: Option<Expiry>,
    pub(crate) policy: FixedPolicy,
    /// The values of its `supplied` secrets, encrypted.
    pub(crate) supplied: Option<String>,
}

/// A policy as the owner gave it, for machines that are opened later, or elsewhere.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct FixedPolicy {
    pub(crate) source: PolicySource,
    pub(crate) fingerprint: String,
    pub(crate) texts: Option<LastGood>,
}

impl FixedPolicy {
    /// It refuses a policy that a cell may have widened. It blocks.
    pub(crate) fn read(
        state: &Path,
        source: PolicySource,
        accepted: Option<&str>,
    ) -> Result<(Self, Policy), GatewayError> {
        let policy = source.load()?;
        let roots = load_roots(&policy)?;
        if !source.is_tenants() {
            History::of(state).admit(&source, &policy, &roots, accepted)?;
        }
        let (fingerprint, texts) = (fingerprint(&policy, ""), LastGood::of(&source, &policy, &roots));
        Ok((Self { source, fingerprint, texts }, policy))
    }
}

impl StoredInvitation {
    /// Also gives the text that a machine must show. That has 256 random bits, so a fast hash is enough.
    pub(crate) fn new(
        wanted: InvitationRequest,
        policy: FixedPolicy,
    ) -> Result<(Self, Option<String>), GatewayError> {
        let InvitationRequest { labels, uses, mut expires, is_ephemeral, oidc, .. } = wanted;
        let (id, mut uses_left, mut text) = (hex::encode(random::<ID_BYTES>()?), uses.map(u32::from), None);
        match &oidc {
            Some(trust) => trust.check()?,
            None => {
                text = Some(format!("{PREFIX}{id}_{}", hex::encode(random::<32>()?)));
                uses_left.get_or_insert(1);
                expires.get_or_insert(Expiry::after(DEFAULT_LIFETIME)?);
            }
        }
        let about = Invitation {
            id,
            policy: policy.source.to_string(),
            labels,
            uses_left,
            created: format!("{:.0}", Timestamp::now()),
            expires: expires.map(|expiry| expiry.to_string()),
            ephemeral: is_ephemeral || oidc.is_some(),
            oidc,
        };
        Ok((Self { about, sha256: text.as_deref().map(hash), expires, policy, supplied: None }, text))
    }

    /// Under which id to look for it.
    pub(crate) fn id_in(text: &str) -> Option<&str> {
        Some(text.strip_prefix(PREFIX)?.split_once('_')?.0)
    }

    /// Nothing else may become a file's name.
    pub(crate) fn is_id(text: &str) -> bool {
        text.len() == 2 * ID_BYTES && text.bytes().all(|byte| byte.is_ascii_hexdigit())
    }

    pub(crate) fn is(&self, text: &str) -> bool {
        self.sha256.as_ref().is_some_and(|sha256| has_hash(text, sha256))
    }

    pub(crate) fn is_usable(&self) -> bool {
        self.about.uses_left != Some(0) && !self.expires.is_some_and(Expiry::has_come)
    }

    pub(crate) fn issuer(&self) -> Option<&str> {
        Some(&self.about.oidc.as_ref()?.issuer)
    }

    /// What its supplied secrets are sealed for. No cell has such a name.
    pub(crate) fn sealed_for(&self) -> String {
        format!("invitation {}", self.about.id)
    }
}
