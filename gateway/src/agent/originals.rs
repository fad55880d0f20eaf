//! Finds and reads the owner's own files for an agent.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cellgate_cell::{Trail, read_without_links};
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
    /// The agent's own, in which it was found.
    pub(super) folder: PathBuf,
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
    is_owners_choice(&path, folder_of(&path), suspects, warnings).then_some(path)
}

/// For a file that is not among the [`Copies`].
pub(super) fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

pub(super) fn read(path: &Path, folder: &Path, suspects: &Suspects) -> Result<Vec<u8>, GatewayError> {
    let read = content(path, folder, suspects);
    Ok(read.map_err(|cause| Problem::AgentFileUnreadable { path: path.to_owned(), cause })?)
}

/// `None` if there is no such file.
pub(super) fn settings(path: &Path, suspects: &Suspects) -> Result<Option<Value>, GatewayError> {
    match content(path, folder_of(path), suspects).and_then(|text| document::read_from(&*text, path)) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        read => {
            Ok(Some(read.map_err(|cause| Problem::AgentFileUnreadable { path: path.to_owned(), cause })?))
        }
    }
}

/// Reads the very path that was judged, through no link, since a cell that is running may make one at any moment.
fn content(path: &Path, folder: &Path, suspects: &Suspects) -> io::Result<Vec<u8>> {
    read_without_links(&owners_choice(path, folder, suspects).map_err(io::Error::other)?, MAX_FILE_BYTES)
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
            folder: folder.to_owned(),
        });
    }
    Some(files)
}

fn is_owners_choice(path: &Path, folder: &Path, suspects: &Suspects, warnings: &mut Vec<String>) -> bool {
    owners_choice(path, folder, suspects).map_err(|why| warnings.push(left_out(path, &why))).is_ok()
}

/// Gives the real path of `path`, or why it may be a cell's choice.
///
/// A link in the agent's own `folder` may lead anywhere, such as into a project. One in that project may be a
/// cell's work, so it may not lead out of the folder that it is in. None counts that was made where and when a
/// cell could write.
fn owners_choice(path: &Path, folder: &Path, suspects: &Suspects) -> Result<PathBuf, String> {
    let (Trail { steps: own, end: folder, .. }, Trail { links, end, .. }) =
        (Trail::of(folder), Trail::of(path));
    // A home directory holds the projects too.
    let is_home = std::env::home_dir().is_some_and(|home| Trail::of(&home).end == folder);
    let is_in_own_folder =
        |link: &Path| if is_home { link.parent() == Some(&folder) } else { link.starts_with(&folder) };
    let is_doubtful = |link: &PathBuf| {
        !own.contains(link)
            && !is_in_own_folder(link)
            && !link.parent().is_some_and(|parent| end.starts_with(parent))
            && !link.parent().is_some_and(is_beyond_any_cell)
    };
    match links.iter().map(|(link, _)| link).find(|link| is_doubtful(link) || suspects.include_link(link)) {
        Some(link) => {
            let link = link.to_string_lossy();
            Err(format!("a cell could have made the link {}; link to its target", printable(&link)))
        }
        None => Ok(end),
    }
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

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_file_or_folder_that_becomes_a_link_after_it_was_found_is_not_read() {
        for (swapped, target) in
            [("project/skills/a/notes", "private/notes"), ("project/skills/a", "private")]
        {
            let top = tempfile::tempdir().unwrap();
            let (at, suspects) = (|path: &str| top.path().join(path), Suspects::default());
            ["agent", "project/skills/a", "private"]
                .map(at)
                .iter()
                .for_each(|it| fs::create_dir_all(it).unwrap());
            fs::write(at("project/skills/a/notes"), "skill").unwrap();
            fs::write(at("private/notes"), "key").unwrap();
            symlink(at("project/skills"), at("agent/skills")).unwrap();
            let found =
                files_under(&at("agent/skills"), &at("agent"), "".as_ref(), &suspects, &mut Vec::new());
            let [Original { from, folder, .. }] = &found.unwrap()[..] else { panic!("one file is there") };
            assert_eq!(read(from, folder, &suspects).unwrap(), b"skill");

            fs::rename(at(swapped), at("moved")).unwrap();
            symlink(at(target), at(swapped)).unwrap();
            assert_eq!(fs::read(from).unwrap(), b"key");
            let refusal = read(from, folder, &suspects).unwrap_err();
            assert!(format!("{refusal:?}").contains("a cell could have made the link"), "{refusal:?}");
        }
    }
}
