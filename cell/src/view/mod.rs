//! Plans which files a cell sees. Nothing here mounts anything: pid 1 carries the plan out.

mod aliases;
mod dotfiles;
mod entries;
mod files;
mod guards;
mod layout;
mod planted;
mod root;
mod shared;
mod tools;
mod trail;
mod user;
mod warnings;
mod wrapper;

use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use cellgate_policy_lang::Policy;
use rustix::fs::OFlags;
use rustix::mount::{MountAttrFlags, OpenTreeFlags};

pub(crate) use self::dotfiles::share_dotfiles;
pub use self::entries::check_entries;
pub(crate) use self::files::{OwnFile, Placement, own_files};
pub(crate) use self::guards::{
    Cover, CoverState, Guard, Guards, LINKED_COPIES, Protected, Substitute, guards,
};
pub(crate) use self::layout::{Layout, Mount};
pub use self::planted::{IsPlanted, is_planted_program, repository_around};
pub(crate) use self::root::Root;
use self::shared::Shared;
pub(crate) use self::tools::{
    DEFAULT_PATH, library_path, rustup_home, search_path, share_folder, share_tools,
};
pub use self::trail::Trail;
pub(crate) use self::trail::real_once_made;
pub(crate) use self::user::User;
pub(crate) use self::warnings::warnings;
use crate::{CellError, tree};

pub(crate) const WRITABLE: MountAttrFlags =
    MountAttrFlags::MOUNT_ATTR_NOSUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);
pub(crate) const READ_ONLY: MountAttrFlags = WRITABLE.union(MountAttrFlags::MOUNT_ATTR_RDONLY);

/// The host directories that a cell with this policy can change.
pub fn writable_directories(policy: &Policy) -> Result<Vec<PathBuf>, CellError> {
    Ok(Layout::declared(policy)?.writable_sources().map(Path::to_owned).collect())
}

pub(crate) fn create_kept_home(layout: &Layout) -> Result<(), CellError> {
    let Mount::KeptHome(path) = layout.covering(layout.home()).1 else { return Ok(()) };
    let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.map_err(|cause| CellError::Unavailable { key: "home", path: path.clone(), cause })
}

/// A detached copy of the mounts at and beneath a real path. A link there is copied, and one on the way is an error:
/// a cell that is running may have made it since the path was judged.
pub(crate) fn copy_tree(path: &Path) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE
        | OpenTreeFlags::AT_EMPTY_PATH;
    Ok(rustix::mount::open_tree(tree::open(path, OFlags::PATH | OFlags::NOFOLLOW)?, "", flags)?)
}

#[cfg(fuzzing)]
pub(crate) fn parse_any(input: &[u8]) {
    aliases::HostMounts::parse(input);
}
