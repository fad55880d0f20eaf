//! A file's identity, and proof that it has not changed.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{Context, SHA256};

/// A path can be made to lead anywhere; this cannot.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) struct FileId {
    device: u64,
    inode: u64,
}

impl From<&Metadata> for FileId {
    fn from(file: &Metadata) -> Self {
        Self { device: file.dev(), inode: file.ino() }
    }
}

pub(crate) fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0)
}

/// A regular file on the host.
#[derive(Clone)]
pub(super) struct Found {
    pub(super) path: PathBuf,
    /// With links followed.
    pub(super) real: PathBuf,
    pub(super) id: FileId,
    metadata: Metadata,
}

impl Found {
    pub(super) fn at(path: &Path) -> Option<Self> {
        let metadata = path.metadata().ok().filter(Metadata::is_file)?;
        Some(Self {
            path: path.to_owned(),
            real: path.canonicalize().ok()?,
            id: FileId::from(&metadata),
            metadata,
        })
    }
}

/// A regular file that a process in the cell runs.
pub(crate) struct OpenFile {
    /// As the cell names it, with links followed.
    pub(super) path: PathBuf,
    pub(super) id: FileId,
    metadata: Metadata,
    handle: File,
}

impl OpenFile {
    /// `handle` is opened with `O_PATH`, which cannot block, whatever the file turns out to be.
    pub(crate) fn new(handle: OwnedFd) -> io::Result<Self> {
        let handle = File::from(handle);
        let metadata = handle.metadata()?;
        if !metadata.is_file() {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        Ok(Self {
            path: fs::read_link(by_descriptor(&handle))?,
            id: FileId::from(&metadata),
            metadata,
            handle,
        })
    }

    /// Whether the host has this very file at the path that the cell shows.
    pub(super) fn is_where_it_seems(&self) -> bool {
        self.path.metadata().is_ok_and(|file| FileId::from(&file) == self.id)
    }
}

fn by_descriptor(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// How a file was when the cell started.
pub(super) enum Pin {
    /// For a file that the cell can write. The digest is missing if it could not be read.
    Content { length: u64, digest: Option<Vec<u8>> },
    /// For any other. No process can set this time, so it shows a write through a hard link,
    /// and an inode number that has passed to a new file.
    Changed(i64, i64),
}

impl Pin {
    pub(super) fn content(file: &Found) -> Self {
        let length = file.metadata.len();
        Self::Content { length, digest: digest(&file.real, length).ok() }
    }

    pub(super) fn change_time(file: &Found) -> Self {
        Self::Changed(file.metadata.ctime(), file.metadata.ctime_nsec())
    }

    pub(super) fn holds_for(&self, file: &OpenFile) -> bool {
        match self {
            Self::Changed(seconds, nanos) => {
                (*seconds, *nanos) == (file.metadata.ctime(), file.metadata.ctime_nsec())
            }
            Self::Content { length, digest: pinned } => {
                *length == file.metadata.len()
                    && digest(&by_descriptor(&file.handle), *length).is_ok_and(|now| Some(now) == *pinned)
            }
        }
    }
}

fn digest(path: &Path, length: u64) -> io::Result<Vec<u8>> {
    // Neither a lease on the file nor a writer that keeps appending may hold this up.
    let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?.take(length + 1);
    let (mut context, mut buffer) = (Context::new(&SHA256), vec![0; 1 << 16]);
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(context.finish().as_ref().to_vec()),
            read => context.update(buffer.get(..read).unwrap_or_default()),
        }
    }
}
