//! What a sweep did, in words for the owner.

use std::io;
use std::path::{Path, PathBuf};

const MAX_NAMED: usize = 20;

pub(super) struct Outcome {
    aside: PathBuf,
    /// Files of which the cell's version was moved.
    pub(super) set_aside: Vec<PathBuf>,
    /// Where those versions are that could not be moved to the state directory.
    pub(super) stranded: Vec<PathBuf>,
    /// Files that the cell had removed.
    pub(super) restored: Vec<PathBuf>,
    /// The names of git settings that the cell changed in vain.
    pub(super) dropped_settings: Vec<String>,
    pub(super) lost_work_trees: Vec<PathBuf>,
    failures: Vec<String>,
}

impl Outcome {
    pub(super) fn new(aside: PathBuf) -> Self {
        let (set_aside, stranded, restored, dropped_settings, lost_work_trees, failures) = Default::default();
        Self { aside, set_aside, stranded, restored, dropped_settings, lost_work_trees, failures }
    }

    pub(super) fn aside_path(&self, path: &Path) -> PathBuf {
        self.aside.join(path.strip_prefix("/").unwrap_or(path))
    }

    pub(super) fn fail(&mut self, what: &str, error: &io::Error) {
        self.failures.push(format!("{what}: {error}"));
    }

    /// A line each. They hold names that the cell chose.
    pub(super) fn lines(self) -> Vec<String> {
        let mut lines = Vec::new();
        if !self.set_aside.is_empty() {
            lines.push(
                "the cell changed files that your tools obey, or that it saw masked. Yours are as they were; \
                 to let it change an obeyed file, name that in `[cell] write`. Its versions are kept:"
                    .to_owned(),
            );
        }
        let kept =
            |path: &PathBuf| format!("  {}: {}", short(path).display(), self.aside_path(path).display());
        lines.extend(self.set_aside.iter().take(MAX_NAMED).map(kept));
        if let Some(more @ 1..) = self.set_aside.len().checked_sub(MAX_NAMED) {
            lines.push(format!("  and {more} more in {}", self.aside.display()));
        }
        if !self.stranded.is_empty() {
            lines.push(format!(
                "the state directory had no room for some, which are at {}",
                listed(&self.stranded)
            ));
        }
        if !self.restored.is_empty() {
            lines.push(format!(
                "the cell removed {}, which your tools obey; yours are back",
                listed(&self.restored)
            ));
        }
        if !self.dropped_settings.is_empty() {
            lines.push(format!(
                "git's {} stayed as you had them: a cell's setting is kept only if it runs nothing, redirects \
                 none of your remotes, and you have not changed it meanwhile",
                listed(&self.dropped_settings)
            ));
        }
        if !self.lost_work_trees.is_empty() {
            lines.push(format!(
                "the git worktree {} lay outside the shared folders, and went with the cell. Its commits are kept; \
                 `git worktree prune` frees its branch. To keep one, add it inside the project, or list its parent \
                 in `[cell] write`",
                listed(&self.lost_work_trees)
            ));
        }
        lines.extend(self.failures.into_iter().take(MAX_NAMED));
        lines
    }
}

/// The first few by name, from the working directory if they lie in it.
pub(super) fn listed(paths: &[impl AsRef<Path>]) -> String {
    const FEW: usize = 6;
    let names: Vec<String> =
        paths.iter().take(FEW).map(|path| short(path.as_ref()).display().to_string()).collect();
    let more = paths.len().checked_sub(FEW).filter(|&more| more > 0).map(|more| format!(" and {more} more"));
    names.join(", ") + &more.unwrap_or_default()
}

fn short(path: &Path) -> &Path {
    std::env::current_dir().ok().and_then(|here| path.strip_prefix(here).ok()).unwrap_or(path)
}
