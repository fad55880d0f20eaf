//! One entry of `paths`.

use std::fmt;

use percent_encoding::percent_decode_str;

use super::wildcard::{MAX_BYTES, Wildcard};
use crate::diagnostic::Mistake;
use crate::pattern::readings::{Reading, spell_canonically};

#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct PathPattern {
    text: String,
    written: Wildcard,
    /// The same, with a package's scope spelled as npm's clients send it.
    scoped: Vec<Wildcard>,
    /// With its own escapes decoded, to compare with a path whose escapes the origin decoded.
    decoded: Wildcard,
    /// Both of those, ignoring letter case.
    folded: [Wildcard; 2],
}

impl PathPattern {
    pub(crate) fn parse(text: &str) -> Result<Self, Mistake> {
        if let Some((why, fix)) = flaw(text) {
            return Err(Mistake::new(format!("path `{text}` {why}"), fix));
        }
        Self::compile(spell_canonically(text)).ok_or_else(|| {
            Mistake::new(format!("this path is longer than {MAX_BYTES} bytes"), "shorten it with a wildcard")
        })
    }

    fn compile(text: String) -> Option<Self> {
        let decode = |literal: &str| percent_decode_str(literal).collect::<Vec<u8>>();
        let written = Wildcard::new(&text, b'/', |literal| literal.into())?;
        let decoded = Wildcard::new(&text, b'/', decode)?;
        let scoped = scoped_spellings(&text)
            .filter_map(|text| Wildcard::new(&text, b'/', |literal| literal.into()))
            .collect();
        Some(Self {
            folded: [written.ignoring_case(), decoded.ignoring_case()],
            written,
            scoped,
            decoded,
            text,
        })
    }

    fn spellings(&self) -> impl Iterator<Item = &Wildcard> {
        [&self.written].into_iter().chain(&self.scoped)
    }

    pub(crate) fn matches(&self, reading: &Reading<'_>) -> bool {
        let bytes = || reading.bytes.iter().copied();
        self.spellings().any(|one| one.matches(bytes()))
            || (reading.is_rewritten && self.decoded.matches(bytes()))
    }

    /// Whether an origin that ignores letter case and a trailing slash would see a match.
    pub(crate) fn matches_loosely(&self, reading: &Reading<'_>) -> bool {
        let bare = reading.bytes.strip_suffix(b"/").unwrap_or(&reading.bytes);
        let bytes = || bare.iter().copied();
        self.folded.iter().any(|folded| folded.matches(bytes()) || folded.matches(bytes().chain([b'/'])))
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.spellings().any(|ours| other.spellings().any(|theirs| ours.overlaps(theirs)))
    }

    pub(crate) fn contains(&self, other: &Self) -> bool {
        other.spellings().all(|theirs| self.spellings().any(|ours| ours.contains(theirs)))
    }

    /// How every path begins that it matches, even loosely, in lower case. An escape or a scope has other spellings.
    pub(crate) fn stem(&self) -> String {
        self.text.split(['*', '%', '@']).next().unwrap_or_default().trim_end_matches('/').to_ascii_lowercase()
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.text
    }

    /// Automata that between them tell apart any two paths which [`Self::matches`] does, and if `loosely`,
    /// any two which [`Self::matches_loosely`] does.
    pub(crate) fn automata(&self, loosely: bool) -> Vec<Wildcard> {
        let folded = self.folded.iter().filter(|_| loosely);
        let folded = folded.flat_map(|one| [one.clone(), one.with_trailing_separator()]);
        self.spellings().chain([&self.decoded]).cloned().chain(folded).collect()
    }
}

/// A registry takes `@scope%2Fname` for `@scope/name`. No other encoded slash stands for a plain one: a server
/// that does not decode it would find a neighbour of the tree, such as the project `group%2Fother`.
fn scoped_spellings(text: &str) -> impl Iterator<Item = String> {
    let parts = text.split_once("/@").and_then(|(before, rest)| Some((before, rest.split_once('/')?)));
    parts
        .into_iter()
        .flat_map(|(before, (scope, name))| ["@", "%40"].map(|at| format!("{before}/{at}{scope}%2F{name}")))
}

/// Why the pattern would not match what its author meant, and the fix.
fn flaw(text: &str) -> Option<(&'static str, String)> {
    Some(if text.contains("://") {
        ("is a URL", "put the host in `hosts`, and only the path here".into())
    } else if !text.starts_with('/') {
        ("does not start with `/`", format!("write \"/{text}\""))
    } else if text.contains(['?', '#']) {
        ("has a query or a fragment", "rules see only the path: remove everything from `?` or `#` on".into())
    } else if text.contains(['{', '}', '[', ']']) {
        ("has brackets, which are not wildcards", "use `*` for one segment, or list each path".into())
    } else if text.contains("***") {
        ("has three stars in a row", "`*` stays within a segment, and `**` crosses segments".into())
    } else if text.contains("//")
        || text.contains('\\')
        || text.split('/').any(|part| matches!(part, "." | ".."))
    {
        ("has a doubled slash, a backslash or a dot segment", "write the path that it resolves to".into())
    } else if text.trim() != text {
        ("ends in a space", "remove the space, or write it as %20".into())
    } else {
        return None;
    })
}

impl fmt::Display for PathPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}
