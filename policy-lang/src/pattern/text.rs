//! A pattern for a name or a value inside a request: a ref, a field, a tool, a string.

use std::fmt;

use super::wildcard::{MAX_BYTES, Wildcard, samples};
use crate::diagnostic::Mistake;

/// No UTF-8 has this byte, so a `*` never stops.
const NO_SEPARATOR: u8 = 0xff;

#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct TextPattern {
    text: String,
    exact: Wildcard,
    folded: Wildcard,
}

impl TextPattern {
    /// `*` stands for any text.
    pub(crate) fn parse(text: &str) -> Result<Self, Mistake> {
        // A last `**` is matched without reading the rest, which may be a whole image.
        let stem = text.trim_end_matches('*');
        Self::compile(text, &if stem == text { text.to_owned() } else { format!("{stem}**") }, NO_SEPARATOR)
    }

    /// `*` stays between slashes, and `**` crosses them.
    pub(crate) fn parse_segments(text: &str) -> Result<Self, Mistake> {
        Self::compile(text, text, b'/')
    }

    fn compile(text: &str, pattern: &str, separator: u8) -> Result<Self, Mistake> {
        let exact = Wildcard::new(pattern, separator, |literal| literal.into()).ok_or_else(|| {
            Mistake::new(format!("this is longer than {MAX_BYTES} bytes"), "shorten it with a wildcard")
        })?;
        Ok(Self { text: text.to_owned(), folded: exact.ignoring_case(), exact })
    }

    /// `loosely`, it matches as an origin would that ignores letter case and surrounding space.
    pub(crate) fn matches(&self, text: &str, loosely: bool) -> bool {
        self.exact.matches(text.bytes()) || (loosely && self.folded.matches(text.trim().bytes()))
    }

    pub(crate) fn contains(&self, other: &Self) -> bool {
        self == other || self.exact.contains(&other.exact)
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.folded.overlaps(&other.folded)
    }

    /// A text of each sort that `patterns` tell apart, as far as that can be found out.
    pub(crate) fn examples<'a>(patterns: impl IntoIterator<Item = &'a Self>) -> Vec<String> {
        let patterns: Vec<_> = patterns.into_iter().collect();
        let found = samples(&patterns.iter().map(|one| &one.exact).collect::<Vec<_>>()).unwrap_or_default();
        let found = found.into_iter().filter_map(|text| String::from_utf8(text).ok());
        let plain = patterns.iter().map(|one| one.text.replace("**", "*").replace('*', "x"));
        plain
            .chain(found.map(|text| text.replace(char::is_control, "x")))
            .filter(|it| !it.is_empty())
            .collect()
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.text
    }
}

impl fmt::Display for TextPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}
