//! The stored list of periods and of the policies in use. It has a bounded size, and one writer at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::copies::{Copies, Written};
use super::footprint::{Entry, Nanoseconds, Step, digest_of_file, now, real_name, wait_for_file_clock};
use super::period::{End, Period};
use crate::error::{GatewayError, Problem};
use crate::files::{self, create_private};

const FILES: [&str; 2] = ["ledger.json", "ledger-2.json"];
/// Beyond this many that have ended, the oldest are merged. That can only make more files suspect.
const MAX_PERIODS: usize = 128;
/// Beyond this many, the one that was used longest ago counts as never used.
const MAX_POLICIES: usize = 256;
const MAX_LINKS: usize = 256;

#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
struct Index {
    periods: Vec<Period>,
    /// The latest to be used is last.
    policies: Vec<Known>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    links: Vec<OwnLink>,
}

/// A link or a program that no cell can have made, though it lies where cells have written.
#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub(super) struct OwnLink {
    pub(super) entry: Entry,
    pub(super) changed: Option<Nanoseconds>,
}

#[derive(Clone, Deserialize, PartialEq, Serialize)]
struct Known {
    key: String,
    /// Of each file, as it was last used.
    digests: BTreeMap<PathBuf, String>,
    /// Files that a cell may have changed since. A later `touch` or edit by the owner does not clear them.
    suspect: BTreeSet<PathBuf>,
}

pub(super) struct Locked {
    /// The time that was given to the periods which had ended.
    pub(super) opened: Nanoseconds,
    pub(super) folder: PathBuf,
    index: Index,
    on_disk: Index,
    copies: Copies,
    _lock: Lock,
}

/// Unlocks when dropped, since a child that has yet to `exec` would otherwise keep the file locked.
pub(super) struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        // If this fails, closing the file unlocks it.
        self.0.unlock().ok();
    }
}

impl Locked {
    /// Waits for the lock, and ends the periods of cells that have gone.
    pub(super) fn open(folder: &Path) -> Result<Self, GatewayError> {
        create_private(folder)?;
        let lock = lock(&folder.join("ledger.lock"))?;
        let (copies, on_disk) = Copies::open::<Index>(FILES.map(|name| folder.join(name)))?;
        let mut index = on_disk.clone();
        let mut over: Vec<&mut Period> = index.periods.iter_mut().filter(|it| is_over(it, folder)).collect();
        let opened = now();
        for period in &mut over {
            period.end = End::At(opened.max(period.from));
            index.policies.iter_mut().for_each(|policy| policy.note_changes_in(period));
        }
        if !over.is_empty() {
            // Files get their times from a slower clock, so the owner's next save could seem to fall in the period.
            wait_for_file_clock(opened);
        }
        index.merge_oldest();
        Ok(Self { opened, folder: folder.to_owned(), index, on_disk, copies, _lock: lock })
    }

    /// Waits for the disk only if a policy's files have changed. If a crash loses anything else, a period ends
    /// later or a file stays suspect, which errs on the safe side.
    pub(super) fn save(mut self) -> Result<(), GatewayError> {
        if self.index == self.on_disk {
            return Ok(());
        }
        let is_saved = |now: &Known| {
            self.on_disk.policies.iter().any(|it| it.key == now.key && it.digests == now.digests)
        };
        let must_sync = !self.index.policies.iter().all(is_saved);
        let written = self.copies.write(&self.index, must_sync)?;
        if must_sync { written.sync() } else { Ok(()) }
    }

    pub(super) fn new_lock(&self) -> Result<(String, Lock), GatewayError> {
        let name = format!("{:016x}.lock", fastrand::u64(..));
        lock(&self.folder.join(&name)).map(|lock| (name, lock))
    }

    /// Sync the result before this is dropped, and before the cell can write.
    pub(super) fn add(&mut self, period: Period) -> Result<Written, GatewayError> {
        self.index.periods.push(period);
        self.copies.write(&self.index, true)
    }

    pub(super) fn periods(&self) -> &[Period] {
        &self.index.periods
    }

    pub(super) fn own_links(&self) -> &[OwnLink] {
        &self.index.links
    }

    pub(super) fn note_own_link(&mut self, link: OwnLink) {
        let links = &mut self.index.links;
        links.retain(|known| known.entry.path != link.entry.path);
        links.push(link);
        links.drain(..links.len().saturating_sub(MAX_LINKS));
    }

    pub(super) fn revisions_of(&self, key: &str) -> PathBuf {
        revisions_in(&self.folder, key)
    }

    pub(super) fn cell_could_have_changed(&self, key: &str, file: &Path) -> bool {
        let (Index { periods, policies, .. }, steps) = (&self.index, Step::all_to(file));
        let mut suspects =
            policies.iter().filter(|policy| policy.key == key).flat_map(|policy| &policy.suspect);
        suspects.any(|suspect| real_name(suspect) == real_name(file))
            || periods.iter().any(|period| period.could_have_changed(&steps))
    }

    pub(super) fn note_use(
        &mut self,
        key: &str,
        digests: &BTreeMap<PathBuf, String>,
    ) -> Result<(), GatewayError> {
        let policies = &mut self.index.policies;
        policies.retain(|policy| policy.key != key);
        policies.push(Known { key: key.to_owned(), digests: digests.clone(), suspect: BTreeSet::new() });
        let dropped: Vec<Known> = policies.drain(..policies.len().saturating_sub(MAX_POLICIES)).collect();
        dropped.iter().try_for_each(|policy| files::remove(&self.revisions_of(&policy.key)))
    }
}

impl Index {
    fn merge_oldest(&mut self) {
        let (mut ended, open): (Vec<_>, Vec<_>) = self.periods.drain(..).partition(|it| it.until().is_some());
        ended.sort_by_key(|period| period.from);
        let mut oldest = ended.drain(..ended.len().saturating_sub(MAX_PERIODS - 1));
        if let Some(mut merged) = oldest.next() {
            oldest.by_ref().for_each(|period| merged.absorb(period));
            self.periods.push(merged);
        }
        drop(oldest);
        self.periods.extend(ended.into_iter().chain(open));
    }
}

impl Known {
    fn note_changes_in(&mut self, period: &Period) {
        let is_changed = |(file, digest): &(&PathBuf, &String)| {
            (period.is_near(file) || file.canonicalize().is_ok_and(|real| period.is_near(&real)))
                && period.could_have_changed(&Step::all_to(file))
                && digest_of_file(file).as_ref() != Some(digest)
        };
        self.suspect.extend(self.digests.iter().filter(is_changed).map(|(file, _)| file.clone()));
    }
}

pub(super) fn revisions_in(folder: &Path, key: &str) -> PathBuf {
    folder.join(format!("policy-{key}.json"))
}

/// If that cannot be told, the period goes on.
fn is_over(period: &Period, folder: &Path) -> bool {
    match &period.end {
        End::At(_) => false,
        End::WithPath(path) => fs::exists(path).is_ok_and(|exists| !exists),
        End::WithLock(name) => match File::open(folder.join(name)) {
            Ok(lock) => lock.try_lock_shared().is_ok() && fs::remove_file(folder.join(name)).is_ok(),
            Err(error) => error.kind() == ErrorKind::NotFound,
        },
    }
}

fn lock(path: &Path) -> Result<Lock, GatewayError> {
    let lock = || {
        let file = File::create(path)?;
        file.lock()?;
        io::Result::Ok(Lock(file))
    };
    Ok(lock().map_err(|cause| Problem::Unsaved { path: path.to_owned(), cause })?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_in_format_1_still_opens() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/history-1/ledger.json");
        let (_, Index { periods, policies, .. }) =
            Copies::open([path.clone(), path.with_extension("none")]).unwrap();

        assert_eq!(
            periods.iter().map(Period::until).collect::<Vec<_>>(),
            [Some(1_798_540_060_000_000_001), None, None]
        );
        assert!(periods[0].is_near("/home/me/project/agent.toml".as_ref()));
        assert!(policies[0].suspect.contains(Path::new("/home/me/project/agent.toml")));
    }

    #[test]
    fn merging_keeps_the_size_and_forgets_no_write() {
        let (folder, mut index) = (tempfile::tempdir().unwrap(), Index::default());
        let write = |path: &Path| {
            wait_for_file_clock(now());
            fs::write(path, "").unwrap();
        };
        let (before, during) = (folder.path().join("before"), folder.path().join("0/during"));
        write(&before);
        for number in 0..1000 {
            let own = folder.path().join(number.to_string());
            fs::create_dir(&own).unwrap();
            let mut period = Period::new(&[own], &[], End::At(0));
            if number == 0 {
                write(&during);
            }
            period.end = End::At(now());
            index.periods.push(period);
            index.merge_oldest();
        }
        let is_suspect = |path| index.periods.iter().any(|it| it.could_have_changed(&Step::all_to(path)));
        assert_eq!(
            (index.periods.len(), is_suspect(&before), is_suspect(&during)),
            (MAX_PERIODS, false, true)
        );
    }
}
