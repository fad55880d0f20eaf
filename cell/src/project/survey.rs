//! Searches the shared folders, by name alone, for what must be masked, hidden or watched.

use std::collections::HashSet;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use cellgate_policy_lang::CellSettings;
use rustix::fs::{FileType, OFlags};
use serde::{Deserialize, Serialize};

use crate::masking::Format;
use crate::obeyed;
use crate::raw_path::RawPath;
use crate::tree::{self, Entry, Watch};

/// Of the files directly in a shared folder, how many are searched whatever their names.
const MAX_TOP_FILES: usize = 512;

/// Which of the host's folders are searched.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(super) struct Scope {
    /// Each shared folder and whether it is writable, outermost first.
    pub(super) tops: Vec<(RawPath, bool)>,
    /// What the cell cannot see, or has its own of.
    pub(super) skipped: HashSet<RawPath>,
    /// What is in it is the cell's own.
    pub(super) kept_home: Option<RawPath>,
    /// For `hide` and `show`, which a sweep does not need.
    #[serde(skip)]
    pub(super) settings: Option<CellSettings>,
}

#[derive(Default)]
pub(super) struct Findings {
    pub(super) credentials: Vec<(PathBuf, Format)>,
    /// What `hide` matches, and folders that could not be searched.
    pub(super) hidden: Vec<PathBuf>,
    pub(super) pipes: Vec<PathBuf>,
    pub(super) git_folders: Vec<PathBuf>,
    /// These three lie in writable folders.
    pub(super) links: Vec<PathBuf>,
    pub(super) obeyed: Vec<PathBuf>,
    /// Each `.git`, whether it is a folder, a file or a link.
    pub(super) git_entries: Vec<PathBuf>,
    /// Everything, if it was asked for.
    pub(super) all: Vec<PathBuf>,
    /// Folders that were opened up to be searched, with their modes.
    pub(super) unlocked: Vec<(PathBuf, u32)>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Search<'a> {
    /// Each folder is watched before it is listed, so that nothing falls between the two.
    pub(super) watch: Option<&'a Watch>,
    pub(super) lists_all: bool,
    /// A cell can take the owner's permissions off a folder, to keep what it left there from being found.
    pub(super) unlocks: bool,
}

/// What holds for every entry of a folder.
pub(super) struct Folder<'a> {
    path: &'a Path,
    is_writable: bool,
    is_top: bool,
    is_cells_own: bool,
    is_package: bool,
}

impl Findings {
    pub(super) fn extend(&mut self, more: Self) {
        let Self { credentials, hidden, pipes, links, obeyed, git_folders, git_entries, all, unlocked } =
            more;
        self.credentials.extend(credentials);
        self.hidden.extend(hidden);
        self.pipes.extend(pipes);
        self.links.extend(links);
        self.obeyed.extend(obeyed);
        self.git_folders.extend(git_folders);
        self.git_entries.extend(git_entries);
        self.all.extend(all);
        self.unlocked.extend(unlocked);
    }
}

impl Scope {
    pub(super) fn top_of(&self, path: &Path) -> Option<(&Path, bool)> {
        self.tops
            .iter()
            .rev()
            .find(|(top, _)| path.starts_with(top))
            .map(|(top, is_writable)| (&**top, *is_writable))
    }

    /// Whether it is one of the owner's files that the cell can change.
    pub(super) fn is_writable(&self, path: &Path) -> bool {
        self.top_of(path).is_some_and(|(_, is_writable)| is_writable)
            && !self.is_cells_own(path)
            && !self.is_skipped(path)
    }

    pub(super) fn is_skipped(&self, path: &Path) -> bool {
        let top = self.top_of(path).map(|(top, _)| top);
        path.ancestors().take_while(|above| Some(*above) != top).any(|above| self.skipped.contains(above))
    }

    fn is_cells_own(&self, path: &Path) -> bool {
        self.kept_home.as_ref().is_some_and(|home| path.starts_with(home))
    }

    pub(super) fn is_hidden(&self, path: &Path) -> bool {
        self.settings.as_ref().is_some_and(|settings| settings.hides(path))
    }

    fn hides_any(&self) -> bool {
        self.settings.as_ref().is_some_and(CellSettings::hides_any)
    }

    pub(super) fn is_shown(&self, path: &Path) -> bool {
        let top = self.top_of(path).and_then(|(top, _)| top.parent());
        let mut names = path.ancestors().take_while(|above| Some(*above) != top);
        self.settings.as_ref().is_some_and(|settings| names.any(|name| settings.shows(name)))
    }

    pub(super) fn writable_tops(&self) -> impl Iterator<Item = &Path> {
        self.tops.iter().map(|(top, _)| &**top).filter(|top| self.is_writable(top))
    }

    pub(super) fn search(&self, folders: Vec<PathBuf>, search: Search<'_>) -> Findings {
        let mut all = Findings::default();
        let shares = tree::walk(folders, |folder, below, found| self.visit(folder, search, below, found));
        shares.into_iter().for_each(|found| all.extend(found));
        all
    }

    fn visit(&self, path: &Path, search: Search<'_>, below: &mut Vec<PathBuf>, found: &mut Findings) {
        let folder = self.folder(path);
        // The way to spare a start the search of a large data set.
        if !folder.is_writable && !self.hides_any() && self.is_shown(path) {
            return;
        }
        search.watch.inspect(|watch| watch.add(path));
        let mut listing = tree::list(path);
        if search.unlocks && listing.is_err() {
            found.unlocked.extend(unlock(path).ok().map(|mode| (path.to_owned(), mode)));
            listing = tree::list(path);
        }
        let entries = match listing {
            Ok(entries) => entries,
            Err(error) if tree::is_absence(&error) || is_closed_for_good(path) => return,
            Err(_) => return found.hidden.push(path.to_owned()),
        };
        if !folder.is_cells_own && is_git_folder(path, &entries) {
            found.git_folders.push(path.to_owned());
        }
        let folder = Folder { is_top: folder.is_top && entries.len() <= MAX_TOP_FILES, ..folder };
        for entry in &entries {
            found.all.extend(search.lists_all.then(|| path.join(&entry.name)));
            below.extend(self.examine(&folder, entry, found));
        }
    }

    pub(super) fn folder<'a>(&self, path: &'a Path) -> Folder<'a> {
        let (top, is_writable) = self.top_of(path).unwrap_or((path, false));
        let is_package = is_package_under(top, path);
        Folder { path, is_writable, is_top: top == path, is_cells_own: self.is_cells_own(path), is_package }
    }

    pub(super) fn is_package(&self, folder: &Path) -> bool {
        self.top_of(folder).is_some_and(|(top, _)| is_package_under(top, folder))
    }

    /// Gives its path if it is a folder to search.
    pub(super) fn examine(
        &self,
        folder: &Folder<'_>,
        entry: &Entry,
        found: &mut Findings,
    ) -> Option<PathBuf> {
        let path = || folder.path.join(&entry.name);
        if entry.kind == FileType::Fifo {
            found.pipes.push(path());
        }
        if !folder.is_cells_own {
            let is_link = entry.kind == FileType::Symlink;
            let is_obeyed = || {
                obeyed::is_obeyed(folder.path, &entry.name) || (is_link && obeyed::holds_hooks(&entry.name))
            };
            if folder.is_writable && entry.name == ".git" {
                found.git_entries.push(path());
            } else if folder.is_writable && !folder.is_package && is_obeyed() {
                found.obeyed.push(path());
            } else if folder.is_writable && is_link {
                found.links.push(path());
            }
            if self.hides_any() && self.is_hidden(&path()) {
                found.hidden.push(path());
                return None;
            }
            if matches!(entry.kind, FileType::RegularFile | FileType::Symlink) {
                let by_name = Format::of(folder.path, &entry.name);
                let format = match by_name {
                    _ if folder.is_package => {
                        by_name.filter(|it| *it == Format::Dotenv).map(|_| Format::Public)
                    }
                    _ => by_name.or(folder.is_top.then_some(Format::Key)),
                };
                found.credentials.extend(format.map(|format| (path(), format)));
            }
        }
        let is_searched = |path: &PathBuf| {
            !self.skipped.contains(path.as_path()) && !self.tops.iter().any(|(top, _)| **top == **path)
        };
        (entry.kind == FileType::Directory).then(path).filter(is_searched)
    }
}

fn is_package_under(top: &Path, folder: &Path) -> bool {
    folder.strip_prefix(top).is_ok_and(|rest| rest.iter().any(obeyed::holds_packages))
}

/// As git decides it, or by its name alone.
fn is_git_folder(path: &Path, entries: &[Entry]) -> bool {
    let has = |name: &str| entries.iter().any(|entry| entry.name == name);
    path.ends_with(".git") || (has("HEAD") && (has("commondir") || (has("objects") && has("refs"))))
}

/// The cell has the owner's rights at most, so it can neither enter such a folder nor open it up.
fn is_closed_for_good(folder: &Path) -> bool {
    let is_owners = folder.metadata().is_ok_and(|it| it.uid() == rustix::process::geteuid().as_raw());
    !is_owners && rustix::fs::access(folder, rustix::fs::Access::EXEC_OK).is_err()
}

/// Gives the owner every permission on a file or folder, and returns the mode that it had.
pub(super) fn unlock(path: &Path) -> io::Result<u32> {
    let mode = tree::Pinned::at(path)?.symlink_metadata()?.mode();
    let wanted = if FileType::from_raw_mode(mode).is_dir() { 0o700 } else { 0o600 };
    set_mode(path, mode | wanted).map(|()| mode)
}

pub(super) fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    let handle = tree::open(path, OFlags::PATH)?;
    fs::set_permissions(tree::by_descriptor(&handle), fs::Permissions::from_mode(mode & 0o7777))
}
