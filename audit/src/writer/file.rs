//! The live file: its lock, where its chain left off, and its rotation.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Seek, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use super::error::Problem;
use crate::chain::{Chained, Link};
use crate::lines::Position;
use crate::parts::{self, Parts, WITHOUT_WAITING};
use crate::reader::{self, LONGEST_LINE, ReadError};

#[derive(Clone, Copy)]
pub(super) struct Rotation {
    pub(super) at: u64,
    pub(super) keep: u64,
    /// A cell is kept from a file outside the state directory by a mount, which a new file would not be under.
    pub(super) keeps_inode: bool,
}

pub(super) struct LiveFile {
    file: File,
    parts: Parts,
    pub(super) end: Position,
    rotation: Option<Rotation>,
}

/// Where the chain in a file left off.
pub(super) struct LastLine {
    pub(super) seq: u64,
    pub(super) link: Link,
    pub(super) lacks_newline: bool,
}

impl LiveFile {
    pub(super) fn open(path: &Path, rotation: Option<Rotation>) -> Result<(Self, LastLine), Problem> {
        let (file, parts) = (locked(path)?, Parts::of(path));
        let mut last = LastLine::of(&file)?;
        let is_empty = file.metadata()?.len() == 0;
        let newest = parts.numbers()?.pop().filter(|_| rotation.is_some() || !is_empty);
        if let Some(newest) = newest {
            // A crash may have come just before rotation emptied the file, or just after.
            let part = parts::open_to_read(&parts.path(newest))?;
            if parts.begins_like(newest, &parts::head(path)?)?
                && part.metadata()?.len() == file.metadata()?.len()
            {
                file.set_len(0)?;
            } else if is_empty {
                last = LastLine { lacks_newline: false, ..LastLine::of(&part)? };
            }
        }
        if rotation.is_some_and(|rotation| rotation.keeps_inode) {
            // Made now, since only what exists can be hidden from the cell.
            create_folder(&parts)?;
            if !parts.folder.symlink_metadata()?.is_dir() || parts.listed()?.pop() > newest.or(Some(1)) {
                return Err(Problem::StrayParts(parts.folder));
            }
        }
        let end = Position { part: newest.unwrap_or(0) + 1, offset: file.metadata()?.len() };
        Ok((Self { file, parts, end, rotation }, last))
    }

    pub(super) fn append(&mut self, text: &[u8], sync: bool) -> io::Result<()> {
        self.file.write_all(text)?;
        self.end.offset += text.len() as u64;
        if sync { self.file.sync_data() } else { Ok(()) }
    }

    /// Puts the file's name on the disk, as `sync` does its content.
    pub(super) fn sync_name(&self) -> io::Result<()> {
        self.parts.live.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
    }

    pub(super) fn is_full_with(&self, backlog: usize) -> bool {
        self.rotation.is_some_and(|rotation| self.end.offset + backlog as u64 >= rotation.at)
    }

    /// Makes the content the next part. Gives the first `seq` that will remain after [`Self::expire`].
    pub(super) fn rotate(&mut self, sync: bool) -> io::Result<Option<u64>> {
        create_folder(&self.parts)?;
        let part = self.parts.path(self.end.part);
        if self.rotation.is_some_and(|rotation| rotation.keeps_inode) {
            self.copy_to(&part)?;
            self.file.set_len(0)?;
        } else {
            fs::rename(&self.parts.live, part)?;
            self.file = locked(&self.parts.live).map_err(io::Error::other)?;
        }
        if sync {
            File::open(&self.parts.folder)?.sync_all()?;
            self.sync_name()?;
        }
        self.end = Position { part: self.end.part + 1, offset: 0 };
        match self.oldest_kept() {
            ..=1 => Ok(None),
            oldest => Ok(parts::first_seq(&parts::head(&self.parts.path(oldest))?)),
        }
    }

    /// Removes the parts beyond those to keep, once the record that says so is on the disk.
    pub(super) fn expire(&self) -> io::Result<()> {
        self.file.sync_data()?;
        let expired = self.parts.listed()?.into_iter().take_while(|&number| number < self.oldest_kept());
        expired.map(|number| self.parts.path(number)).try_for_each(fs::remove_file)
    }

    fn oldest_kept(&self) -> u64 {
        self.rotation.map_or(0, |rotation| self.end.part.saturating_sub(rotation.keep))
    }

    fn copy_to(&mut self, part: &Path) -> io::Result<()> {
        let mut draft = tempfile::NamedTempFile::new_in(&self.parts.folder)?;
        self.file.rewind()?;
        io::copy(&mut self.file, draft.as_file_mut())?;
        draft.as_file().sync_data()?;
        draft.persist(part)?;
        File::open(&self.parts.folder)?.sync_all()
    }
}

fn locked(path: &Path) -> Result<File, Problem> {
    let mut options = OpenOptions::new();
    let file =
        options.read(true).append(true).create(true).mode(0o600).custom_flags(WITHOUT_WAITING).open(path)?;
    if !file.metadata()?.is_file() {
        return Err(Problem::Irregular);
    }
    file.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => Problem::InUse,
        TryLockError::Error(cause) => cause.into(),
    })?;
    // Whoever held the lock a moment ago may have rotated or removed what was opened.
    if fs::metadata(path)?.ino() != file.metadata()?.ino() {
        return Err(Problem::InUse);
    }
    Ok(file)
}

fn create_folder(parts: &Parts) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(&parts.folder) {
        Err(cause) if cause.kind() == ErrorKind::AlreadyExists => Ok(()),
        created => created,
    }
}

impl LastLine {
    /// A line torn by a crash stays, and is chained like any other.
    fn of(file: &File) -> Result<Self, Problem> {
        let end = read_end(file)?;
        let mut last = Self { seq: 0, link: Link::FIRST, lacks_newline: false };
        if end.is_empty() {
            return Ok(last);
        }
        last.lacks_newline = !end.ends_with(b"\n");
        let text = end.strip_suffix(b"\n").unwrap_or(&end);
        let mut lines = text.rsplit(|&byte| byte == b'\n').peekable();
        last.link = Link::after(lines.peek().unwrap_or(&text));
        for line in lines {
            match Chained::parse(line, 0) {
                Ok(record) => return Ok(Self { seq: record.seq, ..last }),
                Err(ReadError::TooNew { version, .. }) => return Err(Problem::TooNew(version)),
                Err(_) if reader::is_torn(line) => {}
                Err(_) => return Err(Problem::Foreign),
            }
        }
        // Only torn lines. The first may still say which record it was to be; a file of zeros is not a log.
        if !end.starts_with(b"{") {
            return Err(Problem::Foreign);
        }
        Ok(Self { seq: parts::first_seq(&end).map_or(0, |seq| seq.saturating_sub(1)), ..last })
    }
}

/// Enough of a file's end to hold a torn line and the record before it.
pub(crate) fn read_end(file: &File) -> io::Result<Vec<u8>> {
    let length = file.metadata()?.len();
    let start = length.saturating_sub(2 * LONGEST_LINE);
    let mut end = vec![0; usize::try_from(length - start).map_err(io::Error::other)?];
    file.read_exact_at(&mut end, start)?;
    Ok(end)
}
