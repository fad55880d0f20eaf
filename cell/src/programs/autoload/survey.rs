//! Looks at places in a process's own view of the files, having first made sure that a later change will show.

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::tripwire::Tripwire;
use super::{Autoloads, Names};
use crate::view::Layout;

const MAX_LINKS: usize = 40;
const MAX_ENTRIES: usize = 50_000;
/// Each of these is held open.
const MAX_ACCEPTED: usize = 512;
const MAX_TEXT: u64 = 1 << 20;

/// What may already lie in a place that the cell can write.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Accept {
    /// An earlier cell may have left it.
    Nothing,
    /// What was there when this cell started, as for a named program in such a place.
    Untouched,
}

pub(super) enum Doubt {
    /// The cell could have written this.
    Written(PathBuf),
    Unexamined(io::Error),
}

impl<E: Into<io::Error>> From<E> for Doubt {
    fn from(cause: E) -> Self {
        Self::Unexamined(cause.into())
    }
}

pub(super) struct Survey<'a> {
    root: File,
    pub(super) layout: &'a Layout,
    started: SystemTime,
    tripwire: Tripwire,
    accepted: Vec<(PathBuf, File)>,
    is_watching: bool,
}

impl<'a> Survey<'a> {
    pub(super) fn new(root: &Path, layout: &'a Layout, started: SystemTime) -> io::Result<Self> {
        let root = rustix::fs::open(root, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?.into();
        Ok(Self {
            root,
            layout,
            started,
            tripwire: Tripwire::default(),
            accepted: Vec::new(),
            is_watching: false,
        })
    }

    pub(super) fn finish(self, remedy: &'static str) -> Autoloads {
        let Self { started, tripwire, accepted, is_watching, .. } = self;
        Autoloads { tripwire: is_watching.then_some(tripwire), accepted, started, remedy }
    }

    /// Checks the entries of `folder` that have one of `names`, if the cell can write there. Gives their paths.
    pub(super) fn guard(
        &mut self,
        folder: &Path,
        names: &Names,
        accept: Accept,
    ) -> Result<Vec<PathBuf>, Doubt> {
        let mut guarded = self.entries(folder, names)?;
        guarded.retain(|path| self.layout.is_changeable(path));
        for path in &guarded {
            let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else { continue };
            if accept == Accept::Nothing || self.accepted.len() >= MAX_ACCEPTED {
                return Err(Doubt::Written(path.clone()));
            }
            // The entry itself, and what it leads to if it is a link.
            let entry =
                self.open(folder)?.map(|(_, folder)| enter(&folder, name.as_ref())).transpose()?.flatten();
            let target = self.open(path)?.filter(|(real, _)| real != path && self.layout.is_changeable(real));
            for file in entry.into_iter().chain(target.map(|(_, file)| file)) {
                if was_touched(&file, self.started) {
                    return Err(Doubt::Written(path.clone()));
                }
                self.accepted.push((path.clone(), file));
            }
        }
        Ok(guarded)
    }

    /// The real paths of the entries of `folder` that have one of `names`. Any that appears later trips the wire.
    pub(super) fn entries(&mut self, folder: &Path, names: &Names) -> Result<Vec<PathBuf>, Doubt> {
        let Some((real, folder)) =
            self.open(folder)?.filter(|(_, file)| file.metadata().is_ok_and(|it| it.is_dir()))
        else {
            return Ok(Vec::new());
        };
        if let Names::Exactly(name) = names {
            self.watch(&folder, &real, name.as_ref())?;
            return Ok(enter(&folder, name.as_ref())?.map(|_| real.join(name)).into_iter().collect());
        }
        if self.layout.is_changeable(&real) {
            self.lay(&folder, &real, names.clone())?;
        }
        let mut found = Vec::new();
        for (count, entry) in fs::read_dir(by_descriptor(&folder))?.enumerate() {
            if count == MAX_ENTRIES {
                return Err(Doubt::Written(real));
            }
            found.extend(
                Some(entry?.file_name())
                    .filter(|name| names.include(&name.to_string_lossy()))
                    .map(|name| real.join(name)),
            );
        }
        Ok(found)
    }

    /// Empty unless it is a regular file.
    pub(super) fn text(&mut self, path: &Path) -> Result<String, Doubt> {
        let mut text = Vec::new();
        if let Some((_, file)) =
            self.open(path)?.filter(|(_, file)| file.metadata().is_ok_and(|it| it.is_file()))
        {
            // A lease on it must not hold this up.
            let file =
                File::options().read(true).custom_flags(libc::O_NONBLOCK).open(by_descriptor(&file))?;
            file.take(MAX_TEXT).read_to_end(&mut text)?;
        }
        Ok(String::from_utf8_lossy(&text).into_owned())
    }

    /// Follows `path`, and watches each name on the way that the cell could replace. Gives its real path.
    pub(super) fn open(&mut self, path: &Path) -> Result<Option<(PathBuf, File)>, Doubt> {
        let names = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let (mut rest, mut real, mut folders, mut links) = (names(path), PathBuf::from("/"), Vec::new(), 0);
        while let Some(name) = rest.pop() {
            if name == "/" || name == ".." {
                folders.truncate(if name == "/" { 0 } else { folders.len().saturating_sub(1) });
                real = real.iter().take(folders.len() + 1).collect();
                continue;
            }
            // Its links mean something else to the process than they would here.
            if real.starts_with("/proc") || links > MAX_LINKS {
                return Err(Doubt::Written(path.to_owned()));
            }
            let folder = folders.last().unwrap_or(&self.root).try_clone()?;
            if !folder.metadata()?.is_dir() {
                return Ok(None);
            }
            self.watch(&folder, &real, name.as_ref())?;
            let Some(entry) = enter(&folder, name.as_ref())? else { return Ok(None) };
            if entry.metadata()?.is_symlink() {
                let target = rustix::fs::readlinkat(&entry, "", Vec::new())?.into_bytes();
                rest.extend(names(OsString::from_vec(target).as_ref()));
                links += 1;
            } else if name != "." {
                real.push(name);
                folders.push(entry);
            }
        }
        Ok(Some((real, folders.pop().map_or_else(|| self.root.try_clone(), Ok)?)))
    }

    fn watch(&mut self, folder: &File, real: &Path, name: &Path) -> io::Result<()> {
        if !(self.layout.is_changeable(real) && self.layout.is_changeable(&real.join(name))) {
            return Ok(());
        }
        self.lay(folder, real, Names::Exactly(name.to_string_lossy().into_owned()))
    }

    fn lay(&mut self, folder: &File, real: &Path, names: Names) -> io::Result<()> {
        self.is_watching = true;
        self.tripwire.lay(folder, real, names)
    }
}

/// No process can set a file's change time, and a write, a rename or a new link all move it.
pub(super) fn was_touched(file: &File, since: SystemTime) -> bool {
    let changed = |status: Metadata| {
        Duration::new(status.ctime().unsigned_abs(), status.ctime_nsec().try_into().unwrap_or(0))
    };
    !file.metadata().is_ok_and(|status| SystemTime::UNIX_EPOCH + changed(status) < since)
}

fn enter(folder: &File, name: &Path) -> io::Result<Option<File>> {
    match rustix::fs::openat(folder, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()) {
        Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
        entry => Ok(Some(entry?.into())),
    }
}

fn by_descriptor(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}
