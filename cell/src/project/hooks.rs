//! Finds the parts of each repository that make the owner's git start a program.

use std::path::{Path, PathBuf};
use std::{fs, io};

use bstr::ByteSlice;

use super::survey::{Findings, Scope};
use super::version::{MAX_FILE_BYTES, make_folder};
use crate::git::{Git, OwnerSettings, Repository, SettingsFile, work_tree_link};
use crate::obeyed::{HOOKS, IN_GIT_FOLDER};
use crate::tree;

#[derive(Default)]
pub(super) struct GitFiles {
    /// Of the repositories at the top of a shared folder, which the owner works in: the cell cannot change them.
    pub(super) frozen: Vec<PathBuf>,
    /// The git folders of linked work trees that the cell cannot write. Its git would take them for gone, and prune them.
    pub(super) other_work_trees: Vec<PathBuf>,
    /// Those that settings name, whether or not they exist: included files and hooks folders.
    pub(super) named: Vec<PathBuf>,
    /// Values of `core.hooksPath` that a new work tree would use too.
    pub(super) relative_hooks: Vec<PathBuf>,
    /// Every settings file of a repository that has more than the usual.
    pub(super) settings: Vec<SettingsFile>,
}

impl GitFiles {
    /// `tops` are the repositories that the owner works in.
    pub(super) fn find(
        git: Option<&Git>,
        owner: &OwnerSettings,
        tops: &[Repository],
        found: &Findings,
        scope: &Scope,
    ) -> io::Result<Self> {
        let mut files = Self::default();
        files.named.extend(owner.files.iter().map(|file| file.path.clone()));
        let owners_hooks: Vec<PathBuf> = hooks_paths(&owner.files).collect();
        files.add_hooks(&owners_hooks, None);

        let is_top = |folder: &Path| {
            let mut homes =
                tops.iter().map(Repository::common_folder).chain(scope.writable_tops().map(Path::to_owned));
            homes.any(|top| folder == top || (folder.starts_with(&top) && top.join("objects").is_dir()))
        };
        let work_trees = found.git_entries.iter().filter_map(|entry| Repository::at(entry.parent()?));
        let repositories: Vec<Repository> = work_trees.chain(tops.iter().cloned()).collect();
        let mut folders: Vec<PathBuf> = tops.iter().map(Repository::common_folder).collect();
        folders.extend(found.git_folders.iter().cloned());
        folders.sort_unstable();
        folders.dedup();
        for folder in &folders {
            // A project's tests may hold repositories that are broken on purpose.
            let settings = read_if_unusual(git, folder)
                .or_else(|error| if is_top(folder) { Err(error) } else { Ok(Vec::new()) })?;
            let hooks: Vec<PathBuf> = hooks_paths(&settings).chain(owners_hooks.iter().cloned()).collect();
            let users =
                repositories.iter().filter(|it| *it.git_folder == **folder || it.common_folder() == *folder);
            for work_tree in users.clone().map(|it| &*it.work_tree).chain([folder.as_path()]) {
                files.add_hooks(&hooks, Some(work_tree));
            }
            let included = settings
                .iter()
                .map(|file| file.path.clone())
                .filter(|it| it.parent() != Some(folder) || !is_own(it));
            files.named.extend(included.clone());
            if is_top(folder) && scope.is_writable(folder) {
                // Only what exists can be made read-only. A repository made without templates has no hooks folder.
                if folder.join("objects").is_dir() {
                    make_folder(&folder.join("hooks"))?;
                }
                let is_others =
                    work_tree_link(folder).is_some_and(|it| it.exists() && !scope.is_writable(&it));
                files.other_work_trees.extend(is_others.then(|| folder.clone()));
                files.frozen.extend(IN_GIT_FOLDER.iter().chain(&["gitdir"]).map(|name| folder.join(name)));
                files.frozen.extend(users.map(|it| it.work_tree.join(".git")).filter(|link| link.is_file()));
            }
            files.settings.extend(settings);
        }
        let links = tops.iter().map(|top| top.work_tree.join(".git"));
        files.frozen.extend(links.filter(|link| link.is_file()));
        files.frozen.retain(|path| path.exists() && scope.is_writable(path));
        Ok(files)
    }

    /// Whether `path` is a settings file of a repository that the owner works in.
    pub(super) fn are_own_settings(&self, path: &Path) -> bool {
        (path.ends_with("config") || path.ends_with("config.worktree"))
            && self.frozen.iter().any(|it| it == path)
    }

    fn add_hooks(&mut self, hooks: &[PathBuf], work_tree: Option<&Path>) {
        for path in hooks {
            match work_tree {
                Some(work_tree) if path.is_relative() => self.named.extend(hooks_in(work_tree, path)),
                None if path.is_relative() => {}
                _ => self.named.extend(hooks_in("/".as_ref(), path)),
            }
            if path.is_relative() && !self.relative_hooks.contains(path) {
                self.relative_hooks.push(path.clone());
            }
        }
    }
}

/// The folder that `core.hooksPath` names or, if that holds a whole work tree, the hooks in it.
pub(super) fn hooks_in(work_tree: &Path, hooks_path: &Path) -> Vec<PathBuf> {
    let folder = work_tree.join(hooks_path);
    if folder.canonicalize().is_ok_and(|real| work_tree.starts_with(&real) || real.join(".git").exists()) {
        HOOKS.iter().map(|hook| folder.join(hook)).collect()
    } else {
        vec![folder]
    }
}

fn hooks_paths(files: &[SettingsFile]) -> impl Iterator<Item = PathBuf> {
    let settings = files.iter().flat_map(|file| &file.settings);
    settings.filter(|setting| setting.name() == ("core", "hookspath")).map(|setting| setting.path())
}

fn is_own(file: &Path) -> bool {
    IN_GIT_FOLDER.iter().any(|name| file.ends_with(name))
}

/// Starting git takes longer than seeing that a file has none of the words that matter.
fn read_if_unusual(git: Option<&Git>, folder: &Path) -> io::Result<Vec<SettingsFile>> {
    let is_unusual = |file: &PathBuf| {
        let text =
            fs::canonicalize(file).and_then(|file| tree::read(&file, MAX_FILE_BYTES)).unwrap_or_default();
        let text = text.to_ascii_lowercase();
        ["include", "hookspath", "gpgsign"].iter().any(|word| text.contains_str(word))
    };
    let files = ["config", "config.worktree"].map(|name| folder.join(name)).into_iter().filter(is_unusual);
    git.map_or(Ok(Vec::new()), |git| git.read_with_includes(files.collect()))
}
