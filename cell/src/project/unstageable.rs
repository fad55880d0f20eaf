//! Keeps the cell's git from staging a masked file, through the ignore and attributes files that it is given.
//!
//! Those are private copies too, so that a file that is masked during the run can be added to them.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::survey::Scope;
use crate::git::{MaskedFile, Repository};

#[derive(Default)]
pub(super) struct Unstageable {
    /// In the folder of the copies.
    pub(super) ignore_files: Vec<PathBuf>,
    pub(super) attribute_files: Vec<PathBuf>,
}

impl Unstageable {
    /// It has no effect on a tracked file.
    pub(super) fn ignore(&self, file: &MaskedFile) -> io::Result<()> {
        append(&self.ignore_files, &file.ignore_line())
    }

    /// A repository's own attributes can overrule it.
    pub(super) fn filter(&self, file: &MaskedFile) -> io::Result<()> {
        append(&self.attribute_files, &file.attribute_line())
    }
}

/// How git knows `path`: from the top of `repository`, or else of its shared folder. `None` for git's own files.
pub(super) fn masked_file(path: &Path, repository: Option<&Repository>, scope: &Scope) -> Option<MaskedFile> {
    let (top, _) = scope.top_of(path)?;
    let relative = path.strip_prefix(repository.map_or(top, |it| &it.work_tree)).ok()?;
    let is_gits_own = relative.iter().any(|name| name == ".git") || relative.as_os_str().is_empty();
    (!is_gits_own).then(|| MaskedFile(relative.to_owned()))
}

fn append(files: &[PathBuf], line: &[u8]) -> io::Result<()> {
    files.iter().try_for_each(|file| File::options().append(true).open(file)?.write_all(line))
}
