//! What the kernel looks at to start a file: its mode, and a script's `#!` line.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The kernel reads no more of a `#!` line than this.
const FIRST_LINE_LIMIT: u64 = 256;

pub(crate) fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0)
}

/// The program that a script's `#!` line names.
pub(crate) fn interpreter_path(script: &Path) -> Option<PathBuf> {
    first_line(script).map(|(program, _)| program)
}

/// The program on a `#!` line, and the rest of the line.
pub(crate) fn first_line(script: &Path) -> Option<(PathBuf, String)> {
    let mut start = Vec::new();
    script
        .is_file()
        .then(|| File::open(script))?
        .ok()?
        .take(FIRST_LINE_LIMIT)
        .read_to_end(&mut start)
        .ok()?;
    split_first_line(&start)
}

pub(crate) fn split_first_line(start: &[u8]) -> Option<(PathBuf, String)> {
    let text = String::from_utf8_lossy(start.strip_prefix(b"#!")?);
    let line = text.lines().next()?.trim();
    let (program, argument) = line.split_once([' ', '\t']).unwrap_or((line, ""));
    Some((program.into(), argument.trim().to_owned()))
}
