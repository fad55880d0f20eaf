//! What the gateway keeps across restarts: small JSON files, each with its format's version.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::error::{GatewayError, Problem};
use crate::state::create_private;

const VERSION: u32 = 1;

#[derive(Deserialize, Serialize)]
struct Versioned<T> {
    v: u32,
    #[serde(flatten)]
    content: T,
}

/// Replaces the file whole or not at all. Only its owner can read it.
pub(crate) fn write(path: &Path, content: &impl Serialize) -> Result<(), GatewayError> {
    let folder = path.parent().unwrap_or(path);
    create_private(folder)?;
    let write = || {
        let mut file = NamedTempFile::new_in(folder)?;
        writeln!(file, "{}", serde_json::to_string_pretty(&Versioned { v: VERSION, content })?)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        fs::File::open(folder)?.sync_all()
    };
    Ok(write().map_err(|cause| Problem::Unsaved { path: path.to_owned(), cause })?)
}

pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> Result<T, GatewayError> {
    let read = || {
        let text = fs::read_to_string(path)?;
        let Versioned::<serde_json::Value> { v, .. } = serde_json::from_str(&text)?;
        if v > VERSION {
            return Err(io::Error::other(format!("its format, version {v}, is newer than this cellgate")));
        }
        Ok(serde_json::from_str::<Versioned<T>>(&text)?.content)
    };
    Ok(read().map_err(|cause| Problem::Unrestored { path: path.to_owned(), cause })?)
}

pub(crate) fn remove(path: &Path) -> Result<(), GatewayError> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
            Err(Problem::Unsaved { path: path.to_owned(), cause }.into())
        }
        _ => Ok(()),
    }
}

pub(crate) fn files_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "json"))
}
