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
#[error("secret `{secret}` ({origin}): {problem}")]
pub struct VaultError {
    secret: Arc<str>,
    origin: Arc<str>,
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

impl VaultError {
    pub(crate) fn new(secret: &Secret, problem: Problem) -> Self {
        Self {
            secret: secret.name().into(),
            origin: secret.source().to_string().into(),
            problem: Arc::new(problem),
        }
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
            | Self::NoSuchSecret
            | Self::NoSuchField
            | Self::NoSuchVariable
            | Self::NoSuchDataPath
            | Self::NoneHoldsIt
            | Self::FieldWithinReach
            | Self::Flawed(Flaw::Empty) => true,
            Self::Unreadable(cause) => cause.kind() == io::ErrorKind::NotFound,
            _ => false,
        }
    }
}
