//! What a file held at one moment, and putting that back.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use crate::obeyed::work_trees_in;
use crate::raw_path::RawPath;
use crate::tree::{self, Pinned};

pub(super) const MAX_FILE_BYTES: u64 = 4 << 20;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) enum Version {
    File {
        content: Vec<u8>,
        mode: u32,
    },
    Link(RawPath),
    /// Too large, unreadable or no ordinary file. It equals nothing, and cannot be put back.
    Opaque,
}

/// By path. Folders have no entry.
pub(super) type Versions = BTreeMap<RawPath, Version>;

/// Of a file's mode, only whether it can be executed counts, as in git.
impl PartialEq for Version {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::File { content, mode }, Self::File { content: theirs, mode: their_mode }) => {
                content == theirs && (mode ^ their_mode) & 0o100 == 0
            }
            (Self::Link(target), Self::Link(theirs)) => target == theirs,
            _ => false,
        }
    }
}

impl Version {
    /// `None` if nothing is there, or a folder.
    pub(super) fn of(path: &Path) -> Option<Self> {
        let read = || {
            let entry = Pinned::at(path)?;
            let file = entry.symlink_metadata()?;
            io::Result::Ok(match FileType::from_raw_mode(file.mode()) {
                FileType::Directory => None,
                FileType::Symlink => Some(Self::Link(entry.read_link()?.into())),
                _ => {
                    Some(Self::File { content: tree::read(path, MAX_FILE_BYTES)?, mode: file.mode() & 0o777 })
                }
            })
        };
        read().unwrap_or_else(|error| (!tree::is_absence(&error)).then_some(Self::Opaque))
    }

    /// What git stores of it.
    pub(super) fn content(&self) -> Option<&[u8]> {
        match self {
            Self::File { content, .. } => Some(content),
            Self::Link(target) => Some(target.as_os_str().as_encoded_bytes()),
            Self::Opaque => None,
        }
    }

    /// Replaces what is at `path`, and makes the folders above it. They get their parent's owner.
    pub(super) fn write(&self, path: &Path) -> io::Result<()> {
        make_folder(path.parent().unwrap_or(path))?;
        let entry = Pinned::at(path)?;
        let draft = entry.with_file_name(format!(".cellgate-{}", std::process::id()));
        match self {
            Self::File { content, mode } => {
                File::options().write(true).create_new(true).mode(*mode).open(&draft)?.write_all(content)?
            }
            Self::Link(target) => symlink(target, &draft)?,
            Self::Opaque => return Err(io::Error::other("it was too large to keep a copy of")),
        }
        give_to_folders_owner(&draft)?;
        // A folder that a cell put in its place is empty by now, or stays and is reported.
        let _ = fs::remove_dir(&*entry);
        fs::rename(&draft, &*entry).inspect_err(|_| drop(fs::remove_file(&draft)))
    }
}

pub(super) fn make_folder(path: &Path) -> io::Result<()> {
    match Pinned::at(&path.join("any")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            make_folder(path.parent().ok_or(error)?)?;
            let entry = Pinned::at(path)?;
            fs::create_dir(&*entry).and_then(|()| give_to_folders_owner(&entry))
        }
        exists => exists.map(drop),
    }
}

/// Only root makes files for another.
fn give_to_folders_owner(path: &Path) -> io::Result<()> {
    if !rustix::process::geteuid().is_root() {
        return Ok(());
    }
    let folder = path.with_file_name(".").metadata()?;
    match lchown(path, Some(folder.uid()), Some(folder.gid())) {
        // The root of a user namespace has no such id to give.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
        given => given,
    }
}

/// The files at and beneath `top`. `place` is the path that `top` has in the project.
pub(super) fn files_in(top: &Path, place: &Path) -> impl Iterator<Item = (RawPath, Version)> + use<> {
    let skipped = work_trees_in(place).and_then(|it| Some(top.join(it.file_name()?)));
    let (mut waiting, top, place) = (vec![top.to_owned()], top.to_owned(), place.to_owned());
    std::iter::from_fn(move || {
        loop {
            let path = waiting.pop()?;
            let version = Version::of(&path).or_else(|| match tree::list(&path) {
                Ok(_) if Some(&path) == skipped.as_ref() => None,
                Ok(entries) => {
                    waiting.extend(entries.into_iter().map(|entry| path.join(entry.name)));
                    None
                }
                Err(error) => (!tree::is_absence(&error)).then_some(Version::Opaque),
            });
            if let Some(version) = version {
                return Some((rebase(&path, &top, &place).into(), version));
            }
        }
    })
}

/// `path`, which lies at or beneath `from`, at the same place beneath `to`.
pub(super) fn rebase(path: &Path, from: &Path, to: &Path) -> PathBuf {
    to.iter().chain(path.strip_prefix(from).unwrap_or(path)).collect()
}

/// Each path whose version differs between the two.
pub(super) fn differences<'a>(before: &'a Versions, now: &'a Versions) -> impl Iterator<Item = &'a Path> {
    let changed =
        now.iter().filter(|(path, version)| before.get(*path) != Some(version)).map(|(path, _)| path);
    changed.chain(before.keys().filter(|path| !now.contains_key(*path))).map(|path| &**path)
}

pub(super) fn versions_under(versions: &Versions, top: &Path) -> Versions {
    let from = versions.range(RawPath::from(top)..).take_while(|(path, _)| path.starts_with(top));
    from.map(|(path, version)| (path.clone(), version.clone())).collect()
}

/// Leaves out each path that lies inside another.
pub(super) fn outermost(mut paths: BTreeSet<PathBuf>) -> BTreeSet<PathBuf> {
    let mut last: Option<PathBuf> = None;
    paths.retain(|path| {
        let is_inside = last.as_ref().is_some_and(|last| path.starts_with(last));
        if !is_inside {
            last = Some(path.clone());
        }
        !is_inside
    });
    paths
}
