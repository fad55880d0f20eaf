//! The bytes of a live file or of a part, whether or not they are compressed.

use std::fs::{File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::OFlags;

use super::compressed::Compressed;
use crate::parse::LONGEST_LINE;

pub(crate) const WITHOUT_WAITING: i32 = OFlags::NONBLOCK.union(OFlags::NOCTTY).bits().cast_signed();
/// Enough of a line to hold its `seq` and its time.
const HEAD: u64 = 64;

pub(crate) struct Content(Form);

enum Form {
    Plain(File),
    Compressed(Compressed),
}

/// Never waits, whatever kind of file it is.
pub(crate) fn open_to_read(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(WITHOUT_WAITING).open(path)
}

pub(crate) fn is_compressed(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().ends_with(b".jsonl.zst")
}

impl Content {
    /// `None` if there is no such file: rotation, compression or retention may just have removed it.
    pub(crate) fn open(path: &Path) -> io::Result<Option<Self>> {
        let file = match open_to_read(path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        if !is_compressed(path) {
            return Ok(Some(Self::plain(file)));
        }
        let named = |cause: io::Error| io::Error::new(cause.kind(), format!("{}: {cause}", path.display()));
        Ok(Some(Self(Form::Compressed(Compressed::open(file).map_err(named)?))))
    }

    pub(crate) fn plain(file: File) -> Self {
        Self(Form::Plain(file))
    }

    /// Before compression.
    pub(crate) fn length(&self) -> io::Result<u64> {
        match &self.0 {
            Form::Plain(file) => Ok(file.metadata()?.len()),
            Form::Compressed(part) => Ok(part.length),
        }
    }

    pub(crate) fn read_at(&self, chunk: &mut [u8], offset: u64) -> io::Result<usize> {
        match &self.0 {
            Form::Plain(file) => file.read_at(chunk, offset),
            Form::Compressed(part) => part.read_at(chunk, offset),
        }
    }

    pub(crate) fn head(&self) -> io::Result<Vec<u8>> {
        self.read(0..HEAD)
    }

    /// Enough of the start to hold the first line.
    pub(crate) fn start(&self) -> io::Result<Vec<u8>> {
        self.read(0..LONGEST_LINE)
    }

    /// Enough of the end to hold a torn line and the record before it.
    pub(crate) fn end(&self) -> io::Result<Vec<u8>> {
        let length = self.length()?;
        self.read(length.saturating_sub(2 * LONGEST_LINE)..length)
    }

    /// As much of `range` as there is.
    fn read(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let mut text = vec![0; usize::try_from(range.end - range.start).map_err(io::Error::other)?];
        let mut filled = 0;
        while let count @ 1.. = self.read_at(text.split_at_mut(filled).1, range.start + filled as u64)? {
            filled += count;
        }
        text.truncate(filled);
        Ok(text)
    }
}
