//! Reads a request for the conditions that want it: bytes in, names and findings out. The proxy, `explain` and
//! `[[test]]` all come through here, so they cannot disagree.

mod git;
mod graphql;
mod mcp;

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::sync::Arc;

pub use self::git::is_push;
pub use self::mcp::{McpCall, mcp_calls};
use crate::condition::{Conditions, Facts, Fit, Flaw, Keys, Part, Protocol, parameters};
use crate::{Operation, Request};

/// The conditions that a request must be put to before it can be decided.
#[derive(Clone, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub struct Wanted(pub(crate) Vec<Arc<Conditions>>);

/// How much of a body is to be held.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Extent {
    /// None of it.
    Nothing,
    /// All of it.
    Whole,
    /// The commands of a git push, and not the pack.
    Commands,
}

/// What a request has besides its method and path.
#[derive(Clone)]
pub struct Content<'a> {
    /// As sent, without the `?`.
    pub query: &'a str,
    /// The value of a header, by its name in lower case. Repeats are joined by commas.
    pub header: &'a dyn Fn(&str) -> Option<String>,
    /// As much of it as [`Wanted::extent`] asks for.
    pub body: Body<'a>,
}

/// A request's body, with any compression undone.
#[derive(Clone)]
pub enum Body<'a> {
    /// It may be empty.
    Whole(&'a [u8]),
    /// What the commands of a git push do to refs.
    Commands(&'a [Operation]),
    /// It cannot be had.
    Unreadable(Flaw),
}

/// What examining one request found. It holds no value from the request.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    pub(crate) fits: Vec<(Arc<Conditions>, Fit)>,
    pub(crate) operations: Vec<Operation>,
    /// Those of a policy's keys that made an `[[ask]]` or a `[[deny]]` fit.
    pub(crate) keys: BTreeSet<String>,
}

/// Findings, and the values behind them, which are for the owner's eyes and never for the log.
#[derive(Debug, Default)]
pub struct Examined {
    /// For the policy to decide by.
    pub findings: Findings,
    /// A line for each value that made an `[[ask]]` or `[[deny]]` fit, and for each query or call.
    pub values: Vec<String>,
}

impl Wanted {
    /// What must be read for these conditions.
    pub fn extent(&self, request: Request<'_>) -> Extent {
        let extent = |conditions: &Arc<Conditions>| match &conditions.protocol {
            Some(Protocol::Git(_)) if git::extent(request) > Extent::Nothing => git::extent(request),
            Some(Protocol::GraphQl(_) | Protocol::Mcp(_)) => Extent::Whole,
            _ if conditions.json.is_empty() => Extent::Nothing,
            _ => Extent::Whole,
        };
        self.0.iter().map(extent).max().unwrap_or(Extent::Nothing)
    }

    /// Reads the request once for each protocol, and puts it to each of the conditions.
    pub fn examine(&self, request: Request<'_>, content: &Content<'_>) -> Examined {
        let text = LazyCell::new(|| content.text());
        let as_git = LazyCell::new(|| git::read(request, &content.body));
        let as_graphql = LazyCell::new(|| graphql::read(content, text.clone()?));
        let as_mcp = LazyCell::new(|| mcp::read(request, content, text.clone()?));

        let mut examined = Examined::default();
        for conditions in &self.0 {
            let read = match &conditions.protocol {
                Some(Protocol::Git(_)) => &*as_git,
                Some(Protocol::GraphQl(it))
                    if conditions.is_loose || graphql::may_be_endpoint(request, it.has_paths) =>
                {
                    &*as_graphql
                }
                Some(Protocol::Mcp(mcp))
                    if mcp.has_paths || mcp::may_be_endpoint(request, conditions.is_loose) =>
                {
                    &*as_mcp
                }
                _ => &Ok(None),
            };
            let json = (!conditions.json.is_empty()).then(|| {
                let text = text.clone()?;
                content.check_no_parameter_sets(&conditions.json, &conditions.query, text).map(|()| text)
            });
            let operations =
                read.as_ref().map(|it| it.as_ref().map(|it| &*it.operations)).map_err(Flaw::clone);
            let facts = Facts { query: Some(content.query), json, operations: Some(operations) };
            let mut seen = Vec::new();
            let fit = conditions.fit(facts, &mut seen);
            examined.values.extend(seen.iter().map(|(key, value)| format!("{key} = {value}")));
            examined.findings.keys.extend(seen.into_iter().map(|(key, _)| key));
            examined.findings.fits.push((Arc::clone(conditions), fit));
            if let Ok(Some(Read { operations, values })) = read
                && examined.findings.operations.is_empty()
            {
                let names = operations.iter().map(|it| Operation::new(it.verb, &it.name));
                examined.findings.operations.extend(names);
                examined.values.extend_from_slice(values);
            }
        }
        examined
    }

    /// For a request of which only the names are known, as in a log. With a `query`, it has no body.
    pub(crate) fn examine_names(
        &self,
        request: Request<'_>,
        query: Option<&str>,
        operations: &[Operation],
    ) -> Findings {
        let in_path = git::read_names(request, operations);
        let mut findings = Findings { operations: operations.to_vec(), ..Findings::default() };
        for conditions in &self.0 {
            let operations: Part<_> = match (&conditions.protocol, &in_path) {
                (Some(Protocol::Git(_)), known) => {
                    known.as_ref().map(|it| it.as_ref().map(Option::as_deref).map_err(Flaw::clone))
                }
                _ => (!operations.is_empty()).then_some(Ok(Some(operations))),
            };
            let fit = conditions.fit(Facts { query, json: None, operations }, &mut Vec::new());
            findings.fits.push((Arc::clone(conditions), fit));
        }
        findings
    }
}

/// A request, as one protocol reads it.
#[derive(Default)]
struct Read {
    operations: Vec<Operation>,
    values: Vec<String>,
}

impl<'a> Content<'a> {
    /// `Content-Type` without its parameters, in lower case. Empty if there is none.
    fn media_type(&self) -> String {
        let kind = (self.header)("content-type").unwrap_or_default();
        kind.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
    }

    fn text(&self) -> Result<&'a str, Flaw> {
        let bytes = match &self.body {
            Body::Whole([]) => return Ok(""),
            Body::Whole(bytes) => bytes,
            Body::Commands(_) => return Err(Flaw::ambiguous("The body is a git push, and not JSON")),
            Body::Unreadable(flaw) => return Err(flaw.clone()),
        };
        let kind =
            (self.header)("content-type").unwrap_or_default().to_ascii_lowercase().replace(['"', ' '], "");
        let mut charsets = kind.split("charset").skip(1).filter_map(|rest| rest.split(';').next());
        // Google's APIs take their fields by position in `json+protobuf`, and let the query name that type.
        let is_retyped = parameters(self.query)
            .any(|(name, value, _)| name.starts_with('$') && value.to_ascii_lowercase().contains("protobuf"));
        if is_retyped
            || [",", "multipart", "protobuf"].iter().any(|part| kind.contains(part))
            || charsets.any(|it| !matches!(it, "=utf-8" | "=utf8"))
        {
            return Err(Flaw::ambiguous("The body's Content-Type is not that of JSON in UTF-8"));
        }
        str::from_utf8(bytes).map_err(|_| Flaw::ambiguous("The body is not UTF-8"))
    }

    /// The parameters that an origin would find in the body, if it went by the Content-Type and not by the look.
    fn form(&self, text: &'a str) -> impl Iterator<Item = String> {
        let is_form = matches!(self.media_type().as_str(), "" | "application/x-www-form-urlencoded");
        parameters(if is_form { text } else { "" }).map(|(name, ..)| name.into_owned())
    }

    /// Rails and its like merge the query into the body. A parameter that has conditions of its own is safe.
    fn check_no_parameter_sets(&self, json: &Keys, query: &Keys, text: &'a str) -> Result<(), Flaw> {
        let in_query = parameters(self.query).map(|(name, ..)| name.into_owned());
        let mut names = in_query.filter(|name| query.get(name).is_none()).chain(self.form(text));
        if names.any(|name| json.could_be_set_by(&name)) {
            return Err(Flaw::ambiguous(
                "A key of the JSON body could also be set by a query or form parameter",
            ));
        }
        Ok(())
    }

    /// What follows an upgrade is not read as these protocols.
    fn check_no_upgrade(&self) -> Result<(), Flaw> {
        match (self.header)("upgrade") {
            Some(_) => Err(Flaw::ambiguous("What a WebSocket's later messages will ask for cannot be known")),
            None => Ok(()),
        }
    }
}

/// Whether a path is plainly spelled, and its last segment is one of `ends`. The root's is empty.
fn ends_in(request: Request<'_>, ends: &[&str]) -> bool {
    let path = request.path.trim_end_matches('/');
    path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-_.".contains(&byte))
        && !path.contains("..")
        && path.rsplit('/').next().is_some_and(|last| ends.contains(&last))
}

/// The messages of a batch, or the one message.
fn batch(text: &str) -> Result<Vec<&str>, Flaw> {
    const MAX_MESSAGES: usize = 1000;

    if !text.trim_start().starts_with('[') {
        return Ok(vec![text]);
    }
    let invalid = |error| Flaw::ambiguous(format!("The body is not JSON: {error}"));
    // Counted first, in no memory.
    match serde_json::from_str::<Vec<serde::de::IgnoredAny>>(text).map_err(invalid)?.len() {
        0 => Err(Flaw::ambiguous("The body is an empty batch")),
        1..=MAX_MESSAGES => {
            let messages: Vec<&serde_json::value::RawValue> = serde_json::from_str(text).map_err(invalid)?;
            Ok(messages.into_iter().map(|message| message.get()).collect())
        }
        _ => Err(Flaw::too_large(format!("The body is a batch of more than {MAX_MESSAGES} messages"))),
    }
}

impl Findings {
    /// The names of what the request does.
    pub fn operations(&self) -> &[Operation] {
        &self.operations
    }

    /// Whether a rule read the request as MCP.
    pub fn is_mcp(&self) -> bool {
        use crate::Verb::{Mcp, Method, Prompt, Resource, Tool};
        self.operations.iter().any(|it| matches!(it.verb, Mcp | Method | Prompt | Resource | Tool))
    }

    /// Whether a rule looked for `json` keys, which each message of a WebSocket could have.
    pub fn are_about_json(&self) -> bool {
        self.fits.iter().any(|(conditions, _)| !conditions.json.is_empty())
    }

    /// Whether the `json` keys of an `[[ask]]` or a `[[deny]]` fit, or could not be looked for.
    pub fn meet_a_restriction(&self) -> bool {
        self.fits.iter().any(|(it, fit)| it.is_loose && !it.json.is_empty() && *fit != Fit::No)
    }

    pub(crate) fn of(&self, conditions: &Arc<Conditions>) -> Option<&Fit> {
        let known = self.fits.iter().find(|(known, _)| known == conditions);
        known.map(|(_, fit)| fit).filter(|fit| **fit != Fit::Unknown)
    }

    /// Settles what is unknown in the request's favour, and says whether anything was.
    pub(crate) fn assume_the_best(&mut self) -> bool {
        let unknown = self.fits.iter_mut().filter(|(_, fit)| *fit == Fit::Unknown);
        unknown.map(|(conditions, fit)| *fit = (!conditions.is_loose).into()).count() > 0
    }
}
