//! Private copies that are mounted over the owner's files: a masked file, or a folder that the owner's tools obey.
//!
//! What the cell writes stays in the copy. So a change to the original is the owner's, and is passed in.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::version::{Version, Versions, differences, files_in, make_folder, rebase};
use crate::obeyed::work_trees_in;
use crate::raw_path::RawPath;
use crate::tree::{self, Pinned};
use crate::view::LINKED_COPIES;

/// Gives the text that the cell sees of a file, unless that is the file's own.
pub(super) type Mask<'a> = &'a dyn Fn(&Path, &[u8]) -> Option<Vec<u8>>;

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Copy {
    pub(super) original: RawPath,
    /// In the journal's folder.
    pub(super) stored: RawPath,
    /// What the cell was given, by the originals' paths.
    pub(super) given: Versions,
    pub(super) masked: BTreeSet<RawPath>,
}

impl Copy {
    pub(super) fn make(original: &Path, stored: PathBuf, mask: Mask<'_>) -> io::Result<Self> {
        let (given, masked) = Default::default();
        let mut copy = Self { original: original.into(), stored: stored.into(), given, masked };
        if Pinned::at(original)?.symlink_metadata()?.is_dir() {
            make_folder(&copy.stored)?;
            work_trees_in(original).iter().try_for_each(|inner| make_folder(&copy.stored_path(inner)))?;
        } else {
            Version::File { content: Vec::new(), mode: 0o600 }.write(&copy.stored)?;
            copy.given = copy.current();
        }
        copy.refresh(mask)?;
        Ok(copy)
    }

    /// Whether the cell sees a link to it, so that git can replace it.
    pub(super) fn is_linked(&self) -> bool {
        self.stored
            .ancestors()
            .nth(2)
            .is_some_and(|folder| folder.ends_with(Path::new("copies").join(LINKED_COPIES)))
    }

    /// What the copy holds now.
    pub(super) fn current(&self) -> Versions {
        files_in(&self.stored, &self.original).collect()
    }

    /// Whether the owner's `path` is among what was copied, or would be.
    pub(super) fn holds(&self, path: &Path) -> bool {
        path.starts_with(&self.original)
            && !work_trees_in(&self.original).is_some_and(|inner| path.starts_with(inner))
    }

    pub(super) fn stored_path(&self, path: &Path) -> PathBuf {
        rebase(path, &self.original, &self.stored)
    }

    /// Passes in what the owner has changed, except in a file that the cell has changed too.
    pub(super) fn refresh(&mut self, mask: Mask<'_>) -> io::Result<()> {
        let mut wanted: Versions = files_in(&self.original, &self.original).collect();
        for (path, version) in &mut wanted {
            if let Version::File { content, .. } = version
                && let Some(masked) = mask(path, content)
            {
                *content = masked;
                self.masked.insert(path.clone());
            }
        }
        let changed: Vec<RawPath> = differences(&self.given, &wanted).map(Into::into).collect();
        for path in changed {
            let (stored, is_top) = (self.stored_path(&path), path == self.original);
            if Version::of(&stored).as_ref() != self.given.get(&path) {
                continue;
            }
            match wanted.remove(&path) {
                // The mount is of this very file, so it is written in place.
                Some(Version::File { content, mode }) if is_top && !self.is_linked() => {
                    let mut file = File::from(tree::open(&stored, OFlags::WRONLY | OFlags::TRUNC)?);
                    file.write_all(&content)?;
                    file.set_permissions(fs::Permissions::from_mode(mode | 0o600))?;
                    self.given.insert(path.clone(), Version::File { content, mode });
                }
                None | Some(Version::Link(_)) if is_top => continue,
                Some(Version::Opaque) => continue,
                Some(version) => {
                    version.write(&stored)?;
                    self.given.insert(path.clone(), version);
                }
                None => {
                    fs::remove_file(&*Pinned::at(&stored)?)?;
                    self.given.remove(&path);
                }
            }
            copy_time(&path, &stored);
        }
        Ok(())
    }
}

/// With its original's time, git and make take a copy for unchanged. Without, they only look closer.
fn copy_time(original: &Path, copy: &Path) {
    use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};
    let Ok((original, copy)) = original.symlink_metadata().and_then(|it| Ok((it, Pinned::at(copy)?))) else {
        return;
    };
    let time = Timespec { tv_sec: original.mtime(), tv_nsec: original.mtime_nsec() };
    let times = Timestamps { last_access: time, last_modification: time };
    let _ = rustix::fs::utimensat(CWD, &*copy, &times, AtFlags::SYMLINK_NOFOLLOW);
}
