//! What `read`, `write` and `devices` mean on this host: globs are expanded, and what it lacks is passed over.

use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use cellgate_policy_lang::{CellSettings, SharedPaths};

use super::planted::repository_here;
use super::{Trail, real_once_made};
use crate::CellError;

pub(super) struct Shared {
    pub(super) read: Vec<PathBuf>,
    pub(super) write: Vec<PathBuf>,
    /// Each is a character device.
    pub(super) devices: Vec<PathBuf>,
    /// The paths of `read` and of `write` that go through a link which may not be the owner's.
    pub(super) diverted: [Vec<PathBuf>; 2],
    /// A line for each path that does not exist.
    pub(super) warnings: Vec<String>,
}

/// Where a link may be the work of a cell or of a stranger's commit, and so must not choose what is shared.
struct Reach {
    /// All that the cell might be able to write.
    writable: Vec<PathBuf>,
    repository: Option<PathBuf>,
}

impl Shared {
    pub(super) fn of(settings: &CellSettings) -> Result<Self, CellError> {
        let [read, write, devices] = settings.shared();
        let written =
            [write.paths.clone(), matches("write", write)?, Vec::from_iter(settings.home().map(Into::into))];
        let writable = written.concat().iter().filter_map(|path| path.canonicalize().ok()).collect();
        let (reach, mut warnings) = (Reach { writable, repository: repository_here() }, Vec::new());
        let mut found = |key, listed| reach.paths(key, listed, &mut warnings);
        let (read, write, devices) =
            (found("read", read)?, found("write", write)?, found("devices", devices)?);

        let home = settings.home().map(|path| ("home", path));
        let mut needed = devices.iter().map(|path| ("devices", path.as_path())).chain(home);
        if let Some((key, path)) = needed.find(|(_, path)| reach.could_divert(path)) {
            return Err(CellError::Ineffective { key, path: path.into(), why: by_link(path) });
        }
        let devices = devices.iter().map(|path| devices_at(path)).collect::<Result<Vec<_>, _>>()?.concat();
        let [(read, diverted_read), (write, diverted_write)] =
            [read, write].map(|paths| paths.into_iter().partition(|path| !reach.could_divert(path)));
        Ok(Self { read, write, devices, diverted: [diverted_read, diverted_write], warnings })
    }
}

impl Reach {
    fn paths(
        &self,
        key: &'static str,
        listed: &SharedPaths,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<PathBuf>, CellError> {
        // A cell could put a link where an absent path is, so one within its reach stays, to be refused.
        let (absent, named): (Vec<_>, Vec<_>) =
            listed.paths.iter().cloned().partition(|path| is_absent(path) && !self.covers_absent(path));
        let warning =
            |path: &PathBuf| format!("`[cell] {key}` names {}, which does not exist", path.display());
        warnings.extend(absent.iter().map(warning));
        let mut matched = matches(key, listed)?;
        matched.retain(|path| key == "devices" || path.is_file() || path.is_dir());
        Ok([named, matched].concat())
    }

    fn covers(&self, real: &Path) -> bool {
        self.writable.iter().any(|top| real.starts_with(top))
    }

    fn covers_absent(&self, path: &Path) -> bool {
        self.could_divert(path)
            || real_once_made(path).is_some_and(|real| self.covers(&real))
            || self.covers(&Trail::of(path).end)
    }

    fn could_divert(&self, path: &Path) -> bool {
        let is_committed = |link: &Path| self.repository.as_ref().is_some_and(|top| link.starts_with(top));
        Trail::of(path).links.iter().any(|(link, _)| self.covers(link) || is_committed(link))
    }
}

pub(super) fn by_link(path: &Path) -> String {
    let target = Trail::of(path).end;
    format!("it leads to {target:?} by a link that a cell could have made; if you mean that, name it instead")
}

fn is_absent(path: &Path) -> bool {
    fs::metadata(path)
        .is_err_and(|cause| matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory))
}

fn matches(key: &'static str, entries: &SharedPaths) -> Result<Vec<PathBuf>, CellError> {
    let mut found = Vec::new();
    for glob in &entries.globs {
        let too_wide = |why| CellError::Ineffective {
            key,
            path: glob.to_string().into(),
            why: format!("{why}; name a folder"),
        };
        found.extend(glob.expand().map_err(too_wide)?);
    }
    Ok(found)
}

/// The device itself, or those directly in the folder.
fn devices_at(path: &Path) -> Result<Vec<PathBuf>, CellError> {
    let refuse = |path: &Path, why: &str| {
        Err(CellError::Ineffective { key: "devices", path: path.into(), why: why.into() })
    };
    let unavailable = |cause| CellError::Unavailable { key: "devices", path: path.into(), cause };
    let mut found = vec![(path.to_owned(), path.metadata().map_err(unavailable)?)];
    if path.is_dir() {
        let entries = path.read_dir().map_err(unavailable)?.flatten();
        found =
            entries.filter_map(|entry| Some((entry.path(), entry.path().symlink_metadata().ok()?))).collect();
        found.retain(|(_, file)| file.file_type().is_char_device() || file.file_type().is_block_device());
    }
    match found.iter().find_map(|(path, file)| Some((path, obstacle(file)?))) {
        Some((path, why)) => refuse(path, why),
        None => Ok(found.into_iter().map(|(path, _)| path).collect()),
    }
}

/// The numbers are those of the kernel's `devices.txt`.
fn obstacle(file: &Metadata) -> Option<&'static str> {
    if file.file_type().is_block_device() {
        return Some("a disk would give the cell every file on it; share a folder with `read` or `write`");
    }
    if !file.file_type().is_char_device() {
        return Some("it is not a device; list it in `read` or `write`");
    }
    match (rustix::fs::major(file.rdev()), rustix::fs::minor(file.rdev())) {
        (1, 1 | 2 | 4 | 11) | (21, _) => {
            Some("it would give the cell the host's memory, log or disks; remove the entry")
        }
        (4, 0..=63) | (5, 1 | 2) | (7 | 136..=143, _) | (10, 223 | 239) => {
            Some("the cell could read your screen or type for you; remove the entry")
        }
        (10, 200 | 238 | 241) => Some("it would be a network beside cellgate's; remove the entry"),
        _ => None,
    }
}
