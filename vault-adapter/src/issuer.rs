//! Turns what a store holds into a credential that a request can carry.

#![expect(clippy::disallowed_methods, reason = "values are checked and parsed here")]

use std::sync::Arc;
use std::time::Duration;

use cellgate_policy_lang::{
    AwsSigning, Inject, OAuth2, OAuth2Grant, Secret, SecretKind, SecretSource, SignIn,
};
use rustls::sign::CertifiedKey;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use tokio::time::Instant;

use crate::error::Problem;
use crate::expiry::time_until;
use crate::login::url::{self, DatabaseUrl};
use crate::mint::refresh::RefreshTokens;
use crate::mint::sign_in::SignInFile;
use crate::mint::{self, Minted};
use crate::scrub::KnownValues;
use crate::sigv4::{AwsKeys, TokenHeader};
use crate::ssh::SshKey;
use crate::store::{Stored, Stores};
use crate::{Flaw, certificate};

const DEFAULT_TTL: Duration = Duration::from_secs(300);
/// Its program may renew it at any time, and its issuer then revoke the old token.
const SIGN_IN_TTL: Duration = Duration::from_secs(2);

/// A credential that expires is renewed this long before, or halfway if that is later.
const RENEWAL_MARGIN: Duration = Duration::from_secs(60);

/// For what has expired on arrival by this machine's clock, which may be wrong. Its issuer gets a pause.
const MIN_LIFE: Duration = Duration::from_millis(500);
/// Whatever an issuer claims, so that it cannot overflow a clock.
const MAX_LIFE: Duration = Duration::from_secs(24 * 3600);

pub(crate) struct Issuer {
    secret: Arc<Secret>,
    stores: Arc<Stores>,
    ledger: Arc<KnownValues>,
    refresh_tokens: RefreshTokens,
}

/// The scrubbers know every value in one of these before it is made.
pub(crate) enum Credential {
    Token(SecretString),
    Aws(AwsKeys),
    /// Its key is never sent, so no origin can echo it.
    Certificate(Arc<CertifiedKey>),
    Ssh(SshKey),
}

/// What `aws configure export-credentials` and any other credential process print.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ProcessCredentials {
    access_key_id: SecretString,
    secret_access_key: SecretString,
    session_token: Option<SecretString>,
    expiration: Option<String>,
}

impl Issuer {
    pub(crate) fn new(secret: Arc<Secret>, stores: Arc<Stores>, ledger: Arc<KnownValues>) -> Self {
        Self { secret, stores, ledger, refresh_tokens: RefreshTokens::default() }
    }

    pub(crate) fn secret(&self) -> &Secret {
        &self.secret
    }

    pub(crate) fn stores(&self) -> &Stores {
        &self.stores
    }

    /// A fresh credential, and how long it may be used.
    pub(crate) async fn issue(&self) -> Result<(Credential, Duration), Problem> {
        if let SecretKind::SignIn(settings) = self.secret.kind() {
            return self.sign_in(settings).await;
        }
        if self.ledger.policy().is_ssh_key(&self.secret) {
            let (asked, remember) =
                (Instant::now(), |text: &SecretString| self.ledger.remember(&self.secret, text));
            let (key, lease) = SshKey::fetch(&self.stores, self.secret.source(), remember).await?;
            return Ok((Credential::Ssh(key), self.lifetime(None, lease, asked)));
        }
        let Stored { value: root, lease } = self.read(self.secret.source()).await?;
        let (client, asked) = (&self.stores.client, Instant::now());
        let Minted { token, valid_for } = match self.secret.kind() {
            SecretKind::Token | SecretKind::SignIn(_) => {
                return Ok((self.token(root)?, self.lifetime(None, lease, asked)));
            }
            SecretKind::Aws(signing) => return self.aws_keys(signing, root, lease).await,
            SecretKind::OAuth2(settings) => self.oauth2(settings, root).await?,
            SecretKind::GitHubApp(app) => mint::github::mint(client, app, &root).await?,
            SecretKind::Google(account) => mint::google::mint(client, account, &root).await?,
        };
        Ok((self.token(token)?, self.lifetime(valid_for, None, asked)))
    }

    /// Only a token in a file is renewed. Any other source holds one that lasts.
    async fn sign_in(&self, settings: &SignIn) -> Result<(Credential, Duration), Problem> {
        let remember = |token: &SecretString| self.ledger.remember(&self.secret, token);
        let mut absence = Problem::NoneHoldsIt;
        for source in self.secret.source().alternatives() {
            let found = if let SecretSource::Field { path, pointer } = source {
                let (stores, token) = (&*self.stores, self.stores.field(path, pointer));
                SignInFile { stores, token, settings }.access_token(remember).await
            } else {
                self.read(source).await.map(|stored| Minted { token: stored.value, valid_for: stored.lease })
            };
            match found {
                Ok(Minted { token, valid_for }) => {
                    let lifetime = self.lifetime(valid_for, None, Instant::now()).min(SIGN_IN_TTL);
                    return Ok((self.token(token)?, lifetime));
                }
                Err(problem) if problem.is_absence() => absence = problem,
                Err(problem) => return Err(problem),
            }
        }
        Err(absence)
    }

    fn token(&self, value: SecretString) -> Result<Credential, Problem> {
        if self.secret.inject() == Some(&Inject::BasicUser) && value.expose_secret().contains(':') {
            return Err(Problem::ColonInUser);
        }
        if self.injections().any(|inject| *inject == Inject::ClientCertificate) {
            return Ok(Credential::Certificate(certificate::read(value.expose_secret())?));
        }
        if self.injections().any(|inject| inject.login().is_some())
            && let Some(url) = url::read(value.expose_secret(), self.secret.placeholder())
        {
            let DatabaseUrl { password, stand_in } = url?;
            let password = self.admit(password)?;
            self.ledger.remember_url(&self.secret, &value, &password, stand_in);
            return Ok(Credential::Token(password));
        }
        self.admit(value).map(Credential::Token)
    }

    fn injections(&self) -> impl Iterator<Item = &Inject> {
        self.ledger.policy().injections_of(&self.secret)
    }

    async fn aws_keys(
        &self,
        signing: &AwsSigning,
        root: SecretString,
        mut lease: Option<Duration>,
    ) -> Result<(Credential, Duration), Problem> {
        let asked = Instant::now();
        let mut under_lease = |stored: Stored| {
            lease = lease.into_iter().chain(stored.lease).min();
            stored.value
        };
        let given = match &signing.access_key_id {
            None => serde_json::from_str(root.expose_secret()).map_err(|_| Problem::NotAwsKeys)?,
            Some(key_id) => ProcessCredentials {
                access_key_id: under_lease(self.read_companion(key_id).await?),
                secret_access_key: root,
                session_token: self.session_token(signing).await?.map(under_lease),
                expiration: None,
            },
        };
        let session_token = given.session_token.filter(|token| !token.expose_secret().is_empty());
        let session_token = session_token.map(|token| self.admit(token)).transpose()?;
        let keys = AwsKeys {
            access_key_id: given.access_key_id,
            secret_access_key: self.admit(given.secret_access_key)?,
            session_token: session_token.map(|token| (TokenHeader::Security, token)),
        };
        let valid_for = given.expiration.as_deref().and_then(time_until);
        Ok((Credential::Aws(keys), self.lifetime(valid_for, lease, asked)))
    }

    /// One policy serves both long-term keys, which have none, and temporary ones.
    async fn session_token(&self, signing: &AwsSigning) -> Result<Option<Stored>, Problem> {
        let Some(source) = &signing.session_token else { return Ok(None) };
        match self.read_companion(source).await {
            Err(Problem::Companion { problem, .. }) if problem.is_absence() => Ok(None),
            other => other.map(Some),
        }
    }

    async fn oauth2(&self, settings: &OAuth2, root: SecretString) -> Result<Minted, Problem> {
        let root = self.admit(root)?;
        if settings.grant == OAuth2Grant::ClientCredentials {
            return mint::oauth2::exchange(&self.stores.client, settings, Some(&root), None).await?.minted();
        }
        let client_secret = match &settings.client_secret {
            Some(source) => Some(self.admit(self.read_companion(source).await?.value)?),
            None => None,
        };
        let remember = |token: &SecretString| self.ledger.remember(&self.secret, token);
        self.refresh_tokens.mint(&self.stores, settings, root, client_secret.as_ref(), remember).await
    }

    async fn read(&self, source: &SecretSource) -> Result<Stored, Problem> {
        self.stores.open(source).read().await
    }

    async fn read_companion(&self, source: &SecretSource) -> Result<Stored, Problem> {
        let blame = |problem| Problem::Companion { origin: source.to_string(), problem: Box::new(problem) };
        self.read(source).await.map_err(blame)
    }

    /// Checks that a value can be sent, and has it masked from now on.
    fn admit(&self, value: SecretString) -> Result<SecretString, Problem> {
        match value.expose_secret() {
            "" => Err(Flaw::Empty.into()),
            text if text.contains(char::is_control) => Err(Problem::ControlCharacter),
            text if text == self.secret.placeholder() => Err(Problem::IsPlaceholder),
            _ => {
                self.ledger.remember(&self.secret, &value);
                Ok(value)
            }
        }
    }

    /// `valid_for` is what an issuer said, and `lease` what a store said. Both count from `asked`.
    fn lifetime(&self, valid_for: Option<Duration>, lease: Option<Duration>, asked: Instant) -> Duration {
        let usable = |life: Duration| {
            (life - RENEWAL_MARGIN.min(life / 2)).min(MAX_LIFE).saturating_sub(asked.elapsed())
        };
        let issued = valid_for.map(|life| if life.is_zero() { MIN_LIFE } else { usable(life) });
        let cached = self.secret.ttl().or(issued).unwrap_or(DEFAULT_TTL);
        issued.into_iter().chain(lease.map(usable)).fold(cached, Duration::min)
    }
}

impl Credential {
    pub(crate) fn token(&self) -> Result<&SecretString, Problem> {
        match self {
            Self::Token(token) => Ok(token),
            _ => Err(Problem::WrongKind),
        }
    }

    pub(crate) fn ssh_key(&self) -> Result<&SshKey, Problem> {
        match self {
            Self::Ssh(key) => Ok(key),
            _ => Err(Problem::WrongKind),
        }
    }

    pub(crate) fn aws_keys(&self) -> Result<&AwsKeys, Problem> {
        match self {
            Self::Aws(keys) => Ok(keys),
            _ => Err(Problem::WrongKind),
        }
    }
}
