//! Which parts may go. Nothing here removes one: a checkpoint has to say so first.

use std::io;
use std::time::Duration;

use super::room::{Room, Usage};
use crate::chain::Chained;
use crate::parts::{Content, Parts};

#[derive(Clone, Copy)]
pub(super) struct Retention {
    pub(super) keep_parts: Option<u32>,
    pub(super) keep_days: Option<u32>,
}

/// Where the part of a log that is kept begins.
#[derive(Clone, Copy)]
pub(super) struct Beginning {
    pub(super) part: u64,
    pub(super) seq: u64,
    /// The `trajectory_bytes` of its first record.
    pub(super) trajectory_bytes: u64,
}

impl Beginning {
    pub(super) const OF_ALL: Self = Self { part: 1, seq: 1, trajectory_bytes: 0 };

    /// `None` if its first line is not a record.
    pub(super) fn of(part: u64, content: &Content) -> io::Result<Option<Self>> {
        let start = content.start()?;
        let first = start.split(|&byte| byte == b'\n').next().and_then(|line| Chained::parse(line, 0).ok());
        Ok(first.map(|first| Self {
            part,
            seq: first.seq,
            trajectory_bytes: first.trajectory_bytes.unwrap_or(0),
        }))
    }
}

impl Retention {
    /// A later beginning than `kept`, and what that frees. The newest part always stays: it numbers the next.
    pub(super) fn advance(
        self,
        parts: &Parts,
        kept: Beginning,
        room: Room,
    ) -> io::Result<Option<(Beginning, Usage)>> {
        let mut numbers = parts.numbers()?;
        numbers.retain(|&number| number >= kept.part);
        let mut surplus = self.keep_parts.map_or(0, |keep| numbers.len().saturating_sub(keep as usize));
        let (mut found, mut total, mut left) = (None, 0, room);
        for &[oldest, next] in numbers.array_windows() {
            if surplus == 0 && !(left.is_short() && self.has_had_its_term(parts, oldest)?) {
                break;
            }
            surplus = surplus.saturating_sub(1);
            total += length(parts, oldest);
            let Some(content) = parts.open(next)? else { continue };
            let Some(beginning) = Beginning::of(next, &content)? else { continue };
            let freed =
                Usage { total, trajectory: beginning.trajectory_bytes.saturating_sub(kept.trajectory_bytes) };
            (found, left) = (Some((beginning, freed)), room);
            left.release(freed);
        }
        Ok(found)
    }

    fn has_had_its_term(self, parts: &Parts, number: u64) -> io::Result<bool> {
        let Some(days) = self.keep_days else { return Ok(false) };
        let age = parts.path(number).metadata()?.modified()?.elapsed().unwrap_or_default();
        Ok(age > Duration::from_hours(24) * days)
    }
}

/// A part that is damaged takes no room, and does not keep a cell from starting. Readers report it.
pub(super) fn length(parts: &Parts, number: u64) -> u64 {
    parts.open(number).ok().flatten().and_then(|content| content.length().ok()).unwrap_or(0)
}
