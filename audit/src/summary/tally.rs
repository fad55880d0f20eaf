//! The one pass over the records from which a summary is made.

use std::collections::HashMap;
use std::sync::Arc;

use cellgate_policy_lang::Sign;
use serde::Serialize;

use super::group::{Class, Group, Groups, OTHERS};
use super::{Summary, host_traffic, rank, secret_uses};
use crate::review::{Entry, Moment, Records, Seen, Unanswered};
use crate::text::clipped;
use crate::{Decision, Event};

const MAX_CELLS: usize = 50_000;
const LONGEST_CELL: usize = 130;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct Counts {
    pub(crate) allowed: u64,
    pub(crate) denied: u64,
    pub(crate) failed: u64,
    pub(crate) records: u64,
    pub(crate) first: Option<Moment>,
    pub(crate) last: Option<Moment>,
}

#[derive(Default)]
pub(super) struct Tally {
    counts: Counts,
    cells: Vec<(Arc<str>, Counts)>,
    cell_index: HashMap<Arc<str>, usize>,
    groups: Groups,
    /// The index of each allowed decision's group.
    open: Unanswered<usize>,
}

impl Tally {
    pub(super) fn add(&mut self, Seen { log, entry, .. }: &Seen<'_>) {
        if entry.event == Event::Review {
            return;
        }
        self.counts.add(entry);
        let route = self.conclude(*log, entry);
        let index = self.index_of(&clipped(&entry.cell, LONGEST_CELL));
        let Some((cell, counts)) = self.cells.get_mut(index) else { return };
        counts.add(entry);
        if let Some(group) =
            self.groups.count(*log, entry, cell, route).filter(|_| entry.is_allowed_traffic())
        {
            self.open.insert(*log, entry.seq, group);
        }
    }

    fn index_of(&mut self, cell: &str) -> usize {
        match self.cell_index.get(cell) {
            Some(&index) => index,
            None if self.cells.len() >= MAX_CELLS && cell != OTHERS => self.index_of(OTHERS),
            None => {
                let name = Arc::<str>::from(cell);
                self.cell_index.insert(Arc::clone(&name), self.cells.len());
                self.cells.push((name, Counts::default()));
                self.cells.len() - 1
            }
        }
    }

    /// Credits an outcome, or a later failure, to the group of the decision that it answers, and gives that.
    fn conclude(&mut self, log: usize, entry: &Entry<'_>) -> Option<usize> {
        let index = match entry.outcome_of() {
            Some(seq) => self.open.take(log, seq),
            None => entry.answers.and_then(|seq| self.open.get(log, seq).copied()),
        };
        let traffic = self.groups.all.get_mut(index?)?.traffic.as_mut()?;
        traffic.bytes_out = traffic.bytes_out.saturating_add(entry.bytes_out.unwrap_or(0));
        traffic.bytes_in = traffic.bytes_in.saturating_add(entry.bytes_in.unwrap_or(0));
        traffic.failed += u64::from(entry.reason.is_some());
        index
    }

    pub(super) fn finish(self, records: &mut Records) -> Summary {
        let mut groups: Vec<_> = self.groups.settled().collect();
        let (mut routes, mut failures) = (Vec::new(), Vec::new());
        routes.extend(groups.extract_if(.., |group| group.class == Class::Allowed));
        failures.extend(groups.extract_if(.., |group| group.class == Class::Failed));
        let is_echo = |group: &mut Group| group.sign == Some(Sign::ScrubbedEcho);
        let mut echoes: Vec<_> = groups.extract_if(.., is_echo).collect();
        let is_no_denial = |group: &mut Group| group.reason.is_none() && group.sign.is_some();
        let mut signs: Vec<_> = groups.extract_if(.., is_no_denial).collect();
        let is_program = |group: &mut Group| group.reason.is_none() && group.host.is_empty();
        let mut refused_programs: Vec<_> = groups.extract_if(.., is_program).collect();
        for list in [&mut groups, &mut echoes, &mut signs, &mut refused_programs, &mut failures, &mut routes]
        {
            list.sort_by_key(rank);
        }
        Summary {
            counts: self.counts,
            damaged_lines: records.damaged_lines(),
            missing: records.take_gaps(),
            merged: self.groups.has_merged,
            cells: self.cells.into_iter().collect(),
            secrets: secret_uses(&routes),
            hosts: host_traffic(&routes),
            groups,
            echoes,
            refused_programs,
            failures,
            routes,
            signs,
            is_compared: false,
        }
    }
}

impl Counts {
    fn add(&mut self, entry: &Entry<'_>) {
        self.records += 1;
        self.first = Some(self.first.map_or(entry.time, |first| first.min(entry.time)));
        self.last = self.last.max(Some(entry.time));
        match entry.decision {
            Some(Decision::Allow) => self.allowed += 1,
            Some(Decision::Deny) => self.denied += 1,
            Some(Decision::Error) => self.failed += 1,
            None => {}
        }
    }
}
