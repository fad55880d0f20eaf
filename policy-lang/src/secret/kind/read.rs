//! Reads the `sigv4`, `oauth2`, `github_app`, `google` and `sign_in` tables of a secret.

use std::collections::BTreeMap;

use url::{Host, Url};

use super::{
    AwsSigning, ClientAuth, GitHubApp, GoogleAccount, OAuth2, OAuth2Grant, Renewal, SecretKind, SignIn,
};
use crate::diagnostic::Mistake;
use crate::secret::{literal, source};
use crate::syntax::document::{Table, Value};

type Reader = fn(&mut Table<'_>) -> Option<SecretKind>;

const KINDS: [(&str, Reader); 5] = [
    ("sigv4", sigv4),
    ("oauth2", oauth2),
    ("github_app", github_app),
    ("google", google),
    ("sign_in", sign_in),
];

/// Form fields that have keys of their own, or that would put a secret in the policy.
const RESERVED_PARAMETERS: [&str; 5] = ["grant_type", "client_id", "client_secret", "refresh_token", "scope"];

pub(in crate::secret) fn read(secret: &mut Table<'_>) -> Option<SecretKind> {
    let mut written = KINDS.map(|(key, reader)| Some((secret.take(key)?, reader))).into_iter().flatten();
    let Some((value, reader)) = written.next() else { return Some(SecretKind::Token) };
    if let Some((second, _)) = written.next() {
        let cause = "a secret can have only one of `sigv4`, `oauth2`, `github_app`, `google` and `sign_in`";
        return second.reject(Mistake::new(cause, "declare a secret for each"));
    }
    let mut table = value.table()?;
    let kind = reader(&mut table);
    table.finish();
    kind
}

fn sigv4(table: &mut Table<'_>) -> Option<SecretKind> {
    let (access_key_id, session_token) = (table.take("access_key_id"), table.take("session_token"));
    let [region, service] = ["region", "service"].map(|key| table.take(key)?.parse(identifier));
    if let (None, Some(token)) = (access_key_id, session_token) {
        let fix = r#"add access_key_id = "env:AWS_ACCESS_KEY_ID""#;
        return token.reject(Mistake::new("a session token goes with an access key ID", fix));
    }
    let [access_key_id, session_token] = [access_key_id, session_token].map(|value| source::read(value?));
    Some(SecretKind::Aws(Box::new(AwsSigning { access_key_id, session_token, region, service })))
}

fn oauth2(table: &mut Table<'_>) -> Option<SecretKind> {
    let token_url = table.require("token_url", "add the provider's token endpoint").and_then(endpoint);
    let client_id = table.require("client_id", "add the client's identifier").and_then(text);
    let grants =
        [OAuth2Grant::ClientCredentials, OAuth2Grant::RefreshToken].map(|grant| (grant.as_str(), grant));
    let grant =
        table.take("grant").map_or(Some(OAuth2Grant::ClientCredentials), |value| value.choice(&grants));
    let client_secret = table.take("client_secret").and_then(|value| match grant {
        Some(OAuth2Grant::ClientCredentials) => value.reject_unquoted(Mistake::new(
            "with client credentials, `from` is the client's secret",
            r#"remove `client_secret`, or add grant = "refresh_token""#,
        )),
        _ => source::read(value),
    });
    let methods = [("basic", ClientAuth::Basic), ("body", ClientAuth::Body)];
    let is_public =
        grant == Some(OAuth2Grant::RefreshToken) && !table.keys().any(|key| key == "client_secret");
    let client_auth = table.take("client_auth").and_then(|value| match value.choice(&methods)? {
        ClientAuth::Basic if is_public => value.reject(Mistake::new(
            "a client with no secret cannot log in with Basic",
            "add `client_secret`, or remove `client_auth`",
        )),
        method => Some(method),
    });
    let scopes = list(table.take("scopes"));
    let parameters = map(table.take("parameters"), &RESERVED_PARAMETERS);
    Some(SecretKind::OAuth2(Box::new(OAuth2 {
        token_url: token_url?,
        client_id: client_id?,
        grant: grant?,
        client_secret,
        client_auth: client_auth.unwrap_or(ClientAuth::Basic),
        scopes,
        parameters,
    })))
}

fn github_app(table: &mut Table<'_>) -> Option<SecretKind> {
    let [app_id, installation_id] = ["app_id", "installation_id"]
        .map(|key| table.require(key, "copy it from the app's settings on GitHub")?.parse_number(identifier));
    let api_url = table.take("api_url").map_or(Some("https://api.github.com".into()), endpoint);
    let named = table.take("repositories").map(|value| non_empty(value, value.items()));
    let repositories = named.into_iter().flatten().filter_map(|value| value.parse(repository)).collect();
    let permissions = map(table.take("permissions"), &[]);
    Some(SecretKind::GitHubApp(Box::new(GitHubApp {
        app_id: app_id?,
        installation_id: installation_id?,
        api_url: api_url?,
        repositories,
        permissions,
    })))
}

fn google(table: &mut Table<'_>) -> Option<SecretKind> {
    let fix = r#"add scopes = ["https://www.googleapis.com/auth/cloud-platform"], or narrower ones"#;
    let scopes = list(table.require("scopes", fix));
    Some(SecretKind::Google(GoogleAccount { scopes, subject: table.take("subject").and_then(text) }))
}

fn sign_in(table: &mut Table<'_>) -> Option<SecretKind> {
    let refresh_token =
        table.require("refresh_token", r#"add its place in the file, as in "/tokens/refresh""#);
    let refresh_token = refresh_token.and_then(|value| value.parse(pointer));
    let [expires_at, id_token, renewed_at] =
        ["expires_at", "id_token", "renewed_at"].map(|key| table.take(key)?.parse(pointer));
    let lock = table.take("lock").and_then(|value| value.parse(identifier));
    let renewal = if let Some(command) = table.take("command") {
        for key in ["token_url", "client_id"] {
            table.refuse(key, || Mistake::new("`command` renews this sign-in", "remove one of the two"));
        }
        Renewal::Command(command.parse(|line| source::command(line, command.directory()))?)
    } else {
        let token_url = table.require("token_url", "add the token endpoint, or a `command` that renews");
        let client_id = table.require("client_id", "add the program's client identifier").and_then(text);
        Renewal::Endpoint { token_url: endpoint(token_url?)?, client_id: client_id? }
    };
    let refresh_token = refresh_token?;
    Some(SecretKind::SignIn(Box::new(SignIn {
        refresh_token,
        expires_at,
        id_token,
        renewed_at,
        lock,
        renewal,
    })))
}

fn pointer(text: &str) -> Result<String, Mistake> {
    let fix = r#"put a slash before each key, as in "/tokens/refresh""#;
    text.starts_with('/')
        .then(|| text.to_owned())
        .ok_or_else(|| Mistake::new("this is not a JSON pointer", fix))
}

/// A credential is sent there, so it must be encrypted or stay on this machine.
fn endpoint(value: Value<'_>) -> Option<String> {
    let is_safe = |url: &Url| {
        let is_local = match url.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            name => name == Some(Host::Domain("localhost")),
        };
        !url.authority().contains('@') && (url.scheme() == "https" || (url.scheme() == "http" && is_local))
    };
    let written = value.text()?;
    if !written.contains('@') {
        value.check(literal::check(written, "spell the whole URL out"))?;
    }
    let url = Url::parse(written).ok().filter(is_safe);
    url.map(String::from).or_else(|| {
        let fix = "write an https URL with no user or password; http is accepted only for localhost";
        value.reject_unquoted(Mistake::new("a credential cannot be sent to this URL", fix))
    })
}

fn identifier(text: &str) -> Result<String, Mistake> {
    if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)) {
        return Err(Mistake::new(
            format!("`{text}` is not an identifier"),
            "use letters, digits, `-`, `.` and `_`",
        ));
    }
    Ok(text.to_owned())
}

fn repository(text: &str) -> Result<String, Mistake> {
    match text.rsplit_once('/') {
        Some((_, name)) => Err(Mistake::new(
            "GitHub takes a repository's name without its owner, which the installation gives",
            format!(r#"write "{name}""#),
        )),
        None => identifier(text),
    }
}

fn text(value: Value<'_>) -> Option<String> {
    let fix = "spell the value out; only a credential is read from a source";
    value.parse(|text| literal::check(text, fix).map(|()| text.to_owned()))
}

fn list(value: Option<Value<'_>>) -> Vec<String> {
    let items = value.map(|value| non_empty(value, value.items()));
    items.into_iter().flatten().filter_map(text).collect()
}

fn map(value: Option<Value<'_>>, reserved: &[&str]) -> BTreeMap<String, String> {
    let entries = value.and_then(|value| Some(non_empty(value, value.table()?.into_entries().collect())));
    let entry = |(key, value): (&str, Value<'_>)| {
        if reserved.contains(&key) {
            let mistake = Mistake::new(format!("`{key}` is sent by cellgate itself"), "remove it from here");
            return value.reject_unquoted(mistake);
        }
        Some((key.to_owned(), text(value)?))
    };
    entries.into_iter().flatten().filter_map(entry).collect()
}

/// A provider reads an empty list of scopes or repositories as all of them.
fn non_empty<T>(value: Value<'_>, items: Vec<T>) -> Vec<T> {
    if items.is_empty() {
        value.reject::<()>(Mistake::new(
            "this is empty, which would not narrow the token",
            "name at least one",
        ));
    }
    items
}
