//! Keeps a value in two files that are overwritten in turn, so that one `fdatasync` makes a change durable.
//! Replacing a file by renaming takes two, and a cell's start would wait for both.
//!
//! The newest copy that was synced is never the one overwritten. A torn copy fails its checksum, and is ignored.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::footprint::digest_of;
use crate::error::{GatewayError, Problem};
use crate::files;

#[derive(Serialize)]
struct Saved<T> {
    #[serde(flatten)]
    label: Label,
    #[serde(flatten)]
    value: T,
}

#[derive(Deserialize, Serialize)]
struct Label {
    #[serde(default)]
    generation: u64,
    /// Its writer did not wait for the disk.
    #[serde(default)]
    is_unsynced: bool,
    checksum: Option<String>,
}

/// The caller holds a lock from `open` until its last write is synced.
pub(super) struct Copies {
    /// The one to overwrite, and the one to keep.
    paths: [PathBuf; 2],
    generation: u64,
}

/// A copy that is written, and may not have reached the disk.
pub(super) struct Written(File, PathBuf);

impl Copies {
    /// Gives the newest value. It is an error if there are files and none is whole.
    pub(super) fn open<T: Default + DeserializeOwned + Serialize>(
        mut paths: [PathBuf; 2],
    ) -> Result<(Self, T), GatewayError> {
        let copies = match paths.each_ref().map(|path| read::<T>(path)) {
            [Err(error), Err(_) | Ok(None)] | [Ok(None), Err(error)] => return Err(error),
            copies => copies.map(|copy| copy.ok().flatten()),
        };
        let [first, second] =
            copies.each_ref().map(|it| it.as_ref().map(|it| (!it.label.is_unsynced, it.label.generation)));
        if first > second {
            paths.reverse();
        }
        let newest = copies.into_iter().flatten().max_by_key(|copy| copy.label.generation);
        let (generation, value) =
            newest.map_or((0, T::default()), |copy| (copy.label.generation, copy.value));
        Ok((Self { paths, generation }, value))
    }

    /// If `will_sync`, call [`Written::sync`] before the next write.
    pub(super) fn write(&mut self, value: &impl Serialize, will_sync: bool) -> Result<Written, GatewayError> {
        self.generation += 1;
        let (generation, [path, _]) = (self.generation, self.paths.clone());
        let label = Label { generation, is_unsynced: !will_sync, checksum: checksum(generation, value) };
        let copy = Saved { label, value };
        for missing in self.paths.iter().filter(|path| !path.exists()) {
            files::write(missing, &copy)?;
        }
        let file =
            files::overwrite(&path, &copy).map_err(|cause| Problem::Unsaved { path: path.clone(), cause })?;
        if will_sync {
            self.paths.reverse();
        }
        Ok(Written(file, path))
    }
}

impl Written {
    pub(super) fn sync(self) -> Result<(), GatewayError> {
        Ok(self.0.sync_data().map_err(|cause| Problem::Unsaved { path: self.1, cause })?)
    }
}

fn read<T: DeserializeOwned + Serialize>(path: &Path) -> Result<Option<Saved<T>>, GatewayError> {
    let Some((label, value)) = files::read_both_if_present::<Label, T>(path)? else { return Ok(None) };
    if label.checksum.is_some() && label.checksum != checksum(label.generation, &value) {
        return Err(
            Problem::Unrestored { path: path.to_owned(), cause: io::Error::other("it is torn") }.into()
        );
    }
    Ok(Some(Saved { label, value }))
}

fn checksum(generation: u64, value: &impl Serialize) -> Option<String> {
    serde_json::to_vec(&(generation, value)).ok().map(|json| digest_of(&json))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[derive(Default, Deserialize, Serialize)]
    struct Counter {
        n: u32,
    }

    #[test]
    fn a_write_that_is_torn_never_loses_what_was_synced() {
        let folder = tempfile::tempdir().unwrap();
        let paths = ["a", "b"].map(|name| folder.path().join(name));
        let open = || Copies::open::<Counter>(paths.clone());
        let write = |n: u32, will_sync| open().unwrap().0.write(&Counter { n }, will_sync).unwrap();
        let mut synced = 0;
        write(synced, true).sync().unwrap();
        for (n, will_sync) in (1..).zip([false, true, false, false, true, true, false]) {
            let Written(_, path) = write(n, will_sync);
            let whole = fs::read_to_string(&path).unwrap();
            for torn in [String::new(), whole.replace("\"n\":", "\"n\":9")] {
                fs::write(&path, torn).unwrap();
                assert_eq!(open().unwrap().1.n, synced);
            }
            fs::write(&path, whole).unwrap();
            assert_eq!(open().unwrap().1.n, n);
            synced = if will_sync { n } else { synced };
        }
        paths.iter().for_each(|path| fs::write(path, "").unwrap());
        assert!(open().is_err());
    }
}
