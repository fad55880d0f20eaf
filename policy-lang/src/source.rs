//! The files that a policy came from, and places in them.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// One file or preset of a policy.
#[derive(Debug)]
pub struct Source {
    name: String,
    path: Option<PathBuf>,
    text: String,
    /// Where the cell's paths and programs start from.
    working_directory: PathBuf,
    line_starts: Vec<usize>,
}

/// A stretch of a source. Displays as `FILE:LINE`.
#[derive(Clone)]
pub(crate) struct Location {
    pub(crate) source: Arc<Source>,
    pub(crate) span: Range<usize>,
}

impl Source {
    pub(crate) fn new(name: String, path: Option<PathBuf>, text: String) -> Arc<Self> {
        Self::working_in(".".as_ref(), name, path, text)
    }

    pub(crate) fn working_in(folder: &Path, name: String, path: Option<PathBuf>, text: String) -> Arc<Self> {
        let line_starts = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect();
        Arc::new(Self { name, path, text, working_directory: folder.to_owned(), line_starts })
    }

    /// The path as the owner wrote it, or `preset:NAME`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The absolute path, with symbolic links left as they are. A preset has none.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// The text as it was read.
    pub fn text(&self) -> &str {
        &self.text
    }

    pub(crate) fn working_directory(&self) -> &Path {
        &self.working_directory
    }

    /// What paths in this source are relative to.
    pub(crate) fn directory(&self) -> &Path {
        self.path().and_then(Path::parent).unwrap_or(Path::new("."))
    }
}

impl Location {
    pub(crate) fn line(&self) -> usize {
        self.source.line_starts.partition_point(|start| *start <= self.span.start)
    }

    pub(crate) fn is_in_preset(&self) -> bool {
        self.source.path.is_none()
    }

    /// The whole lines that the place touches, and where in them it lies.
    pub(crate) fn excerpt(&self) -> (&str, Range<usize>) {
        let Source { text, line_starts, .. } = &*self.source;
        let start = line_starts.get(self.line().saturating_sub(1)).copied().unwrap_or(0);
        let following = line_starts.partition_point(|start| *start <= self.span.end);
        let end = line_starts.get(following).copied().unwrap_or(text.len());
        (text.get(start..end).unwrap_or_default(), self.span.start - start..self.span.end.min(end) - start)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.source.name, self.line())
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
