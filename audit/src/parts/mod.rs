//! Where a rotated log's older records are: `LOG.parts/000001.jsonl` and on, each a former `LOG` byte for byte,
//! until `000001.jsonl.zst` takes its place.

mod compressed;
mod content;

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

pub(crate) use self::content::{Content, WITHOUT_WAITING, is_compressed, open_to_read};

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

    pub(crate) fn plain_path(&self, number: u64) -> PathBuf {
        self.folder.join(format!("{number:06}.jsonl"))
    }

    fn compressed_path(&self, number: u64) -> PathBuf {
        self.plain_path(number).with_added_extension("zst")
    }

    /// Where the part is at present.
    pub(crate) fn path(&self, number: u64) -> PathBuf {
        Some(self.plain_path(number)).filter(|path| path.exists()).unwrap_or(self.compressed_path(number))
    }

    /// The compressed file appears before the plain one goes, so in this order one of them is found.
    pub(crate) fn open(&self, number: u64) -> io::Result<Option<Content>> {
        match Content::open(&self.plain_path(number))? {
            None => Content::open(&self.compressed_path(number)),
            plain => Ok(plain),
        }
    }

    /// The parts that precede the live file, oldest first. A file that begins with record 1 has none,
    /// whatever lies beside it: a cell may have been able to create that folder.
    pub(crate) fn numbers(&self) -> io::Result<Vec<u64>> {
        let listed = self.listed()?;
        let is_whole = !listed.is_empty() && first_seq(&head(Content::open(&self.live)?)?) == Some(1);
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
            let name = name.to_str().map(|name| name.strip_suffix(".zst").unwrap_or(name));
            let number = name.and_then(|name| name.strip_suffix(".jsonl")?.parse::<u32>().ok());
            numbers.extend(number.map(u64::from));
        }
        numbers.sort_unstable();
        numbers.dedup();
        Ok(numbers)
    }

    /// Whether `start` is how this part starts: the live file was copied to it, and is not yet emptied.
    pub(crate) fn begins_like(&self, number: u64, start: &[u8]) -> io::Result<bool> {
        let head = head(self.open(number)?)?;
        Ok(!head.is_empty() && start.starts_with(&head))
    }

    pub(crate) fn create_folder(&self) -> io::Result<()> {
        match DirBuilder::new().mode(0o700).create(&self.folder) {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => Ok(()),
            created => created,
        }
    }

    /// An empty file that no reader takes for a part. It replaces whatever a crash left there.
    pub(crate) fn draft(&self) -> io::Result<(File, PathBuf)> {
        let path = self.folder.join("draft");
        remove_if_present(&path)?;
        Ok((OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path)?, path))
    }

    /// Compresses the part, unless that is done. At every moment the disk holds one whole copy, or two.
    pub(crate) fn compress(&self, number: u64, is_wanted: impl Fn() -> bool) -> io::Result<()> {
        let plain = match open_to_read(&self.plain_path(number)) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(()),
            plain => plain?,
        };
        let (draft, path) = self.draft()?;
        if let Err(cause) = compressed::compress(&plain, &draft, is_wanted) {
            return fs::remove_file(path).and(Err(cause));
        }
        // Retention goes by this.
        draft.set_modified(plain.metadata()?.modified()?)?;
        draft.sync_all()?;
        fs::rename(path, self.compressed_path(number))?;
        File::open(&self.folder)?.sync_all()?;
        fs::remove_file(self.plain_path(number))
    }

    pub(crate) fn remove(&self, number: u64) -> io::Result<()> {
        remove_if_present(&self.compressed_path(number))?;
        remove_if_present(&self.plain_path(number))
    }
}

fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

fn head(content: Option<Content>) -> io::Result<Vec<u8>> {
    content.map_or(Ok(Vec::new()), |content| content.head())
}

pub(crate) fn first_seq(head: &[u8]) -> Option<u64> {
    let field = head.split(|&byte| byte == b',').nth(1)?.strip_prefix(b"\"seq\":")?;
    str::from_utf8(field).ok()?.parse().ok()
}
