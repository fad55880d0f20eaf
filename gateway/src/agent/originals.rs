//! Finds and reads the owner's own files for an agent.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cellgate_cell::steps_to;
use cellgate_policy_lang::agent::{Copies, OwnersPath};
use cellgate_policy_lang::{document, printable};
use serde_json::Value;
use walkdir::WalkDir;

use crate::error::{GatewayError, Problem};
use crate::history::Suspects;

pub(super) const MAX_FILE_BYTES: u64 = 64 << 20;
/// For each entry of a preset's list.
const MAX_FILES: usize = 20_000;
const MAX_BYTES: u64 = 512 << 20;

pub(super) struct Original {
    pub(super) from: PathBuf,
    /// In the cell's home.
    pub(super) to: PathBuf,
    /// Changes when the file does.
    pub(super) stamp: String,
    pub(super) is_executable: bool,
}

/// Every file that `copies` lists. Each entry that is left out adds a warning.
pub(super) fn find(
    copies: &[Copies],
    project: &Path,
    suspects: &Suspects,
    warnings: &mut Vec<String>,
) -> Vec<Original> {
    let dashed = project.to_string_lossy().replace(|it: char| !it.is_ascii_alphanumeric(), "-");
    let mut found = Vec::new();
    for Copies { from, to, entries } in copies {
        let Some(folder) = from.locate() else { continue };
        let listed = || fs::read_dir(&folder).into_iter().flatten().flatten().map(|entry| entry.path());
        for entry in entries {
            let paths: Vec<PathBuf> = match entry.strip_prefix("*.") {
                Some(extension) => {
                    listed().filter(|path| path.extension() == Some(extension.as_ref())).collect()
                }
                None => vec![folder.join(entry.replace("{project}", &dashed))],
            };
            for path in paths.iter().filter(|path| path.exists()) {
                match files_under(path, &folder, to, suspects, warnings) {
                    Some(files) => found.extend(files),
                    None => warnings
                        .push(left_out(path, "it has over 20,000 files or 512 MiB, or a file over 64 MiB")),
                }
            }
        }
    }
    found
}

/// The first that exists.
pub(super) fn first_of(
    paths: &[OwnersPath],
    suspects: &Suspects,
    warnings: &mut Vec<String>,
) -> Option<PathBuf> {
    let path = paths.iter().filter_map(OwnersPath::locate).find(|path| path.is_file())?;
    is_owners_choice(&path, path.parent()?, suspects, warnings).then_some(path)
}

pub(super) fn read(path: &Path) -> Result<Vec<u8>, GatewayError> {
    let mut content = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut content));
    Ok(read
        .map(|_| content)
        .map_err(|cause| Problem::AgentFileUnreadable { path: path.to_owned(), cause })?)
}

/// `None` if there is no such file.
pub(super) fn settings(path: &Path, suspects: &Suspects) -> Result<Option<Value>, GatewayError> {
    let mut refusals = Vec::new();
    let read = if is_owners_choice(path, path.parent().unwrap_or(path), suspects, &mut refusals) {
        document::read(path)
    } else {
        Err(io::Error::other(refusals.concat()))
    };
    match read {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        read => {
            Ok(Some(read.map_err(|cause| Problem::AgentFileUnreadable { path: path.to_owned(), cause })?))
        }
    }
}

/// `None` if they are too many or too large. A link that dangles or loops has nothing to copy.
fn files_under(
    top: &Path,
    folder: &Path,
    to: &Path,
    suspects: &Suspects,
    warnings: &mut Vec<String>,
) -> Option<Vec<Original>> {
    let walk = WalkDir::new(top).follow_links(true).into_iter().filter_entry(|entry| {
        let is_plain = entry.depth() > 0 && !entry.path_is_symlink();
        entry.file_name() != ".git"
            && (is_plain || is_owners_choice(entry.path(), folder, suspects, warnings))
    });
    let (mut files, mut bytes) = (Vec::new(), 0);
    for entry in walk.flatten().filter(|entry| entry.file_type().is_file()) {
        let Ok(file) = entry.metadata() else { continue };
        bytes += file.len();
        if files.len() == MAX_FILES || bytes > MAX_BYTES || file.len() > MAX_FILE_BYTES {
            return None;
        }
        files.push(Original {
            to: to.join(entry.path().strip_prefix(folder).ok()?),
            stamp: format!("{} {}.{}", file.len(), file.ctime(), file.ctime_nsec()),
            is_executable: file.mode() & 0o100 != 0,
            from: entry.into_path(),
        });
    }
    Some(files)
}

/// A link in the agent's own `folder` may lead anywhere, such as into a project. One in that project may be a
/// cell's work, so it may not lead out of the folder that it is in. None counts that was made where and when a
/// cell could write.
fn is_owners_choice(path: &Path, folder: &Path, suspects: &Suspects, warnings: &mut Vec<String>) -> bool {
    let (own, steps) = (steps_to(folder), steps_to(path));
    let (Some(folder), Some(end)) = (own.last(), steps.last()) else { return false };
    // A home directory holds the projects too.
    let is_home = std::env::home_dir().is_some_and(|home| steps_to(&home).last() == Some(folder));
    let is_in_own_folder =
        |link: &Path| if is_home { link.parent() == Some(folder) } else { link.starts_with(folder) };
    let is_doubtful = |link: &&PathBuf| {
        link.is_symlink()
            && !own.contains(link)
            && !is_in_own_folder(link)
            && !link.parent().is_some_and(|parent| end.starts_with(parent))
            && !link.parent().is_some_and(is_beyond_any_cell)
    };
    let doubtful =
        steps.iter().find(|link| is_doubtful(link) || (link.is_symlink() && suspects.include_link(link)));
    let why =
        |link: &PathBuf| format!("a cell could have made the link {}; link to its target", link.display());
    warnings.extend(doubtful.map(|link| left_out(path, &why(link))));
    doubtful.is_none()
}

/// Its mode proves nothing if it is the owner's, since a cell can change that.
fn is_beyond_any_cell(folder: &Path) -> bool {
    let is_anothers = || folder.metadata().is_ok_and(|it| it.uid() != rustix::process::geteuid().as_raw());
    rustix::fs::access(folder, rustix::fs::Access::WRITE_OK).is_err()
        && (is_anothers() || folder.starts_with("/nix/store"))
}

fn left_out(path: &Path, why: &str) -> String {
    printable(&format!("{} is left out of the agent's home: {why}", path.display())).into_owned()
}
