//! The other names that a file can have on the host: hard links and bind mounts.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use walkdir::{DirEntryExt, WalkDir};

use crate::error::{At, During};
use crate::{CellError, Step};

/// How many entries are searched for a file's hard links before giving up.
const SEARCH_LIMIT: usize = 1_000_000;

/// The names in `trees` of the same file as `path`.
pub(super) fn hard_links<'a>(
    path: &Path,
    trees: impl Iterator<Item = &'a Path>,
) -> Result<BTreeSet<PathBuf>, CellError> {
    let file = fs::metadata(path).at(path).during(Step::Plan)?;
    let mut names = BTreeSet::new();
    if !file.is_file() || file.nlink() == 1 {
        return Ok(names);
    }
    let unprotectable = |why| CellError::Unprotectable { path: path.to_owned(), why };
    for (count, entry) in trees.flat_map(WalkDir::new).enumerate() {
        if count == SEARCH_LIMIT {
            return Err(unprotectable(
                "it has hard links, and the shared directories are too large to search",
            ));
        }
        match entry {
            Ok(entry)
                if entry.ino() == file.ino() && entry.metadata().is_ok_and(|it| it.dev() == file.dev()) =>
            {
                names.insert(entry.into_path());
            }
            // The cell could open up a folder that it owns, or guess a name in one that it can enter.
            Err(error) if error.path().is_some_and(Path::is_dir) => {
                return Err(unprotectable(
                    "it has hard links, and a shared folder cannot be searched for them",
                ));
            }
            _ => {}
        }
    }
    Ok(names)
}

/// The host's mount table.
pub(super) struct HostMounts(Vec<HostMount>);

struct HostMount {
    device: Vec<u8>,
    /// Which part of the file system is mounted.
    root: PathBuf,
    point: PathBuf,
}

impl HostMounts {
    pub(super) fn read() -> Result<Self, CellError> {
        let path = "/proc/self/mountinfo";
        Ok(Self::parse(&fs::read(path).at(path).during(Step::Plan)?))
    }

    pub(super) fn parse(table: &[u8]) -> Self {
        let mount = |line: &[u8]| {
            let mut fields = line.split(|&byte| byte == b' ').skip(2);
            Some(HostMount {
                device: fields.next()?.into(),
                root: unescape(fields.next()?),
                point: unescape(fields.next()?),
            })
        };
        Self(table.split(|&byte| byte == b'\n').filter_map(mount).collect())
    }

    /// Where other mounts show the same file as `path`.
    pub(super) fn other_paths_to(&self, path: &Path) -> Vec<PathBuf> {
        let id = |path: &Path| fs::symlink_metadata(path).ok().map(|file| (file.dev(), file.ino()));
        let paths = self
            .same_file_system(path)
            .filter_map(|(mount, inner)| rebase(&inner, &mount.root, &mount.point));
        paths.filter(|other| other != path && id(other) == id(path)).collect()
    }

    /// Where something inside the folder `path` is mounted.
    pub(super) fn mounts_from_within(&self, path: &Path) -> Vec<PathBuf> {
        let within = self
            .same_file_system(path)
            .filter(|(mount, inner)| mount.root != *inner && mount.root.starts_with(inner));
        within.map(|(mount, _)| mount.point.clone()).filter(|point| point.exists()).collect()
    }

    /// Each mount of the file system that `path` lies on, with `path` as that file system names it.
    fn same_file_system(&self, path: &Path) -> impl Iterator<Item = (&HostMount, PathBuf)> {
        let above = self.0.iter().filter(|mount| path.starts_with(&mount.point));
        let own = above.max_by_key(|mount| mount.point.as_os_str().len());
        let place = own.and_then(|own| Some((&own.device, rebase(path, &own.point, &own.root)?)));
        self.0.iter().filter_map(move |mount| {
            place
                .as_ref()
                .filter(|(device, _)| **device == mount.device)
                .map(|(_, inner)| (mount, inner.clone()))
        })
    }
}

fn rebase(path: &Path, from: &Path, to: &Path) -> Option<PathBuf> {
    Some(to.iter().chain(path.strip_prefix(from).ok()?).collect())
}

/// The table writes blanks and backslashes as `\` and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|&byte| byte == b'\\');
    let mut path = pieces.next().unwrap_or_default().to_vec();
    for (digits, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
        path.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_named_as_its_file_system_knows_it() {
        let mounts =
            HostMounts::parse(b"1 0 8:1 / / rw\n2 1 8:1 /srv/my\\040keys /mnt rw\n3 1 0:9 / /tmp rw\n");
        let seen: Vec<_> =
            mounts.same_file_system("/mnt/a".as_ref()).map(|(mount, inner)| (&mount.point, inner)).collect();
        let inner = PathBuf::from("/srv/my keys/a");
        assert_eq!(seen, [(&"/".into(), inner.clone()), (&"/mnt".into(), inner)]);
    }
}
