//! Who is calling: the entries of `programs`, and what a cell found out about a process.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use globset::{GlobBuilder, GlobMatcher};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::diagnostic::Mistake;
use crate::package::Package;
use crate::printable;
use crate::syntax::paths;

const GLOB_CHARACTERS: [char; 4] = ['*', '?', '[', '{'];

/// The process behind a connection, as far as the cell can tell.
#[derive(Clone, Debug)]
pub enum Caller {
    /// The cell identified it.
    Known(Arc<Program>),
    /// The cell cannot identify programs, so only `programs = ["*"]` rules apply.
    Unknown,
    /// The cell identifies programs, yet has no record of this connection. Always denied.
    Unmarked,
}

/// An identified process. Selectors are resolved where the cell lives, so this is plain data.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct Program {
    /// Its executable.
    pub path: PathBuf,
    /// The script that it was started on, if it is an interpreter.
    pub script: Option<PathBuf>,
    /// The programs that led to it, nearest first.
    pub launchers: Vec<PathBuf>,
    /// The selectors that it is: itself, its script, or the program it is a helper of.
    pub matched: Vec<Selector>,
    /// The selectors that one of its launchers is. They count only for `children = true`.
    pub descends: Vec<Selector>,
    /// Why its identity cannot be trusted, with the remedy. No allow rule that names it then applies.
    pub tainted: Option<String>,
}

/// One entry of `programs`, other than `"*"`. Two selectors are equal when their text is.
#[derive(Clone)]
pub struct Selector {
    text: Arc<str>,
    written: Arc<str>,
    glob: Option<Arc<GlobMatcher>>,
}

/// How a selector picks its files.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum SelectorKind<'a> {
    /// A name to look up on `PATH`.
    Name(&'a str),
    /// An absolute path.
    Path(&'a Path),
    /// A pattern of absolute paths; see [`Selector::matches_path`].
    Glob,
    /// The commands of a package, which cellgate installs out of the cell's reach.
    Package(Package<'a>),
}

/// Text that cannot be an entry of `programs`.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct InvalidSelector(Mistake);

impl Selector {
    pub(crate) fn parse(text: &str) -> Result<Self, Mistake> {
        Self::parse_in(Path::new("."), text)
    }

    pub(crate) fn parse_in(folder: &Path, text: &str) -> Result<Self, Mistake> {
        let invalid = |why: &str, fix: &str| Mistake::new(format!("program `{text}` {why}"), fix);
        if text.is_empty() || text.trim() != text || text.contains(char::is_control) {
            return Err(invalid(
                "is blank, or has stray space",
                "write a name, a path, a path glob or \"*\"",
            ));
        }
        if Package::parse(text).transpose()?.is_some() {
            return Ok(Self { text: text.into(), written: text.into(), glob: None });
        }
        let is_glob = text.contains(GLOB_CHARACTERS);
        if !text.contains('/') {
            if is_glob {
                return Err(invalid(
                    "is a pattern with no directory",
                    "write one such as \"/usr/bin/python3*\"",
                ));
            }
            if text.contains([' ', ',']) {
                return Err(invalid("is not one name", "list each program by itself, without arguments"));
            }
            return Ok(Self { text: text.into(), written: text.into(), glob: None });
        }

        let (base, rest) = paths::split_base(text, folder)?;
        let base = base.to_string_lossy();
        let base = if is_glob { globset::escape(&base) } else { base.into_owned() };
        let absolute = paths::join(Path::new(&base), rest).to_string_lossy().into_owned();
        let glob = is_glob
            .then(|| GlobBuilder::new(&absolute).literal_separator(true).build())
            .transpose()
            .map_err(|error| {
            invalid(&format!("is not a glob: {}", error.kind()), "correct the pattern")
        })?;
        let glob = glob.map(|glob| Arc::new(glob.compile_matcher()));
        Ok(Self { text: absolute.into(), written: text.into(), glob })
    }

    /// For another machine, which has a home and a working directory of its own.
    pub(crate) fn as_written(&self) -> &str {
        &self.written
    }

    /// The selector's text, with `~/` and a relative path made absolute.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Whether it is a name, a path, a glob or a package.
    pub fn kind(&self) -> SelectorKind<'_> {
        match self.glob {
            Some(_) => SelectorKind::Glob,
            None if self.text.starts_with('/') => SelectorKind::Path(Path::new(&*self.text)),
            None => match Package::parse(&self.text) {
                Some(Ok(package)) => SelectorKind::Package(package),
                _ => SelectorKind::Name(&self.text),
            },
        }
    }

    /// Whether a path or glob covers `path`, by text alone. A name covers none: it must be looked up.
    pub fn matches_path(&self, path: &Path) -> bool {
        match &self.glob {
            Some(glob) => glob.is_match(path),
            None => self.kind() == SelectorKind::Path(path),
        }
    }

    /// Whether the text of the two shows that they can pick one file. Links can join any others.
    pub(crate) fn visibly_overlaps(&self, other: &Self) -> bool {
        let picks = |a: &Self, b: &Self| match (a.kind(), b.kind()) {
            (SelectorKind::Name(name), SelectorKind::Path(path)) => path.ends_with(name),
            (SelectorKind::Glob, SelectorKind::Path(path)) => a.matches_path(path),
            _ => false,
        };
        self == other || picks(self, other) || picks(other, self)
    }
}

impl FromStr for Selector {
    type Err = InvalidSelector;

    fn from_str(text: &str) -> Result<Self, InvalidSelector> {
        Self::parse(text).map_err(InvalidSelector)
    }
}

impl PartialEq for Selector {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for Selector {}

impl Hash for Selector {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.text.hash(state);
    }
}

impl Ord for Selector {
    fn cmp(&self, other: &Self) -> Ordering {
        self.text.cmp(&other.text)
    }
}

impl PartialOrd for Selector {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl fmt::Debug for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.text, f)
    }
}

impl Serialize for Selector {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.text)
    }
}

impl<'de> Deserialize<'de> for Selector {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Known(program) => {
                f.pad(&printable(&program.script.as_ref().unwrap_or(&program.path).to_string_lossy()))
            }
            Self::Unknown | Self::Unmarked => f.pad("an unknown program"),
        }
    }
}
