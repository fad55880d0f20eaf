//! Turns inotify's events into file records. It holds no call, so it cannot say which program made a change.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::Path;
use std::time::{Duration, Instant};

use super::activity::{Activity, ActivityKind, text};
use super::allowance::Allowance;
use super::sink::Sink;
use crate::tree::EventKind;

/// A file that stays open, as a log does, is recorded again after this long.
const OPEN_FILE_PERIOD: Duration = Duration::from_secs(10);
const GAPS: &str = "some changes have no record: they came faster than they could be read, or lay in a folder that \
    could not be watched; `fs.inotify.max_queued_events`, `max_user_watches` and `max_user_instances` set the limits";

pub(crate) struct Changes {
    sink: Sink,
    allowance: Allowance,
    waiting: Vec<Activity>,
    /// Files whose further writes belong to a record that is made, and until when.
    recorded: HashMap<OsString, Instant>,
    now: Instant,
}

impl Changes {
    pub(crate) fn new(sink: Sink) -> Self {
        let (allowance, waiting, recorded) = Default::default();
        Self { sink, allowance, waiting, recorded, now: Instant::now() }
    }

    pub(crate) fn take(&mut self, event: EventKind, path: &Path, is_folder: bool) {
        let name = path.as_os_str();
        let kind = match event {
            EventKind::Created | EventKind::Listed if self.recorded.contains_key(name) => return,
            EventKind::Created | EventKind::Listed => {
                self.recorded.insert(name.to_owned(), self.now);
                ActivityKind::Created
            }
            EventKind::Arrived => ActivityKind::Created,
            EventKind::Removed => {
                self.recorded.remove(name);
                ActivityKind::Removed
            }
            EventKind::Written => {
                let is_recorded = self.recorded.contains_key(name);
                let until = self.recorded.entry(name.to_owned()).or_insert(self.now);
                if *until <= self.now {
                    *until = self.now + OPEN_FILE_PERIOD;
                }
                if is_recorded {
                    return;
                }
                ActivityKind::Changed
            }
            // An archiver sets the mode and times of each folder that it has made.
            EventKind::Restamped if is_folder || self.recorded.contains_key(name) => return,
            EventKind::Restamped => ActivityKind::Changed,
            EventKind::Closed => {
                self.recorded.remove(name);
                return;
            }
            EventKind::Overflow => return,
        };
        if self.allowance.spend() {
            self.waiting.push(Activity { file: Some(text(path)), ..Activity::new(kind) });
        }
    }

    /// Sends what has been taken, at once.
    pub(crate) fn flush(&mut self) {
        self.now = Instant::now();
        self.recorded.retain(|_, until| *until > self.now);
        if self.allowance.replenish() {
            self.waiting.extend(self.allowance.take_missed());
        }
        if !self.waiting.is_empty() {
            self.sink.send_all(std::mem::take(&mut self.waiting));
        }
    }

    pub(crate) fn finish(mut self, has_gaps: bool) {
        self.waiting.extend(self.allowance.take_missed());
        self.waiting.extend(has_gaps.then(|| Activity::new(ActivityKind::MissedFiles).noting(GAPS)));
        self.flush();
    }
}
