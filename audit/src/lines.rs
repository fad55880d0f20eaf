//! A log's lines, through its rotated parts and on into the live file, even while it is written and rotated.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::parse::{LONGEST_LINE, ReadError};
use crate::parts::{Content, Parts};

/// Reads start small and grow, so that thousands of logs can wait their turn in a merge.
const CHUNK: Range<usize> = 1 << 12..1 << 16;

/// A place between two lines of a log, which rotation does not move.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct Position {
    /// The number that the file has as a part, or will have.
    pub(crate) part: u64,
    pub(crate) offset: u64,
}

impl Position {
    /// Before a log's first line.
    pub const START: Self = Self { part: 1, offset: 0 };
}

/// Holds no descriptor between reads, unless the log is a pipe.
pub(crate) struct Lines {
    parts: Parts,
    pipe: Option<File>,
    /// Of the byte after `buffer`.
    read: Position,
    is_in_part: bool,
    buffer: Vec<u8>,
    chunk: usize,
    current: Range<usize>,
    unread: usize,
    number: u64,
    /// A last line without its newline may yet get the rest.
    follows: bool,
}

impl Lines {
    pub(crate) fn open(log: &Path, follows: bool) -> io::Result<Self> {
        let mut lines = Self::resume(log, Position::START);
        lines.follows = follows;
        match fs::metadata(log) {
            Ok(file) if file.is_dir() => return Err(ErrorKind::IsADirectory.into()),
            Ok(file) if !file.is_file() => lines.pipe = Some(File::open(log)?),
            // Rotation renames the file before it makes the next.
            Err(cause) if lines.parts.listed()?.is_empty() => return Err(cause),
            _ => {}
        }
        Ok(lines)
    }

    /// Follows the log from `position`.
    pub(crate) fn resume(log: &Path, position: Position) -> Self {
        Self {
            parts: Parts::of(log),
            pipe: None,
            read: position,
            is_in_part: false,
            buffer: Vec::new(),
            chunk: CHUNK.start,
            current: 0..0,
            unread: 0,
            number: 0,
            follows: true,
        }
    }

    /// Moves to the next line. False if there is none, for now.
    pub(crate) fn advance(&mut self) -> Result<bool, ReadError> {
        loop {
            let rest = self.buffer.split_at(self.unread).1;
            if let Some(length) = memchr::memchr(b'\n', rest) {
                return Ok(self.take(length, 1));
            }
            let length = rest.len();
            if length as u64 >= LONGEST_LINE {
                return Err(ReadError::TooLong { line: self.number + 1 });
            }
            self.buffer.drain(..self.unread);
            (self.unread, self.current) = (0, 0..0);
            if self.fill()? {
                continue;
            }
            if length > 0 && (self.is_in_part || !self.follows) {
                return Ok(self.take(length, 0));
            }
            if !self.is_in_part {
                self.buffer.shrink_to_fit();
                self.chunk = CHUNK.start;
                return Ok(false);
            }
            self.enter(self.read.part + 1);
        }
    }

    /// Without its newline.
    pub(crate) fn line(&self) -> &[u8] {
        self.buffer.get(self.current.clone()).unwrap_or_default()
    }

    /// Without what an editor or a copy through Windows may have put around it.
    pub(crate) fn trimmed(&self) -> &[u8] {
        let line = self.line();
        line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii()
    }

    /// The line's number in its own file, from 1.
    pub(crate) fn number(&self) -> u64 {
        self.number
    }

    /// The part that the line is in, unless it is in the live file.
    pub(crate) fn part(&self) -> Option<u64> {
        self.is_in_part.then_some(self.read.part)
    }

    pub(crate) fn path_of(&self, part: u64) -> PathBuf {
        self.parts.path(part)
    }

    /// Just after the line.
    pub(crate) fn position(&self) -> Position {
        Position { offset: self.read.offset - (self.buffer.len() - self.unread) as u64, ..self.read }
    }

    fn take(&mut self, length: usize, ending: usize) -> bool {
        self.current = self.unread..self.unread + length;
        self.unread += length + ending;
        self.number += 1;
        true
    }

    fn enter(&mut self, part: u64) {
        self.buffer.clear();
        (self.read, self.number, self.is_in_part) = (Position { part, offset: 0 }, 0, false);
    }

    /// Appends to the buffer. False at the end of the present file.
    fn fill(&mut self) -> io::Result<bool> {
        let mut chunk = vec![0; self.chunk];
        self.chunk = CHUNK.end.min(self.chunk * 2);
        let length = match &mut self.pipe {
            Some(pipe) => pipe.read(&mut chunk)?,
            None => self.read_file(&mut chunk)?,
        };
        self.buffer.extend_from_slice(chunk.split_at(length).0);
        self.read.offset += length as u64;
        Ok(length > 0)
    }

    fn read_file(&mut self, chunk: &mut [u8]) -> io::Result<usize> {
        if self.is_in_part {
            return read_at(self.parts.open(self.read.part)?, chunk, self.read.offset);
        }
        // A part appears before the live file is emptied. So if none has appeared after this read, it was sound.
        let live = read_at(Content::open(&self.parts.live)?, chunk, self.read.offset)?;
        let numbers = self.parts.numbers()?;
        let part = numbers.iter().copied().find(|&number| number >= self.read.part);
        let Some(part) = part else {
            let is_leftover = match numbers.last() {
                Some(&last) if self.read.offset == 0 => self.parts.begins_like(last, chunk)?,
                _ => false,
            };
            return Ok(if is_leftover { 0 } else { live });
        };
        if part > self.read.part {
            self.enter(part);
        }
        self.is_in_part = true;
        read_at(self.parts.open(part)?, chunk, self.read.offset)
    }
}

/// A file that rotation or retention has just removed reads as empty.
fn read_at(content: Option<Content>, chunk: &mut [u8], offset: u64) -> io::Result<usize> {
    content.map_or(Ok(0), |content| content.read_at(chunk, offset))
}
