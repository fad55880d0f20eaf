//! A work tree, and what its repository says of the files in it.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use bstr::ByteSlice;
use serde::{Deserialize, Serialize};

use super::{Git, output};
use crate::raw_path::RawPath;
use crate::tree;

const MAX_LINK_BYTES: u64 = 4096;
/// Keeps a command line well within the kernel's limit.
const PATHS_PER_COMMAND: usize = 256;

#[derive(Clone, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub(crate) struct Repository {
    pub(crate) work_tree: RawPath,
    pub(crate) git_folder: RawPath,
}

/// A stored object, as git gave it.
pub(crate) struct Object {
    pub(super) id: String,
    pub(super) kind: String,
    pub(crate) content: Vec<u8>,
}

impl Repository {
    /// The nearest one at or above `path`.
    pub(crate) fn around(path: &Path) -> Option<Self> {
        path.ancestors().find_map(Self::at)
    }

    pub(crate) fn at(work_tree: &Path) -> Option<Self> {
        let entry = work_tree.join(".git");
        let git_folder = if entry.is_dir() { entry.canonicalize().ok()? } else { follow(&entry, "gitdir:")? };
        Some(Self { work_tree: work_tree.into(), git_folder: git_folder.into() })
    }

    /// Where the settings and hooks are: elsewhere, for a linked work tree.
    pub(crate) fn common_folder(&self) -> PathBuf {
        follow(&self.git_folder.join("commondir"), "").unwrap_or(self.git_folder.to_path_buf())
    }

    /// The folder that git needs besides a linked work tree or a submodule's. A cell can write the `.git` file
    /// that leads there, so it is believed only if the folder names this work tree in turn.
    pub(crate) fn confirmed_folder(&self) -> Option<PathBuf> {
        let common = self.common_folder();
        let points_back = if common == *self.git_folder {
            let settings = tree::read(&common.join("config"), 1 << 20).ok()?;
            let mut named =
                settings.lines().filter_map(|line| line.trim_ascii().strip_prefix(b"worktree = "));
            named.any(|it| {
                common.join(OsStr::from_bytes(it)).canonicalize().is_ok_and(|it| it == *self.work_tree)
            })
        } else {
            self.git_folder.parent()? == common.join("worktrees")
                && work_tree_link(&self.git_folder)? == self.work_tree.join(".git")
        };
        let is_repository = common.join("HEAD").is_file() && common.join("objects").is_dir();
        (points_back && is_repository).then_some(common)
    }

    /// The files at or beneath `paths` that are in the index.
    pub(crate) fn tracked(&self, git: &Git, paths: &[&Path]) -> io::Result<BTreeSet<PathBuf>> {
        let mut tracked = BTreeSet::new();
        for some in paths.chunks(PATHS_PER_COMMAND) {
            let mut command = self.command(git)?;
            command.args(["--literal-pathspecs", "ls-files", "-z", "--"]).args(some);
            tracked.extend(self.paths_in(&output(&mut command, &[])?));
        }
        Ok(tracked)
    }

    pub(crate) fn ignored(&self, git: &Git, paths: &[&Path]) -> io::Result<BTreeSet<PathBuf>> {
        if paths.is_empty() {
            return Ok(BTreeSet::new());
        }
        let input: Vec<u8> =
            paths.iter().flat_map(|path| [path.as_os_str().as_bytes(), b"\0"].concat()).collect();
        let mut command = self.command(git)?;
        Ok(self
            .paths_in(&output(command.args(["check-ignore", "--no-index", "--stdin", "-z"]), &input)?)
            .collect())
    }

    /// The versions of `path` that are staged and committed.
    pub(crate) fn stored_versions(&self, git: &Git, paths: &[&Path]) -> io::Result<Vec<(PathBuf, Vec<u8>)>> {
        let asked: Vec<(&Path, Vec<u8>)> = (paths.iter())
            .flat_map(|&path| ["", "HEAD"].map(|revision| Some((path, self.name_of(revision, path)?))))
            .flatten()
            .collect();
        let objects = self.objects(git, asked.iter().map(|(_, name)| name))?;
        let found =
            asked.iter().zip(objects).filter_map(|((path, _), it)| Some((path.to_path_buf(), it?.content)));
        Ok(found.collect())
    }

    /// `REVISION:PATH`, unless that would not fit on a line.
    pub(super) fn name_of(&self, revision: &str, path: &Path) -> Option<Vec<u8>> {
        let relative = path.strip_prefix(&self.work_tree).ok()?.as_os_str().as_bytes();
        relative.find_byteset(b"\r\n").is_none().then(|| [revision.as_bytes(), b":", relative].concat())
    }

    /// One answer for each name.
    pub(super) fn objects(
        &self,
        git: &Git,
        names: impl Iterator<Item = impl AsRef<[u8]>>,
    ) -> io::Result<Vec<Option<Object>>> {
        let input = lines(names);
        if input.is_empty() {
            return Ok(Vec::new());
        }
        let printed = output(self.command(git)?.args(["cat-file", "--batch"]), &input)?;
        let (mut rest, mut objects) = (printed.as_slice(), Vec::new());
        while let Some((header, after)) = rest.split_once_str("\n") {
            let object = object_in(header, after);
            rest = after.get(object.as_ref().map_or(0, |it| it.content.len() + 1)..).unwrap_or_default();
            objects.push(object);
        }
        Ok(objects)
    }

    pub(super) fn command(&self, git: &Git) -> io::Result<Command> {
        let mut command = git.command_as_owner_of(&self.git_folder)?;
        command
            .current_dir(&self.work_tree)
            .env("GIT_DIR", &*self.git_folder)
            .env("GIT_WORK_TREE", &*self.work_tree);
        Ok(command)
    }

    fn paths_in(&self, printed: &[u8]) -> impl Iterator<Item = PathBuf> {
        let names = printed.split(|&byte| byte == 0).filter(|name| !name.is_empty());
        names.map(|name| self.work_tree.join(OsStr::from_bytes(name)))
    }
}

pub(super) fn lines(names: impl Iterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    names.flat_map(|name| [name.as_ref(), b"\n"].concat()).collect()
}

fn object_in(header: &[u8], after: &[u8]) -> Option<Object> {
    let [id, kind, length] = *header.to_str().ok()?.split(' ').collect::<Vec<&str>>() else { return None };
    Some(Object { content: after.get(..length.parse().ok()?)?.to_vec(), id: id.into(), kind: kind.into() })
}

/// The `.git` file of the linked work tree that `git_folder` is for. It may not exist.
pub(crate) fn work_tree_link(git_folder: &Path) -> Option<PathBuf> {
    let is_linked = git_folder.parent()?.ends_with("worktrees");
    let text = tree::read(&git_folder.join("gitdir"), MAX_LINK_BYTES).ok().filter(|_| is_linked)?;
    let link = git_folder.join(OsStr::from_bytes(text.trim_ascii()));
    Some(link.canonicalize().unwrap_or(link))
}

/// The folder that a `.git` or `commondir` file names.
fn follow(file: &Path, prefix: &str) -> Option<PathBuf> {
    let text = tree::read(&fs::canonicalize(file).ok()?, MAX_LINK_BYTES).ok()?;
    file.parent()?
        .join(OsStr::from_bytes(text.strip_prefix(prefix.as_bytes())?.trim_ascii()))
        .canonicalize()
        .ok()
}
