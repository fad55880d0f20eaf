//! Reads and writes in a folder that a cell controls, perhaps at this moment. No link in it is ever followed.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags, mkdirat, openat, renameat, unlinkat};
use rustix::io::Errno;

const NO_LINK: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC);
const FOLDER: OFlags = NO_LINK.union(OFlags::DIRECTORY);

pub(super) struct Folder(OwnedFd);

impl Folder {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(rustix::fs::open(path, FOLDER, Mode::empty())?))
    }

    /// `None` unless a regular file is there.
    pub(super) fn file(&self, path: &Path) -> Option<File> {
        let (folder, name) = self.parent_of(path, false).ok()?;
        let file = File::from(openat(folder, name, NO_LINK | OFlags::NONBLOCK, Mode::empty()).ok()?);
        file.metadata().ok()?.is_file().then_some(file)
    }

    /// Replaces the file whole.
    pub(super) fn write(&self, path: &Path, content: &[u8], is_executable: bool) -> io::Result<()> {
        let (folder, name) = self.parent_of(path, true)?;
        let draft = format!(".cellgate-{:016x}", fastrand::u64(..));
        let mode = Mode::from_raw_mode(if is_executable { 0o700 } else { 0o600 });
        let mut file = File::from(openat(
            &folder,
            &draft,
            NO_LINK | OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL,
            mode,
        )?);
        let written = file.write_all(content).and_then(|()| Ok(renameat(&folder, &draft, &folder, name)?));
        written.inspect_err(|_| unlinkat(&folder, &draft, AtFlags::empty()).unwrap_or_default())
    }

    /// Adds `ending` to a file's name.
    pub(super) fn set_aside(&self, path: &Path, ending: &str) -> io::Result<()> {
        let (folder, name) = self.parent_of(path, false)?;
        Ok(renameat(&folder, name, &folder, [name, ending.as_ref()].join(OsStr::new("")))?)
    }

    pub(super) fn remove(&self, path: &Path) -> io::Result<()> {
        let (folder, name) = self.parent_of(path, false)?;
        Ok(unlinkat(folder, name, AtFlags::empty())?)
    }

    fn parent_of<'a>(&self, path: &'a Path, makes: bool) -> io::Result<(OwnedFd, &'a OsStr)> {
        let mut folder = self.0.try_clone()?;
        for name in path.parent().into_iter().flatten() {
            match makes.then(|| mkdirat(&folder, name, Mode::RWXU)) {
                None | Some(Ok(()) | Err(Errno::EXIST)) => {}
                Some(Err(cause)) => return Err(cause.into()),
            }
            folder = openat(&folder, name, FOLDER, Mode::empty())?;
        }
        Ok((folder, path.file_name().ok_or(io::ErrorKind::InvalidInput)?))
    }
}
