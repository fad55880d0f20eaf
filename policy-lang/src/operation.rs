//! The names of what a request or a login does, as rules match them and as the log's `action` holds them.

use std::fmt;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use crate::text::listed;

/// A cell chooses the names, so the log takes only this many, and this much of each.
const MAX_LOGGED: usize = 64;
const MAX_NAME: usize = 256;
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

/// One thing that is done. It displays as in the log: `push refs/heads/main`.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Operation {
    /// What is done.
    pub verb: Verb,
    /// What it is done to. It may be empty.
    pub name: String,
    /// A tool's arguments, as JSON. `None` where they are not known.
    pub(crate) arguments: Option<String>,
}

/// What an [`Operation`] does, and so what its name is.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Verb {
    /// Reads a git repository, or lists its refs ahead of a push.
    Fetch,
    /// Writes to a git repository. The refs follow as operations of their own.
    Write,
    /// Makes or moves a ref.
    Push,
    /// Deletes a ref.
    Delete,
    /// A push has options, which some forges take for commands.
    PushOptions,
    /// A root field of a GraphQL query.
    Query,
    /// A root field of a GraphQL mutation.
    Mutation,
    /// A root field of a GraphQL subscription.
    Subscription,
    /// A method of MCP's handshake or listing.
    Mcp,
    /// A method of MCP that no key covers.
    Method,
    /// Calls an MCP tool.
    Tool,
    /// Gets an MCP prompt.
    Prompt,
    /// Reads an MCP resource. Its URI is a value, and is not logged.
    Resource,
    /// Logs in to a database.
    Database,
    /// Opens an SSH channel for anything but git: `shell`, `exec`, or a subsystem's name.
    Channel,
}

const WORDS: [(Verb, &str); 15] = [
    (Verb::Fetch, "fetch"),
    (Verb::Write, "write"),
    (Verb::Push, "push"),
    (Verb::Delete, "delete"),
    (Verb::PushOptions, "push-options"),
    (Verb::Query, "query"),
    (Verb::Mutation, "mutation"),
    (Verb::Subscription, "subscription"),
    (Verb::Mcp, "mcp"),
    (Verb::Method, "method"),
    (Verb::Tool, "tool"),
    (Verb::Prompt, "prompt"),
    (Verb::Resource, "resource"),
    (Verb::Database, "database"),
    (Verb::Channel, "channel"),
];

/// Text that is not a list of operations.
#[derive(Debug, thiserror::Error)]
#[error(
    "this is not an action; write one as the log does, such as \"push refs/heads/main\", \
     \"mutation createIssue\", \"tool get_issue\" or \"database app\""
)]
pub struct InvalidAction;

impl Operation {
    /// With no arguments known.
    pub fn new(verb: Verb, name: impl Into<String>) -> Self {
        Self { verb, name: name.into(), arguments: None }
    }

    /// The log's `action`. `None` if there are no operations.
    pub fn action(operations: &[Self]) -> Option<String> {
        let (logged, more) = operations.split_at(operations.len().min(MAX_LOGGED));
        let more = (!more.is_empty()).then(|| format!("and {} more", more.len()));
        Some(listed(logged.iter().map(Self::to_string).chain(more))).filter(|text| !text.is_empty())
    }

    /// Reads an `action`. One that was cut short is an error.
    pub fn parse_action(text: &str) -> Result<Vec<Self>, InvalidAction> {
        let one = |text: &str| {
            let (word, name) = text.trim().split_once(' ').unwrap_or((text.trim(), ""));
            let (verb, _) = WORDS.iter().find(|(_, known)| *known == word).filter(|_| !name.contains('…'))?;
            Some(Self::new(*verb, percent_decode_str(name.trim()).decode_utf8().ok()?))
        };
        text.split(", ").map(one).collect::<Option<_>>().ok_or(InvalidAction)
    }
}

impl fmt::Display for Verb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(WORDS.iter().find(|(verb, _)| verb == self).map_or("", |(_, word)| word))
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.name.is_empty() || self.verb == Verb::Resource {
            return self.verb.fmt(f);
        }
        let (name, rest) = self.name.split_at(self.name.floor_char_boundary(MAX_NAME));
        let cut = if rest.is_empty() { "" } else { "…" };
        write!(f, "{} {}{cut}", self.verb, utf8_percent_encode(name, ESCAPED))
    }
}
