//! Globs in `read`, `write` and `devices`, which are expanded when a cell starts.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher};

use crate::diagnostic::Mistake;
use crate::syntax::paths;

const MAX_MATCHES: usize = 1024;
const MAX_SEARCHED: usize = 100_000;

/// A path with `*` or `?` in it, as a shell reads it.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct PathGlob {
    /// Taken as it is, whatever characters it has.
    base: PathBuf,
    names: Vec<String>,
}

impl PathGlob {
    /// `None` if `text` is a plain path. Brackets alone do not make a glob, since folders have them in their names.
    pub(crate) fn parse(folder: &Path, text: &str) -> Option<Result<Self, Mistake>> {
        let parse = || {
            let (base, rest) = paths::split_base(text, folder)?;
            let names: Vec<String> =
                rest.split('/').filter(|name| !["", "."].contains(name)).map(Into::into).collect();
            let invalid =
                |why: &str| Mistake::new(format!("`{text}` is not a glob: {why}"), "correct the pattern");
            if names.iter().skip_while(|name| !is_pattern(name)).any(|name| name == "..") {
                return Err(invalid("`..` follows a wildcard"));
            }
            names.iter().try_for_each(|name| {
                matcher(name).map(drop).map_err(|error| invalid(&error.kind().to_string()))
            })?;
            Ok(Self { base, names })
        };
        text.contains(['*', '?']).then(parse)
    }

    /// The files and folders that it matches now, or why they are too many. A wildcard matches no leading dot,
    /// and `**` follows no link.
    pub fn expand(&self) -> Result<BTreeSet<PathBuf>, String> {
        let (mut found, mut searched) = (BTreeSet::new(), 0);
        let matchers: Vec<_> = self.names.iter().map(|name| matcher(name).ok()).collect();
        let mut waiting = vec![(self.base.clone(), 0)];
        while let Some((path, at)) = waiting.pop() {
            let (Some(name), Some(Some(matcher))) = (self.names.get(at), matchers.get(at)) else {
                found.extend(path.exists().then_some(path));
                continue;
            };
            if !is_pattern(name) {
                waiting.push((path.join(name), at + 1));
                continue;
            }
            // At the end it stands for what is in the folder, which is shared with all beneath it.
            let is_recursive = name == "**" && at + 1 < self.names.len();
            for entry in path.read_dir().into_iter().flatten().flatten() {
                searched += 1;
                let is_hidden =
                    entry.file_name().as_encoded_bytes().starts_with(b".") && !name.starts_with('.');
                if is_recursive && !is_hidden && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    waiting.push((entry.path(), at));
                } else if !is_recursive && !is_hidden && matcher.is_match(entry.file_name()) {
                    waiting.push((entry.path(), at + 1));
                }
                if searched > MAX_SEARCHED {
                    return Err(format!("it takes a search of more than {MAX_SEARCHED} names"));
                }
            }
            waiting.extend(is_recursive.then_some((path, at + 1)));
        }
        if found.len() > MAX_MATCHES {
            Err(format!("it matches more than {MAX_MATCHES} paths"))
        } else {
            Ok(found)
        }
    }

    /// The folder that holds all that it matches.
    pub fn top(&self) -> PathBuf {
        self.base.join(self.names.iter().take_while(|name| !is_pattern(name)).collect::<PathBuf>())
    }
}

fn is_pattern(name: &str) -> bool {
    name.contains(['*', '?', '[', '{', '\\'])
}

fn matcher(name: &str) -> Result<GlobMatcher, globset::Error> {
    GlobBuilder::new(name).build().map(|glob| glob.compile_matcher())
}

impl fmt::Display for PathGlob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.base.join(self.names.join("/")).display().fmt(f)
    }
}
