//! Turns what a store holds into a credential that a request can carry.

#![expect(clippy::disallowed_methods, reason = "values are checked and parsed here")]

use std::sync::Arc;
use std::time::Duration;

use cellgate_policy_lang::{AwsSigning, OAuth2, OAuth2Grant, Secret, SecretKind, SecretSource};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use crate::error::Problem;
use crate::mint::refresh::RefreshTokens;
use crate::mint::{self, Minted};
use crate::scrub::KnownValues;
use crate::sigv4::AwsKeys;
use crate::store::Stores;

const DEFAULT_TTL: Duration = Duration::from_secs(300);

/// A credential that expires is renewed this long before, or halfway if that is later.
const RENEWAL_MARGIN: Duration = Duration::from_secs(60);

/// Whatever an issuer claims, so that it can neither be asked without pause nor overflow a clock.
const MIN_LIFE: Duration = Duration::from_millis(500);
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

    /// A fresh credential, and how long it may be used.
    pub(crate) async fn issue(&self) -> Result<(Credential, Duration), Problem> {
        let root = self.read(self.secret.source()).await?;
        let client = &self.stores.client;
        let Minted { token, valid_for } = match self.secret.kind() {
            SecretKind::Token => Minted { token: root, valid_for: None },
            SecretKind::Aws(signing) => return self.aws_keys(signing, root).await,
            SecretKind::OAuth2(settings) => self.oauth2(settings, root).await?,
            SecretKind::GitHubApp(app) => mint::github::mint(client, app, &root).await?,
            SecretKind::Google(account) => mint::google::mint(client, account, &root).await?,
        };
        Ok((Credential::Token(self.admit(token)?), self.lifetime(valid_for)))
    }

    async fn aws_keys(
        &self,
        signing: &AwsSigning,
        root: SecretString,
    ) -> Result<(Credential, Duration), Problem> {
        let given = match &signing.access_key_id {
            None => serde_json::from_str(root.expose_secret()).map_err(|_| Problem::NotAwsKeys)?,
            Some(key_id) => ProcessCredentials {
                access_key_id: self.read_companion(key_id).await?,
                secret_access_key: root,
                session_token: self.session_token(signing).await?,
                expiration: None,
            },
        };
        let session_token = given.session_token.filter(|token| !token.expose_secret().is_empty());
        let keys = AwsKeys {
            access_key_id: given.access_key_id,
            secret_access_key: self.admit(given.secret_access_key)?,
            session_token: session_token.map(|token| self.admit(token)).transpose()?,
        };
        Ok((Credential::Aws(keys), self.lifetime(given.expiration.as_deref().and_then(mint::time_until))))
    }

    /// One policy serves both long-term keys, which have none, and temporary ones.
    async fn session_token(&self, signing: &AwsSigning) -> Result<Option<SecretString>, Problem> {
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
            Some(source) => Some(self.admit(self.read_companion(source).await?)?),
            None => None,
        };
        let remember = |token: &SecretString| self.ledger.remember(&self.secret, token);
        self.refresh_tokens.mint(&self.stores, settings, root, client_secret.as_ref(), remember).await
    }

    async fn read(&self, source: &SecretSource) -> Result<SecretString, Problem> {
        self.stores.open(source).read().await
    }

    async fn read_companion(&self, source: &SecretSource) -> Result<SecretString, Problem> {
        let blame = |problem| Problem::Companion { origin: source.to_string(), problem: Box::new(problem) };
        self.read(source).await.map_err(blame)
    }

    /// Checks that a value can be sent, and has it masked from now on.
    fn admit(&self, value: SecretString) -> Result<SecretString, Problem> {
        match value.expose_secret() {
            "" => Err(Problem::Empty),
            text if text.contains(char::is_control) => Err(Problem::ControlCharacter),
            text if text == self.secret.placeholder() => Err(Problem::IsPlaceholder),
            _ => {
                self.ledger.remember(&self.secret, &value);
                Ok(value)
            }
        }
    }

    fn lifetime(&self, valid_for: Option<Duration>) -> Duration {
        let Some(valid_for) = valid_for else { return self.secret.ttl().unwrap_or(DEFAULT_TTL) };
        let usable = (valid_for - RENEWAL_MARGIN.min(valid_for / 2)).clamp(MIN_LIFE, MAX_LIFE);
        self.secret.ttl().map_or(usable, |ttl| ttl.min(usable))
    }
}

impl Credential {
    pub(crate) fn token(&self) -> Result<&SecretString, Problem> {
        match self {
            Self::Token(token) => Ok(token),
            Self::Aws(_) => Err(Problem::WrongKind),
        }
    }

    pub(crate) fn aws_keys(&self) -> Result<&AwsKeys, Problem> {
        match self {
            Self::Aws(keys) => Ok(keys),
            Self::Token(_) => Err(Problem::WrongKind),
        }
    }
}
