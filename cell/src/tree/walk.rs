//! Goes through a tree by names alone, which is what keeps a start quick in a large project.

use std::ffi::{OsStr, OsString};
use std::mem::MaybeUninit;
use std::num::NonZero;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, panic, thread};

use rustix::fs::{AtFlags, FileType, OFlags, RawDir};

/// Fewer folders than this are listed sooner than a thread starts.
const FOLDERS_PER_THREAD: usize = 32;
const MAX_THREADS: usize = 8;

pub(crate) struct Entry {
    pub(crate) name: OsString,
    pub(crate) kind: FileType,
}

pub(crate) fn list(folder: &Path) -> io::Result<Vec<Entry>> {
    let folder = super::open(folder, OFlags::RDONLY | OFlags::DIRECTORY)?;
    let mut buffer = [MaybeUninit::uninit(); 32 << 10];
    let (mut listing, mut entries) = (RawDir::new(&folder, &mut buffer), Vec::new());
    while let Some(entry) = listing.next().transpose()? {
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        let kind = match entry.file_type() {
            _ if name == "." || name == ".." => continue,
            // Some file systems do not say.
            FileType::Unknown => rustix::fs::statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW)
                .map_or(FileType::Unknown, |file| FileType::from_raw_mode(file.st_mode)),
            kind => kind,
        };
        entries.push(Entry { name: name.to_owned(), kind });
    }
    Ok(entries)
}

/// Calls `visit` for each of `tops`, then for each folder that it adds to its list, a level at a time.
/// Each thread collects into a `T` of its own.
pub(crate) fn walk<T: Default + Send>(
    tops: Vec<PathBuf>,
    visit: impl Fn(&Path, &mut Vec<PathBuf>, &mut T) + Sync,
) -> Vec<T> {
    let (mut level, mut collected) = (tops, Vec::new());
    while !level.is_empty() {
        let next = AtomicUsize::new(0);
        let work = || {
            let (mut below, mut found) = (Vec::new(), T::default());
            while let Some(folder) = level.get(next.fetch_add(1, Ordering::Relaxed)) {
                visit(folder, &mut below, &mut found);
            }
            (below, found)
        };
        let shares: Vec<(Vec<PathBuf>, T)> = thread::scope(|scope| {
            let helpers =
                (1..threads_for(level.len())).map(|_| thread::Builder::new().spawn_scoped(scope, work));
            let helpers: Vec<_> = helpers.flatten().collect();
            let own = work();
            let theirs =
                helpers.into_iter().map(|it| it.join().unwrap_or_else(|cause| panic::resume_unwind(cause)));
            theirs.chain([own]).collect()
        });
        level.clear();
        for (below, found) in shares {
            level.extend(below);
            collected.push(found);
        }
    }
    collected
}

fn threads_for(folders: usize) -> usize {
    match folders / FOLDERS_PER_THREAD {
        0 | 1 => 1,
        wanted => wanted.min(MAX_THREADS).min(thread::available_parallelism().map_or(1, NonZero::get)),
    }
}
