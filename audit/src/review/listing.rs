//! `log show`: a line for each thing that happened.

use std::collections::VecDeque;
use std::io::{self, Write};

use anstyle::{AnsiColor, Style};

use super::{Records, ReviewError, Seen, Step, Tone, Unanswered};
use crate::text::{Columns, clipped, inert_json};

/// Rows wait this many turns, so that columns fit them and an outcome can join its decision's row.
const LOOKAHEAD: usize = 512;
const LONGEST_REMINDER: usize = 200;

/// Writes records as aligned text. It keeps its columns from one call to the next, for following.
#[derive(Default)]
pub struct Listing {
    is_coloured: bool,
    columns: Columns,
    waiting: VecDeque<Row>,
    written: usize,
    /// Each decision's row number, and who did what, in case that row is gone by the time of its outcome.
    decisions: Unanswered<(usize, String, String)>,
}

struct Row {
    time: String,
    cell: String,
    step: Step,
}

impl Listing {
    /// With `is_coloured`, lines carry a terminal's colour codes.
    pub fn new(is_coloured: bool) -> Self {
        Self { is_coloured, ..Self::default() }
    }

    /// Writes each record as it is stored, one a line.
    pub fn write_json(records: &mut Records, out: &mut impl Write) -> Result<(), ReviewError> {
        records.for_each(|seen| out.write_all(&inert_json(seen.line)).and_then(|()| out.write_all(b"\n")))
    }

    /// Writes all that `records` holds at present.
    pub fn write(&mut self, records: &mut Records, out: &mut impl Write) -> Result<(), ReviewError> {
        let names_cells = records.paths().len() > 1;
        let read = records.for_each(|seen| {
            self.add(seen, names_cells);
            self.write_beyond(LOOKAHEAD, out)
        });
        self.write_beyond(0, out)?;
        read
    }

    fn add(&mut self, Seen { log, entry, .. }: &Seen<'_>, names_cells: bool) {
        let mut step = Step::of(entry);
        if let Some((number, who, what)) = entry.outcome_of().and_then(|seq| self.decisions.take(*log, seq)) {
            if let Some(row) = number.checked_sub(self.written).and_then(|index| self.waiting.get_mut(index))
            {
                return row.step.conclude(step);
            }
            (step.who, step.what) = (who, what);
        }
        if entry.is_allowed_traffic() {
            let [who, what] =
                [&step.who, &step.what].map(|text| clipped(text, LONGEST_REMINDER).into_owned());
            self.decisions.insert(*log, entry.seq, (self.written + self.waiting.len(), who, what));
        }
        // A paired machine's one log holds all its cells, each as `MACHINE/CELL`.
        let cell = if names_cells || entry.cell.contains('/') { &entry.cell } else { "" }.to_owned();
        let row = Row { time: entry.time.spaced(3), cell, step };
        self.columns.fit(&row.texts());
        self.waiting.push_back(row);
    }

    fn write_beyond(&mut self, kept: usize, out: &mut impl Write) -> io::Result<()> {
        for row in self.waiting.drain(..self.waiting.len().saturating_sub(kept)) {
            let style = if self.is_coloured { style(row.step.tone) } else { Style::new() };
            self.written += 1;
            writeln!(out, "{style}{}{style:#}", self.columns.line(&row.texts()))?;
        }
        Ok(())
    }
}

impl Row {
    fn texts(&self) -> [String; 6] {
        let Step { verb, who, what, note, .. } = &self.step;
        [&self.time, &self.cell, verb, who, what, note].map(String::clone)
    }
}

fn style(tone: Tone) -> Style {
    match tone {
        Tone::Life => AnsiColor::Cyan.on_default(),
        Tone::Activity => Style::new().dimmed(),
        Tone::Allowed => Style::new(),
        Tone::Failed => AnsiColor::Magenta.on_default(),
        Tone::Denied => AnsiColor::Yellow.on_default(),
        Tone::Attack => AnsiColor::Red.on_default().bold(),
    }
}
