//! `log report`: a board's groups, sums and stories as JSON, from which a page with no server makes every view.

use std::collections::{BTreeMap, HashMap};
use std::io;

use cellgate_policy_lang::Sign;
use serde_json::json;

use super::live::lacking;
use super::overview::{INTERVALS, interval_for};
use super::rows::{self, Row, Sum};
use super::story::Story;
use super::{Board, Chain, Scope, ShownGroup};
use crate::Event;
use crate::review::{Records, ReviewError};
use crate::summary::{Finding, Group, OTHERS, Summary};
use crate::text::inert_json;
use crate::verify::Trust;

/// Shared among the cells, for each end of each kind of step.
const STEPS: usize = 2000;
const MAX_STORIES: usize = 2000;
/// Of each class and sign. The rest share one for each reason.
const MAX_GROUPS: usize = 2000;
/// Sums are kept for longer intervals until there are no more than this.
const MAX_ROWS: usize = 30_000;

/// All that the page shows.
pub struct Report {
    board: Board,
    stories: BTreeMap<String, Story>,
    chains: Vec<Chain>,
    notices: Vec<String>,
}

impl Report {
    /// Reads `records` to their end, and verifies each of their logs in full.
    pub fn of(records: &mut Records, trust: &Trust) -> Result<Self, ReviewError> {
        let (mut board, mut stories, all) =
            (Board::default(), BTreeMap::<String, Story>::new(), Scope::default());
        let logs = records.paths().len();
        records.for_each(|seen| {
            board.add(seen);
            // One log may turn out to hold many cells.
            let (room, cell) = ((STEPS / logs.max(stories.len()).max(1)).clamp(2, 150), &*seen.entry.cell);
            if stories.len() < MAX_STORIES && seen.entry.event != Event::Review && !stories.contains_key(cell)
            {
                stories.insert(cell.to_owned(), Story::default());
            }
            stories.get_mut(cell).into_iter().for_each(|story| story.add(seen.log, &seen.entry, &all, room));
            Ok(())
        })?;
        let chains = records.paths().map(|log| Chain::of(log, trust)).collect();
        let notices = [board.notices(), lacking(records.damaged_lines(), &records.take_gaps())].concat();
        Ok(Self { board, stories, chains, notices })
    }

    /// Marks what `earlier` does not have as new.
    pub fn compare_with(&mut self, earlier: &Summary) {
        let is_new = earlier.lacks();
        self.board.groups.all.iter_mut().for_each(|group| group.is_new = Some(is_new(group)));
    }

    /// One line, with no control or invisible character.
    pub fn to_json(&self) -> io::Result<String> {
        let (groups, mut rows) = self.groups_and_rows();
        let finest = interval_for(&rows.iter().collect::<Vec<_>>()) / 10;
        let mut grain = 0;
        for interval in INTERVALS.into_iter().filter(|&interval| interval >= finest) {
            if grain == 0 || rows.len() > MAX_ROWS {
                rows::join(&mut rows, |_| interval);
                grain = interval;
            }
        }
        let row = |Row { cell, group, first, last, sum }: Row| {
            let Sum { records, count, failed, bytes_out, bytes_in, tokens_in, tokens_out } = sum;
            json!([
                cell, group, first, last, records, count, failed, bytes_out, bytes_in, tokens_in, tokens_out
            ])
        };
        let cells = self.board.cells.iter().map(|cell| {
            json!({ "name": cell.name, "labels": cell.labels, "is_open": cell.is_open, "logs": cell.logs })
        });
        let data = json!({
            "version": env!("CARGO_PKG_VERSION"),
            "notices": self.notices,
            "intervals": Vec::from_iter(INTERVALS.into_iter().filter(|&interval| interval >= grain)),
            "signs": Sign::ALL,
            "groups": groups,
            "cells": Vec::from_iter(cells),
            "rows": Vec::from_iter(rows.into_iter().map(row)),
            "stories": Vec::from_iter(self.stories.iter().map(|(cell, story)| (cell, story.shown()))),
            "chains": self.chains,
        });
        Ok(String::from_utf8_lossy(&inert_json(&serde_json::to_vec(&data)?)).into_owned())
    }

    /// Each row's `group` is a place among these groups.
    fn groups_and_rows(&self) -> (Vec<ShownGroup>, Vec<Row>) {
        let findings = self.board.findings();
        let mut largest_first: Vec<_> = findings.all.iter().enumerate().collect();
        largest_first.sort_by_key(|(_, finding)| std::cmp::Reverse(finding.group.count));
        let (mut groups, mut places) = (Vec::new(), HashMap::new());
        let (mut of_kind, mut others) = (HashMap::<_, usize>::new(), HashMap::new());
        for (place, finding @ Finding { group, .. }) in largest_first {
            let count = of_kind.entry((group.class, group.sign)).or_default();
            *count += 1;
            let shown = if *count <= MAX_GROUPS {
                groups.push(ShownGroup::of(finding, findings.reviews.get(&place)));
                groups.len() - 1
            } else {
                *others.entry((group.class, group.sign, group.reason)).or_insert_with(|| {
                    groups.push(ShownGroup::of(&Finding { group: nameless(group), names: 1 }, None));
                    groups.len() - 1
                })
            };
            places.insert(place, shown);
        }
        let row = |row: &Row| Row {
            group: findings.place_of(row).and_then(|it| places.get(&it).copied()),
            ..row.clone()
        };
        (groups, self.board.rows.all.iter().map(row).collect())
    }
}

fn nameless(group: &Group) -> Group {
    let (script, secret, detail) =
        (String::new(), String::new(), "It stands for many smaller groups.".into());
    let (program, host, rule) = (OTHERS.into(), OTHERS.into(), OTHERS.into());
    let mut group = Group { program, script, host, port: None, secret, rule, detail, ..group.clone() };
    (group.attempts.is_inexact, group.attempts.requests) = (true, Vec::new());
    group
}
