//! Finds the files that a name, a path, a glob or a package stands for.

use std::path::{Path, PathBuf};

use cellgate_policy_lang::{Selector, SelectorKind};
use serde::{Deserialize, Serialize};

use super::file::Found;
use super::packages;
use crate::view::{Layout, Root, Trail, rustup_home, search_path};

/// How many entries a glob is tried against at start. Later ones match by their real path only.
const GLOB_LIMIT: usize = 20_000;

/// Where the owner's environment, or a container's, says that programs are.
#[derive(Default, Deserialize, Serialize)]
pub(crate) struct ToolPaths {
    pub(crate) directories: Vec<PathBuf>,
    pub(crate) rustup_home: Option<PathBuf>,
}

impl ToolPaths {
    pub(super) fn of_owner() -> Self {
        Self { directories: search_path(), rustup_home: rustup_home() }
    }
}

#[derive(Default)]
pub(super) struct Lookup {
    pub(super) root: Root,
    pub(super) paths: ToolPaths,
    /// Where packages are, unless the cell could have written them.
    packages: Option<PathBuf>,
}

impl Lookup {
    /// A name must never come to mean a file that a cell wrote. A container's root counts as its
    /// image's work even if it is writable, since its programs have nowhere else to be.
    pub(super) fn outside_writable(mut paths: ToolPaths, layout: &Layout) -> Self {
        let root = layout.root().clone();
        let is_in_image = |path: &Path| !root.is_the_hosts() && layout.is_on_root_mount(path);
        paths.directories.retain(|directory| {
            let trail = Trail::under(&root, directory);
            let mut steps = trail.detours().chain([trail.end.as_path()]);
            trail.exists && steps.all(|step| !layout.is_writable(step) || is_in_image(step))
        });
        let packages = root.is_the_hosts().then(|| packages::store(layout).ok()).flatten();
        Self { root, paths, packages }
    }

    pub(super) fn selector(&self, selector: &Selector) -> Vec<Found> {
        let found = match selector.kind() {
            SelectorKind::Name(name) => self.every(name).take(1).collect(),
            SelectorKind::Path(path) => self.file(path).into_iter().collect(),
            SelectorKind::Glob => self.expand(selector),
            SelectorKind::Package(package) => {
                let commands = self.packages.as_ref().and_then(|store| packages::commands(store, package));
                commands.iter().flat_map(|it| self.root.entries(it)).filter_map(|it| self.file(&it)).collect()
            }
        };
        found.into_iter().flat_map(|file| self.with_versions(file)).collect()
    }

    pub(super) fn file(&self, path: &Path) -> Option<Found> {
        Found::at(&self.root, path)
    }

    /// Each program of this name on `PATH`, in order.
    pub(super) fn every(&self, name: &str) -> impl Iterator<Item = Found> {
        let candidates = self.paths.directories.iter().map(move |directory| directory.join(name));
        candidates.filter_map(|path| Found::executable_at(&self.root, &path))
    }

    /// The file and, if it is a version manager's shim, each installed version of its program. They
    /// count as the program however they are started, since a virtual environment links straight to one.
    pub(super) fn with_versions(&self, file: Found) -> Vec<Found> {
        let entries = |directory: PathBuf| self.root.entries(&directory).into_iter();
        let mut files = Vec::new();
        if let (Some(manager), Some(name)) = (version_manager(&file.path), file.path.file_name()) {
            let versions =
                entries(manager.join("versions")).chain(entries(manager.join("installs")).flat_map(entries));
            let places = versions.flat_map(|version| [version.join("bin").join(name), version.join(name)]);
            files.extend(places.filter_map(|place| self.file(&place)));
        }
        files.insert(0, file);
        files
    }

    fn expand(&self, glob: &Selector) -> Vec<Found> {
        let pattern = Path::new(glob.as_str());
        let is_literal = |part: &Path| !part.to_string_lossy().contains(['*', '?', '[', '{']);
        let Some(top) = pattern.ancestors().find(|part| is_literal(part)) else { return Vec::new() };
        let depth = if glob.as_str().contains("**") {
            usize::MAX
        } else {
            pattern.iter().count() - top.iter().count()
        };
        let matching = self.root.walk(top, depth).take(GLOB_LIMIT).filter(|path| glob.matches_path(path));
        matching.filter_map(|path| Found::executable_at(&self.root, &path)).collect()
    }
}

/// The directory of pyenv, rbenv, asdf or the like, if `path` is one of its shims.
pub(super) fn version_manager(path: &Path) -> Option<&Path> {
    path.parent().filter(|directory| directory.ends_with("shims"))?.parent()
}
