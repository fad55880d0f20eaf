//! Where a link or a program may be the work of an earlier cell or of a stranger's commit, and not the owner's.

use std::env;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::process::geteuid;

use super::{Layout, Trail};

/// Where a project keeps tools of its own. npm keeps the global ones in `lib/node_modules`.
const PROJECT_TOOLS: &[&str] = &[".venv", "venv", ".direnv", "node_modules"];

/// Says whether a link or a file was made where and when some cell could write. Only the gateway's history knows.
pub type IsPlanted<'a> = &'a dyn Fn(&Path) -> bool;

/// The outermost work tree that holds a real path. Some keep their whole home in one, which says nothing.
pub fn repository_around(path: &Path) -> Option<&Path> {
    let home = env::home_dir().and_then(|home| home.canonicalize().ok());
    let is_below_home = |top: &&Path| !home.as_ref().is_some_and(|home| home.starts_with(top));
    path.ancestors().filter(is_below_home).filter(|top| top.join(".git").exists()).last()
}

/// Whether an earlier cell may have left a program, or a link on the way to it.
pub fn is_planted_program(path: &Path, is_planted: IsPlanted<'_>) -> bool {
    let Trail { steps, links, end, .. } = Trail::of(path);
    // Old history is coarse, and could take an upgrade of the system for a cell's work.
    let is_roots = |step: &PathBuf| step.symlink_metadata().is_ok_and(|it| it.uid() == 0);
    let is_out_of_reach = !geteuid().is_root() && steps.iter().all(is_roots);
    !is_out_of_reach && links.iter().map(|(link, _)| link).chain([&end]).any(|entry| is_planted(entry))
}

pub(super) fn repository_here() -> Option<PathBuf> {
    repository_around(&env::current_dir().ok()?).map(Path::to_owned)
}

impl Layout {
    /// The current repository, or the tools of any project, that a real path lies in.
    pub(super) fn project_of<'a>(&'a self, path: &'a Path) -> Option<&'a Path> {
        let is_projects_own = |folder: &&Path| {
            PROJECT_TOOLS.iter().any(|name| folder.ends_with(name))
                && !folder.ancestors().any(|above| above.ends_with("lib/node_modules"))
        };
        let repository = self.repository().filter(|top| path.starts_with(top));
        repository.or_else(|| path.ancestors().filter(is_projects_own).last())
    }

    /// Whether this cell or an earlier one could have written what is at a real path.
    pub(crate) fn may_be_a_cells(&self, path: &Path) -> bool {
        self.is_writable(path) || self.project_of(path).is_some()
    }

    /// Whether no name on the way to `path` lies in a project, or where this cell can write.
    pub(crate) fn is_outside_projects(&self, path: &Path) -> bool {
        !Trail::of(path).steps.iter().any(|step| self.may_be_a_cells(step))
    }

    /// Whether a program can be run outside the cell: no cell chose it, or any name on the way to it.
    pub(crate) fn is_owners_program(&self, path: &Path, is_planted: IsPlanted<'_>) -> bool {
        self.is_outside_projects(path) && !is_planted_program(path, is_planted)
    }

    /// Follows a path to one of the owner's settings. `None` if a cell could have made it lead to any other file.
    pub(crate) fn owners_trail(&self, path: &Path, is_planted: IsPlanted<'_>) -> Option<Trail> {
        let trail = Trail::of(path);
        let is_diverted = trail.links.iter().any(|(link, _)| self.is_writable(link) || is_planted(link));
        (trail.exists && !is_diverted).then_some(trail)
    }
}
