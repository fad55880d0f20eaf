//! Makes the file paths in a policy absolute. Links stay, so that a cell can be kept from replacing them.

use std::path::{Path, PathBuf};

use crate::diagnostic::Mistake;

/// Expands `~`, and takes a relative path from `relative_to`.
pub(crate) fn absolute(text: &str, relative_to: &Path) -> Result<PathBuf, Mistake> {
    let (base, rest) = split_base(text, relative_to)?;
    Ok(join(&base, rest))
}

/// The absolute directory that `text` starts from, and the rest of `text`.
pub(crate) fn split_base<'a>(text: &'a str, relative_to: &Path) -> Result<(PathBuf, &'a str), Mistake> {
    let invalid = |why: &str, fix: &str| Mistake::new(format!("path `{text}` {why}"), fix);
    if text.is_empty() || text.contains('\0') {
        return Err(invalid("is empty or holds a NUL", "name a file or a directory"));
    }
    if text.starts_with('/') {
        return Ok(("/".into(), text));
    }
    if text == "~" || text.starts_with("~/") {
        let home = std::env::home_dir().filter(|home| home.is_absolute());
        let home =
            home.ok_or_else(|| invalid("needs a home directory", "set HOME, or write the full path"))?;
        return Ok((home, text.trim_start_matches('~').trim_start_matches('/')));
    }
    if text.starts_with(['~', '$']) {
        return Err(invalid("is not expanded", "write the full path, or start it with `~/`"));
    }
    let base = std::path::absolute(relative_to).map_err(|error| {
        invalid(&format!("needs the working directory: {error}"), "start from a directory that exists")
    })?;
    Ok((base, text))
}

/// Drops `.` and spare slashes. `..` stays, since what it means depends on links.
pub(crate) fn join(base: &Path, rest: &str) -> PathBuf {
    base.join(rest).components().collect()
}

/// As [`absolute`], for another program's file. It may start with `${VARIABLE:-FOLDER}`, if that moves it.
pub(crate) fn movable(text: &str, relative_to: &Path) -> Result<PathBuf, Mistake> {
    let parts = text.strip_prefix("${").and_then(|rest| rest.split_once('}'));
    let Some(((variable, usual), rest)) = parts.and_then(|(base, rest)| Some((base.split_once(":-")?, rest)))
    else {
        return absolute(text, relative_to);
    };
    let moved = std::env::var_os(variable).map(PathBuf::from).filter(|folder| folder.is_absolute());
    Ok(join(&moved.map_or_else(|| absolute(usual, relative_to), Ok)?, rest.trim_start_matches('/')))
}
