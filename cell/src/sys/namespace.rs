//! How namespaces are related.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use super::new_descriptor;

/// The user namespace that owns `namespace`.
pub(crate) fn owner(namespace: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    // SAFETY: the request takes no argument, and returns a new descriptor.
    unsafe { new_descriptor(libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_USERNS).into()) }
}
