//! What a question is about: a connection, or a request on one.

use std::fmt;
use std::net::IpAddr;

use percent_encoding::percent_decode_str;

use crate::diagnostic::Mistake;
use crate::pattern::readings::readings;
use crate::source::Location;
use crate::syntax::words;
use crate::{Host, LoginProtocol, Operation, Origin, Reason, Verb, printable};

/// What rules can see of an HTTP request.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// The method, as sent.
    pub method: &'a str,
    /// The path, as sent, without the query. May be `*`.
    pub path: &'a str,
    /// Whether it would travel to the origin inside TLS.
    pub encrypted: bool,
}

/// A host and port, and perhaps an HTTP request to it.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Target {
    origin: Origin,
    http: Option<Http>,
    pub(crate) stated: Stated,
}

/// What is known of a target beyond its method and path. A log has no query and no body.
#[derive(Clone, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct Stated {
    pub(crate) query: Option<String>,
    pub(crate) body: Option<String>,
    pub(crate) operations: Vec<Operation>,
}

#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
struct Http {
    path: String,
    method: String,
    encrypted: bool,
}

/// One `[[test]]`: a target, and what its author expects.
#[derive(Clone, Debug)]
pub(crate) struct TestCase {
    pub(crate) name: Option<String>,
    pub(crate) place: Location,
    pub(crate) program: String,
    pub(crate) launched_by: Vec<String>,
    pub(crate) target: Target,
    pub(crate) resolves_to: Option<IpAddr>,
    pub(crate) decision: &'static str,
    pub(crate) reason: Option<Reason>,
    pub(crate) rule: Option<String>,
    pub(crate) secrets: Option<Vec<String>>,
}

/// Text that is neither a URL nor `HOST:PORT`.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct InvalidTarget(Mistake);

impl Request<'_> {
    /// Whether `test` holds for some path that an origin could take this one for, in lower case.
    pub fn could_have_path(&self, test: impl Fn(&[u8]) -> bool) -> bool {
        let lower = |bytes: &[u8]| bytes.strip_suffix(b"/").unwrap_or(bytes).to_ascii_lowercase();
        readings(self.path).is_none_or(|all| all.iter().any(|one| test(&lower(&one.bytes))))
    }
}

impl Target {
    /// A connection if there is no `request`.
    pub fn new(origin: Origin, request: Option<Request<'_>>) -> Self {
        let http = request.map(|Request { method, path, encrypted }| Http {
            path: path.into(),
            method: method.into(),
            encrypted,
        });
        Self { origin, http, stated: Stated::default() }
    }

    /// With the body that the request has.
    #[must_use]
    pub fn with_body(mut self, body: Option<String>) -> Self {
        self.stated.body = body;
        self
    }

    /// With the names of what the request or the login does, in place of a body.
    #[must_use]
    pub fn doing(mut self, operations: Vec<Operation>) -> Self {
        self.stated.operations = operations;
        self
    }

    /// What [`Self::doing`] gave.
    pub fn operations(&self) -> &[Operation] {
        &self.stated.operations
    }

    /// Reads a URL, whose method is GET unless one is given, or `HOST:PORT`.
    pub fn parse(method: Option<&str>, text: &str) -> Result<Self, InvalidTarget> {
        Self::read(method, text).map_err(InvalidTarget)
    }

    /// A URL parser would tidy the path, and the untidy paths are the ones worth asking about.
    pub(crate) fn read(method: Option<&str>, text: &str) -> Result<Self, Mistake> {
        let (scheme, rest) =
            text.split_once("://").map_or((None, text), |(scheme, rest)| (Some(scheme), rest));
        let rest = rest.split('#').next().unwrap_or_default();
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        if let Some(protocol) = scheme.and_then(LoginProtocol::of_scheme).filter(|_| method.is_none()) {
            return Self::login(protocol, authority, path);
        }
        let encrypted = match scheme.map(str::to_ascii_lowercase).as_deref() {
            None | Some("https" | "wss") => true,
            Some("http" | "ws") => false,
            Some(other) => {
                return Err(Mistake::new(
                    format!("`{other}` is not HTTP"),
                    "write HOST:PORT for any other protocol",
                ));
            }
        };
        let origin = origin(authority, if encrypted { 443 } else { 80 }).ok_or_else(|| {
            Mistake::new("this is not a URL or HOST:PORT", "write https://example.com/path or example.com:22")
        })?;
        let is_request = scheme.is_some() || method.is_some() || !path.is_empty();
        let method = words::method(method.unwrap_or("GET"))?;
        let path = if path.is_empty() { "/" } else { path };
        let stated = Stated { query: Some(query.to_owned()), ..Stated::default() };
        Ok(Self {
            stated,
            ..Self::new(origin, is_request.then_some(Request { method: &method, path, encrypted }))
        })
    }

    /// A URL that names no database means the one that its client would open.
    fn login(protocol: LoginProtocol, authority: &str, path: &str) -> Result<Self, Mistake> {
        let origin = origin(authority, protocol.usual_port()).ok_or_else(|| {
            Mistake::new(
                "this URL has no host, or a bad port",
                format!("write {protocol}://example.com/NAME"),
            )
        })?;
        let user = authority.rsplit_once('@').and_then(|(login, _)| login.split(':').next());
        let database = match (protocol, path.trim_start_matches('/')) {
            (LoginProtocol::Ssh, _) => None,
            (LoginProtocol::Postgres, "") => user,
            (LoginProtocol::Redis, "") => Some("0"),
            (_, named) => Some(named),
        };
        let opening = |name| Operation::new(Verb::Database, percent_decode_str(name).decode_utf8_lossy());
        Ok(Self::new(origin, None).doing(database.map(opening).into_iter().collect()))
    }

    /// The host and port.
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// The request, unless the question is about a connection.
    pub fn request(&self) -> Option<Request<'_>> {
        self.http.as_ref().map(|http| Request {
            method: &http.method,
            path: &http.path,
            encrypted: http.encrypted,
        })
    }
}

fn origin(authority: &str, default_port: u16) -> Option<Origin> {
    let authority = authority.rsplit('@').next()?;
    if let Ok(host) = authority.parse::<Host>() {
        return Some(Origin { host, port: default_port });
    }
    let (host, port) = authority.rsplit_once(':')?;
    Some(Origin { host: host.parse().ok()?, port: port.parse().ok().filter(|port| *port > 0)? })
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let action = Operation::action(self.operations()).map(|it| format!(" [{it}]")).unwrap_or_default();
        let Some(Http { method, path, encrypted }) = &self.http else {
            return write!(f, "{}{action}", self.origin);
        };
        let (scheme, default_port) = if *encrypted { ("https", ":443") } else { ("http", ":80") };
        let origin = self.origin.to_string();
        let authority = origin.strip_suffix(default_port).unwrap_or(&origin);
        write!(f, "{} {scheme}://{authority}{}{action}", printable(method), printable(path))
    }
}
