//! The keys of a `query`, `json` or `arguments` table, and how an origin might spell them.

use std::fmt;

use super::values::{Found, Values};
use crate::text::{listed, toml_string};

/// How many values an owner is shown, and how much of each.
const MAX_SEEN: usize = 16;
const MAX_SHOWN: usize = 1024;

/// The keys that made loose conditions fit, each with its value.
pub(crate) type Seen = Vec<(String, String)>;

/// Sorted, with no name twice.
#[derive(Clone, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct Keys(pub(crate) Vec<Key>);

#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct Key {
    pub(crate) name: String,
    /// In a query, the whole name.
    pub(crate) path: Vec<Segment>,
    pub(crate) values: Values,
}

#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) enum Segment {
    /// A member of an object or, if it is a number, an item of a list.
    Name(String),
    /// Every item or member.
    Each,
}

impl Keys {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether an origin that merges a query or a form into the body could take `parameter` for one of these.
    pub(crate) fn could_be_set_by(&self, parameter: &str) -> bool {
        let sets = |key: &Key| match key.path.as_slice() {
            [Segment::Name(name), ..] => is_same_name(name, stem(parameter)),
            // The wildcard may stand for a part of the parameter's name, or for none.
            [Segment::Each, Segment::Name(name), ..] => {
                parameter.split(['[', ']', '.']).any(|part| is_same_name(name, part.trim()))
            }
            _ => false,
        };
        self.0.iter().any(sets)
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Values> {
        self.0.iter().find(|key| key.name == name).map(|key| &key.values)
    }

    /// A further key narrows strict conditions, and widens loose ones.
    pub(super) fn contain(&self, other: &Self, is_loose: bool) -> bool {
        if is_loose {
            other.0.iter().all(|theirs| self.get(&theirs.name).is_some_and(|it| it.contain(&theirs.values)))
        } else {
            self.0.iter().all(|ours| other.get(&ours.name).is_some_and(|it| ours.values.contain(it)))
        }
    }

    pub(super) fn exclude(&self, other: &Self) -> bool {
        self.0.iter().any(|ours| other.get(&ours.name).is_some_and(|it| ours.values.exclude(it)))
    }
}

/// Gathers what the values of a request come to, one at a time.
pub(super) struct Tally<'a> {
    pub(super) is_loose: bool,
    /// Loose conditions have met a value that fits, or strict ones have missed one.
    is_settled: bool,
    seen: &'a mut Seen,
}

impl<'a> Tally<'a> {
    pub(super) fn new(is_loose: bool, seen: &'a mut Seen) -> Self {
        Self { is_loose, is_settled: false, seen }
    }

    pub(super) fn found(&mut self, key: &Key, found: Found<'_>) {
        if key.values.fit(found, self.is_loose) != self.is_loose {
            return;
        }
        self.is_settled = true;
        if self.is_loose && self.seen.len() < MAX_SEEN {
            let value = found.to_string();
            // Part of a value could be part of a secret, which would then not be masked.
            let value = if value.len() > MAX_SHOWN { format!("({} bytes)", value.len()) } else { value };
            self.seen.push((key.name.clone(), value));
        }
    }

    /// A key has no value here, or only under another spelling.
    pub(super) fn lacks(&mut self) {
        self.is_settled |= !self.is_loose;
    }

    pub(super) fn fits(&self) -> bool {
        self.is_settled == self.is_loose
    }
}

/// A name as an origin sees it that ignores letter case, as Go's and .NET's parsers do, or that stops at NUL.
pub(super) fn folded(name: &str) -> impl Iterator<Item = char> {
    let fold = |letter: char| match letter {
        '\0'..='\x7f' => letter.to_ascii_lowercase(),
        'ſ' => 's',
        'İ' | 'ı' => 'i',
        _ => letter.to_lowercase().next().unwrap_or(letter),
    };
    name.chars().take_while(|letter| *letter != '\0').map(fold)
}

/// Protocol Buffers also take `file_uri` for `fileUri`.
pub(crate) fn is_same_name(a: &str, b: &str) -> bool {
    let plain = |name| folded(name).enumerate().filter(|(at, it)| *at == 0 || *it != '_').map(|(_, it)| it);
    match (a.as_bytes().first(), b.as_bytes().first()) {
        // This runs for each key of each rule, at each member of a large body.
        (Some(a @ 1..0x80), Some(b @ 1..0x80)) if !a.eq_ignore_ascii_case(b) => false,
        _ => a == b || plain(a).eq(plain(b)),
    }
}

/// `a[]`, `a[b]` and `a.b` all set `a`, in one framework or another.
pub(super) fn stem(parameter: &str) -> &str {
    parameter.trim().trim_start_matches('[').split(['[', ']', '.']).next().unwrap_or_default()
}

impl fmt::Display for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entry = |Key { name, values, .. }: &Key| {
            let is_bare = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
            format!("{} = {values}", if is_bare { name.clone() } else { toml_string(name) })
        };
        write!(f, "{{ {} }}", listed(self.0.iter().map(entry)))
    }
}
