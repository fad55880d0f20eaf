//! A file's identity, and proof that it has not changed.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

use crate::linkage::Linkage;
use crate::view::Root;

/// A path can be made to lead anywhere; this cannot.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub(crate) struct FileId {
    device: u64,
    inode: u64,
}

impl From<&Metadata> for FileId {
    fn from(file: &Metadata) -> Self {
        Self { device: file.dev(), inode: file.ino() }
    }
}

/// A regular file on the host, or in a container.
#[derive(Clone)]
pub(super) struct Found {
    pub(super) path: PathBuf,
    /// With links followed.
    pub(super) real: PathBuf,
    pub(super) id: FileId,
    /// Where this process reads it.
    pub(super) outside: PathBuf,
    pub(super) metadata: Metadata,
}

impl Found {
    pub(super) fn at(root: &Root, path: &Path) -> Option<Self> {
        let metadata = root.reach(path)?.metadata().ok().filter(Metadata::is_file)?;
        let real = root.real(path)?;
        let (id, outside) = (FileId::from(&metadata), root.outside(&real));
        Some(Self { path: path.to_owned(), real, id, outside, metadata })
    }

    pub(super) fn executable_at(root: &Root, path: &Path) -> Option<Self> {
        Self::at(root, path).filter(|file| file.metadata.mode() & 0o111 != 0)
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

    /// Whether `root` has this very file at the path that the process shows.
    pub(super) fn is_where_it_seems(&self, root: &Root) -> bool {
        let file = root.reach(&self.path).and_then(|path| path.metadata().ok());
        file.is_some_and(|file| FileId::from(&file) == self.id)
    }

    pub(super) fn has_content_of(&self, other: &Found) -> bool {
        let compare = || {
            let (mut ours, mut theirs) = (open(&by_descriptor(&self.handle))?, open(&other.outside)?);
            let (mut left, mut right) = (Vec::new(), Vec::new());
            loop {
                left.clear();
                right.clear();
                ours.by_ref().take(1 << 18).read_to_end(&mut left)?;
                theirs.by_ref().take(1 << 18).read_to_end(&mut right)?;
                if left != right || left.is_empty() {
                    return io::Result::Ok(left == right);
                }
            }
        };
        self.metadata.len() == other.metadata.len() && compare().unwrap_or(false)
    }

    /// Whether the loader takes no library from beside it. Ask only of content that is trusted.
    pub(super) fn is_the_same_anywhere(&self) -> bool {
        Linkage::of(&by_descriptor(&self.handle)).is_some_and(|linkage| !linkage.depends_on_place())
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
    /// For a file that a container can write, which may be any of its image: too many to read.
    Untouched(FileId, i64, i64),
}

impl Pin {
    pub(super) fn content(file: &Found) -> Self {
        let length = file.metadata.len();
        Self::Content { length, digest: digest(&file.outside, length).ok() }
    }

    pub(super) fn change_time(file: &Found) -> Self {
        Self::Changed(file.metadata.ctime(), file.metadata.ctime_nsec())
    }

    pub(super) fn untouched(file: &Found) -> Self {
        Self::Untouched(file.id, file.metadata.ctime(), file.metadata.ctime_nsec())
    }

    pub(super) fn holds_for(&self, file: &OpenFile) -> bool {
        match self {
            Self::Changed(seconds, nanos) => {
                (*seconds, *nanos) == (file.metadata.ctime(), file.metadata.ctime_nsec())
            }
            Self::Untouched(id, seconds, nanos) => {
                *id == file.id && Self::Changed(*seconds, *nanos).holds_for(file)
            }
            Self::Content { length, digest: pinned } => {
                *length == file.metadata.len()
                    && digest(&by_descriptor(&file.handle), *length).is_ok_and(|now| Some(now) == *pinned)
            }
        }
    }
}

/// A lease on the file must not hold this up.
fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

fn digest(path: &Path, length: u64) -> io::Result<Vec<u8>> {
    // A writer may keep appending.
    let mut file = open(path)?.take(length + 1);
    let (mut context, mut buffer) = (Context::new(&SHA256), vec![0; 1 << 16]);
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(context.finish().as_ref().to_vec()),
            read => context.update(buffer.get(..read).unwrap_or_default()),
        }
    }
}
