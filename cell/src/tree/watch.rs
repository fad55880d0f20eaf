//! Learns of changes in a set of folders from inotify, which holds up nobody.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, io};

use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

const CHANGES: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::CLOSE_WRITE);
const HOW: WatchFlags = WatchFlags::ONLYDIR.union(WatchFlags::DONT_FOLLOW).union(WatchFlags::EXCL_UNLINK);
/// The user's watches also serve their editor, and the cell's own programs.
const SHARE_OF_WATCHES: usize = 4;
/// The kernel's default for its queue. One read takes no more, so that a flood cannot hold the reader.
const MAX_EVENTS: usize = 16_384;

pub(crate) struct Watch {
    inotify: OwnedFd,
    folders: Mutex<Folders>,
    max_folders: usize,
    has_gaps: AtomicBool,
}

#[derive(Default)]
struct Folders {
    /// By the number of each one's watch.
    paths: HashMap<i32, PathBuf>,
    /// The old path of the folder that was last renamed, and the cookie that its arrival will have.
    leaving: Option<(u32, PathBuf)>,
}

pub(crate) struct Event {
    pub(crate) path: PathBuf,
    pub(crate) kind: EventKind,
    pub(crate) is_folder: bool,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum EventKind {
    Created,
    /// Found in a new folder, which could not be watched from its first moment. Only a listing gives this.
    Listed,
    /// Renamed to this name.
    Arrived,
    /// Or renamed to another.
    Removed,
    Written,
    /// Its mode, owner or times.
    Restamped,
    /// After being open for writing.
    Closed,
    /// The kernel's queue was full. There is no path.
    Overflow,
}

impl Watch {
    pub(crate) fn new() -> io::Result<Self> {
        let users = fs::read_to_string("/proc/sys/fs/inotify/max_user_watches")?;
        Ok(Self {
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?,
            folders: Mutex::default(),
            max_folders: users.trim().parse::<usize>().map_err(io::Error::other)? / SHARE_OF_WATCHES,
            has_gaps: AtomicBool::new(false),
        })
    }

    /// Adding a folder again, after a rename, corrects its path.
    pub(crate) fn add(&self, folder: &Path) {
        let has_room = self.folders.lock().paths.len() < self.max_folders;
        match has_room.then(|| inotify::add_watch(&self.inotify, folder, CHANGES | HOW)) {
            Some(Ok(number)) => drop(self.folders.lock().paths.insert(number, folder.to_owned())),
            Some(Err(errno)) if super::is_absence(&errno.into()) => {}
            _ => self.has_gaps.store(true, Ordering::Relaxed),
        }
    }

    /// Whether some change may have gone unreported.
    pub(crate) fn has_gaps(&self) -> bool {
        self.has_gaps.load(Ordering::Relaxed)
    }

    /// What has happened since the last call. It never waits.
    pub(crate) fn read(&self) -> Vec<Event> {
        let mut buffer = [MaybeUninit::uninit(); 32 << 10];
        let (mut reader, mut events) = (inotify::Reader::new(&self.inotify, &mut buffer), Vec::new());
        let mut folders = self.folders.lock();
        while events.len() < MAX_EVENTS || !reader.is_buffer_empty() {
            let Ok(event) = reader.next() else { break };
            let (flags, is_folder) = (event.events(), event.events().contains(ReadFlags::ISDIR));
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                self.has_gaps.store(true, Ordering::Relaxed);
                events.push(Event { path: PathBuf::new(), kind: EventKind::Overflow, is_folder });
            } else if flags.contains(ReadFlags::IGNORED) {
                folders.paths.remove(&event.wd());
            } else if let Some((folder, name)) = folders.paths.get(&event.wd()).zip(event.file_name()) {
                let path = folder.join(OsStr::from_bytes(name.to_bytes()));
                if is_folder && flags.contains(ReadFlags::MOVED_FROM) {
                    folders.leaving = Some((event.cookie(), path.clone()));
                } else if is_folder && flags.contains(ReadFlags::MOVED_TO) {
                    folders.arrive(event.cookie(), &path);
                }
                events.push(Event { path, kind: EventKind::of(flags), is_folder });
            }
        }
        events
    }
}

impl Folders {
    /// The events that follow a rename must have the new paths, even if the folder is gone before it is added again.
    fn arrive(&mut self, cookie: u32, new: &Path) {
        let Some((_, old)) = self.leaving.take_if(|(leaving, _)| *leaving == cookie) else { return };
        // Comparing bytes first is many times quicker, and there may be thousands.
        let is_near =
            |path: &&mut PathBuf| path.as_os_str().as_bytes().starts_with(old.as_os_str().as_bytes());
        for path in self.paths.values_mut().filter(is_near) {
            if let Ok(rest) = path.strip_prefix(&old) {
                *path = new.iter().chain(rest).collect();
            }
        }
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }
}

impl EventKind {
    fn of(flags: ReadFlags) -> Self {
        match flags - ReadFlags::ISDIR {
            ReadFlags::CREATE => Self::Created,
            ReadFlags::MOVED_TO => Self::Arrived,
            ReadFlags::DELETE | ReadFlags::MOVED_FROM => Self::Removed,
            ReadFlags::ATTRIB => Self::Restamped,
            ReadFlags::CLOSE_WRITE => Self::Closed,
            _ => Self::Written,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_that_is_read_together_with_its_folders_rename_has_the_new_path() {
        let (top, watch) = (tempfile::tempdir().unwrap(), Watch::new().unwrap());
        for folder in ["", "old", "old/inner", "older"].map(|name| top.path().join(name)) {
            fs::create_dir_all(&folder).unwrap();
            watch.add(&folder);
        }
        watch.read();

        fs::rename(top.path().join("old"), top.path().join("new")).unwrap();
        let made = ["new/a", "new/inner/b", "older/c"].map(|name| top.path().join(name));
        made.iter().for_each(|path| fs::write(path, "").unwrap());

        let created = watch.read().into_iter().filter(|event| event.kind == EventKind::Created);
        assert_eq!(created.map(|event| event.path).collect::<Vec<_>>(), made);
    }
}
