//! Reading a log back, a record at a time.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use serde::Deserialize;

use crate::record::{Record, VERSION};

/// No record comes near this: the proxy's limits on names and requests keep them far shorter.
pub(crate) const LONGEST_LINE: u64 = 1 << 20;

/// Why one line of a log gave no record.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReadError {
    /// The line is not a record. Later lines may still be.
    #[error("line {line} is not a cellgate record: {cause}")]
    Malformed {
        /// Counted from 1.
        line: u64,
        /// What is wrong with it.
        cause: serde_json::Error,
    },
    /// A later release wrote the line.
    #[error("line {line} has format version {version}, and this cellgate reads up to {VERSION}: upgrade it")]
    TooNew {
        /// Counted from 1.
        line: u64,
        /// The line's `v`.
        version: u32,
    },
    /// The line is longer than any record. Nothing follows this error.
    #[error("line {line} is longer than {LONGEST_LINE} bytes, so this is not a cellgate log")]
    TooLong {
        /// Counted from 1.
        line: u64,
    },
    /// The file could not be read. Nothing follows this error.
    #[error("{0}")]
    Io(#[from] io::Error),
}

/// The records of a log, in order. A damaged line gives an error and does not hide the lines after it.
pub fn read(path: &Path) -> io::Result<impl Iterator<Item = Result<Record<'static>, ReadError>> + use<>> {
    let file = Some(BufReader::with_capacity(1 << 16, File::open(path)?));
    Ok(Records { file, text: Vec::new(), line: 0 })
}

struct Records {
    file: Option<BufReader<File>>,
    text: Vec<u8>,
    line: u64,
}

impl Iterator for Records {
    type Item = Result<Record<'static>, ReadError>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            self.text.clear();
            self.line += 1;
            let fatal = match self.file.as_mut()?.take(LONGEST_LINE).read_until(b'\n', &mut self.text) {
                Ok(0) => return None,
                Ok(length) if length as u64 == LONGEST_LINE => ReadError::TooLong { line: self.line },
                Err(cause) => cause.into(),
                Ok(_) => match self.text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.text) {
                    blank if blank.trim_ascii().is_empty() => continue,
                    text => return Some(parse(text, self.line)),
                },
            };
            self.file = None;
            return Some(Err(fatal));
        }
    }
}

pub(crate) fn parse(text: &[u8], line: u64) -> Result<Record<'static>, ReadError> {
    #[derive(Deserialize)]
    struct Versioned {
        v: u32,
    }

    let parsed = serde_json::from_slice::<Record<'static>>(text);
    // A later version may not parse at all, and should still be named as the cause.
    let version = match &parsed {
        Ok(record) => record.v,
        Err(_) => serde_json::from_slice::<Versioned>(text).map_or(VERSION, |record| record.v),
    };
    if version > VERSION {
        return Err(ReadError::TooNew { line, version });
    }
    parsed.map_err(|cause| ReadError::Malformed { line, cause })
}
