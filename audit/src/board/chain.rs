//! Whether a log is whole, where it may still be growing.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::Serialize;

use crate::verify::{Trust, Verification};

/// One log, as it was verified just now.
#[derive(Serialize)]
pub struct Chain {
    log: String,
    state: State,
    /// What `log verify` would say, a line each.
    verdict: Vec<String>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Intact,
    /// Intact so far, and a process is writing it.
    Running,
    /// Intact as far as it goes, and nothing here is writing it: it is a copy, or was cut short.
    Unclosed,
    Broken,
    /// Another gateway of the fleet has it.
    Elsewhere,
}

impl Chain {
    pub(super) fn of(log: &Path, trust: &Trust) -> Self {
        let is_running = is_locked(log);
        let verified = if log.is_file() {
            Verification::so_far(log, trust, is_running).map_err(|cause| cause.to_string())
        } else {
            Err("it has gone, or is no file that can be read a second time".to_owned())
        };
        let state = match &verified {
            Ok(found) if found.is_intact() && found.is_open() => State::Running,
            Ok(found) if found.is_intact() => State::Intact,
            Ok(found) if found.is_only_unclosed() => State::Unclosed,
            _ => State::Broken,
        };
        let verdict =
            verified.map_or_else(|cause| format!("not verified: {cause}"), |found| found.to_string());
        let verdict = verdict.lines().map(|line| line.trim().to_owned()).collect();
        Self { log: log.to_string_lossy().into_owned(), state, verdict }
    }

    pub(super) fn elsewhere(log: String) -> Self {
        let verdict = vec!["Another gateway has this log. Run `cellgate log verify` there.".to_owned()];
        Self { log, state: State::Elsewhere, verdict }
    }
}

/// A writer locks its log. To try the lock would turn away a cell that starts at that moment.
fn is_locked(log: &Path) -> bool {
    let (Ok(file), Ok(locks)) = (log.metadata(), File::open("/proc/locks")) else {
        return false;
    };
    // The device is left out, since some file systems report another here than to `stat`.
    let inode = format!(":{} ", file.ino());
    // The kernel can skip a line between two reads, so each takes as much as it can.
    let mut locks = BufReader::new(locks).lines().map_while(Result::ok);
    locks.any(|lock| lock.contains("FLOCK") && lock.contains("WRITE") && lock.contains(&inode))
}
