//! Reviews of groups. Each is a signed record in a log of their own, so it is kept, shipped and verified as any other.

use std::collections::{HashMap, HashSet};
use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::time::Duration;

use serde::Serialize;

use super::Board;
use super::overview::Findings;
use crate::archive::Archive;
use crate::chain::Link;
use crate::record::{NewRecord, Record, Review, Ruling};
use crate::review::Moment;
use crate::summary::{Class, Group};
use crate::writer::{Log, LogOptions};

/// No cell can have this name.
const REVIEWS: &str = "_reviews";
const ID_LENGTH: usize = 16;
/// A reviewed group comes back at this many times its count, and not below the least count.
const GROWTH: u64 = 10;
const LEAST_FLOOD: u64 = 100;
const LOCK_TRIES: u32 = 250;
const LOCK_PAUSE: Duration = Duration::from_millis(20);

/// The latest word on each group, by its id.
#[derive(Default)]
pub(super) struct Marks(HashMap<String, Standing>);

/// A review, and whether it still holds.
#[derive(Clone, Serialize)]
pub(super) struct Standing {
    ruling: Ruling,
    time: Moment,
    approver: String,
    reviewer: Option<String>,
    note: String,
    /// Why the group has come back, if it has.
    changed: Option<&'static str>,
    #[serde(skip)]
    until: i64,
}

/// A reviewed group's count and cells: up to the review, and after.
#[derive(Default)]
struct Course<'a> {
    counts: [u64; 2],
    cells: [HashSet<&'a str>; 2],
    has_recurred: bool,
}

/// Writes a review, and waits for the disk. Any number of processes may do so at once.
pub fn record_review(archive: &Archive, review: &Review<'_>) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(archive.folder())?;
    let path = archive.folder().join(REVIEWS).with_extension("jsonl");
    for _ in 0..LOCK_TRIES {
        let (key, archive) = (Some(archive.key_or_new()?), Some(archive.clone()));
        match Log::open_with(&path, REVIEWS, LogOptions { key, archive, ..LogOptions::default() }) {
            Err(error) if error.is_in_use() => std::thread::sleep(LOCK_PAUSE),
            opened => {
                let written =
                    opened.and_then(|log| log.write(NewRecord::review(review)).and_then(|_| log.settle()));
                return written.map_err(io::Error::other);
            }
        }
    }
    Err(io::Error::other(format!("another process has kept {} locked", path.display())))
}

/// The same in every process, and after a restart.
pub(super) fn id_of(group: &Group) -> String {
    let (program, script, host, port, reason, secret) = group.identity();
    // The ports of a burst come and go.
    let port = port.filter(|_| group.sign.is_none());
    let identity = serde_json::json!([program, script, host, port, reason, secret, group.sign]);
    Link::after(identity.to_string().as_bytes()).as_str().chars().take(ID_LENGTH).collect()
}

impl Marks {
    pub(super) fn add(&mut self, line: &[u8], time: Moment) {
        let read = || {
            let record: Record<'_> = serde_json::from_slice(line).ok()?;
            let standing = Standing {
                ruling: serde_json::from_value(record.answer?.into()).ok()?,
                time,
                approver: record.approver.unwrap_or_default().into_owned(),
                reviewer: record.reviewer.map(Into::into),
                note: record.detail.unwrap_or_default().into_owned(),
                changed: None,
                until: record.until?.parse::<Moment>().ok()?.millisecond(),
            };
            Some((record.group?.into_owned(), standing))
        };
        let is_latest = |(id, _): &(String, _)| self.0.get(id).is_none_or(|earlier| earlier.time <= time);
        let latest = read().filter(is_latest);
        self.0.extend(latest);
    }
}

impl Standing {
    pub(super) fn holds(&self) -> bool {
        self.changed.is_none()
    }

    fn change(
        &self,
        group: &Group,
        Course { counts: [before, after], cells, has_recurred }: &Course<'_>,
    ) -> Option<&'static str> {
        let mut tries =
            group.attempts.requests.iter().map(|(.., first)| *first).chain(group.attempts.last_unkept);
        if *has_recurred && (group.class == Class::Attack || self.ruling == Ruling::Allowed) {
            Some("it has happened again")
        } else if !cells[1].is_subset(&cells[0]) {
            Some("another cell has done the same")
        } else if tries.any(|time| time.millisecond() > self.until) {
            Some("it has tried another request")
        } else {
            (*after > 0 && before + after >= LEAST_FLOOD.max(before * GROWTH))
                .then_some("it has happened ten times as often")
        }
    }
}

impl Board {
    /// The review of each finding that has one. No filter plays a part in whether it holds.
    pub(super) fn standings(&self, findings: &Findings) -> HashMap<usize, Standing> {
        if self.marks.0.is_empty() {
            return HashMap::new();
        }
        let mark = |group: &Group| self.marks.0.get(&id_of(group)).filter(|it| it.ruling != Ruling::Reopened);
        let mut reviewed: Vec<_> =
            findings.all.iter().map(|it| Some((mark(&it.group)?, Course::default()))).collect();
        for row in self.rows.all.iter().filter(|row| row.sum.count > 0) {
            let Some(Some((mark, course))) = findings.place_of(row).and_then(|place| reviewed.get_mut(place))
            else {
                continue;
            };
            let side = usize::from(row.first > mark.until);
            course.has_recurred |= row.last > mark.until;
            course.counts.get_mut(side).into_iter().for_each(|count| *count += row.sum.count);
            let cell = self.cells.get(row.cell).map(|cell| stem(&cell.name));
            course.cells.get_mut(side).into_iter().for_each(|cells| cells.extend(cell));
        }
        let standing = |(place, reviewed): (usize, Option<(&Standing, Course<'_>)>)| {
            let ((mark, course), group) = reviewed.zip(findings.group(place))?;
            Some((place, Standing { changed: mark.change(group, &course), ..mark.clone() }))
        };
        reviewed.into_iter().enumerate().filter_map(standing).collect()
    }
}

/// A name without the date, time and process that `run` adds, since the next run of a command is no other cell.
fn stem(name: &str) -> &str {
    let is_number = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    let mut parts = name.rsplitn(4, '-');
    match std::array::from_fn(|_| parts.next().unwrap_or_default()) {
        [process, time, date, stem]
            if (date.len(), time.len()) == (8, 6) && [process, time, date].map(is_number) == [true; 3] =>
        {
            stem
        }
        _ => name,
    }
}
