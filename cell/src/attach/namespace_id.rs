//! Tells a network namespace from every other, and finds it when its name is gone.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{fs, io};

use serde::{Deserialize, Serialize};

/// One network namespace, as opposed to any that is later given its name or its inode.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct NamespaceId {
    boot: String,
    /// Never used twice in one boot, but known only to a socket inside.
    pub(super) cookie: u64,
    /// Known from outside, and used again as soon as nothing holds the namespace.
    inode: u64,
}

impl NamespaceId {
    pub(super) fn new(cookie: u64, inode: u64) -> io::Result<Self> {
        Ok(Self { boot: boot()?.to_owned(), cookie, inode })
    }

    /// Cookies start again at each boot.
    pub(super) fn is_of_this_boot(&self) -> io::Result<bool> {
        Ok(boot()? == self.boot)
    }

    /// A path that seems to lead to it: `usual`, or else that of a mount or a process. `None` if nothing
    /// but sockets can be keeping it alive. Only entering it gives proof, unless it is known to be held.
    pub fn find(&self, usual: Option<&Path>) -> io::Result<Option<PathBuf>> {
        if !self.is_of_this_boot()? {
            return Ok(None);
        }
        let device = fs::metadata(super::helper::OWN_NAMESPACE)?.dev();
        let leads_here = |path: &Path| path.metadata().map(|it| (it.dev(), it.ino()) == (device, self.inode));
        // A process that changes its credentials hides its namespace, and has not left it.
        let is_hidden = |error: io::Error| error.kind() == io::ErrorKind::PermissionDenied;
        if let Some(path) = usual.filter(|path| leads_here(path).unwrap_or_else(is_hidden)) {
            return Ok(Some(path.to_owned()));
        }
        let processes = fs::read_dir("/proc")?.flatten().map(|process| process.path().join("ns/net"));
        Ok(self.mounts()?.into_iter().chain(processes).find(|path| leads_here(path).unwrap_or(false)))
    }

    fn mounts(&self) -> io::Result<Vec<PathBuf>> {
        let (table, root) = (fs::read("/proc/self/mountinfo")?, format!(" net:[{}] ", self.inode));
        let place = |line: &str| Some(line.split_once(&root)?.1.split(' ').next()?.into());
        Ok(String::from_utf8_lossy(&table).lines().filter_map(place).collect())
    }
}

fn boot() -> io::Result<&'static str> {
    static BOOT: OnceLock<String> = OnceLock::new();
    if let Some(boot) = BOOT.get() {
        return Ok(boot);
    }
    let text = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    Ok(BOOT.get_or_init(|| text.trim().to_owned()))
}
