//! Which versions of a file were on the owner's branches before a cell started.
//!
//! A cell can rewrite the object store, and git does not check what it reads there. So a version counts
//! only if a chain of hashes leads to it from a commit id that was noted at the start.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use bstr::ByteSlice;
use serde::{Deserialize, Serialize};

use super::repository::{Object, lines};
use super::{Git, Repository, output};

const SHA1_DIGITS: usize = 40;

#[derive(Deserialize, Serialize)]
pub(crate) struct History {
    pub(crate) repository: Repository,
    /// The commits that `HEAD`, the branches and the stash named.
    tips: BTreeSet<String>,
}

impl History {
    pub(crate) fn note(git: &Git, repository: Repository) -> io::Result<Self> {
        let mut command = repository.command(git)?;
        command.args(["rev-parse", "--revs-only", "--branches", "--remotes", "--glob=refs/stas[h]", "HEAD"]);
        let tips = output(&mut command, &[])?.to_str_lossy().lines().map(str::to_owned).collect();
        Ok(Self { repository, tips })
    }

    /// Whether one of the tips has `content` at `path`, with either line ending.
    pub(crate) fn had(&self, git: &Git, path: &Path, content: &[u8]) -> io::Result<bool> {
        let digits = self.tips.first().map_or(SHA1_DIGITS, String::len);
        let wanted = [content, &content.replace("\r\n", "\n")].map(|it| id_of("blob", it, digits));
        for (tip, id) in self.tips.iter().zip(self.ids_at(git, self.tips.iter(), path)?) {
            if wanted.contains(&id) {
                return self.is_chained(git, tip, path);
            }
        }
        Ok(false)
    }

    /// Whether a checkout may have to replace or remove `path`.
    pub(crate) fn differs_at(&self, git: &Git, path: &Path) -> io::Result<bool> {
        Ok(BTreeSet::from_iter(self.ids_at(git, self.tips.iter(), path)?).len() > 1)
    }

    /// Whether checking out one of the tips explains that `path` is gone.
    pub(crate) fn explains_absence(&self, git: &Git, path: &Path) -> io::Result<bool> {
        let revisions = ["HEAD"].into_iter().chain(self.tips.iter().map(String::as_str));
        let ids = self.ids_at(git, revisions, path)?;
        Ok(
            matches!(ids.split_first(), Some((head, tips)) if head.is_empty() && tips.iter().any(String::is_empty)),
        )
    }

    /// What has been committed since, at the paths that `matters` picks.
    pub(crate) fn additions(&self, git: &Git, matters: impl Fn(&Path) -> bool) -> io::Result<Vec<Vec<u8>>> {
        let now = Self::note(git, self.repository.clone())?;
        if now.tips.is_subset(&self.tips) {
            return Ok(Vec::new());
        }
        let range = now.tips.iter().cloned().chain(self.tips.iter().map(|tip| format!("^{tip}")));
        let commits = output(self.repository.command(git)?.args(["rev-list", "--stdin"]), &lines(range))?;
        let mut command = self.repository.command(git)?;
        command.args([
            "diff-tree",
            "--stdin",
            "-r",
            "-c",
            "--raw",
            "--root",
            "--no-renames",
            "--no-commit-id",
            "-z",
        ]);
        let changes = output(&mut command, &commits)?;
        let fields: Vec<&[u8]> = changes.split(|&byte| byte == 0).collect();
        let changed: BTreeSet<(PathBuf, &[u8])> = (fields.as_chunks().0.iter())
            .filter_map(|[change, name]| {
                Some((
                    self.repository.work_tree.join(OsStr::from_bytes(name)),
                    change.rsplit_str(" ").nth(1)?,
                ))
            })
            .filter(|(path, _)| matters(path))
            .collect();
        let mut additions = Vec::new();
        for ((path, _), object) in
            changed.iter().zip(self.repository.objects(git, changed.iter().map(|it| it.1))?)
        {
            match object {
                Some(Object { content, .. }) if !self.had(git, path, &content)? => additions.push(content),
                _ => {}
            }
        }
        Ok(additions)
    }

    /// The id that each revision has at `path`, or an empty one.
    fn ids_at(
        &self,
        git: &Git,
        revisions: impl Iterator<Item = impl AsRef<str>>,
        path: &Path,
    ) -> io::Result<Vec<String>> {
        let names = revisions.filter_map(|revision| self.repository.name_of(revision.as_ref(), path));
        let mut command = self.repository.command(git)?;
        let printed = output(command.args(["cat-file", "--batch-check=%(objectname)"]), &lines(names))?;
        let id = |line: &str| if line.contains(' ') { String::new() } else { line.to_owned() };
        Ok(printed.to_str_lossy().lines().map(id).collect())
    }

    /// Git has looked each step up in the one before, so the chain holds if every step has its own hash.
    fn is_chained(&self, git: &Git, tip: &str, path: &Path) -> io::Result<bool> {
        let folders = path.ancestors().skip(1).map_while(|folder| self.repository.name_of(tip, folder));
        let objects = self.repository.objects(git, folders.chain([tip.into()]))?;
        let is_genuine = |object: &Object| id_of(&object.kind, &object.content, tip.len()) == object.id;
        Ok(!objects.is_empty() && objects.iter().all(|object| object.as_ref().is_some_and(is_genuine)))
    }
}

fn id_of(kind: &str, content: &[u8], digits: usize) -> String {
    let mut digest = Context::new(if digits == SHA1_DIGITS { &SHA1_FOR_LEGACY_USE_ONLY } else { &SHA256 });
    digest.update(format!("{kind} {}\0", content.len()).as_bytes());
    digest.update(content);
    hex::encode(digest.finish())
}
