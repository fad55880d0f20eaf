//! Finds the files that a name, a path or a glob stands for.

use std::fs;
use std::path::{Path, PathBuf};

use cellgate_policy_lang::{Selector, SelectorKind};
use walkdir::WalkDir;

use super::file::{Found, is_executable};
use crate::view::{Layout, Trail, search_path};

/// How many entries a glob is tried against at start. Later ones match by their real path only.
const GLOB_LIMIT: usize = 20_000;

#[derive(Default)]
pub(super) struct Lookup {
    directories: Vec<PathBuf>,
}

impl Lookup {
    /// A name must never come to mean a file that a cell wrote.
    pub(super) fn outside_writable(layout: &Layout) -> Self {
        let is_safe = |directory: &PathBuf| {
            let trail = Trail::of(directory);
            trail.exists && !trail.detours().chain([trail.end.as_path()]).any(|step| layout.is_writable(step))
        };
        Self { directories: search_path().into_iter().filter(is_safe).collect() }
    }

    pub(super) fn selector(&self, selector: &Selector) -> Vec<Found> {
        let found = match selector.kind() {
            SelectorKind::Name(name) => self.every(name).take(1).collect(),
            SelectorKind::Path(path) => Found::at(path).into_iter().collect(),
            _ => expand(selector),
        };
        found.into_iter().flat_map(with_versions).collect()
    }

    /// Each program of this name on `PATH`, in order.
    pub(super) fn every(&self, name: &str) -> impl Iterator<Item = Found> {
        let candidates = self.directories.iter().map(move |directory| directory.join(name));
        candidates.filter(|path| is_executable(path)).filter_map(|path| Found::at(&path))
    }
}

/// The file and, if it is a version manager's shim, each installed version of its program. They
/// count as the program however they are started, since a virtual environment links straight to one.
pub(super) fn with_versions(file: Found) -> Vec<Found> {
    let entries = |directory: PathBuf| {
        fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
    };
    let mut files = Vec::new();
    if let (Some(manager), Some(name)) = (version_manager(&file.path), file.path.file_name()) {
        let versions =
            entries(manager.join("versions")).chain(entries(manager.join("installs")).flat_map(entries));
        files.extend(versions.filter_map(|version| Found::at(&version.join("bin").join(name))));
    }
    files.insert(0, file);
    files
}

/// The directory of pyenv, rbenv, asdf or the like, if `path` is one of its shims.
pub(super) fn version_manager(path: &Path) -> Option<&Path> {
    path.parent().filter(|directory| directory.ends_with("shims"))?.parent()
}

fn expand(glob: &Selector) -> Vec<Found> {
    let pattern = Path::new(glob.as_str());
    let is_literal = |part: &Path| !part.to_string_lossy().contains(['*', '?', '[', '{']);
    let Some(top) = pattern.ancestors().find(|part| is_literal(part)) else { return Vec::new() };
    let depth =
        if glob.as_str().contains("**") { usize::MAX } else { pattern.iter().count() - top.iter().count() };
    let entries = WalkDir::new(top).max_depth(depth).into_iter().take(GLOB_LIMIT).flatten();
    let programs = entries.filter(|entry| glob.matches_path(entry.path()) && is_executable(entry.path()));
    programs.filter_map(|entry| Found::at(entry.path())).collect()
}
