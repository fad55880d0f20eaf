//! The state directory, and the small JSON files in it. Each states the version of its format. All of this blocks.

use std::env;
use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{self, Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::error::{GatewayError, Problem, failed_to};

const FIRST_VERSION: u32 = 1;

#[derive(Deserialize)]
struct Version {
    v: u32,
}

#[derive(Deserialize, Serialize)]
struct Versioned<T> {
    v: u32,
    #[serde(flatten)]
    content: T,
}

/// `CELLGATE_HOME`, else `cellgate` in the XDG state directory. It may not exist yet.
pub fn state_dir() -> Result<PathBuf, GatewayError> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let xdg = || variable("XDG_STATE_HOME").filter(|path| path.is_absolute());
    let home = || Some(env::home_dir()?.join(".local/state"));
    let folder = variable("CELLGATE_HOME").or_else(|| Some(xdg().or_else(home)?.join("cellgate")));
    path::absolute(folder.ok_or(Problem::NoStateDirectory)?).map_err(failed_to("find the working directory"))
}

pub(crate) fn create_private(folder: &Path) -> Result<(), GatewayError> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    Ok(created.map_err(|cause| Problem::StateDirectory { path: folder.to_owned(), cause })?)
}

/// Stores version 1 of a format durably, whole or not at all.
pub fn write(path: &Path, content: &impl Serialize) -> Result<(), GatewayError> {
    write_version(path, FIRST_VERSION, content)
}

/// Replaces the file whole or not at all. Only its owner can read it.
pub(crate) fn write_version(path: &Path, v: u32, content: &impl Serialize) -> Result<(), GatewayError> {
    write_then(path, v, content, |draft| Ok(draft.persist(path).map(drop)?))
}

/// As [`write`], unless there is such a file already. Says whether it wrote.
pub(crate) fn write_new(path: &Path, content: &impl Serialize) -> Result<bool, GatewayError> {
    write_then(path, FIRST_VERSION, content, |draft| match draft.persist_noclobber(path) {
        Err(lost) if lost.error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        named => Ok(named.map(|_| true)?),
    })
}

fn write_then<T>(
    path: &Path,
    v: u32,
    content: &impl Serialize,
    name: impl FnOnce(NamedTempFile) -> io::Result<T>,
) -> Result<T, GatewayError> {
    let folder = path.parent().unwrap_or(path);
    create_private(folder)?;
    let write = || {
        let mut file = NamedTempFile::new_in(folder)?;
        writeln!(file, "{}", serde_json::to_string_pretty(&Versioned { v, content })?)?;
        file.as_file().sync_all()?;
        let named = name(file)?;
        fs::File::open(folder)?.sync_all().map(|()| named)
    };
    Ok(write().map_err(|cause| Problem::Unsaved { path: path.to_owned(), cause })?)
}

/// Overwrites a file in place, and does not wait for the disk. A crash can leave it torn.
pub(crate) fn overwrite(path: &Path, content: &impl Serialize) -> io::Result<fs::File> {
    let text = serde_json::to_string(&Versioned { v: FIRST_VERSION, content })? + "\n";
    let mut file = fs::File::options().write(true).open(path)?;
    file.write_all(text.as_bytes())?;
    file.set_len(text.len() as u64).map(|()| file)
}

/// Reads version 1 of a format.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T, GatewayError> {
    read_up_to(path, FIRST_VERSION)
}

/// The same, unless there is no such file.
pub fn read_if_present<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, GatewayError> {
    is_present(path)?.then(|| read(path)).transpose()
}

/// The same for a large file, as two structs that each take their own fields. Flattening them is several times slower.
pub(crate) fn read_both_if_present<A: DeserializeOwned, B: DeserializeOwned>(
    path: &Path,
) -> Result<Option<(A, B)>, GatewayError> {
    let both = |text: &str| Ok((serde_json::from_str(text)?, serde_json::from_str(text)?));
    is_present(path)?.then(|| parse(path, FIRST_VERSION, both)).transpose()
}

pub(crate) fn read_up_to<T: DeserializeOwned>(path: &Path, newest: u32) -> Result<T, GatewayError> {
    parse(path, newest, |text| Ok(serde_json::from_str::<Versioned<T>>(text)?.content))
}

fn parse<T>(path: &Path, newest: u32, parse: impl FnOnce(&str) -> io::Result<T>) -> Result<T, GatewayError> {
    let content = text_of(path, newest).and_then(|text| parse(&text));
    Ok(content.map_err(|cause| Problem::Unrestored { path: path.to_owned(), cause })?)
}

fn text_of(path: &Path, newest: u32) -> io::Result<String> {
    let text = fs::read_to_string(path)?;
    let Version { v } = serde_json::from_str(&text)?;
    if v > newest {
        return Err(io::Error::other(format!("its format, version {v}, is newer than this cellgate")));
    }
    Ok(text)
}

fn is_present(path: &Path) -> Result<bool, GatewayError> {
    Ok(fs::exists(path).map_err(|cause| Problem::StateUnreadable { path: path.to_owned(), cause })?)
}

/// A file that is not there is no error.
pub fn remove(path: &Path) -> Result<(), GatewayError> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
            Err(Problem::Unsaved { path: path.to_owned(), cause }.into())
        }
        _ => Ok(()),
    }
}

/// What is in a folder of the state directory, by name. One that has not been made yet is empty.
pub fn entries(folder: &Path) -> Result<Vec<PathBuf>, GatewayError> {
    let list = || fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>();
    let mut paths = match list() {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Vec::new(),
        listed => listed.map_err(|cause| Problem::StateUnreadable { path: folder.to_owned(), cause })?,
    };
    paths.sort();
    Ok(paths)
}

/// The JSON files among [`entries`].
pub fn files_in(folder: &Path) -> Result<Vec<PathBuf>, GatewayError> {
    let mut paths = entries(folder)?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "json"));
    Ok(paths)
}
