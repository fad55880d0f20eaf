//! Keeps the six promises inside the owner's project: the cell sees no credential there, and leaves nothing
//! that the owner's tools would run.
//!
//! | When | Module | Job |
//! |---|---|---|
//! | Before | `survey` | Finds the files that matter, by name |
//! | | `credentials`, `hooks` | Say which are masked, and which of git's are obeyed |
//! | | `plan` | Chooses for each a mount, or a note in the `journal` of what it held |
//! | During | `covers` | Mounts again over a file that the owner has replaced |
//! | | `monitor` | Follows all other changes, for the record and for new secrets and pipes |
//! | After | `sweep` | Moves the cell's versions aside, and puts the owner's back |
//! | | `settings` | Keeps those of its git settings that are safe |
//! | | `unswept` | Finds its links to files that no sweep covers |
//! | | `keeper` | Does that if cellgate is killed |
//!
//! The kernel does not tell an ordinary user who changed a file. A mount does: what lies beneath it is the owner's
//! work. But git cannot replace a mount, so what git may have to replace is left uncovered, and swept.

mod authorship;
mod copies;
mod covers;
mod credentials;
mod hooks;
mod journal;
pub(crate) mod keeper;
mod monitor;
mod outcome;
mod plan;
mod settings;
mod survey;
mod sweep;
mod unstageable;
mod unswept;
mod version;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;

use self::covers::Covers;
use self::journal::{Folder, Journal};
pub(crate) use self::keeper::Keeper;
use self::monitor::Monitor;
pub(crate) use self::plan::{Inputs, Protection, shared_folders};
use self::sweep::{Disturbance, sweep};
use crate::channel::Channel;
use crate::trajectory::{Changes, Observer};
use crate::view::{Guards, Layout};

/// The shared folders of a cell that exists. Dropping it sweeps them.
pub(crate) struct Project {
    unswept: Option<(Journal, Folder)>,
    keeper: Keeper,
    monitor: Arc<Mutex<Monitor>>,
    covers: Arc<Mutex<Covers>>,
    /// Dropping it ends the threads.
    running: Option<io::PipeWriter>,
    threads: Vec<JoinHandle<()>>,
}

/// What a planned project gets from its cell.
pub(crate) struct Ties<'a> {
    pub(crate) layout: &'a Layout,
    pub(crate) guards: &'a Guards,
    /// To the thread of pid 1 that mounts.
    pub(crate) mounter: Channel,
    /// Pid 1's pidfd.
    pub(crate) init: BorrowedFd<'a>,
    pub(crate) changes: Option<Changes>,
}

impl Project {
    pub(crate) fn start(plan: Protection, keeper: Keeper, ties: Ties<'_>) -> io::Result<Self> {
        let Protection { journal, folder, credentials, unstageable, watch, .. } = plan;
        journal.save(&folder.path)?;
        let covers = Covers::new(
            &journal,
            folder.copies(),
            (credentials, unstageable),
            ties.layout,
            ties.guards,
            ties.mounter,
            ties.init,
        )?;
        let inotify: Vec<BorrowedFd<'_>> = watch.iter().map(AsFd::as_fd).chain(covers.inotify()).collect();
        keeper.entrust(ties.init, &inotify)?;
        let covers = Arc::new(Mutex::new(covers));
        let monitor =
            Monitor::new(journal.scope.clone(), watch, Arc::clone(&covers), ties.changes, ties.layout.home());
        let monitor = Arc::new(Mutex::new(monitor));

        let (ended, running) = io::pipe()?;
        let (for_monitor, for_covers) =
            ((Arc::clone(&monitor), ended.try_clone()?), (Arc::clone(&covers), ended));
        let threads = vec![
            thread::Builder::new()
                .name("monitor".into())
                .spawn(move || monitor::follow(&for_monitor.0, &for_monitor.1))?,
            thread::Builder::new()
                .name("covers".into())
                .spawn(move || covers::follow(&for_covers.0, &for_covers.1))?,
        ];
        Ok(Self {
            unswept: Some((journal, folder)),
            keeper,
            monitor,
            covers,
            running: Some(running),
            threads,
        })
    }

    pub(crate) fn observer(&self) -> Arc<dyn Observer> {
        self.monitor.clone()
    }

    /// For a cell that is empty. Gives what the owner must know, a line each.
    pub(crate) fn finish(&mut self) -> Vec<String> {
        let Some((mut journal, folder)) = self.unswept.take() else { return Vec::new() };
        self.running = None;
        let has_failed = self.threads.drain(..).map(JoinHandle::join).filter(Result::is_err).count() > 0;
        let disturbance = self.monitor.lock().finish();
        let mut lines = Vec::from_iter(self.covers.lock().finish(&mut journal));
        lines.extend(
            sweep(&journal, folder, if has_failed { Disturbance::Unknown } else { disturbance }).lines(),
        );
        self.keeper.dismiss();
        lines
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        self.finish();
    }
}
