//! Plans which files a cell sees. Nothing here mounts anything: pid 1 carries the plan out.

mod aliases;
mod files;
mod guards;
mod layout;
mod tools;
mod trail;

use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use cellgate_policy_lang::{Policy, printable};
use rustix::mount::{MountAttrFlags, OpenTreeFlags};

pub(crate) use self::files::{OwnFile, Placement, own_files};
pub(crate) use self::guards::{Guard, Guards, guards};
pub(crate) use self::layout::{Layout, Mount};
pub(crate) use self::tools::{rustup_home, search_path, share_tools};
pub(crate) use self::trail::Trail;
use crate::CellError;
use crate::account::Account;

pub(crate) const WRITABLE: MountAttrFlags =
    MountAttrFlags::MOUNT_ATTR_NOSUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);
pub(crate) const READ_ONLY: MountAttrFlags = WRITABLE.union(MountAttrFlags::MOUNT_ATTR_RDONLY);

/// The host directories that a cell with this policy can change.
pub fn writable_directories(policy: &Policy) -> Result<Vec<PathBuf>, CellError> {
    Ok(Layout::declared(policy)?.writable_sources().map(Path::to_owned).collect())
}

pub(crate) fn create_kept_home(policy: &Policy) -> Result<(), CellError> {
    let Some(path) = policy.cell().home() else { return Ok(()) };
    let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.map_err(|cause| CellError::Unavailable { key: "home", path: path.to_owned(), cause })
}

/// A detached copy of the mounts at and beneath `path`. A link is copied, not followed.
pub(crate) fn copy_tree(path: &Path) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE
        | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
    Ok(rustix::mount::open_tree(rustix::fs::CWD, path, flags)?)
}

/// What may surprise the owner about this view.
pub(crate) fn warnings(
    layout: &Layout,
    guards: &Guards,
    account: &Account,
    nested_sandbox: bool,
) -> Vec<String> {
    let mut warnings = Vec::new();
    if let Some(directory) = account.owner_of.as_ref().filter(|_| account.shares_root_id()) {
        warnings.push(format!(
            "{} cannot be mounted under another user id, so the cell has root's id, without its \
             capabilities, and can read root's files in /usr and /opt; to avoid that, start cellgate \
             as an ordinary user, or in a directory on ext4, xfs, btrfs or tmpfs",
            directory.display()
        ));
    }
    if env::current_dir().is_ok_and(|directory| directory != layout.start()) {
        warnings.push(format!(
            "the policy does not share the working directory, so the command starts in {}; \
             to share it, add \".\" to `[cell] read` or `write`",
            layout.start().display()
        ));
    }
    let exposed = guards.iter().find(|&(path, guard)| {
        *guard != Guard::Anchor && layout.is_writable(path) && (path.is_file() || path.is_dir())
    });
    if let Some((path, _)) = exposed.filter(|_| nested_sandbox) {
        warnings.push(format!(
            "with `nested_sandbox` the cell can delete or replace {}; keep policies, secrets and logs \
             outside its writable directories",
            path.display()
        ));
    }
    warnings.extend(linked_worktree(layout));
    warnings.iter().map(|warning| printable(warning).into_owned()).collect()
}

/// A linked worktree has a file for `.git`, which says where the repository is.
fn linked_worktree(layout: &Layout) -> Option<String> {
    let leads_to = |file: &Path, prefix: &str| {
        let text = io::read_to_string(file.is_file().then(|| fs::File::open(file))?.ok()?.take(4096)).ok()?;
        file.parent()?.join(text.strip_prefix(prefix)?.trim()).canonicalize().ok()
    };
    let link =
        layout.start().ancestors().map(|directory| directory.join(".git")).find(|link| link.exists())?;
    let metadata = leads_to(&link, "gitdir:")?;
    let repository = leads_to(&metadata.join("commondir"), "")?;
    // A cell can write the link, so believe it only if the repository points back.
    let is_genuine = metadata.starts_with(&repository) && leads_to(&metadata.join("gitdir"), "")? == link;
    (is_genuine && !layout.shows(&metadata)).then(|| {
        format!(
            "this is a linked git worktree, and git will fail without its repository; \
             share it with: [cell] write = [\".\", {repository:?}]"
        )
    })
}
