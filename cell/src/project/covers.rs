//! Keeps the mounts over the owner's files in place while a cell runs.
//!
//! The kernel drops a mount when the host renames another file over the one beneath it, which is how most editors
//! save. That file's own inotify watch says so at once, however busy its folder is.

use std::collections::{BTreeSet, HashSet};
use std::io::{self, PipeReader};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::process::Signal;

use super::copies::Copy;
use super::credentials::Credentials;
use super::journal::Journal;
use super::survey::Scope;
use super::unstageable::{Unstageable, masked_file};
use super::version::Version;
use crate::channel::Channel;
use crate::git::Repository;
use crate::masking::Format;
use crate::raw_path::RawPath;
use crate::view::{Cover, CoverState, Guard, Guards, Layout, Substitute};

const REPLACEMENT: WatchFlags = WatchFlags::ATTRIB
    .union(WatchFlags::CLOSE_WRITE)
    .union(WatchFlags::DELETE_SELF)
    .union(WatchFlags::MOVE_SELF)
    .union(WatchFlags::DONT_FOLLOW);
/// Some editors move a file away before they write the new one. It is looked for this often, and this long.
const RETRY_PERIOD: Duration = Duration::from_millis(1);
const RETRY_TIME: Duration = Duration::from_millis(250);
/// If the user has no inotify instance or watch left.
const POLLING_PERIOD: Duration = Duration::from_millis(20);

pub(super) struct Covers {
    mounter: Channel,
    init: OwnedFd,
    inotify: Option<OwnedFd>,
    is_polling: bool,
    covers: Vec<Cover>,
    /// The covered files, and the folders above them.
    names: HashSet<PathBuf>,
    copies: Vec<Copy>,
    copies_folder: PathBuf,
    credentials: Credentials,
    unstageable: Unstageable,
    scope: Scope,
    layout: Layout,
    missing: BTreeSet<RawPath>,
    retry_until: Option<Instant>,
    /// What the cell has had time to write in the owner's place, and whether the owner had removed it.
    lapsed: Vec<(RawPath, bool)>,
    failure: Option<String>,
}

/// Returns when `ended` is closed.
pub(super) fn follow(covers: &Mutex<Covers>, ended: &PipeReader) {
    let inotify = covers.lock().inotify.as_ref().and_then(|inotify| inotify.try_clone().ok());
    loop {
        let patience = covers.lock().patience().or(inotify.is_none().then_some(POLLING_PERIOD));
        let patience = patience.and_then(|patience| Timespec::try_from(patience).ok());
        let sources = [ended.as_fd()].into_iter().chain(inotify.as_ref().map(AsFd::as_fd));
        let mut sources: Vec<PollFd<'_>> =
            sources.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)).collect();
        let ready = rustix::event::poll(&mut sources, patience.as_ref());
        if sources.first().is_some_and(|ended| !ended.revents().is_empty()) {
            return;
        }
        if ready == Ok(0) { covers.lock().renew() } else { covers.lock().catch_up() }
    }
}

impl Covers {
    pub(super) fn new(
        journal: &Journal,
        copies_folder: PathBuf,
        (credentials, unstageable): (Credentials, Unstageable),
        layout: &Layout,
        guards: &Guards,
        mounter: Channel,
        init: BorrowedFd<'_>,
    ) -> io::Result<Self> {
        let (covers, names, missing, retry_until, lapsed, failure) = Default::default();
        let mut new = Self {
            init: init.try_clone_to_owned()?,
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok(),
            is_polling: false,
            copies: journal.copies.clone(),
            scope: journal.scope.clone(),
            layout: layout.clone(),
            mounter,
            copies_folder,
            credentials,
            unstageable,
            covers,
            names,
            missing,
            retry_until,
            lapsed,
            failure,
        };
        new.keep(guards.covers.iter().filter(|cover| cover.is_lasting).cloned());
        Ok(new)
    }

    pub(super) fn inotify(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(AsFd::as_fd)
    }

    fn patience(&self) -> Option<Duration> {
        self.retry_until.map(|_| RETRY_PERIOD).or(self.is_polling.then_some(POLLING_PERIOD))
    }

    /// Whether a change at `path` calls for [`Self::renew`].
    pub(super) fn is_affected_by(&self, path: &Path) -> bool {
        self.names.contains(path) || self.copies.iter().any(|copy| copy.holds(path))
    }

    pub(super) fn catch_up(&mut self) {
        let has_event = |inotify: &OwnedFd| rustix::io::read(inotify, &mut [0; 4096]).is_ok();
        if self.inotify.as_ref().is_some_and(has_event) {
            self.renew();
        }
    }

    /// Mounts again wherever a mount has gone, and passes in what the owner has changed.
    pub(super) fn renew(&mut self) {
        // Before the mounts, so that a further save is noticed.
        self.watch(0);
        let covers = self.covers.clone();
        let mut missing = BTreeSet::new();
        for (cover, state) in covers.iter().zip(self.mount(&covers)) {
            match state {
                // A folder that the cell has closed hides the file from pid 1 too, and no more than that.
                CoverState::Missing if Version::of(&cover.host).is_some() || cover.host.is_dir() => {}
                CoverState::Missing => _ = missing.insert(cover.host.clone()),
                CoverState::Mounted if cover.host.is_dir() => self.lapsed.push((cover.host.clone(), false)),
                CoverState::Mounted | CoverState::Held => {}
            }
        }
        if !missing.is_subset(&self.missing) {
            self.retry_until = Some(Instant::now() + RETRY_TIME);
        } else if missing.is_empty() || self.retry_until.is_some_and(|until| until <= Instant::now()) {
            self.retry_until = None;
            self.lapsed.extend(missing.iter().map(|path| (path.clone(), true)));
        }
        self.missing = missing;
        let Self { copies, credentials, scope, .. } = self;
        for copy in copies {
            // A copy that stays as it was shows the cell nothing new.
            if let Err(error) = copy.refresh(&|path, text| credentials.mask(scope, path, text)) {
                tracing::debug!(%error, "a copy was not brought up to date");
            }
        }
    }

    /// Hides a file that has appeared, until it is removed.
    pub(super) fn hide(&mut self, path: &Path) {
        let covers = self.covers_for(path, None, Some(Guard::Hide));
        self.mount(&covers);
    }

    /// Masks a file that has been written, if it holds what only the owner can have put there.
    pub(super) fn mask_if_owners(&mut self, path: &Path, format: Format) {
        let format = if self.scope.is_shown(path) { Format::Public } else { format };
        if self.is_affected_by(path) || !self.credentials.adopt_if_owners(path, format) {
            return;
        }
        let name = self.copies.len().to_string();
        let mask = |path: &Path, text: &[u8]| self.credentials.mask(&self.scope, path, text);
        let file = masked_file(path, Repository::around(path).as_ref(), &self.scope);
        let kept_from_git =
            file.iter().try_for_each(|it| self.unstageable.ignore(it).and(self.unstageable.filter(it)));
        let Ok(copy) = kept_from_git.and_then(|()| Copy::make(path, self.copies_folder.join(&name), &mask))
        else {
            return self.hide(path);
        };
        self.copies.push(copy);
        let is_writable = self.scope.is_writable(path);
        let covers = self.covers_for(
            path,
            Some(Substitute { name, kept: None }),
            (!is_writable).then_some(Guard::Freeze),
        );
        self.mount(&covers);
        self.keep(covers);
    }

    /// Brings `journal` up to date for the sweep, and says why the cell was killed, if it was.
    pub(super) fn finish(&mut self, journal: &mut Journal) -> Option<String> {
        self.inotify = None;
        journal.copies = std::mem::take(&mut self.copies);
        let removed = self.missing.iter().map(|path| (path.clone(), true));
        for (path, was_removed) in self.lapsed.drain(..).chain(removed) {
            if journal.covered.remove(&path) && was_removed {
                journal.before.retain(|file, _| !file.starts_with(&path));
            }
        }
        self.failure.take()
    }

    fn covers_for(&self, path: &Path, copy: Option<Substitute>, guard: Option<Guard>) -> Vec<Cover> {
        let cover = |place: PathBuf| Cover {
            host: path.into(),
            place: place.into(),
            copy: copy.clone(),
            guard,
            is_lasting: copy.is_some(),
        };
        self.layout.places_of(path).into_iter().map(cover).collect()
    }

    fn keep(&mut self, covers: impl IntoIterator<Item = Cover>) {
        let first_new = self.covers.len();
        for cover in covers {
            self.names.extend(cover.host.ancestors().map(Path::to_owned));
            self.covers.push(cover);
        }
        self.watch(first_new);
    }

    fn watch(&mut self, first: usize) {
        for cover in self.covers.iter().skip(first) {
            let added =
                self.inotify.as_ref().map(|inotify| inotify::add_watch(inotify, &*cover.host, REPLACEMENT));
            self.is_polling |= matches!(added, None | Some(Err(rustix::io::Errno::NOSPC)));
        }
    }

    /// Kills the cell if a file cannot be covered. One that is empty gives no answer.
    fn mount(&mut self, covers: &[Cover]) -> Vec<CoverState> {
        let answer = self.mounter.send(&covers, &[]).and_then(|()| self.mounter.receive());
        match answer.map(|(states, _): (Result<Vec<CoverState>, String>, _)| states) {
            Ok(Ok(states)) => return states,
            Ok(Err(cause)) => {
                self.failure =
                    Some(format!("the cell was killed, because a file could not be kept from it: {cause}"))
            }
            Err(_) => {}
        }
        // This fails only if it is dead already.
        let _ = rustix::process::pidfd_send_signal(&self.init, Signal::KILL);
        Vec::new()
    }
}
