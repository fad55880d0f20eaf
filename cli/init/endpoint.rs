//! A URL, as far as a rule can hold it. It has no wildcard, whoever wrote it.

use std::fmt;

use cellgate_policy_lang::Host;
use percent_encoding::percent_decode_str;
use url::Url;

/// Displays without its path and its login, as `--secret` and `--private` take it.
#[derive(Clone)]
pub(super) struct Endpoint {
    pub(super) host: Host,
    pub(super) port: u16,
    pub(super) is_plain: bool,
    /// With no slash at its end.
    pub(super) path: String,
    /// The user, and the password if there is one.
    pub(super) login: Option<(String, Option<String>)>,
}

impl Endpoint {
    /// `None` unless it is HTTP or HTTPS. A prefix such as `sparse+` is passed over.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let url = Url::parse(text.trim()).ok()?;
        let scheme = url.scheme().rsplit('+').next().filter(|it| ["http", "https"].contains(it))?;
        let url = Url::parse(&format!("{scheme}:{}", url.as_str().split_once(':')?.1)).ok()?;
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let has_login = !url.username().is_empty() || url.password().is_some();
        (!url.path().contains('*')).then_some(Self {
            host: url.host_str()?.parse().ok()?,
            port: url.port_or_known_default()?,
            is_plain: scheme == "http",
            path: url.path().trim_end_matches('/').to_owned(),
            login: has_login.then(|| (decoded(url.username()), url.password().map(decoded))),
        })
    }

    /// A URL, or `HOST[:PORT]` for HTTPS.
    pub(super) fn typed(text: &str) -> Option<Self> {
        if text.contains("://") {
            Self::parse(text)
        } else {
            Self::parse(&format!("https://{}", text.trim()))
        }
    }

    pub(super) fn is_at(&self, other: &Self) -> bool {
        (&self.host, self.port, self.is_plain) == (&other.host, other.port, other.is_plain)
    }

    /// Whether it is this name's own HTTPS port.
    pub(super) fn is(&self, name: &str) -> bool {
        self.to_string() == name
    }

    /// Whether it means the machine that it is read on.
    pub(super) fn is_local(&self) -> bool {
        match &self.host {
            Host::Name(name) => name.as_str() == "localhost" || name.as_str().ends_with(".localhost"),
            Host::Address(address) => address.ip().is_loopback() || address.ip().is_unspecified(),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scheme, usual) = if self.is_plain { ("http://", 80) } else { ("", 443) };
        let host = self.host.to_string();
        if host.contains(':') {
            write!(f, "{scheme}[{host}]")?
        } else {
            write!(f, "{scheme}{host}")?
        }
        if self.port == usual { Ok(()) } else { write!(f, ":{}", self.port) }
    }
}
