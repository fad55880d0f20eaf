//! Where an earlier run left a log's chain.

use super::error::Problem;
use crate::chain::{Chained, Link};
use crate::parse::{self, ReadError};
use crate::parts::{self, Content};

pub(super) struct LastLine {
    pub(super) seq: u64,
    pub(super) link: Link,
    pub(super) lacks_newline: bool,
    /// Of all `exec` and `file` records so far.
    pub(super) trajectory_bytes: u64,
}

impl LastLine {
    /// A line torn by a crash stays, and is chained like any other.
    pub(super) fn of(content: &Content) -> Result<Self, Problem> {
        let end = content.end()?;
        let mut last = Self { seq: 0, link: Link::FIRST, lacks_newline: false, trajectory_bytes: 0 };
        if end.is_empty() {
            return Ok(last);
        }
        last.lacks_newline = !end.ends_with(b"\n");
        let text = end.strip_suffix(b"\n").unwrap_or(&end);
        last.trajectory_bytes = trajectory_bytes(text);
        let mut lines = text.rsplit(|&byte| byte == b'\n').peekable();
        last.link = Link::after(lines.peek().unwrap_or(&text));
        for line in lines {
            match Chained::parse(line, 0) {
                Ok(record) => return Ok(Self { seq: record.seq, ..last }),
                Err(ReadError::TooNew { version, .. }) => return Err(Problem::TooNew(version)),
                Err(_) if parse::is_torn(line) => {}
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

/// The last count that a checkpoint states, and what has been written since.
fn trajectory_bytes(end: &[u8]) -> u64 {
    let mut since = 0_u64;
    for line in end.rsplit(|&byte| byte == b'\n') {
        let Ok(record) = Chained::parse(line, 0) else { continue };
        if matches!(&*record.event, "exec" | "file") {
            since += line.len() as u64 + 1;
        }
        if record.trajectory_bytes.is_some() || matches!(&*record.event, "start" | "stop") {
            return since.saturating_add(record.trajectory_bytes.unwrap_or(0));
        }
    }
    since
}
