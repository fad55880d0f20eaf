//! Gets what has been written onto the disk within a second, without holding up a writer.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::error::{LogError, Problem};
use super::shared::Shared;
use super::worker::Worker;

/// Leaves the disk the rest of the second.
const DELAY: Duration = Duration::from_millis(400);
/// More logs than this would take too long one by one, so their whole file system is synced.
const MAX_SINGLY: usize = 32;

static WORKER: Worker<Arc<Shared>> = Worker::new("log-sync", DELAY, sync_all);

pub(super) fn soon(log: &Arc<Shared>) -> io::Result<()> {
    if log.awaits_sync.swap(true, SeqCst) { Ok(()) } else { WORKER.add(Arc::clone(log)) }
}

/// Returns once record `seq` is on the disk. Those who wait together share one sync.
pub(super) fn through(log: &Shared, seq: u64) -> Result<(), LogError> {
    let mut synced = log.synced.lock();
    if *synced < seq { now(log, &mut synced) } else { Ok(()) }
}

pub(super) fn everything(log: &Shared) -> Result<(), LogError> {
    now(log, &mut log.synced.lock())
}

fn now(log: &Shared, synced: &mut u64) -> Result<(), LogError> {
    let (written, unsynced, failure) = {
        let mut tail = log.tail.lock();
        (tail.written, tail.file.take_unsynced(), tail.failure.clone())
    };
    let folders = unsynced.folders.iter().map(|folder| File::open(folder)?.sync_all());
    // A folder may be closed to reading, and a file system may have no sync. Only `sync = true` insists.
    let is_excused = |cause: &io::Error| {
        use ErrorKind::{InvalidInput, NotFound, PermissionDenied, Unsupported};
        !log.waits_for_disk
            && matches!(cause.kind(), InvalidInput | NotFound | PermissionDenied | Unsupported)
    };
    let mut errors =
        unsynced.files.iter().map(|file| file.sync_data()).chain(folders).filter_map(Result::err);
    if let Some(cause) = errors.find(|cause| !is_excused(cause)) {
        return Err(log.fail(log.tail.lock(), Problem::unwritable(cause)));
    }
    // The kernel reports a lost write only once, so a later success proves nothing.
    if let Some(problem) = failure {
        return Err(log.error(problem));
    }
    *synced = written;
    Ok(())
}

fn sync_all(logs: Vec<Arc<Shared>>) {
    logs.iter().for_each(|log| log.awaits_sync.store(false, SeqCst));
    // A cell may be quiet when the room comes back, and what waits should not depend on its next request.
    for log in &logs {
        let mut tail = log.tail.lock();
        if tail.stall.is_none() || tail.failure.is_some() {
            continue;
        }
        match tail.flush() {
            Ok(()) => {
                drop(tail);
                log.tell(Ok(()));
            }
            Err(Problem::NoRoom(_)) => _ = soon(log),
            Err(problem) => _ = log.fail(tail, problem),
        }
    }
    let mut devices = HashMap::new();
    for log in &logs {
        let (file, written) = {
            let tail = log.tail.lock();
            (Arc::clone(&tail.file.file), tail.written)
        };
        let is_covered = logs.len() > MAX_SINGLY
            && file.metadata().is_ok_and(|status| {
                *devices.entry(status.dev()).or_insert_with(|| rustix::fs::syncfs(&file).is_ok())
            });
        if !is_covered {
            // The log keeps its failure, and its owner has been told.
            through(log, written).ok();
        }
    }
}
