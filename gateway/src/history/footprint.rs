//! What the file system says about a file: which one it is, and when it last changed.

use std::fs::{File, Metadata};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use aws_lc_rs::digest::{SHA256, digest};
use cellgate_cell::Trail;
use rustix::fs::{MemfdFlags, Mode, OFlags};
use serde::{Deserialize, Serialize};

/// Since 1970.
pub(super) type Nanoseconds = i64;

pub(super) const SECOND: Nanoseconds = 1_000_000_000;
/// More than any policy has.
const MAX_DIGESTED: u64 = 16 << 20;

/// A file or folder, which is still known after a rename.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub(super) struct Entry {
    pub(super) path: PathBuf,
    /// A device's number is left out, since it can change at a reboot.
    pub(super) inode: Option<u64>,
    /// Tells it from a later file with its inode, if the file system keeps this time.
    pub(super) born: Option<u64>,
}

/// One name on the way to a file.
pub(super) struct Step {
    pub(super) entry: Entry,
    /// Missing if nothing has that name.
    pub(super) metadata: Option<Metadata>,
}

impl Step {
    pub(super) fn at(real: &Path) -> Self {
        let metadata = real.symlink_metadata().ok();
        let born = metadata.as_ref().and_then(|it| it.created().ok()?.duration_since(UNIX_EPOCH).ok());
        let born = born.and_then(|born| born.as_nanos().try_into().ok());
        Self {
            entry: Entry { path: storable(real), inode: metadata.as_ref().map(Metadata::ino), born },
            metadata,
        }
    }

    /// The root, then each name that is looked up, and last the file itself.
    pub(super) fn all_to(path: &Path) -> Vec<Self> {
        let Trail { mut steps, end, .. } = Trail::of(path);
        steps.extend((steps.last() != Some(&end)).then_some(end));
        ["/".into()].into_iter().chain(steps).map(|real| Self::at(&real)).collect()
    }

    pub(super) fn changed(&self) -> Option<Nanoseconds> {
        self.metadata.as_ref().map(change_time)
    }
}

/// JSON holds only UTF-8.
pub(super) fn storable(path: &Path) -> PathBuf {
    path.to_string_lossy().as_ref().into()
}

/// The same name in the same folder, by whichever way that folder is reached.
pub(super) fn real_name(path: &Path) -> PathBuf {
    let real = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    real().unwrap_or_else(|| path.to_owned())
}

pub(super) fn digest_of(bytes: &[u8]) -> String {
    hex::encode(digest(&SHA256, bytes).as_ref().split_at(16).0)
}

/// A cell may have left anything there, so this neither blocks nor reads without end.
pub(super) fn digest_of_file(path: &Path) -> Option<String> {
    path.is_file().then_some(())?;
    let file = rustix::fs::open(path, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let mut content = Vec::new();
    File::from(file).take(MAX_DIGESTED).read_to_end(&mut content).ok()?;
    Some(digest_of(&content))
}

pub(super) fn now() -> Nanoseconds {
    UNIX_EPOCH.elapsed().ok().and_then(|time| time.as_nanos().try_into().ok()).unwrap_or_default()
}

/// Files get their times from a clock that can lag by a tick. After this, they are later than `time`.
pub(super) fn wait_for_file_clock(time: Nanoseconds) {
    const PAUSE: Duration = Duration::from_micros(250);
    const MAX_TICK: Duration = Duration::from_millis(10);
    let Ok(probe) = rustix::fs::memfd_create("clock", MemfdFlags::CLOEXEC).map(File::from) else {
        return std::thread::sleep(MAX_TICK);
    };
    let is_later = || probe.metadata().is_ok_and(|file| change_time(&file) > time);
    // Bounded, in case the clock has just been set back.
    for _ in 0..100 {
        if is_later() || (probe.set_modified(UNIX_EPOCH).is_ok() && is_later()) {
            return;
        }
        std::thread::sleep(PAUSE);
    }
}

fn change_time(file: &Metadata) -> Nanoseconds {
    file.ctime().saturating_mul(SECOND).saturating_add(file.ctime_nsec())
}
