//! Listing, reading and watching folders that a cell can change meanwhile. No link in them is ever followed.

mod walk;
mod watch;

use std::fs::File;
use std::io::{self, Read};
use std::ops::Deref;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};

pub(crate) use self::walk::{Entry, list, walk};
pub(crate) use self::watch::{Event, EventKind, Watch};

/// Fails with `ELOOP` if any name on the way is a link. With `O_PATH | O_NOFOLLOW`, the last may be.
pub(crate) fn open(path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    Ok(rustix::fs::openat2(CWD, path, flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

/// The content of a regular file, reached through no link. A longer one than `limit` is `FileTooLarge`.
pub fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    // Opening a pipe or a device could block, or have effects.
    let handle = File::from(open(path, OFlags::PATH)?);
    let file = handle.metadata()?;
    if !file.is_file() {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not a regular file"));
    }
    if file.len() > limit {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let mut content = Vec::new();
    File::open(by_descriptor(&handle))?.take(limit).read_to_end(&mut content)?;
    Ok(content)
}

/// A name in a folder that is held open, so that calls which take a path cannot be led elsewhere.
pub(crate) struct Pinned {
    _folder: OwnedFd,
    path: PathBuf,
}

impl Pinned {
    pub(crate) fn at(path: &Path) -> io::Result<Self> {
        let (folder, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        let folder = open(folder, OFlags::PATH | OFlags::DIRECTORY)?;
        Ok(Self { path: by_descriptor(&folder).join(name), _folder: folder })
    }
}

impl Deref for Pinned {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.path
    }
}

pub(crate) fn by_descriptor(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Whether `error` says that nothing is at a path, short of following a link.
pub(crate) fn is_absence(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP | libc::ENAMETOOLONG))
}
