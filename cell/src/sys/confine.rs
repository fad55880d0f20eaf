//! Mount attributes, Landlock and seccomp.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::LazyLock;
use std::{io, mem, ptr};

use rustix::mount::MountAttrFlags;

use super::{checked, new_descriptor};

/// Sets attributes on one mount.
pub(crate) fn restrict_mount(mount: impl AsFd, attributes: MountAttrFlags) -> io::Result<()> {
    mount_setattr(mount.as_fd(), attributes, None, 0)
}

const LISTEN: libc::c_ulong = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
const HOLD_THROUGH_SIGNALS: libc::c_ulong = libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;

/// Sets attributes on a mount and all beneath it, with the owners that `id_map` gives them.
pub(crate) fn restrict_tree(
    tree: impl AsFd,
    attributes: MountAttrFlags,
    id_map: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    mount_setattr(tree.as_fd(), attributes, id_map, libc::AT_RECURSIVE)
}

/// Also makes the mounts private: a copy of a shared mount would pass changes to the host.
fn mount_setattr(
    mount: BorrowedFd<'_>,
    mut attributes: MountAttrFlags,
    id_map: Option<BorrowedFd<'_>>,
    flags: libc::c_int,
) -> io::Result<()> {
    attributes.set(MountAttrFlags::MOUNT_ATTR_IDMAP, id_map.is_some());
    let change = libc::mount_attr {
        attr_set: attributes.bits().into(),
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: id_map.map_or(0, |namespace| namespace.as_raw_fd().unsigned_abs().into()),
    };
    let (mount, flags, size) = (mount.as_raw_fd(), flags | libc::AT_EMPTY_PATH, size_of_val(&change));
    // SAFETY: the kernel reads `size` bytes of `change`, and keeps no pointer.
    checked(unsafe { libc::syscall(libc::SYS_mount_setattr, mount, c"".as_ptr(), flags, &change, size) })
        .map(drop)
}

/// The kernel's Landlock version.
pub(crate) fn landlock_version() -> io::Result<libc::c_long> {
    const ASK_VERSION: u32 = 1;
    // SAFETY: with this flag the kernel reads no memory and makes no descriptor.
    checked(unsafe {
        libc::syscall(libc::SYS_landlock_create_ruleset, ptr::null::<u8>(), 0_usize, ASK_VERSION)
    })
}

/// Whether a held call stays held through a signal, once it has been received. It does from Linux 5.19.
pub(crate) fn holds_through_signals() -> bool {
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, LISTEN | HOLD_THROUGH_SIGNALS);
        // SAFETY: the kernel checks the flags, and then fails to read a filter from the null pointer.
        let asked = checked(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, ptr::null::<u8>()) });
        asked.is_err_and(|error| error.raw_os_error() == Some(libc::EFAULT))
    });
    *ANSWER
}

/// Gives up the `handled` file rights for good, except for those `kept` on a file or beneath a directory.
pub(crate) fn landlock(handled: u64, kept: impl IntoIterator<Item = (u64, OwnedFd)>) -> io::Result<()> {
    const PATH_BENEATH: u32 = 1;
    #[repr(C, packed)]
    struct PathBeneath(u64, i32);

    // SAFETY: the kernel reads the one field it is told of, and returns a new descriptor.
    let ruleset = unsafe {
        new_descriptor(libc::syscall(libc::SYS_landlock_create_ruleset, &handled, size_of_val(&handled), 0))
    }?;
    for (rights, place) in kept {
        let rule = PathBeneath(rights, place.as_raw_fd());
        // SAFETY: `rule` has the layout of `landlock_path_beneath_attr`, which PATH_BENEATH announces.
        checked(unsafe {
            libc::syscall(libc::SYS_landlock_add_rule, ruleset.as_raw_fd(), PATH_BENEATH, &rule, 0)
        })?;
    }
    // SAFETY: no memory is passed.
    checked(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) }).map(drop)
}

/// Installs a seccomp filter that notifies nobody.
pub(crate) fn install_filter(program: &[libc::sock_filter]) -> io::Result<()> {
    checked(seccomp(program, 0)?).map(drop)
}

/// Installs a seccomp filter and returns the descriptor that its notifications arrive on.
pub(crate) fn install_filter_with_listener(program: &[libc::sock_filter]) -> io::Result<OwnedFd> {
    let flags = if holds_through_signals() { LISTEN | HOLD_THROUGH_SIGNALS } else { LISTEN };
    // SAFETY: with NEW_LISTENER the call returns a new descriptor.
    unsafe { new_descriptor(seccomp(program, flags)?) }
}

fn seccomp(program: &[libc::sock_filter], flags: libc::c_ulong) -> io::Result<libc::c_long> {
    let len = program.len().try_into().map_err(io::Error::other)?;
    let program = libc::sock_fprog { len, filter: program.as_ptr().cast_mut() };
    // SAFETY: the kernel copies `len` instructions and writes to none.
    Ok(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) })
}

/// Receives the system calls that a seccomp filter holds for inspection.
pub(crate) struct Listener(OwnedFd);

impl Listener {
    pub(crate) fn new(listener: OwnedFd) -> Self {
        const WAKE_ON_SAME_CPU: libc::c_ulong = 1;
        // SAFETY: the argument is a number. Kernels before 6.6 refuse it, and are only slower.
        unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, WAKE_ON_SAME_CPU) };
        Self(listener)
    }

    pub(crate) fn receive(&self) -> io::Result<libc::seccomp_notif> {
        // SAFETY: the structure holds only integers, and the kernel insists that they be zero.
        let mut call: libc::seccomp_notif = unsafe { mem::zeroed() };
        // SAFETY: the request's number encodes the size of `call`, which is all the kernel writes.
        checked(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) })?;
        Ok(call)
    }

    /// Succeeds if the caller still waits, so its id has not passed to another process.
    pub(crate) fn confirm(&self, call: &libc::seccomp_notif) -> io::Result<()> {
        // SAFETY: the kernel reads one `u64`.
        checked(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &call.id) })
            .map(drop)
    }

    pub(crate) fn resume(&self, call: &libc::seccomp_notif) -> io::Result<()> {
        const CONTINUE: u32 = 1;
        self.respond(libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags: CONTINUE })
    }

    /// Answers a call that has been made on the caller's behalf.
    pub(crate) fn succeed(&self, call: &libc::seccomp_notif, val: i64) -> io::Result<()> {
        self.respond(libc::seccomp_notif_resp { id: call.id, val, error: 0, flags: 0 })
    }

    pub(crate) fn fail(&self, call: &libc::seccomp_notif, errno: libc::c_int) -> io::Result<()> {
        self.respond(libc::seccomp_notif_resp { id: call.id, val: 0, error: -errno, flags: 0 })
    }

    fn respond(&self, response: libc::seccomp_notif_resp) -> io::Result<()> {
        // SAFETY: the request's number encodes the size of `response`, which is all the kernel reads.
        checked(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &response) })
            .map(drop)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
