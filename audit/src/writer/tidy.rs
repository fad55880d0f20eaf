//! The slow work on a log's parts: copying, removing and compressing them, beside its writer.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::error::Problem;
use super::shared::Shared;
use super::sync;
use super::worker::Worker;
use crate::parts::Parts;

/// How long a failure, such as a full disk, is given to pass.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_mins(1);

static WORKER: Worker<Arc<Shared>> = Worker::new("log-parts", Duration::ZERO, |logs| {
    for log in logs {
        log.awaits_tidying.store(false, SeqCst);
        now(&log);
    }
});

pub(super) fn soon(log: &Arc<Shared>) -> io::Result<()> {
    if log.awaits_tidying.swap(true, SeqCst) { Ok(()) } else { WORKER.add(Arc::clone(log)) }
}

/// A failure loses nothing and closes nothing: the owner is told, and the work is left for later.
pub(super) fn now(log: &Arc<Shared>) {
    let mut failed = log.tidying.lock();
    let is_wanted = || !log.is_dropped.load(SeqCst);
    if !is_wanted() || failed.is_some_and(|when| when.elapsed() < PAUSE_AFTER_FAILURE) {
        return;
    }
    let parts = log.tail.lock().file.parts.clone();
    let tidied = rotate(log, &parts).and_then(|()| remove(log, &parts)).and_then(|()| {
        plan_removal(log, &parts)?;
        let first = log.tail.lock().kept.part;
        let mut kept = parts.numbers()?.into_iter().filter(|&number| number >= first);
        kept.try_for_each(|number| parts.compress(number, is_wanted))
    });
    match tidied {
        // A log that has failed has said so already.
        Err(cause) if is_wanted() && log.tail.lock().failure.is_none() => {
            if failed.replace(Instant::now()).is_none() {
                log.tell(Err(&log.error(Problem::Untidy(Arc::new(cause)))));
            }
        }
        _ => *failed = None,
    }
}

/// Only reads.
pub(super) fn plan_removal(log: &Shared, parts: &Parts) -> io::Result<()> {
    let (kept, room) = {
        let tail = log.tail.lock();
        (tail.kept, tail.room)
    };
    if let Some((kept, freed)) = log.retention.advance(parts, kept, room)? {
        log.tail.lock().keep_from(kept, freed);
    }
    Ok(())
}

/// Makes a part of a full file that has to stay the same file. The writer waits only for the last lines.
fn rotate(log: &Arc<Shared>, parts: &Parts) -> io::Result<()> {
    let is_due = {
        let tail = log.tail.lock();
        !tail.is_stopped
            && tail.file.due_rotation(tail.backlog.len()).is_some_and(|rotation| rotation.keeps_inode)
    };
    if !is_due {
        return Ok(());
    }
    let mut live = File::open(&parts.live)?;
    let (mut part, draft) = parts.draft()?;
    // The second round takes what was written during the first.
    for _ in 0..2 {
        // Half a copy would keep the room that the writer needs.
        io::copy(&mut live, &mut part)
            .and_then(|_| part.sync_data())
            .inspect_err(|_| _ = fs::remove_file(&draft))?;
    }
    let mut tail = log.tail.lock();
    if tail.failure.is_some() || tail.stall.is_some() {
        return fs::remove_file(draft);
    }
    // Deferred records end this part, so that the next begins with a checkpoint.
    match tail.flush() {
        Ok(()) => {}
        Err(problem @ Problem::NoRoom(_)) => {
            // The draft may be all that fills the disk.
            let removed = fs::remove_file(draft);
            drop(tail);
            log.tell(Err(&log.error(problem)));
            return sync::soon(log).and(removed);
        }
        Err(problem) => return Err(io::Error::other(log.fail(tail, problem))),
    }
    io::copy(&mut live, &mut part)?;
    if part.stream_position()? != tail.file.end.offset {
        return fs::remove_file(draft).and(Err(io::Error::other("something else has changed the file")));
    }
    // With `sync = true` a decision may never be off the disk, so there the writer has to wait for this too.
    let sync = |file: &File| if log.waits_for_disk { file.sync_all() } else { Ok(()) };
    let folder = File::open(&parts.folder)?;
    sync(&part)?;
    fs::rename(draft, parts.plain_path(tail.file.end.part))?;
    if let Err(cause) = sync(&folder).and_then(|()| tail.file.rotate_into(part)) {
        return Err(io::Error::other(log.fail(tail, Problem::unwritable(cause))));
    }
    tail.note_rotation();
    drop(tail);
    log.tell(Ok(()));
    Ok(())
}

/// Removes the parts that a checkpoint has given up, once that checkpoint is on the disk.
fn remove(log: &Shared, parts: &Parts) -> io::Result<()> {
    let first = {
        let mut tail = log.tail.lock();
        let written = tail.written;
        tail.removable.take_if(|removable| removable.stated_by <= written).map(|removable| removable.before)
    };
    sync::everything(log).map_err(io::Error::other)?;
    let mut expired = parts.listed()?.into_iter().take_while(|&number| Some(number) < first);
    expired.try_for_each(|number| parts.remove(number))
}
