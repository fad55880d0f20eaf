//! What pid 1 gives up, for itself and for all that it starts.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::account::Ids;
use crate::sys::confine;

pub(super) fn become_user(ids: Ids) -> io::Result<()> {
    if ids.drop_groups {
        thread::set_thread_groups(&[])?;
    }
    let (user, group) = (Uid::from_raw(ids.user), Gid::from_raw(ids.group));
    thread::set_thread_res_gid(group, group, group)?;
    thread::set_thread_res_uid(user, user, user)?;
    Ok(())
}

pub(super) fn drop_all() -> io::Result<()> {
    for bit in 0..u64::BITS {
        match thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
            Err(Errno::INVAL) => break, // Past the last capability that this kernel has.
            result => result?,
        }
    }
    let none = CapabilitySet::empty();
    thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    thread::set_no_new_privs(true)?;
    // The cell runs as the same user, and must not reach pid 1's memory or descriptors.
    Ok(rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

pub(crate) fn can_refuse_host_sockets() -> bool {
    confine::landlock_version().is_ok_and(|version| version >= 9)
}

/// Refuses every Unix socket file whose server is outside the cell. It also forbids mounting, so
/// a cell with a nested sandbox cannot have it.
pub(super) fn refuse_host_sockets() -> io::Result<()> {
    const REACH_OUTSIDE_SOCKETS: u64 = 1 << 16;
    give_up(REACH_OUTSIDE_SOCKETS, [])
}

/// What `[cell] exec` costs on this kernel, if anything, or else why it cannot be enforced.
pub(crate) fn cost_of_limiting_programs() -> Result<Option<&'static str>, &'static str> {
    match confine::landlock_version() {
        Ok(2..) => Ok(None),
        Ok(_) => Ok(Some(
            "before Linux 5.19, a cell with `exec` cannot rename or link a file into another folder: that fails as \
             it does between file systems, and `mv` copies instead",
        )),
        Err(cause) if cause.raw_os_error() == Some(libc::EOPNOTSUPP) => {
            Err("the kernel has Landlock turned off; add `landlock` to its `lsm=` parameter")
        }
        Err(_) => {
            Err("this kernel, or a sandbox around cellgate, offers no Landlock; use a kernel built with \
            CONFIG_SECURITY_LANDLOCK")
        }
    }
}

/// Lets only these files, and those beneath these directories, be executed.
pub(super) fn limit_programs(places: &[PathBuf]) -> io::Result<()> {
    const EXECUTE: u64 = 1;
    // One that the cell does not see cannot be executed anyway.
    let open = |place| rustix::fs::open(place, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok();
    give_up(EXECUTE, places.iter().filter_map(open))
}

fn give_up(right: u64, except_on: impl IntoIterator<Item = OwnedFd>) -> io::Result<()> {
    // Every Landlock domain forbids moves between directories unless it grants them, which version 1 cannot.
    const MOVE_BETWEEN_DIRECTORIES: u64 = 1 << 13;
    let kept = except_on.into_iter().map(|place| (right, place));
    if confine::landlock_version()? < 2 {
        return confine::landlock(right, kept);
    }
    let kept = kept.chain([(MOVE_BETWEEN_DIRECTORIES, File::open("/")?.into())]);
    confine::landlock(MOVE_BETWEEN_DIRECTORIES | right, kept)
}
