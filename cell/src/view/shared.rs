//! What `read`, `write` and `devices` mean on this host: globs are expanded, and what it lacks is passed over.

use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use cellgate_policy_lang::{CellSettings, SharedPaths};

use super::{Trail, real_once_made};
use crate::CellError;

pub(crate) struct Shared {
    pub(super) read: Vec<PathBuf>,
    pub(super) write: Vec<PathBuf>,
    /// Each is a character device.
    pub(super) devices: Vec<PathBuf>,
    /// A line for each path that was passed over.
    pub(crate) warnings: Vec<String>,
}

/// All that the cell might be able to write.
struct Reach(Vec<PathBuf>);

impl Shared {
    pub(crate) fn of(settings: &CellSettings) -> Result<Self, CellError> {
        let [read, write, devices] = settings.shared();
        let written =
            [write.paths.clone(), matches("write", write)?, Vec::from_iter(settings.home().map(Into::into))];
        let reach = Reach(written.concat().iter().filter_map(|path| path.canonicalize().ok()).collect());
        let mut warnings = Vec::new();
        let mut found = |key, entries: &SharedPaths| {
            // A cell could put a link where an absent path is, so one within its reach stays, to be refused.
            let (absent, mut paths): (Vec<_>, Vec<_>) =
                entries.paths.iter().cloned().partition(|path| is_absent(path) && !reach.covers_absent(path));
            warnings.extend(
                absent
                    .iter()
                    .map(|path| format!("`[cell] {key}` names {}, which does not exist", path.display())),
            );
            for path in matches(key, entries)?
                .into_iter()
                .filter(|path| key == "devices" || path.is_file() || path.is_dir())
            {
                if !reach.could_divert(&path) {
                    paths.push(path);
                } else if !path.canonicalize().is_ok_and(|real| reach.covers(&real)) {
                    warnings.push(format!(
                        "`[cell] {key}` matches {}, but by a link that a cell could have made, so it is left out",
                        path.display()
                    ));
                }
            }
            Ok::<_, CellError>(paths)
        };
        let (read, write, devices) =
            (found("read", read)?, found("write", write)?, found("devices", devices)?);
        let devices =
            devices.iter().map(|path| devices_at(path, &reach)).collect::<Result<Vec<_>, _>>()?.concat();
        Ok(Self { read, write, devices, warnings })
    }
}

impl Reach {
    fn covers(&self, real: &Path) -> bool {
        self.0.iter().any(|top| real.starts_with(top))
    }

    fn covers_absent(&self, path: &Path) -> bool {
        self.could_divert(path)
            || real_once_made(path).is_some_and(|real| self.covers(&real))
            || self.covers(&Trail::of(path).end)
    }

    fn could_divert(&self, path: &Path) -> bool {
        Trail::of(path).links.iter().any(|(link, _)| self.covers(link))
    }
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
fn devices_at(path: &Path, reach: &Reach) -> Result<Vec<PathBuf>, CellError> {
    let refuse = |path: &Path, why: &str| {
        Err(CellError::Ineffective { key: "devices", path: path.into(), why: why.into() })
    };
    let unavailable = |cause| CellError::Unavailable { key: "devices", path: path.into(), cause };
    if reach.could_divert(path) {
        return refuse(path, "a cell could have made the link that leads there; name the device itself");
    }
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
