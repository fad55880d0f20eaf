//! Reading a log back, a record at a time.

use std::io;
use std::path::Path;

use crate::lines::{Lines, Position};
use crate::parse::{ReadError, parse};
use crate::parts::Parts;
use crate::record::Record;

/// The records of a log and its rotated parts, in order. A damaged line gives an error, and hides no other.
pub fn read(path: &Path) -> io::Result<impl Iterator<Item = Result<Record<'static>, ReadError>> + use<>> {
    let mut open = Some(Lines::open(path, false)?);
    Ok(std::iter::from_fn(move || {
        loop {
            let lines = open.as_mut()?;
            match lines.advance() {
                Ok(true) if lines.trimmed().is_empty() => {}
                Ok(true) => {
                    return Some(parse(lines.trimmed(), lines.number(), |record: &Record<'_>| record.v));
                }
                Ok(false) => return None,
                Err(fatal) => {
                    open = None;
                    return Some(Err(fatal));
                }
            }
        }
    }))
}

/// The highest `run_seq` that the log has of a paired machine's `run`, or 0. It reads from the newest part back.
pub fn last_reported(log: &Path, run: &str) -> Result<u64, ReadError> {
    let numbers = Parts::of(log).numbers()?;
    let live = numbers.last().map_or(1, |newest| newest + 1);
    let mut last = 0;
    for part in numbers.into_iter().chain([live]).rev() {
        let mut lines = Lines::resume(log, Position { part, offset: 0 });
        while lines.advance()? && (part == live || lines.position().part == part) {
            if memchr::memmem::find(lines.line(), run.as_bytes()).is_some()
                && let Ok(record) = serde_json::from_slice::<Record<'_>>(lines.line())
                && record.run.as_deref() == Some(run)
            {
                last = last.max(record.run_seq.unwrap_or_default());
            }
        }
        if last > 0 {
            break;
        }
    }
    Ok(last)
}
