//! System calls that have no safe wrapper. All of the project's `unsafe` is in this module.

pub(crate) mod confine;
pub(crate) mod namespace;
pub(crate) mod process;
pub(crate) mod socket;

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

/// Turns C's "-1 and errno" into a result.
fn checked<T: Default + PartialOrd>(result: T) -> io::Result<T> {
    if result < T::default() { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// # Safety
///
/// `result` must come straight from a call that returns a new descriptor.
unsafe fn new_descriptor(result: libc::c_long) -> io::Result<OwnedFd> {
    let raw = RawFd::try_from(checked(result)?).map_err(io::Error::other)?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(raw) })
}
