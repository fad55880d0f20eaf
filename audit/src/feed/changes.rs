//! Which logs may have grown, without looking at each of the many that have ended.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::inotify::{self, CreateFlags, Reader, WatchFlags};
use rustix::io::Errno;

use crate::archive::Archive;
use crate::chain::Link;

/// In the feed's folder: a link to each log that is outside the state directory.
const ELSEWHERE: &str = "elsewhere";

pub(crate) struct Changes {
    archive: Archive,
    /// Missing until the folder of logs exists, and while the kernel has no watch to spare.
    watch: Option<OwnedFd>,
    /// The length and time of each log elsewhere, when it was last looked at.
    seen: HashMap<PathBuf, (u64, SystemTime)>,
}

impl Changes {
    pub(crate) fn new(archive: Archive) -> Self {
        Self { archive, watch: None, seen: HashMap::new() }
    }

    pub(super) fn include(feed: &Path, log: &Path) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(feed.join(ELSEWHERE))?;
        match symlink(log, feed.join(ELSEWHERE).join(Link::after(log.as_os_str().as_bytes()).as_str())) {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => Ok(()),
            linked => linked,
        }
    }

    /// Those that have changed since the last call, and perhaps others.
    pub(crate) fn take(&mut self, feed: &Path) -> io::Result<BTreeSet<PathBuf>> {
        let mut logs = match self.watched() {
            Some(logs) => logs,
            None => {
                self.watch = watch(&self.archive.folder()).ok();
                self.archive.logs()?.into_iter().collect()
            }
        };
        logs.retain(|log| log.extension().is_some_and(|extension| extension == "jsonl"));
        for link in fs::read_dir(feed.join(ELSEWHERE)).into_iter().flatten() {
            let log = fs::read_link(link?.path())?;
            let Ok(file) = fs::metadata(&log) else { continue };
            let now = (file.len(), file.modified()?);
            logs.extend((self.seen.insert(log.clone(), now) != Some(now)).then_some(log));
        }
        Ok(logs)
    }

    /// `None` if any could have.
    fn watched(&self) -> Option<BTreeSet<PathBuf>> {
        let (mut buffer, mut logs) = ([MaybeUninit::uninit(); 4096], BTreeSet::new());
        let (mut events, folder) = (Reader::new(self.watch.as_ref()?, &mut buffer), self.archive.folder());
        loop {
            match events.next() {
                // An event with no name says that others were lost, or that the folder has gone.
                Ok(event) => logs.insert(folder.join(OsStr::from_bytes(event.file_name()?.to_bytes()))),
                Err(Errno::AGAIN) => return Some(logs),
                Err(_) => return None,
            };
        }
    }
}

fn watch(folder: &Path) -> io::Result<OwnedFd> {
    let watch = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    inotify::add_watch(&watch, folder, WatchFlags::MODIFY | WatchFlags::MOVED_TO)?;
    Ok(watch)
}
