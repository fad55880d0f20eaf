//! One line to one record, or to the reason why it is none.

use std::io;

use serde::Deserialize;

/// The version of the format that this build writes, and the newest that it reads.
pub(crate) const VERSION: u32 = 1;
/// No record comes near this: the proxy's limits on names and requests keep them far shorter.
pub(crate) const LONGEST_LINE: u64 = 1 << 20;

/// Why one line of a log gave no record.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReadError {
    /// The line is not a record. Later lines may still be.
    #[error("line {line} is not a cellgate record: {}", explained(cause))]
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

/// The parser saw only the one line, so its own line number would mislead.
fn explained(cause: &serde_json::Error) -> String {
    let text = cause.to_string().replace(" at line 1 column ", " at column ");
    if cause.is_data() {
        text
    } else {
        format!("{text}. A log is UTF-8, with a whole JSON object on each line")
    }
}

/// Reads a line as any view of a record, whose `v` is given by `version`.
pub(crate) fn parse<'a, T: Deserialize<'a>>(
    text: &'a [u8],
    line: u64,
    version: impl FnOnce(&T) -> u32,
) -> Result<T, ReadError> {
    #[derive(Deserialize)]
    struct Versioned {
        v: u32,
    }

    // Checking the whole line as UTF-8 is quicker than checking each of its strings.
    let parsed = str::from_utf8(text).map_or_else(|_| serde_json::from_slice(text), serde_json::from_str);
    // A later version may not parse at all, and should still be named as the cause.
    let version = match &parsed {
        Ok(record) => version(record),
        Err(_) => serde_json::from_slice::<Versioned>(text).map_or(VERSION, |record| record.v),
    };
    if version > VERSION {
        return Err(ReadError::TooNew { line, version });
    }
    parsed.map_err(|cause| ReadError::Malformed { line, cause })
}

/// Whether a line that is no record could be what a crash left of one: its start, or unwritten blocks.
pub(crate) fn is_torn(line: &[u8]) -> bool {
    let opening = format!("{{\"v\":{VERSION},\"seq\":");
    let mut written = line.iter().take_while(|&&byte| byte != 0).zip(opening.bytes());
    let zeros_end_it = line.iter().skip_while(|&&byte| byte != 0).all(|&byte| byte == 0);
    !line.is_empty() && zeros_end_it && written.all(|(&found, expected)| found == expected)
}
