//! Where a rotated log's older records are: `LOG.parts/000001.jsonl` and on, each a former `LOG` byte for byte.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

/// Enough of a line to hold its `seq` and its time.
const HEAD: u64 = 64;

#[derive(Clone)]
pub(crate) struct Parts {
    pub(crate) live: PathBuf,
    pub(crate) folder: PathBuf,
}

impl Parts {
    pub(crate) fn of(log: &Path) -> Self {
        let live = log.canonicalize().unwrap_or_else(|_| log.to_owned());
        Self { folder: live.with_added_extension("parts"), live }
    }

    pub(crate) fn path(&self, number: u64) -> PathBuf {
        self.folder.join(format!("{number:06}.jsonl"))
    }

    /// The parts that precede the live file, oldest first. A file that begins with record 1 has none,
    /// whatever lies beside it: a cell may have been able to create that folder.
    pub(crate) fn numbers(&self) -> io::Result<Vec<u64>> {
        let listed = self.listed()?;
        let is_whole = !listed.is_empty() && first_seq(&head(&self.live)?) == Some(1);
        Ok(if is_whole { Vec::new() } else { listed })
    }

    pub(crate) fn listed(&self) -> io::Result<Vec<u64>> {
        let entries = match fs::read_dir(&self.folder) {
            Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                return Ok(Vec::new());
            }
            entries => entries?,
        };
        let mut numbers = Vec::new();
        for entry in entries {
            let name = entry?.file_name();
            let number = name.to_str().and_then(|name| name.strip_suffix(".jsonl")?.parse::<u32>().ok());
            numbers.extend(number.map(u64::from));
        }
        numbers.sort_unstable();
        Ok(numbers)
    }

    /// Whether `start` is how this part starts: the live file was copied to it, and is not yet emptied.
    pub(crate) fn begins_like(&self, number: u64, start: &[u8]) -> io::Result<bool> {
        let head = head(&self.path(number))?;
        Ok(!head.is_empty() && start.starts_with(&head))
    }
}

/// Never waits, whatever kind of file it is.
pub(crate) fn open_to_read(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(WITHOUT_WAITING).open(path)
}

pub(crate) const WITHOUT_WAITING: i32 = OFlags::NONBLOCK.union(OFlags::NOCTTY).bits().cast_signed();

/// Empty if there is no such file.
pub(crate) fn head(path: &Path) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    match open_to_read(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => {}
        file => drop(file?.take(HEAD).read_to_end(&mut head)?),
    }
    Ok(head)
}

pub(crate) fn first_seq(head: &[u8]) -> Option<u64> {
    let field = head.split(|&byte| byte == b',').nth(1)?.strip_prefix(b"\"seq\":")?;
    str::from_utf8(field).ok()?.parse().ok()
}
