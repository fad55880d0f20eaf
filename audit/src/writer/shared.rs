//! What a log's callers share with the two threads that sync and tidy it.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

use super::error::{LogError, Problem};
use super::retention::Retention;
use super::tail::Tail;

/// Told each time that records reach the file, and once of each failure. It must not block.
pub type Observer = Box<dyn Fn(Result<(), &LogError>) + Send + Sync>;

/// The locks are taken in the order in which they are listed.
pub(super) struct Shared {
    pub(super) path: PathBuf,
    pub(super) observer: Option<Observer>,
    pub(super) retention: Retention,
    /// `[log] sync`.
    pub(super) waits_for_disk: bool,
    pub(super) awaits_sync: AtomicBool,
    pub(super) awaits_tidying: AtomicBool,
    pub(super) is_dropped: AtomicBool,
    /// Held while parts are made, compressed or removed. It holds when that last failed.
    pub(super) tidying: Mutex<Option<Instant>>,
    /// The last `seq` that is known to be on the disk.
    pub(super) synced: Mutex<u64>,
    pub(super) tail: Mutex<Tail>,
}

impl Shared {
    pub(super) fn error(&self, problem: Problem) -> LogError {
        LogError { path: self.path.clone(), problem }
    }

    /// Closes the log to every later record, and tells the owner unless it was closed already.
    pub(super) fn fail(&self, mut tail: MutexGuard<'_, Tail>, problem: Problem) -> LogError {
        let is_news = tail.failure.replace(problem.clone()).is_none();
        drop(tail);
        let error = self.error(problem);
        if is_news {
            self.tell(Err(&error));
        }
        error
    }

    pub(super) fn tell(&self, news: Result<(), &LogError>) {
        self.observer.iter().for_each(|observer| observer(news));
    }
}
