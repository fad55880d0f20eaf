//! Where a secret goes: the `inject` key of a secret or a rule.

use std::fmt;

use super::{LoginProtocol, literal};
use crate::diagnostic::Mistake;
use crate::syntax::document::Value;
use crate::syntax::words;

const FORMS: &str = concat!(
    r#"write "bearer", "basic-user", "sigv4", { header = "x-api-key" }, { basic = "USER" }, "#,
    r#"{ query = "key" }, { path = "/bot{secret}" }, "client-certificate", "#,
    r#"or a login: { postgres = "USER" }, { mysql = "USER" }, { redis = "USER" } or { ssh = "USER" }"#
);

/// Headers that frame or route a request, which a secret must not overwrite.
const RESERVED_HEADERS: [&str; 9] = [
    "connection",
    "content-length",
    "expect",
    "host",
    "keep-alive",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// Where a secret goes. Displays as the policy spells it.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Inject {
    /// `Authorization: Bearer SECRET`.
    Bearer,
    /// A header of its own.
    Header {
        /// The header's name, in lower case.
        name: String,
        /// Text put before the secret.
        prefix: String,
    },
    /// HTTP Basic authentication, with the secret as the password.
    Basic {
        /// The user name.
        user: String,
    },
    /// HTTP Basic authentication, with the secret as the user name and an empty password.
    BasicUser,
    /// A parameter of the query string.
    Query {
        /// The parameter's name.
        name: String,
    },
    /// A fixed place in the path, which runs to the end of its segment.
    Path {
        /// All of the path that comes before the secret.
        prefix: String,
    },
    /// An AWS Signature Version 4 over the request.
    SigV4,
    /// A PEM key and chain, presented in the TLS handshake with the origin.
    ClientCertificate,
    /// The login of a protocol other than HTTP. Such a secret never goes in a request.
    Login {
        /// The protocol.
        protocol: LoginProtocol,
        /// Whom cellgate logs in as.
        user: String,
    },
}

impl Inject {
    /// The protocol and the user, if it is a login.
    pub fn login(&self) -> Option<(LoginProtocol, &str)> {
        let Self::Login { protocol, user } = self else { return None };
        Some((*protocol, user))
    }

    pub(crate) fn is_ssh(&self) -> bool {
        matches!(self, Self::Login { protocol: LoginProtocol::Ssh, .. })
    }

    /// The header that it fills, if it fills one, in lower case.
    pub fn header(&self) -> Option<&str> {
        match self {
            Self::Bearer | Self::Basic { .. } | Self::BasicUser | Self::SigV4 => Some("authorization"),
            Self::Header { name, .. } => Some(name),
            Self::Query { .. } | Self::Path { .. } | Self::ClientCertificate | Self::Login { .. } => None,
        }
    }

    pub(super) fn shares_slot_with(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Query { name }, Self::Query { name: other }) => name.eq_ignore_ascii_case(other),
            (Self::Path { .. }, Self::Path { .. }) | (Self::ClientCertificate, Self::ClientCertificate) => {
                true
            }
            // A login takes the whole connection.
            (Self::Login { .. }, _) | (_, Self::Login { .. }) => true,
            _ => self.header().is_some() && self.header() == other.header(),
        }
    }
}

impl fmt::Display for Inject {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bearer => formatter.write_str("bearer"),
            Self::Header { name, prefix } if prefix.is_empty() => {
                write!(formatter, "{{ header = {name:?} }}")
            }
            Self::Header { name, prefix } => {
                write!(formatter, "{{ header = {name:?}, prefix = {prefix:?} }}")
            }
            Self::Basic { user } => write!(formatter, "{{ basic = {user:?} }}"),
            Self::BasicUser => formatter.write_str("basic-user"),
            Self::Query { name } => write!(formatter, "{{ query = {name:?} }}"),
            Self::Path { prefix } => write!(formatter, r#"{{ path = "{prefix}{{secret}}" }}"#),
            Self::SigV4 => formatter.write_str("sigv4"),
            Self::ClientCertificate => formatter.write_str("client-certificate"),
            Self::Login { protocol, user } => write!(formatter, "{{ {protocol} = {user:?} }}"),
        }
    }
}

pub(crate) fn read(value: Value<'_>) -> Option<Inject> {
    if !value.is_table() {
        return match value.text()? {
            kind if kind.eq_ignore_ascii_case("bearer") => Some(Inject::Bearer),
            kind if kind.eq_ignore_ascii_case("basic-user") => Some(Inject::BasicUser),
            kind if kind.eq_ignore_ascii_case("sigv4") => Some(Inject::SigV4),
            kind if kind.eq_ignore_ascii_case("client-certificate") => Some(Inject::ClientCertificate),
            kind => value.reject(Mistake::new(format!("`{kind}` is not a way to inject"), FORMS)),
        };
    }
    let mut table = value.table()?;
    let keys = ["header", "prefix", "basic", "query", "path"].map(|key| table.take(key));
    let logins = LoginProtocol::ALL.map(|protocol| Some((protocol, table.take(protocol.key())?)));
    if !table.finish() {
        return None;
    }
    let mut logins = logins.into_iter().flatten();
    if let Some((protocol, user)) = logins.next() {
        if logins.next().is_some() || keys.iter().any(Option::is_some) {
            return value.reject(Mistake::new("`inject` must name exactly one place", FORMS));
        }
        return user.parse(|text| protocol.user(text)).map(|user| Inject::Login { protocol, user });
    }
    match keys {
        [Some(name), prefix, None, None, None] => {
            let prefix = prefix.map_or(Some(String::new()), |prefix| prefix.parse(header_prefix));
            Some(Inject::Header { name: name.parse(header_name)?, prefix: prefix? })
        }
        [None, None, Some(user), None, None] => user.parse(basic_user).map(|user| Inject::Basic { user }),
        [None, None, None, Some(name), None] => name.parse(query_name).map(|name| Inject::Query { name }),
        [None, None, None, None, Some(path)] => path.parse(path_prefix).map(|prefix| Inject::Path { prefix }),
        _ => value.reject(Mistake::new("`inject` must name exactly one place", FORMS)),
    }
}

fn path_prefix(text: &str) -> Result<String, Mistake> {
    let is_literal = |byte: u8| byte.is_ascii_alphanumeric() || b"/-._~:@=,+".contains(&byte);
    let prefix = text.strip_suffix("{secret}");
    let prefix = prefix.filter(|prefix| prefix.starts_with('/') && prefix.bytes().all(is_literal));
    prefix.map(str::to_owned).ok_or_else(|| {
        let fix =
            r#"write the path up to the secret, with no wildcard, as in "/bot{secret}" or "/v2/{secret}""#;
        Mistake::new(format!("`{text}` is not a place in a path"), fix)
    })
}

fn header_name(text: &str) -> Result<String, Mistake> {
    let name = text.to_ascii_lowercase();
    if !words::is_http_token(&name) || RESERVED_HEADERS.contains(&name.as_str()) {
        let fix = "name the header that the API reads its key from, such as x-api-key";
        return Err(Mistake::new(format!("`{text}` is not a header that can carry a secret"), fix));
    }
    Ok(name)
}

fn header_prefix(text: &str) -> Result<String, Mistake> {
    if !text.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic()) {
        return Err(Mistake::new("this prefix cannot stand in a header", "use printable ASCII only"));
    }
    literal::check(text, r#"write only what comes before the secret, as in prefix = "Token ""#)?;
    if ["bearer", "token", "basic"].iter().any(|scheme| text.eq_ignore_ascii_case(scheme)) {
        let cause = format!("the secret would be joined to `{text}` with no space");
        return Err(Mistake::new(cause, format!(r#"write prefix = "{text} ""#)));
    }
    Ok(text.to_owned())
}

fn basic_user(text: &str) -> Result<String, Mistake> {
    let fix = r#"write inject = "basic-user" to send the secret as the user name, or spell the name out"#;
    literal::check(text, fix)?;
    if text.contains(|character: char| character == ':' || character.is_control()) {
        let fix = "give only the user name: the secret is the password";
        return Err(Mistake::new("a Basic user name cannot hold a colon or a control character", fix));
    }
    Ok(text.to_owned())
}

fn query_name(text: &str) -> Result<String, Mistake> {
    if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte)) {
        let fix = "use letters, digits, `-`, `.`, `_` and `~`";
        return Err(Mistake::new(format!("`{text}` is not the name of a query parameter"), fix));
    }
    Ok(text.to_owned())
}
