//! Passes on to a repository of the owner's those of the cell's settings that are safe to keep.
//!
//! Git saves its settings by renaming a file, which a mount forbids. But it follows a link first. So the cell sees a
//! link to a private copy there, and nothing that it sets is in force outside until it has been looked at here.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::OFlags;

use super::authorship::Authorship;
use super::copies::Copy;
use super::journal::Journal;
use super::version::{MAX_FILE_BYTES, Version};
use crate::git::{self, Change, Git, OwnerSettings, Repository, Setting};
use crate::tree::{self, Pinned};
use crate::view::real_once_made;

/// Each starts git.
const MAX_VALUES: usize = 2048;

/// Gives the names of the settings that were not kept. `scratch` is a folder that no cell reaches.
pub(super) fn merge(
    authorship: &Authorship<'_>,
    copy: &Copy,
    now: &[u8],
    scratch: &Path,
) -> io::Result<Vec<String>> {
    let (git, path) = (authorship.journal.git.as_ref().ok_or(io::ErrorKind::NotFound)?, &*copy.original);
    let given = copy.given.get(path).and_then(Version::content).unwrap_or_default();
    let changes = git::changes(git.parse(given)?, git.parse(now)?);
    if changes.iter().map(|change| change.after.len().max(1)).sum::<usize>() > MAX_VALUES {
        return Err(io::Error::other(format!("it changed more than {MAX_VALUES} settings")));
    }
    if changes.is_empty() {
        return Ok(Vec::new());
    }
    let _lock = Lock::take(path)?;
    let text = tree::read(path, MAX_FILE_BYTES)?;
    let owners = git.parse(&text)?;
    let known = in_force(git, path, &owners)?;
    let draft = scratch.join("settings");
    fs::write(&draft, &text)?;

    let mut dropped = Vec::new();
    for change in changes {
        let current: Vec<Setting> =
            owners.iter().filter(|it| it.full_name() == change.name).cloned().collect();
        if current == change.after {
            continue;
        }
        // Where the owner has changed it meanwhile, the owner's stays.
        if current == change.before && is_safe(authorship, path, &change, &known) {
            git.apply(&change, &draft)?;
        } else {
            dropped.push(change.name.to_string());
        }
    }
    // In place, since a rename would take away the mounts of other cells that are running here.
    let merged = fs::read(&draft)?;
    if merged != text {
        authorship.note_groundwork(path, &owners, &git.parse(&merged)?)?;
        let file = File::from(tree::open(path, OFlags::WRONLY | OFlags::NONBLOCK)?);
        // Blank lines make up the difference first, so that a full disk or a crash leaves a file that git can read.
        let padding =
            |shorter: &[u8], longer: &[u8]| b"\n".repeat(longer.len().saturating_sub(shorter.len()));
        file.write_all_at(&padding(&text, &merged), text.len() as u64)?;
        file.write_all_at(&[merged.as_slice(), &padding(&merged, &text)].concat(), 0)?;
        file.set_len(merged.len() as u64)?;
        file.sync_data()?;
    }
    Ok(dropped)
}

fn is_safe(authorship: &Authorship<'_>, path: &Path, change: &Change, known: &[Setting]) -> bool {
    // With a remote gone, the next cell could give its name to any address.
    let is_removable = |it: &Setting| {
        (git::is_inert(it) || is_submodules_tree(authorship.journal, path, it))
            && !matches!(it.name(), ("remote", "url" | "pushurl"))
    };
    // Whether the owner's commits are signed is not for a cell to say.
    !change.name.ends_with(b".gpgsign")
        && change.before.iter().filter(|it| !change.after.contains(it)).all(is_removable)
        && change
            .after
            .iter()
            .filter(|it| !change.before.contains(it))
            .all(|it| may_add(authorship, path, it, known))
}

/// Whether a cell may leave `setting` in the file at `path`.
pub(super) fn may_add(
    authorship: &Authorship<'_>,
    path: &Path,
    setting: &Setting,
    known: &[Setting],
) -> bool {
    is_submodules_tree(authorship.journal, path, setting)
        || (git::is_inert(setting) && !git::redirects(setting, known, |it| authorship.has_laid(path, &it)))
}

fn is_submodules_tree(journal: &Journal, path: &Path, setting: &Setting) -> bool {
    setting.name() == ("core", "worktree")
        && !path.ends_with(".git/config")
        && real_once_made(&path.with_file_name(setting.path()))
            .is_some_and(|it| journal.scope.is_writable(&it))
}

/// `own`, the settings of the file at `path`, and those that the owner's git reads with them.
pub(super) fn in_force(git: &Git, path: &Path, own: &[Setting]) -> io::Result<Vec<Setting>> {
    let folder = path.parent().unwrap_or(path);
    let common = Repository { work_tree: folder.into(), git_folder: folder.into() }.common_folder();
    let shared = path.ends_with("config.worktree").then(|| common.join("config"));
    let others =
        git.read_with_includes(own.iter().filter_map(|it| it.included(path)).chain(shared).collect())?;
    let owner = OwnerSettings::read(git)?;
    Ok(own
        .iter()
        .chain(others.iter().flat_map(|file| &file.settings))
        .chain(owner.settings())
        .cloned()
        .collect())
}

/// Git's own, which keeps the owner's git from saving meanwhile.
struct Lock(Pinned);

impl Lock {
    fn take(path: &Path) -> io::Result<Self> {
        const TRIES: usize = 50;
        let entry = Pinned::at(&path.with_added_extension("lock"))?;
        for _ in 0..TRIES {
            match File::create_new(&*entry) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    std::thread::sleep(std::time::Duration::from_millis(20));
                }
                made => return made.map(|_| Self(entry)),
            }
        }
        Err(io::Error::other(format!("{}.lock exists; remove it if no git is running", path.display())))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // If this fails, git says which file to remove.
        let _ = fs::remove_file(&*self.0);
    }
}
