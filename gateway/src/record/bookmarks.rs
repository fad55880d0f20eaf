//! How far each log has been shipped. A bookmark exists only while its log is open or behind.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA256, digest};
use cellgate_audit::Position;
use http::Uri;
use serde::{Deserialize, Serialize};

use crate::files::create_private;

const VERSION: u32 = 1;

/// The bookmarks of one collector.
#[derive(Clone, PartialEq)]
pub(super) struct Bookmarks(PathBuf);

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct Cursor {
    v: u32,
    pub(super) log: PathBuf,
    pub(super) next: Position,
    /// Of the last record that was delivered, if any was.
    pub(super) seq: Option<u64>,
}

/// Whoever holds one is the only process that ships its log.
pub(super) struct Bookmark {
    pub(super) cursor: Cursor,
    /// Absent if there is no state directory, when the cursor lasts as long as the process.
    stored: Option<(File, PathBuf)>,
}

impl Cursor {
    pub(super) fn new(log: &Path, next: Position) -> Self {
        Self { v: VERSION, log: log.to_owned(), next, seq: None }
    }
}

impl Bookmarks {
    pub(super) fn of(state: &Path, collector: &Uri) -> Self {
        Self(state.join("outbox").join(short_hash(collector.to_string().as_bytes())))
    }

    /// The log's bookmark, at `fresh` unless an earlier run left it behind. `None` if another holds it.
    pub(super) fn claim(&self, fresh: &Cursor) -> io::Result<Option<Bookmark>> {
        create_private(&self.0).map_err(io::Error::other)?;
        let path = self.0.join(short_hash(fresh.log.as_os_str().as_bytes()));
        let Some(file) = locked(&path, true)? else { return Ok(None) };
        // A log that is new has nothing to do with the one that had its name.
        let cursor = read(&file).filter(|_| fresh.next != Position::START).unwrap_or_else(|| fresh.clone());
        let bookmark = Bookmark { cursor, stored: Some((file, path)) };
        bookmark.save().map(|()| Some(bookmark))
    }

    /// The bookmarks that nobody holds. Each is locked as it is reached.
    pub(super) fn abandoned(&self) -> impl Iterator<Item = Bookmark> + Send + use<> {
        fs::read_dir(&self.0).into_iter().flatten().flatten().filter_map(|entry| {
            let file = locked(&entry.path(), false).ok()??;
            Some(Bookmark { cursor: read(&file)?, stored: Some((file, entry.path())) })
        })
    }
}

impl Bookmark {
    pub(super) fn in_memory(cursor: Cursor) -> Self {
        Self { cursor, stored: None }
    }

    pub(super) fn is_stored(&self) -> bool {
        self.stored.is_some()
    }

    pub(super) fn save(&self) -> io::Result<()> {
        let Some((file, _)) = &self.stored else { return Ok(()) };
        let text = serde_json::to_vec(&self.cursor)?;
        file.write_all_at(&text, 0)?;
        file.set_len(text.len() as u64)
    }

    pub(super) fn remove(self) -> io::Result<()> {
        self.stored.map_or(Ok(()), |(_lock, path)| fs::remove_file(path))
    }
}

fn locked(path: &Path, create: bool) -> io::Result<Option<File>> {
    let file = OpenOptions::new().read(true).write(true).create(create).mode(0o600).open(path)?;
    match file.try_lock() {
        // Its last holder may have removed it since it was opened.
        Ok(()) => Ok((file.metadata()?.nlink() > 0).then_some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(cause)) => Err(cause),
    }
}

/// A crash may have come between the write and the truncation, so what follows the value is ignored.
fn read(file: &File) -> Option<Cursor> {
    let mut values = serde_json::Deserializer::from_reader(io::BufReader::new(file)).into_iter::<Cursor>();
    values.next()?.ok().filter(|cursor| cursor.v == VERSION)
}

pub(super) fn short_hash(bytes: &[u8]) -> String {
    hex::encode(digest(&SHA256, bytes).as_ref().split_at(16).0)
}

#[cfg(test)]
mod tests {
    use super::{Bookmarks, Cursor};

    const FORMAT_1: &str = r#"{"v":1,"log":"/var/log/agent.jsonl","next":{"part":3,"offset":512},"seq":90}"#;

    #[test]
    fn a_bookmark_of_format_1_is_taken_up_by_one_holder_at_a_time() {
        let state = tempfile::tempdir().unwrap();
        let bookmarks = Bookmarks::of(state.path(), &"http://collector.test/v1/logs".parse().unwrap());
        let left: Cursor = serde_json::from_str(FORMAT_1).unwrap();
        let held = bookmarks.claim(&left).unwrap().unwrap();

        assert_eq!(std::fs::read_to_string(&held.stored.as_ref().unwrap().1).unwrap(), FORMAT_1);
        assert!(bookmarks.claim(&left).unwrap().is_none() && bookmarks.abandoned().next().is_none());
        drop(held);
        assert_eq!(bookmarks.abandoned().map(|bookmark| bookmark.cursor).collect::<Vec<_>>(), [left]);
    }
}
