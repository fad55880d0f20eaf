//! The live file: its lock, and its rotation.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::error::Problem;
use super::resume::LastLine;
use crate::lines::Position;
use crate::parts::{Content, Parts, WITHOUT_WAITING};

#[derive(Clone, Copy)]
pub(super) struct Rotation {
    pub(super) at: u64,
    /// A cell is kept from a file outside the state directory by a mount, which a new file would not be under.
    pub(super) keeps_inode: bool,
}

pub(super) struct LiveFile {
    pub(super) file: Arc<File>,
    pub(super) parts: Parts,
    pub(super) end: Position,
    /// How much of the text that is being appended is in the file, past `end`.
    begun: usize,
    /// The file has become a part, and there was no room for the next.
    is_renamed: bool,
    rotation: Option<Rotation>,
    unsynced: Unsynced,
}

/// What has reached the kernel, and perhaps not the disk.
#[derive(Default)]
pub(super) struct Unsynced {
    pub(super) files: Vec<Arc<File>>,
    /// Folders in which a name is new.
    pub(super) folders: Vec<PathBuf>,
}

impl LiveFile {
    pub(super) fn open(path: &Path, rotation: Option<Rotation>) -> Result<(Self, LastLine), Problem> {
        let (file, parts) = (locked(path)?, Parts::of(path));
        let live = Content::plain(file.try_clone()?);
        let (mut last, is_empty) = (LastLine::of(&live)?, live.length()? == 0);
        let newest = parts.numbers()?.pop().filter(|_| rotation.is_some() || !is_empty);
        // A crash may have come just before rotation emptied the file, or just after.
        if let Some(newest) = newest.filter(|_| is_empty) {
            let part = parts.open(newest)?.ok_or(io::Error::from(io::ErrorKind::NotFound))?;
            last = LastLine { lacks_newline: false, ..LastLine::of(&part)? };
        } else if let Some(newest) = newest
            && let Some(part) = Content::open(&parts.plain_path(newest))?
            && (part.head()?, part.length()?) == (live.head()?, live.length()?)
        {
            file.set_len(0)?;
        }
        if rotation.is_some_and(|rotation| rotation.keeps_inode) {
            // Made now, since only what exists can be hidden from the cell.
            parts.create_folder()?;
            if !parts.folder.symlink_metadata()?.is_dir() || parts.listed()?.pop() > newest.or(Some(1)) {
                return Err(Problem::StrayParts(parts.folder));
            }
        }
        let end = Position { part: newest.unwrap_or(0) + 1, offset: live.length()? };
        let folders = parts.live.parent().filter(|_| is_empty).map(Path::to_owned).into_iter().collect();
        let unsynced = Unsynced { files: Vec::new(), folders };
        Ok((Self { file: Arc::new(file), parts, end, begun: 0, is_renamed: false, rotation, unsynced }, last))
    }

    /// After a failure, the next call must give the same text, or more: it goes on where this one stopped.
    pub(super) fn append(&mut self, text: &[u8]) -> io::Result<()> {
        while let Some(rest @ [_, ..]) = text.get(self.begun..) {
            match self.file.write(rest) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(count) => self.begun += count,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(cause),
            }
        }
        self.end.offset += std::mem::take(&mut self.begun) as u64;
        Ok(())
    }

    /// Takes back the half line that a failure to append `text` left, if it is never to be finished.
    pub(super) fn abandon(&mut self, text: &[u8]) -> io::Result<()> {
        let whole = text.iter().take(self.begun).rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        self.begun = whole;
        self.file.set_len(self.end.offset + whole as u64)
    }

    pub(super) fn take_unsynced(&mut self) -> Unsynced {
        self.unsynced.files.push(Arc::clone(&self.file));
        std::mem::take(&mut self.unsynced)
    }

    /// How the file is to be rotated, if it is full with `backlog` more bytes.
    pub(super) fn due_rotation(&self, backlog: usize) -> Option<Rotation> {
        self.rotation.filter(|rotation| self.end.offset + backlog as u64 >= rotation.at)
    }

    /// Makes the file itself the next part.
    pub(super) fn rotate_by_rename(&mut self) -> io::Result<()> {
        if !self.is_renamed {
            self.parts.create_folder()?;
            fs::rename(&self.parts.live, self.parts.plain_path(self.end.part))?;
            self.is_renamed = true;
        }
        let next = Arc::new(locked(&self.parts.live).map_err(|problem| match problem {
            Problem::Unopenable(cause) => io::Error::new(cause.kind(), cause),
            problem => io::Error::other(problem),
        })?);
        self.is_renamed = false;
        self.unsynced.files.push(std::mem::replace(&mut self.file, next));
        self.begin_next_part();
        Ok(())
    }

    /// Empties the file, once `part` holds all of it under the next part's name.
    pub(super) fn rotate_into(&mut self, part: File) -> io::Result<()> {
        self.file.set_len(0)?;
        self.unsynced.files.push(Arc::new(part));
        self.begin_next_part();
        Ok(())
    }

    fn begin_next_part(&mut self) {
        self.end = Position { part: self.end.part + 1, offset: 0 };
        self.unsynced.folders = self.parts.folder.ancestors().take(2).map(Path::to_owned).collect();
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
