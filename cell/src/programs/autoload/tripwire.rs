//! Notices a name that appears in a folder, even if it is gone again by the time that anyone looks.
//!
//! One inotify instance serves the process, since a user may have only 128 and a gateway has thousands of cells.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, Reader, WatchFlags};

use super::Names;

/// Wires that are laid before those of ended programs are swept away.
const SWEEP_EVERY: usize = 256;

static WATCHES: Mutex<Option<Watches>> = Mutex::new(None);

/// Holds the first path at which something appeared.
#[derive(Default)]
pub(super) struct Tripwire(Arc<OnceLock<PathBuf>>);

struct Watches {
    inotify: Arc<OwnedFd>,
    wires: HashMap<i32, Vec<Wire>>,
    laid_since_sweep: usize,
}

struct Wire {
    folder: PathBuf,
    names: Names,
    tripped: Weak<OnceLock<PathBuf>>,
}

impl Tripwire {
    /// `path` is what the cell calls `folder`.
    pub(super) fn lay(&self, folder: &File, path: &Path, names: Names) -> io::Result<()> {
        let mut slot = WATCHES.lock();
        let watches = match &mut *slot {
            Some(watches) => watches,
            empty => empty.insert(Watches::start()?),
        };
        // What happened before now is for the caller to look at.
        watches.catch_up();
        watches.sweep_if_due();
        let (by_descriptor, events) =
            (format!("/proc/self/fd/{}", folder.as_raw_fd()), WatchFlags::CREATE | WatchFlags::MOVED_TO);
        let watch = inotify::add_watch(&watches.inotify, by_descriptor, events)?;
        let wire = Wire { folder: path.to_owned(), names, tripped: Arc::downgrade(&self.0) };
        watches.wires.entry(watch).or_default().push(wire);
        Ok(())
    }

    pub(super) fn tripped(&self) -> Option<&Path> {
        WATCHES.lock().iter_mut().for_each(Watches::catch_up);
        self.0.get().map(PathBuf::as_path)
    }
}

impl Watches {
    /// Its thread keeps the kernel's queue from overflowing between two connections.
    fn start() -> io::Result<Self> {
        let inotify = Arc::new(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?);
        let events = Arc::clone(&inotify);
        std::thread::Builder::new().name("tripwires".into()).spawn(move || {
            while rustix::io::retry_on_intr(|| {
                rustix::event::poll(&mut [PollFd::new(&events, PollFlags::IN)], None)
            })
            .is_ok()
            {
                WATCHES.lock().iter_mut().for_each(Self::catch_up);
            }
        })?;
        Ok(Self { inotify, wires: HashMap::new(), laid_since_sweep: 0 })
    }

    /// Reads what is queued now, and no more: a cell can add to it for ever.
    fn catch_up(&mut self) {
        const SMALLEST_EVENT: u64 = 16;
        let queued = rustix::io::ioctl_fionread(&self.inotify).unwrap_or(u64::MAX) / SMALLEST_EVENT;
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = Reader::new(&self.inotify, &mut buffer);
        let mut read = 0;
        while (read < queued || !reader.is_buffer_empty())
            && let Ok(event) = reader.next()
        {
            read += 1;
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                self.wires.values().flatten().for_each(|wire| wire.trip(wire.folder.clone()));
            }
            let Some(name) = event.file_name().map(|name| name.to_string_lossy()) else { continue };
            let wires = self.wires.get(&event.wd()).into_iter().flatten();
            wires
                .filter(|wire| wire.names.include(&name))
                .for_each(|wire| wire.trip(wire.folder.join(&*name)));
        }
    }

    fn sweep_if_due(&mut self) {
        self.laid_since_sweep = (self.laid_since_sweep + 1) % SWEEP_EVERY;
        if self.laid_since_sweep == 0 {
            self.wires.retain(|&watch, wires| {
                wires.retain(|wire| wire.tripped.strong_count() > 0);
                if wires.is_empty() {
                    // It has gone already if its folder has.
                    inotify::remove_watch(&self.inotify, watch).ok();
                }
                !wires.is_empty()
            });
        }
    }
}

impl Wire {
    fn trip(&self, path: PathBuf) {
        self.tripped.upgrade().inspect(|tripped| _ = tripped.get_or_init(|| path));
    }
}
