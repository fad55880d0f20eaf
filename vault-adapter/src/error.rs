//! What can go wrong. No message holds a secret's value, or text that a store or an issuer sent.

use std::io;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Arc;

use cellgate_policy_lang::Secret;
use http::StatusCode;

use crate::certificate::Unusable;
use crate::{BoxError, Flaw, StoreError};

/// A secret could not be obtained or used. The message is for the owner, not for the cell.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{subject}: {problem}")]
pub struct VaultError {
    secret: Arc<str>,
    /// The secret and its source, or else the setting that is at fault.
    subject: Arc<str>,
    problem: Arc<Problem>,
}

/// A request brought a credential of its own to a host where the policy supplies one.
#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "The request has a credential of its own in {place}; send the placeholder or nothing there, \
     or have the owner set `foreign = \"replace\"` or `\"pass\"` on secret `{secret}`."
)]
pub struct ForeignCredential {
    pub(crate) place: String,
    pub(crate) secret: String,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Problem {
    // The source holds nothing.
    #[error("${0} is not set; export it where cellgate starts")]
    Unset(String),
    #[error(
        "no value was supplied; put `{0}` in the API's `secrets`, or add `--secret {0}=FILE` to `attach`"
    )]
    NotSupplied(String),
    #[error("it is not in the store; run `cellgate secret set {0}`")]
    NotStored(String),
    #[error("the store has no such secret; check its name")]
    NoSuchSecret,
    #[error("the secret has no such field; check what follows `#`")]
    NoSuchField,
    #[error("the file sets no such variable; check what follows `#`")]
    NoSuchVariable,
    #[error("the store has no such secret; leave `data/` out of the path, as for `vault kv get`")]
    NoSuchDataPath,
    #[error("none of these holds a value; set one of them")]
    NoneHoldsIt,
    #[error("the cell can write the file, so it is not read; move it out of the cell's reach")]
    FieldWithinReach,

    // The source cannot be read.
    #[error("the file cannot be read: {0}; correct the path, or let cellgate's user read it")]
    Unreadable(io::Error),
    #[error(
        "the file does not exist; create it or correct the path. It cannot be optional where the cell can write"
    )]
    MissingWithinReach,
    #[error(transparent)]
    Embedded(#[from] StoreError),
    #[error(
        "the program is not on PATH outside the cell's writable directories; install it, or give its path"
    )]
    CommandNotFound,
    #[error("the cell could change {}, and so run code outside; move it out of the cell's reach", .0.display())]
    CommandWritable(PathBuf),
    #[error("the program cannot be run: {0}; check its path and that it is executable")]
    CommandUnstartable(io::Error),
    #[error("the command failed ({0}); run it from / yourself to see why")]
    CommandFailed(ExitStatus),
    #[error("the command did not finish within 30 seconds; sign in to its tool first")]
    CommandTimedOut,
    #[error("the store needs ${0}; export it where cellgate starts")]
    Unconfigured(&'static str),
    #[error("${0} is not a whole number; correct or unset it")]
    NotACount(&'static str),
    #[error(
        "no way to log in; set VAULT_TOKEN, VAULT_ROLE_ID or VAULT_KUBERNETES_ROLE, run `vault login`, \
         or name a Vault Proxy that adds its own token"
    )]
    NoVaultLogin,
    #[error("VAULT_CACERT names {path}, which is unusable: {cause}; name a PEM file of certificates")]
    BadVaultRoots { path: String, cause: BoxError },
    #[error("{origin}: {problem}")]
    Companion { origin: String, problem: Box<Problem> },
    #[error("the fetch was interrupted; try again")]
    Interrupted,

    // A store or an issuer on the network fails.
    #[error("the server's address is unusable; write an http or https URL with no user or password")]
    BadUrl,
    #[error(
        "{server} cannot be reached: {cause}; check the address, and `[upstream]` for a proxy or private CA"
    )]
    Unreachable { server: String, cause: String },
    #[error("{server} answered {status}: {advice}")]
    Refused { server: String, status: StatusCode, advice: &'static str },
    #[error("{server} sent something other than the expected JSON; check the address")]
    UnexpectedReply { server: String },
    #[error("the token endpoint sent no access token; check its URL")]
    NoAccessToken,
    #[error(
        "the token endpoint sent a `{0}` token, which cannot be sent as it is; have it issue Bearer tokens"
    )]
    NotBearer(&'static str),
    #[error("the new refresh token is only in memory, and will be lost at exit: {0}")]
    RefreshTokenUnsaved(Box<Problem>),
    #[error("the sign-in has expired, and was not renewed: {0}. Start its program once outside cellgate")]
    NotRenewed(Box<Problem>),
    #[error("its file cannot be rewritten: {0}")]
    SignInUnwritable(io::Error),
    #[error("another program has been renewing it for too long")]
    SignInBusy,
    #[error("there is no new token")]
    StillExpired,

    // The value is unusable.
    #[error("the file is larger than 1 MiB; check that it is a dotenv file")]
    DotenvTooLarge,
    #[error("the value has a `$`, which some dotenv readers expand and others keep; put it in single quotes")]
    DotenvExpansion,
    #[error("the value has a space, a stray backslash or an open quote; put it in single quotes")]
    DotenvSyntax,
    #[error(transparent)]
    Flawed(#[from] Flaw),
    #[error("the value has a colon, which would end Basic's user name; give the key alone")]
    ColonInUser,
    #[error("its lease ran out before it could be used; lengthen the lease, and that of the Vault token")]
    LeaseOver,
    #[error("the value is larger than 64 KiB; check that the source holds only the credential")]
    TooLarge,
    #[error(
        "the value has a line break or another control character, so no request can carry it; remove that"
    )]
    ControlCharacter,
    #[error("the value is the same as the placeholder, which the cell sees; make the two differ")]
    IsPlaceholder,
    #[error("the value is not an RSA private key in PEM; supply the key file as it was downloaded")]
    NotRsaKey,
    #[error("the value is not a service account key with an https `token_uri`; supply the JSON key file")]
    NotServiceAccount,
    #[error(
        "the value is not JSON with AccessKeyId and SecretAccessKey; supply that, or set `sigv4.access_key_id`"
    )]
    NotAwsKeys,
    #[error(transparent)]
    NotCertificate(#[from] Unusable),
    #[error(transparent)]
    Ssh(#[from] SshProblem),
    #[error("the URL has no password; add one, or allow the database with a rule that has no secret")]
    UrlWithoutPassword,
    #[error("the URL can be read in several ways; percent-encode each / ? # @ and % in its password")]
    UnescapedUrl,
    #[error("its value cannot be used in this way; declare another secret for this rule")]
    WrongKind,

    // The request cannot take it.
    #[error("the request's URL cannot hold the value; shorten it")]
    UrlTooLong,
    #[error("the request names no region and service to sign for; set `sigv4.region` and `sigv4.service`")]
    NoScope,
    #[error(
        "the request's x-amz-content-sha256 is of a kind that cannot be signed again; use a plain upload"
    )]
    UnknownPayload,
    #[error("the request's body cannot be signed: {0}; outside S3 it must arrive whole, in at most 32 MiB")]
    UnsignableBody(BoxError),
    #[error(
        "the request is signed for a session that is not known here any more; have the client start a new one"
    )]
    UnknownSession,
    #[error("the answer holds session keys in a form that cannot be read, so it was withheld")]
    UnreadableSession,
    #[error("the terms come from another policy than this vault's")]
    OtherPolicy,
    #[error(transparent)]
    Foreign(ForeignCredential),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum SshProblem {
    #[error(
        "the value is not an SSH private key, or not all of one; supply the whole file, such as ~/.ssh/id_ed25519"
    )]
    NotAKey,
    #[error("the value is the public half of a key; supply the private one, in the file without `.pub`")]
    PublicHalf,
    #[error("the key is in PuTTY's format; convert it: puttygen FILE -O private-openssh -o NEW")]
    Putty,
    #[error("the key has a passphrase; load it with `ssh-add`, and write from = \"{0}\"")]
    Passphrase(String),
    #[error("only an agent can use a key of this type; load it with `ssh-add`, and write from = \"{0}\"")]
    KeyType(String),
    #[error("an RSA key must have 2048 to 8192 bits; make a new key with `ssh-keygen -t ed25519`")]
    RsaSize,
    #[error(
        "no agent is running at $SSH_AUTH_SOCK; start one, or export the variable anew where cellgate starts"
    )]
    NoAgent,
    #[error("the agent at $SSH_AUTH_SOCK does not list its keys: {0}; check that `ssh-add -l` works")]
    AgentUnreachable(String),
    #[error("the agent holds no key; run `ssh-add`")]
    EmptyAgent,
    #[error("the agent holds no key with that fingerprint; run `ssh-add` for it, or see `ssh-add -l`")]
    NotInAgent,
    #[error("the agent did not answer in 25 seconds; it may have been waiting for you to confirm")]
    AgentSilent,
    #[error("the agent refused to sign; it may be locked, or keep this key for other hosts")]
    AgentRefused,
    #[error(
        "nothing says which key to sign with; set git's global `user.signingkey` to an SSH key, \
         or write the name of a secret in place of `true`"
    )]
    NoCommitKey,
    #[error("the server closed the connection")]
    Disconnected,
    #[error("the key cannot sign: {0}")]
    Signing(#[from] russh::keys::ssh_key::Error),
}

impl VaultError {
    pub(crate) fn new(secret: &Secret, problem: Problem) -> Self {
        Self {
            secret: secret.name().into(),
            subject: format!("secret `{}` ({})", secret.name(), secret.source()).into(),
            problem: Arc::new(problem),
        }
    }

    pub(crate) fn of_setting(setting: &str, problem: Problem) -> Self {
        Self { secret: setting.into(), subject: format!("`{setting}`").into(), problem: Arc::new(problem) }
    }

    /// The name of the secret in the policy.
    pub fn secret(&self) -> &str {
        &self.secret
    }

    pub(crate) fn is_lapsed_sign_in(&self) -> bool {
        matches!(*self.problem, Problem::NotRenewed(_))
    }

    pub(crate) fn is_absence(&self) -> bool {
        self.problem.is_absence()
    }
}

impl Problem {
    /// The source was consulted and holds nothing, as opposed to failing.
    pub(crate) fn is_absence(&self) -> bool {
        match self {
            Self::Unset(_)
            | Self::NotStored(_)
            | Self::NotSupplied(_)
            | Self::NoSuchSecret
            | Self::NoSuchField
            | Self::NoSuchVariable
            | Self::NoSuchDataPath
            | Self::NoneHoldsIt
            | Self::FieldWithinReach
            | Self::Ssh(SshProblem::EmptyAgent | SshProblem::NotInAgent | SshProblem::NoAgent)
            | Self::Flawed(Flaw::Empty) => true,
            Self::Unreadable(cause) => cause.kind() == io::ErrorKind::NotFound,
            _ => false,
        }
    }
}
