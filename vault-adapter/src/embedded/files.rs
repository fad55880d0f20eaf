//! Files that only their owner can read, and that a crash never leaves half written.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use secrecy::zeroize::Zeroizing;

use super::Problem;

pub(super) fn read(path: &Path) -> Result<Option<Zeroizing<Vec<u8>>>, Problem> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(|bytes| Some(Zeroizing::new(bytes))).map_err(fault(path)),
    }
}

/// Waits for the lock, which lasts until the file is dropped. Creates `directory` if need be.
pub(super) fn lock(directory: &Path, name: &str) -> Result<File, Problem> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory).map_err(fault(directory))?;
    let path = directory.join(name).with_extension("lock");
    create(&path).and_then(|file| file.lock().map(|()| file)).map_err(fault(&path))
}

/// Readers see the old contents or the new. The caller holds the store's lock.
pub(super) fn replace(path: &Path, contents: &[u8]) -> Result<(), Problem> {
    let draft = path.with_extension("new");
    let attempt = || {
        let mut file = create(&draft)?;
        file.write_all(contents)?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        path.parent().map_or(Ok(()), |directory| File::open(directory)?.sync_all())
    };
    attempt().map_err(fault(path))
}

fn create(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}

pub(super) fn fault<E: Into<io::Error>>(path: &Path) -> impl FnOnce(E) -> Problem {
    |cause| Problem::Io { path: path.into(), cause: cause.into() }
}
