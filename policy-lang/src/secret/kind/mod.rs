//! What a secret's value is: something to send, or something to sign or mint with.

mod read;

use std::collections::BTreeMap;

pub(super) use self::read::read;
use super::{Inject, LoginProtocol, SecretSource};
use crate::diagnostic::Mistake;
use crate::text::{listed, toml_string};

/// What the value that `from` names is.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum SecretKind {
    /// A credential that is sent as it is.
    Token,
    /// AWS keys, which sign requests.
    Aws(Box<AwsSigning>),
    /// A client secret or a refresh token, which is exchanged for an access token.
    OAuth2(Box<OAuth2>),
    /// A GitHub App's private key, which is exchanged for an installation token.
    GitHubApp(Box<GitHubApp>),
    /// A Google service account's key file, which is exchanged for an access token.
    Google(GoogleAccount),
    /// Another program's access token, which is renewed in that program's own file.
    SignIn(Box<SignIn>),
}

/// The `sign_in` table. Its JSON pointers lead into the file that `from` names.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct SignIn {
    /// Where the refresh token is.
    pub refresh_token: String,
    /// Where the expiry is, in milliseconds since 1970. Without it, the token is a JWT that says.
    pub expires_at: Option<String>,
    /// Where a new ID token goes.
    pub id_token: Option<String>,
    /// Where the time of the renewal goes.
    pub renewed_at: Option<String>,
    /// The folder that the program makes beside the file while it renews.
    pub lock: Option<String>,
    /// How a new token is had.
    pub renewal: Renewal,
}

/// How a sign-in is renewed.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Renewal {
    /// By the refresh token grant, sent as JSON.
    Endpoint {
        /// The token endpoint.
        token_url: String,
        /// The program's client identifier.
        client_id: String,
    },
    /// By a command that rewrites the file.
    Command(SecretSource),
}

/// The `sigv4` table.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct AwsSigning {
    /// With this, `from` is the secret access key. Without, it is the JSON of a credential process.
    pub access_key_id: Option<SecretSource>,
    /// For temporary keys. It may turn out to hold nothing.
    pub session_token: Option<SecretSource>,
    /// The region to sign for, in place of the client's.
    pub region: Option<String>,
    /// The service to sign for, in place of the client's.
    pub service: Option<String>,
}

/// The `oauth2` table.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct OAuth2 {
    /// The token endpoint.
    pub token_url: String,
    /// The client's identifier.
    pub client_id: String,
    /// What `from` is exchanged as.
    pub grant: OAuth2Grant,
    /// With a refresh token, the secret of a client that has one.
    pub client_secret: Option<SecretSource>,
    /// How the client's secret is sent.
    pub client_auth: ClientAuth,
    /// The scopes to ask for.
    pub scopes: Vec<String>,
    /// Further form fields, such as `audience`.
    pub parameters: BTreeMap<String, String>,
}

/// An OAuth 2.0 grant type.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum OAuth2Grant {
    /// `from` is the client's secret.
    ClientCredentials,
    /// `from` is a refresh token.
    RefreshToken,
}

/// How an OAuth 2.0 client proves who it is.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum ClientAuth {
    /// With HTTP Basic authentication.
    Basic,
    /// In the form.
    Body,
}

/// The `github_app` table.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct GitHubApp {
    /// The app's ID or client ID.
    pub app_id: String,
    /// The installation to act as.
    pub installation_id: String,
    /// The root of the REST API.
    pub api_url: String,
    /// Narrows the token to these repositories, unless empty.
    pub repositories: Vec<String>,
    /// Narrows the token to these permissions, unless empty.
    pub permissions: BTreeMap<String, String>,
}

/// The `google` table.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct GoogleAccount {
    /// The scopes to ask for.
    pub scopes: Vec<String>,
    /// The user to act as, under domain-wide delegation.
    pub subject: Option<String>,
}

impl OAuth2Grant {
    /// Its name in a policy and on the wire.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::ClientCredentials => "client_credentials",
            Self::RefreshToken => "refresh_token",
        }
    }
}

impl ClientAuth {
    fn as_str(self) -> &'static str {
        match self {
            Self::Basic => "basic",
            Self::Body => "body",
        }
    }
}

impl SecretKind {
    pub(super) fn usual_inject(&self) -> Option<Inject> {
        match self {
            Self::Token => None,
            Self::Aws(_) => Some(Inject::SigV4),
            Self::OAuth2(_) | Self::GitHubApp(_) | Self::Google(_) | Self::SignIn(_) => Some(Inject::Bearer),
        }
    }

    pub(super) fn admits(&self, inject: &Inject) -> Result<(), Mistake> {
        let is_key =
            matches!(inject, Inject::ClientCertificate | Inject::Login { protocol: LoginProtocol::Ssh, .. });
        if is_key && *self != Self::Token {
            let fix = "declare a secret of its own for the key";
            return Err(Mistake::new(format!("`{inject}` takes a key, and this secret signs or mints"), fix));
        }
        match (matches!(self, Self::Aws(_)), *inject == Inject::SigV4) {
            (true, false) => {
                Err(Mistake::new("AWS keys sign a request and are never sent", "remove `inject`"))
            }
            (false, true) => Err(Mistake::new(
                "only AWS keys can make a SigV4 signature",
                r#"declare a secret of its own for them, with inject = "sigv4""#,
            )),
            _ => Ok(()),
        }
    }

    pub(super) fn sources(&self) -> [Option<&SecretSource>; 2] {
        match self {
            Self::Aws(aws) => [aws.access_key_id.as_ref(), aws.session_token.as_ref()],
            Self::OAuth2(oauth) => [oauth.client_secret.as_ref(), None],
            Self::Token | Self::GitHubApp(_) | Self::Google(_) | Self::SignIn(_) => [None, None],
        }
    }

    pub(crate) fn settings(&self) -> Vec<(&'static str, Option<String>)> {
        let source = |source: &Option<SecretSource>| source.as_ref().map(SecretSource::in_full);
        let list = |items: &[String]| (!items.is_empty()).then(|| listed(items));
        let map = |map: &BTreeMap<String, String>| {
            let pairs =
                map.iter().map(|(key, value)| format!("{} = {}", toml_string(key), toml_string(value)));
            (!map.is_empty()).then(|| format!("{{ {} }}", listed(pairs)))
        };
        match self {
            Self::Token => Vec::new(),
            Self::Aws(aws) => vec![
                ("sigv4.access_key_id", source(&aws.access_key_id)),
                ("sigv4.session_token", source(&aws.session_token)),
                ("sigv4.region", aws.region.clone()),
                ("sigv4.service", aws.service.clone()),
            ],
            Self::OAuth2(oauth) => vec![
                ("oauth2.token_url", Some(oauth.token_url.clone())),
                ("oauth2.client_id", Some(oauth.client_id.clone())),
                ("oauth2.grant", Some(oauth.grant.as_str().into())),
                ("oauth2.client_secret", source(&oauth.client_secret)),
                ("oauth2.client_auth", Some(oauth.client_auth.as_str().into())),
                ("oauth2.scopes", list(&oauth.scopes)),
                ("oauth2.parameters", map(&oauth.parameters)),
            ],
            Self::GitHubApp(app) => vec![
                ("github_app.app_id", Some(app.app_id.clone())),
                ("github_app.installation_id", Some(app.installation_id.clone())),
                ("github_app.api_url", Some(app.api_url.clone())),
                ("github_app.repositories", list(&app.repositories)),
                ("github_app.permissions", map(&app.permissions)),
            ],
            Self::SignIn(sign_in) => {
                let renewal = match &sign_in.renewal {
                    Renewal::Endpoint { token_url, client_id } => vec![
                        ("sign_in.token_url", Some(token_url.clone())),
                        ("sign_in.client_id", Some(client_id.clone())),
                    ],
                    Renewal::Command(command) => vec![("sign_in.command", Some(command.in_full()))],
                };
                let places = vec![
                    ("sign_in.refresh_token", Some(sign_in.refresh_token.clone())),
                    ("sign_in.expires_at", sign_in.expires_at.clone()),
                    ("sign_in.id_token", sign_in.id_token.clone()),
                    ("sign_in.renewed_at", sign_in.renewed_at.clone()),
                    ("sign_in.lock", sign_in.lock.clone()),
                ];
                [places, renewal].concat()
            }
            Self::Google(account) => {
                vec![("google.scopes", list(&account.scopes)), ("google.subject", account.subject.clone())]
            }
        }
    }
}
