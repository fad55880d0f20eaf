//! What one cell did, in order, cut down to a length that a page can hold.

use std::collections::VecDeque;

use serde::Serialize;

use crate::review::{Entry, Moment, Step, Tone};
use crate::text::clipped;

const LONGEST_TEXT: usize = 200;

/// Keeps the first and last steps of each kind, so that no flood of one kind pushes out another.
#[derive(Default)]
pub(super) struct Trajectory {
    /// Signs of attack, other refusals, the cell's life and approvals, traffic, programs and files.
    lanes: [Lane; 5],
    steps: u64,
}

#[derive(Default)]
struct Lane {
    first: Vec<Run>,
    last: VecDeque<Run>,
}

/// A step, and how many times in a row it was taken.
#[derive(Serialize)]
pub(super) struct Run {
    /// How many steps came before it. The page counts what was left out from these.
    after: u64,
    times: u64,
    seq: u64,
    time: Moment,
    #[serde(flatten)]
    step: Step,
}

impl Trajectory {
    /// `room` is for each end of each lane.
    pub(super) fn add(&mut self, entry: &Entry<'_>, tone: Tone, room: usize) {
        if entry.outcome_of().is_some() && tone != Tone::Attack {
            return;
        }
        let [attacks, refusals, life, traffic, activity] = &mut self.lanes;
        let lane = match tone {
            Tone::Attack => attacks,
            Tone::Denied | Tone::Failed => refusals,
            Tone::Life => life,
            Tone::Allowed => traffic,
            Tone::Activity => activity,
        };
        let mut step = Step::of(entry);
        for text in [&mut step.verb, &mut step.who, &mut step.what, &mut step.note] {
            if text.len() > LONGEST_TEXT {
                *text = clipped(text, LONGEST_TEXT).into_owned();
            }
        }
        let run = Run { after: self.steps, times: 1, seq: entry.seq, time: entry.time, step };
        self.steps += 1;
        match lane.last.back_mut().or(lane.first.last_mut()) {
            Some(latest) if latest.after + latest.times == run.after && latest.step == run.step => {
                latest.times += 1
            }
            _ => lane.push(run, room),
        }
    }

    pub(super) fn into_runs(self) -> Vec<Run> {
        let mut runs: Vec<_> =
            self.lanes.into_iter().flat_map(|lane| lane.first.into_iter().chain(lane.last)).collect();
        runs.sort_by_key(|run| run.after);
        runs
    }
}

impl Lane {
    fn push(&mut self, run: Run, room: usize) {
        if self.last.is_empty() && self.first.len() < room {
            return self.first.push(run);
        }
        if self.last.len() >= room {
            self.last.pop_front();
        }
        self.last.push_back(run);
    }
}
