//! Follows the changes in a running cell's shared folders, whoever makes them.

use std::collections::{HashMap, HashSet};
use std::io::PipeReader;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::FileType;

use super::covers::Covers;
use super::survey::{Findings, Scope, Search, set_mode};
use super::sweep::Disturbance;
use super::version::rebase;
use crate::masking::Format;
use crate::trajectory::{Changes, Observer};
use crate::tree::{Entry, Event, EventKind, Watch};

/// Between two readings of the events. Waking for each would cost more than the changes themselves.
const REST: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
/// Listing a new folder gives time for more events, which may repeat what was listed.
const MAX_READINGS: usize = 4;
/// Of the files that are searched only because they lie at the top of a shared folder, in one reading.
const MAX_UNLIKELY_FILES: usize = 32;
/// How long after the cell asked to make a pipe one of that name counts as its own.
const PIPE_TIME: Duration = Duration::from_secs(1);

pub(super) struct Monitor {
    scope: Scope,
    watch: Option<Watch>,
    covers: Arc<Mutex<Covers>>,
    changes: Option<Changes>,
    /// Where the cell sees its kept home.
    home: PathBuf,
    is_roots: bool,
    disturbance: Disturbance,
    awaited_pipes: HashMap<PathBuf, Instant>,
    /// By device, inode and time of birth.
    own_pipes: HashSet<(u64, u64, Option<std::time::SystemTime>)>,
}

/// Returns when `ended` is closed.
pub(super) fn follow(monitor: &Mutex<Monitor>, ended: &PipeReader) {
    let Some(Ok(events)) = monitor.lock().watch.as_ref().map(|watch| watch.as_fd().try_clone_to_owned())
    else {
        return;
    };
    loop {
        let mut sources = [PollFd::new(ended, PollFlags::IN), PollFd::new(&events, PollFlags::IN)];
        // An interrupted wait only makes one reading early.
        let _ = rustix::event::poll(&mut sources, None);
        monitor.catch_up();
        if rustix::event::poll(&mut [PollFd::new(ended, PollFlags::IN)], Some(&REST)) == Ok(1) {
            return;
        }
    }
}

impl Observer for Mutex<Monitor> {
    fn catch_up(&self) {
        self.lock().catch_up();
    }

    fn before_making_pipe(&self, path: PathBuf) {
        let awaited = &mut self.lock().awaited_pipes;
        awaited.retain(|_, since| since.elapsed() < PIPE_TIME);
        awaited.insert(path, Instant::now());
    }
}

impl Monitor {
    pub(super) fn new(
        scope: Scope,
        watch: Option<Watch>,
        covers: Arc<Mutex<Covers>>,
        changes: Option<Changes>,
        home: &Path,
    ) -> Self {
        let (awaited_pipes, own_pipes) = Default::default();
        let (disturbance, home) = (Disturbance::None, home.to_owned());
        let mut monitor = Self {
            scope,
            watch,
            covers,
            changes: None,
            home,
            is_roots: rustix::process::geteuid().is_root(),
            disturbance,
            awaited_pipes,
            own_pipes,
        };
        // What has changed so far is not the cell's doing.
        monitor.catch_up();
        Self { changes, disturbance, ..monitor }
    }

    /// For a cell that is empty.
    pub(super) fn finish(&mut self) -> Disturbance {
        self.catch_up();
        let has_gaps = self.watch.take().is_none_or(|watch| watch.has_gaps());
        self.changes.take().into_iter().for_each(|changes| changes.finish(has_gaps));
        if has_gaps { Disturbance::Unknown } else { self.disturbance }
    }

    fn catch_up(&mut self) {
        self.covers.lock().catch_up();
        for _ in 0..MAX_READINGS {
            let events = self.watch.as_ref().map(Watch::read).unwrap_or_default();
            if events.is_empty() {
                break;
            }
            let covers = self.covers.lock();
            let needs_renewal =
                events.iter().any(|it| it.kind != EventKind::Written && covers.is_affected_by(&it.path));
            drop(covers);
            if needs_renewal || events.iter().any(|event| event.kind == EventKind::Overflow) {
                self.covers.lock().renew();
            }
            let mut found = Findings::default();
            let has_listed = events.iter().filter(|event| self.take(event, &mut found)).count() > 0;
            self.protect(found);
            if !has_listed {
                break;
            }
        }
        self.changes.iter_mut().for_each(Changes::flush);
    }

    /// Returns whether it listed a folder.
    fn take(&mut self, event: &Event, found: &mut Findings) -> bool {
        if event.kind == EventKind::Overflow {
            let tops = self.scope.tops.iter().map(|(top, _)| top.to_path_buf()).collect();
            found.extend(self.scope.search(tops, Search { watch: self.watch.as_ref(), ..Search::default() }));
            return true;
        }
        let (Some(folder), Some(name)) = (event.path.parent(), event.path.file_name()) else { return false };
        if self.scope.skipped.contains(event.path.as_path()) {
            return false;
        }
        self.disturbance = self.disturbance.max(Disturbance::OrdinaryFiles);
        self.record(event.kind, &event.path, event.is_folder);
        let kind = match event.kind {
            EventKind::Created | EventKind::Arrived if event.is_folder => FileType::Directory,
            EventKind::Created | EventKind::Arrived => event
                .path
                .symlink_metadata()
                .map_or(FileType::Unknown, |it| FileType::from_raw_mode(it.mode())),
            EventKind::Closed => {
                self.clear_set_id(&event.path);
                FileType::RegularFile
            }
            _ => return false,
        };
        let below =
            self.scope.examine(&self.scope.folder(folder), &Entry { name: name.to_owned(), kind }, found);
        let could_complete_a_repository =
            ["HEAD", "commondir", "objects", "refs"].iter().any(|part| name == *part);
        if event.is_folder
            || could_complete_a_repository
            || !(found.obeyed.is_empty() && found.git_entries.is_empty() && found.links.is_empty())
        {
            self.disturbance = Disturbance::Unknown;
        }
        let Some(below) = below else { return false };
        // What is in a folder that was only renamed is not new.
        let lists_all = event.kind == EventKind::Created && self.changes.is_some();
        let mut inside =
            self.scope.search(vec![below], Search { watch: self.watch.as_ref(), lists_all, unlocks: false });
        inside.all.drain(..).for_each(|path| self.record(EventKind::Listed, &path, false));
        found.extend(inside);
        true
    }

    /// The kernel clears these bits when a file is written, but not through a mapping. Such a file would be a way to root.
    fn clear_set_id(&self, path: &Path) {
        let mode = self.is_roots.then(|| path.symlink_metadata().ok()).flatten().map(|file| file.mode());
        if let Some(Err(error)) =
            mode.filter(|mode| mode & 0o6000 != 0).map(|mode| set_mode(path, mode & !0o6000))
        {
            tracing::debug!(%error, "a changed file kept its set-id bit");
        }
    }

    fn record(&mut self, kind: EventKind, path: &Path, is_folder: bool) {
        let Some(changes) = &mut self.changes else { return };
        if self.scope.top_of(path).is_some_and(|(_, is_writable)| is_writable) {
            let kept_home = self.scope.kept_home.as_ref().filter(|home| path.starts_with(home));
            let in_cell = kept_home.map(|home| rebase(path, home, &self.home));
            changes.take(kind, in_cell.as_deref().unwrap_or(path), is_folder);
        }
    }

    fn protect(&mut self, mut found: Findings) {
        found.pipes.retain(|path| !self.is_cells_pipe(path));
        found.hidden.retain(|path| self.scope.is_hidden(path));
        found.credentials.dedup();
        let (unlikely, likely): (Vec<_>, Vec<_>) =
            found.credentials.into_iter().partition(|(_, format)| *format == Format::Key);
        found.pipes.iter().chain(&found.hidden).for_each(|path| self.covers.lock().hide(path));
        for (path, format) in likely.into_iter().chain(unlikely.into_iter().take(MAX_UNLIKELY_FILES)) {
            self.covers.lock().mask_if_owners(&path, format);
        }
    }

    fn is_cells_pipe(&mut self, path: &Path) -> bool {
        let Ok(pipe) = path.symlink_metadata().map(|it| (it.dev(), it.ino(), it.created().ok())) else {
            return false;
        };
        if self.awaited_pipes.remove(path).is_some() {
            self.own_pipes.insert(pipe);
        }
        self.own_pipes.contains(&pipe)
    }
}
