//! The counts of one `[[limit]]`. They are in a small file, changed under its lock, so that they outlast a crash and
//! are one for every process that shares them.

use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
/// Always written whole, within one disk sector.
const SIZE: usize = 160;
/// The lock is held for microseconds, unless its holder has been stopped.
const LOCK_TRIES: u32 = 2000;
const LOCK_PAUSE: Duration = Duration::from_micros(100);

/// Times are microseconds since 1970.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub(super) struct Count {
    /// When the totals last started from nothing.
    pub(super) since: u64,
    pub(super) requests: u64,
    /// Spent, or reserved.
    pub(super) tokens: u64,
    /// When the rate would allow a full burst again.
    pub(super) rested: u64,
}

pub(super) enum Meter {
    Memory(Mutex<Count>),
    File(Mutex<File>),
}

#[derive(Deserialize, Serialize)]
struct Stored {
    v: u32,
    #[serde(flatten)]
    count: Option<Count>,
}

impl Meter {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
        let file =
            File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?;
        Ok(Self::File(Mutex::new(file)))
    }

    /// `change` sees every earlier change, by any process.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Count) -> T) -> io::Result<T> {
        let file = match self {
            Self::Memory(count) => return Ok(change(&mut count.lock())),
            Self::File(file) => file.lock(),
        };
        lock(&file)?;
        let changed = read(&file).and_then(|before| {
            let mut count = before;
            let result = change(&mut count);
            if count != before {
                file.write_all_at(format!("{:width$}\n", count.spelled()?, width = SIZE - 1).as_bytes(), 0)?;
            }
            Ok(result)
        });
        file.unlock().and(changed)
    }
}

fn lock(file: &File) -> io::Result<()> {
    for _ in 0..LOCK_TRIES {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_PAUSE),
            locked => return Ok(locked?),
        }
    }
    Err(io::Error::other("another process has kept it locked"))
}

fn read(file: &File) -> io::Result<Count> {
    let mut text = [b' '; SIZE];
    let length = file.read_at(&mut text, 0)?;
    Count::parse(text.split_at(length).0)
}

impl Count {
    /// No text at all is a count that has not begun.
    pub(super) fn parse(text: &[u8]) -> io::Result<Self> {
        match serde_json::from_slice(text) {
            _ if text.is_empty() => Ok(Self::default()),
            Ok(Stored { v: VERSION, count: Some(count) }) => Ok(count),
            _ => Err(io::Error::other(
                "it is damaged, or from a newer cellgate; delete it to count from nothing",
            )),
        }
    }

    pub(super) fn spelled(self) -> io::Result<String> {
        Ok(serde_json::to_string(&Stored { v: VERSION, count: Some(self) })?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_opens_and_a_later_one_is_left_alone() {
        let (file, sample) =
            (tempfile::NamedTempFile::new().unwrap(), include_str!("../../../tests/samples/count-1.json"));
        let meter = Meter::open(file.path()).unwrap();
        for (text, read) in [(sample.to_owned(), Some((12, 3400))), (sample.replace(":1,", ":2,"), None)] {
            std::fs::write(&file, &text).unwrap();
            assert_eq!(meter.update(|count| (count.requests, count.tokens)).ok(), read);
            assert_eq!(std::fs::read_to_string(&file).unwrap(), text);
        }
    }
}
