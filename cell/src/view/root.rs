//! The tree of files in which a cell's paths mean something: the host's, or a container's.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::process::Pid;
use walkdir::WalkDir;

const BY_PATH: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
/// A rename anywhere on the machine makes the kernel give up on a path with `..` in it.
const ATTEMPTS: usize = 16;

/// By default, the host's.
#[derive(Clone, Debug, Default)]
pub(crate) struct Root(Option<Arc<OwnedFd>>);

impl Root {
    pub(crate) fn of_process(process: Pid) -> io::Result<Self> {
        Self::at(format!("/proc/{process}/root").as_ref())
    }

    pub(crate) fn at(directory: &Path) -> io::Result<Self> {
        Ok(Self(Some(rustix::fs::open(directory, BY_PATH, Mode::empty())?.into())))
    }

    pub(crate) fn is_the_hosts(&self) -> bool {
        self.0.is_none()
    }

    /// `path` with every link followed. A container's links never lead out of it.
    pub(crate) fn real(&self, path: &Path) -> Option<PathBuf> {
        let Some(root) = &self.0 else { return path.canonicalize().ok() };
        let within = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        let mut attempts =
            (0..ATTEMPTS).map(|_| rustix::fs::openat2(root, path, BY_PATH, Mode::empty(), within));
        fs::read_link(by_descriptor(&attempts.find(|it| !matches!(it, Err(Errno::AGAIN)))?.ok()?)).ok()
    }

    /// Where this process finds a path that leads through no link.
    pub(crate) fn outside(&self, real: &Path) -> PathBuf {
        match &self.0 {
            Some(root) => by_descriptor(root).join(real.strip_prefix("/").unwrap_or(real)),
            None => real.to_owned(),
        }
    }

    /// Where this process finds any path.
    pub(crate) fn reach(&self, path: &Path) -> Option<PathBuf> {
        if self.is_the_hosts() { Some(path.to_owned()) } else { Some(self.outside(&self.real(path)?)) }
    }

    pub(crate) fn entries(&self, directory: &Path) -> Vec<PathBuf> {
        let entries = self.reach(directory).and_then(|it| fs::read_dir(it).ok()).into_iter().flatten();
        entries.flatten().map(|entry| directory.join(entry.file_name())).collect()
    }

    /// `top` and what lies beneath it, without following links there.
    pub(crate) fn walk(&self, top: &Path, depth: usize) -> impl Iterator<Item = PathBuf> + use<> {
        let top = top.to_owned();
        self.reach(&top).into_iter().flat_map(move |outside| {
            let (top, entries) = (top.clone(), WalkDir::new(&outside).max_depth(depth));
            entries.into_iter().flatten().filter_map(move |entry| {
                Some(top.iter().chain(entry.path().strip_prefix(&outside).ok()?).collect())
            })
        })
    }
}

fn by_descriptor(file: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn an_absolute_link_stays_within_the_root() {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().canonicalize().unwrap();
        fs::write(top.join("own"), "").unwrap();
        symlink("/own", top.join("inward")).unwrap();
        symlink("/etc/passwd", top.join("outward")).unwrap();
        let root = Root(Some(rustix::fs::open(&top, BY_PATH, Mode::empty()).unwrap().into()));

        assert!(root.real("/inward".as_ref()).unwrap().ends_with("own"));
        assert_eq!(root.real("/outward".as_ref()), None);
        assert_eq!(root.real("/../../../../etc/passwd".as_ref()), None);
    }
}
