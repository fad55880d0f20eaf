//! Follows a path as the kernel would, and remembers every name that the result depends on.

use std::fs;
use std::path::{Component, Path, PathBuf};

use super::Root;

/// Where this process finds an entry, unless it is to count as missing.
type Locate<'a> = &'a dyn Fn(&Path) -> Option<PathBuf>;

/// The kernel's own limit.
const MAX_LINKS: usize = 40;

/// What one look at a path found.
pub struct Trail {
    /// Each entry that was looked up and exists, links included, by its real path.
    pub steps: Vec<PathBuf>,
    /// The links among the steps, with their text.
    pub links: Vec<(PathBuf, PathBuf)>,
    /// The real path of the file, or of the first name that could not be followed.
    pub end: PathBuf,
    pub(crate) exists: bool,
    /// What comes after the name that could not be followed.
    unfollowed: Option<PathBuf>,
}

impl Trail {
    /// Follows `path` on the host.
    pub fn of(path: &Path) -> Self {
        Self::under(&Root::default(), path)
    }

    pub(crate) fn under(root: &Root, path: &Path) -> Self {
        Self::among(path, &|entry| Some(root.outside(entry)))
    }

    pub(super) fn among(path: &Path, locate: Locate<'_>) -> Self {
        let mut trail =
            Self { steps: Vec::new(), links: Vec::new(), end: "/".into(), exists: false, unfollowed: None };
        trail.exists = std::path::absolute(path).is_ok_and(|path| trail.follow(&path, locate).is_some());
        trail
    }

    fn follow(&mut self, path: &Path, locate: Locate<'_>) -> Option<()> {
        let mut components = path.components();
        while let Some(component) = components.next() {
            match component {
                Component::RootDir => self.end = "/".into(),
                Component::ParentDir => _ = self.end.pop(),
                Component::Normal(name) => {
                    if self.enter(name.as_ref(), locate).is_none() {
                        self.unfollowed.get_or_insert_default().extend(components);
                        return None;
                    }
                }
                Component::CurDir | Component::Prefix(_) => {}
            }
        }
        Some(())
    }

    fn enter(&mut self, name: &Path, locate: Locate<'_>) -> Option<()> {
        self.end.push(name);
        let entry = locate(&self.end)?;
        let is_link = fs::symlink_metadata(&entry).ok()?.is_symlink();
        self.steps.push(self.end.clone());
        if !is_link {
            return Some(());
        }
        let target = fs::read_link(&entry).ok().filter(|_| self.links.len() < MAX_LINKS)?;
        self.links.push((self.end.clone(), target.clone()));
        self.end.pop();
        self.follow(&target, locate)
    }

    /// The real path that the file has, or would have once the missing folders on the way were made.
    pub fn end_once_made(&self) -> Option<PathBuf> {
        let rest = if self.exists { Path::new("") } else { self.unfollowed.as_deref()? };
        Some(self.end.iter().chain(rest).collect())
    }

    /// The steps that are not simply the directories above the end.
    pub(crate) fn detours(&self) -> impl Iterator<Item = &Path> {
        self.steps.iter().map(PathBuf::as_path).filter(|step| !self.end.starts_with(step))
    }
}

pub(crate) fn real_once_made(path: &Path) -> Option<PathBuf> {
    Trail::of(path).end_once_made()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_and_the_directories_they_lie_in_are_remembered() {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().canonicalize().unwrap();
        fs::create_dir(top.join("side")).unwrap();
        fs::write(top.join("file"), "").unwrap();
        symlink("../file", top.join("side/link")).unwrap();
        symlink("loop", top.join("loop")).unwrap();

        let trail = Trail::of(&top.join("side/link"));
        assert!(trail.exists);
        assert_eq!(trail.end, top.join("file"));
        assert_eq!(trail.detours().collect::<Vec<_>>(), [top.join("side"), top.join("side/link")]);

        let missing = Trail::of(&top.join("absent/file"));
        assert_eq!((missing.exists, missing.end), (false, top.join("absent")));
        assert!(!Trail::of(&top.join("loop")).exists);

        symlink("side/not/yet", top.join("dangling")).unwrap();
        assert_eq!(real_once_made(&top.join("dangling/file")), Some(top.join("side/not/yet/file")));
        assert_eq!(real_once_made("".as_ref()), None);
    }
}
