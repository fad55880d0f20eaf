//! Patterns of shared files: the entries of `hide` and `show`.

use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher};

use crate::diagnostic::Mistake;
use crate::syntax::paths;

/// A pattern of absolute paths. Two are equal when their text is.
#[derive(Clone, Debug)]
pub(crate) struct FilePattern(GlobMatcher);

impl FilePattern {
    /// As in `.gitignore`, a pattern with no slash but at its end matches a name at any depth.
    pub(crate) fn parse(folder: &Path, text: &str) -> Result<Self, Mistake> {
        let trimmed = text.strip_suffix('/').unwrap_or(text);
        let (base, rest) = paths::split_base(trimmed, folder)?;
        let pattern = if trimmed.starts_with("**/") {
            trimmed.to_owned()
        } else if trimmed.contains('/') || trimmed == "~" {
            let climbed = Path::new(rest).iter().take_while(|part| *part == "..").count();
            let base = base.ancestors().nth(climbed).unwrap_or(Path::new("/"));
            let rest: Vec<&str> = rest.split('/').skip(climbed).collect();
            let base = globset::escape(&base.to_string_lossy());
            paths::join(base.as_ref(), &rest.join("/")).to_string_lossy().into_owned()
        } else {
            format!("**/{trimmed}")
        };
        let glob = GlobBuilder::new(&pattern).literal_separator(true).build().map_err(|error| {
            Mistake::new(format!("`{text}` is not a glob: {}", error.kind()), "correct the pattern")
        })?;
        Ok(Self(glob.compile_matcher()))
    }

    /// Whether it matches this absolute path itself.
    pub(crate) fn matches(&self, path: &Path) -> bool {
        self.0.is_match(path)
    }

    /// The folder or file that holds all that it matches, up to its first wildcard.
    pub(crate) fn base(&self) -> PathBuf {
        let is_literal = |name: &&OsStr| !name.to_string_lossy().contains(['*', '?', '[', '{', '\\']);
        Path::new(self.as_str()).iter().take_while(is_literal).collect()
    }

    /// The pattern, made absolute.
    pub(crate) fn as_str(&self) -> &str {
        self.0.glob().glob()
    }
}

impl PartialEq for FilePattern {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl Eq for FilePattern {}

impl fmt::Display for FilePattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_matches_at_any_depth_and_a_path_from_the_working_directory() {
        let here = std::env::current_dir().unwrap();
        let matches =
            |pattern, path: &str| FilePattern::parse(&here, pattern).unwrap().matches(&here.join(path));
        assert!(matches("*.pem", "a/b/c.pem") && matches("**/*.pem", "/data/c.pem"));
        assert!(matches("keys/", "a/keys") && !matches("*.pem", "c.pem.txt"));
        assert!(matches("./keys/*", "keys/a") && !matches("keys/*", "deep/keys/a"));
        let beside = here.with_file_name("data").join("set");
        assert!(matches("../data/*", beside.to_str().unwrap()));
        assert!(FilePattern::parse(&here, "a[").is_err() && FilePattern::parse(&here, "").is_err());
    }
}
