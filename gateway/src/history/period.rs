//! A stretch of time in which a cell could write some folders, and whether a file may be its work.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::footprint::{Entry, Nanoseconds, SECOND, Step, now, storable};

/// A merged period with more folders than this stands for all folders.
const MAX_FOLDERS: usize = 512;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct Period {
    folders: BTreeSet<Entry>,
    /// Files in them that were read-only for the cell. One that replaces such a file is not.
    frozen: BTreeSet<Entry>,
    pub(super) from: Nanoseconds,
    pub(super) end: End,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum End {
    At(Nanoseconds),
    /// When the file of this name, beside the index, is no longer locked.
    WithLock(String),
    /// When this no longer exists.
    WithPath(PathBuf),
}

impl Period {
    pub(super) fn new(folders: &[PathBuf], frozen: &[PathBuf], end: End) -> Self {
        let entry = |path: &PathBuf| Step::at(&path.canonicalize().unwrap_or_else(|_| path.clone())).entry;
        let frozen = frozen.iter().map(entry).filter(|file| file.born.is_some()).collect();
        Self { folders: folders.iter().map(entry).collect(), frozen, from: now(), end }
    }

    pub(super) fn until(&self) -> Option<Nanoseconds> {
        if let End::At(time) = self.end { Some(time) } else { None }
    }

    /// Makes this cover all that `other` does. Both have ended.
    pub(super) fn absorb(&mut self, other: Self) {
        let is_safe =
            |file: &Entry, period: &Self| period.frozen.contains(file) || !period.is_near(&file.path);
        let frozen =
            self.frozen.union(&other.frozen).filter(|file| is_safe(file, self) && is_safe(file, &other));
        self.frozen = frozen.take(MAX_FOLDERS).cloned().collect();
        self.end = self.until().max(other.until()).map_or(other.end, End::At);
        self.from = self.from.min(other.from);
        self.folders.extend(other.folders);
        if self.folders.len() > MAX_FOLDERS {
            self.folders.retain(|folder| folder.path.exists());
        }
        if self.folders.len() > MAX_FOLDERS {
            self.folders = [Step::at("/".as_ref()).entry].into();
        }
    }

    /// By names alone, so without a system call.
    pub(super) fn is_near(&self, path: &Path) -> bool {
        self.folders.iter().any(|folder| storable(path).starts_with(&folder.path))
    }

    /// Whether the cell could have decided what the path with these `steps` now leads to.
    pub(super) fn could_have_changed(&self, steps: &[Step]) -> bool {
        // A file can be written by any of its names, which could be anywhere.
        let has_other_names =
            |step: &Step| step.metadata.as_ref().is_some_and(|it| it.is_file() && it.nlink() > 1);
        self.could_have_written(steps, has_other_names)
    }

    /// The same, by that path alone. Installers link programs together, and each new link changes their times.
    pub(super) fn could_have_planted(&self, steps: &[Step]) -> bool {
        self.could_have_written(steps, |_| false)
    }

    fn could_have_written(&self, steps: &[Step], is_anywhere: fn(&Step) -> bool) -> bool {
        let Some(file) = steps.last() else { return false };
        let is_frozen = self.frozen.contains(&file.entry);
        let mut open =
            steps.iter().filter(|step| !(is_frozen && file.entry.path.starts_with(&step.entry.path)));
        open.any(|step| match (&step.metadata, step.changed()) {
            (Some(found), Some(time)) if found.is_dir() => {
                // A folder that is moved into place brings files whose own times are older.
                let parent = steps.iter().find(|above| step.entry.path.parent() == Some(&above.entry.path));
                let was_written = |parent: &Step| parent.changed() >= Some(self.from - slack(time));
                self.includes(time)
                    && Some(time) >= file.changed()
                    && parent.is_some_and(|parent| was_written(parent) && self.reaches(parent, steps))
            }
            (Some(_), Some(time)) => self.includes(time) && (is_anywhere(step) || self.reaches(step, steps)),
            // It was there a moment ago, when it was read.
            _ => self.until().is_none() && self.reaches(step, steps),
        })
    }

    fn includes(&self, time: Nanoseconds) -> bool {
        time >= self.from - slack(time) && self.until().is_none_or(|until| time <= until)
    }

    fn reaches(&self, step: &Step, steps: &[Step]) -> bool {
        let mut above = steps.iter().map(|it| &it.entry).filter(|it| step.entry.path.starts_with(&it.path));
        let is_same = |one: &Entry, other: &Entry| {
            one.path == other.path
                || (one.inode.is_some() && (one.inode, one.born) == (other.inode, other.born))
        };
        above.any(|entry| self.folders.iter().any(|folder| is_same(folder, entry)))
    }
}

/// Some file systems round times down to one or two seconds.
fn slack(time: Nanoseconds) -> Nanoseconds {
    if time % SECOND == 0 { 2 * SECOND } else { 0 }
}
