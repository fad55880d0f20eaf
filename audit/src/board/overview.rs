//! Every number of the page, under one scope. `console/page/recount.js` does the same sums for a report.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use cellgate_policy_lang::{Addition, Reason, Sign};
use serde::Serialize;

use super::remedy::{self, Remedy};
use super::rows::{Row, Sum};
use super::triage::{Standing, id_of};
use super::{Board, Labels, Scope};
use crate::record::log_name;
use crate::review::Moment;
use crate::summary::{Class, Finding, Group};
use crate::text::endpoint;

/// Of each class and sign, and again of those that have been reviewed.
const MAX_GROUPS: usize = 200;
const MAX_CELLS: usize = 1000;
const MAX_CELLS_OF_GROUP: usize = 50;
const MAX_BARS: i64 = 120;
/// How long a bar of the timeline may be, in milliseconds. Each is a whole number of the one before.
pub(super) const INTERVALS: [i64; 17] = [
    100,
    500,
    1000,
    5000,
    15_000,
    30_000,
    60_000,
    300_000,
    900_000,
    1_800_000,
    3_600_000,
    10_800_000,
    21_600_000,
    43_200_000,
    86_400_000,
    604_800_000,
    31_449_600_000,
];

/// What `GET /v1/overview` gives.
#[derive(Serialize)]
pub struct Overview {
    /// It changes with every record.
    pub(super) version: String,
    /// What the numbers lack.
    pub(super) notices: Vec<String>,
    totals: Totals,
    timeline: Timeline,
    /// The gravest first.
    groups: Vec<ShownGroup>,
    groups_left_out: usize,
    cells: Vec<ShownCell>,
    cells_left_out: usize,
}

#[derive(Clone, Default, Serialize)]
struct Totals {
    records: u64,
    allowed: u64,
    denied: u64,
    failed: u64,
    /// Groups that are signs of attack, and await a review.
    signs: u64,
    bytes_out: u64,
    bytes_in: u64,
    tokens_in: u64,
    tokens_out: u64,
    first: Option<Moment>,
    last: Option<Moment>,
}

#[derive(Serialize)]
struct Timeline {
    milliseconds: i64,
    /// Allowed, denied or failed, and signs of attack, by the interval's number since 1970.
    intervals: BTreeMap<i64, [u64; 3]>,
}

#[derive(Serialize)]
struct ShownCell {
    name: Arc<str>,
    labels: Labels,
    is_open: bool,
    #[serde(flatten)]
    totals: Totals,
}

/// Decisions that share a program, a host, a port and a reason.
#[derive(Serialize)]
pub struct ShownGroup {
    id: String,
    class: Class,
    sign: Option<Sign>,
    program: String,
    script: String,
    host: String,
    port: Option<u16>,
    reason: Option<Reason>,
    secret: String,
    rule: String,
    detail: String,
    why: String,
    meaning: Option<&'static str>,
    requests: Vec<String>,
    remedy: Option<Remedy>,
    review: Option<Standing>,
    new: Option<bool>,
    #[serde(flatten)]
    sum: Sum,
    first: Moment,
    last: Moment,
    cells: Vec<Arc<str>>,
    #[serde(skip)]
    more_cells: Vec<Arc<str>>,
    cell_count: usize,
    #[serde(skip)]
    rules: Result<Vec<Addition>, &'static str>,
}

/// The board's groups as people are shown them.
pub(super) struct Findings {
    pub(super) all: Vec<Finding>,
    /// For each of the board's groups, its place in `all`.
    places: Vec<usize>,
    /// By the same place.
    pub(super) reviews: HashMap<usize, Standing>,
}

/// What the rows within a scope add up to, for one finding.
#[derive(Clone, Default)]
struct Part {
    sum: Sum,
    times: Option<(i64, i64)>,
    cells: Vec<usize>,
}

impl Board {
    pub(super) fn findings(&self) -> Findings {
        let (all, places) = Finding::of(self.groups.settled());
        let mut findings = Findings { all, places, reviews: HashMap::new() };
        findings.reviews = self.standings(&findings);
        findings
    }

    pub(super) fn overview(&self, scope: &Scope) -> Overview {
        let findings = self.findings();
        let rows = self.rows_in(scope, &findings);
        let (mut totals, mut of_cells) = (Totals::default(), vec![Totals::default(); self.cells.len()]);
        let mut timeline = Timeline { milliseconds: interval_for(&rows), intervals: BTreeMap::new() };
        for row in &rows {
            let group = findings.place_of(row).and_then(|place| findings.group(place));
            totals.add(row, group);
            of_cells.get_mut(row.cell).into_iter().for_each(|totals| totals.add(row, group));
            timeline.add(row, group);
        }

        let parts = parts(&rows, &findings);
        let mut ranked: Vec<_> =
            (0..).zip(findings.all.iter().zip(&parts)).filter(|it| it.1.1.times.is_some()).collect();
        ranked.sort_by_key(|(_, (Finding { group, .. }, part))| {
            (group.class, group.sign, group.secret.is_empty(), Reverse(part.sum.count), part.times)
        });
        let (mut groups, mut of_kind, mut signs) = (Vec::new(), HashMap::new(), HashMap::<_, u64>::new());
        for &(place, (finding, part)) in &ranked {
            let (review, Group { class, sign, .. }) = (findings.reviews.get(&place), &finding.group);
            let is_settled = review.is_some_and(Standing::holds);
            if *class == Class::Attack && !is_settled {
                totals.signs += 1;
                self.names(&part.cells).into_iter().for_each(|name| *signs.entry(name).or_default() += 1);
            }
            let shown: &mut usize = of_kind.entry((class, sign, is_settled)).or_default();
            *shown += 1;
            groups.extend((*shown <= MAX_GROUPS).then(|| self.shown(finding, part, review)));
        }

        let mut cells = self.shown_cells(&of_cells, &signs);
        let cells_left_out = cells.len().saturating_sub(MAX_CELLS);
        cells.truncate(MAX_CELLS);
        let (version, notices, groups_left_out) =
            (String::new(), self.notices(), ranked.len() - groups.len());
        Overview { version, notices, totals, timeline, groups, groups_left_out, cells, cells_left_out }
    }

    /// Under no filter.
    pub(super) fn group(&self, id: &str) -> Option<ShownGroup> {
        let findings = self.findings();
        let (place, finding) = (0..).zip(&findings.all).find(|(_, finding)| id_of(&finding.group) == id)?;
        let rows: Vec<_> = self.rows.all.iter().filter(|row| findings.place_of(row) == Some(place)).collect();
        Some(self.shown(finding, parts(&rows, &findings).get(place)?, findings.reviews.get(&place)))
    }

    pub(super) fn notices(&self) -> Vec<String> {
        let merged = "There were too many names to keep. Counts are exact, and the rest are under (others).";
        let forgotten = |time| {
            format!(
                "There is too much to hold. Some of what happened up to {} UTC is not counted.",
                Moment::at(time).spaced(0)
            )
        };
        self.groups
            .has_merged
            .then(|| merged.to_owned())
            .into_iter()
            .chain(self.rows.forgotten.map(forgotten))
            .collect()
    }

    fn rows_in(&self, scope: &Scope, findings: &Findings) -> Vec<&Row> {
        let cells: Vec<_> = self.cells.iter().map(|cell| scope.has_cell(&cell.name, &cell.labels)).collect();
        let has = |(own, &place): (&Group, &usize)| {
            let shown = findings.group(place).unwrap_or(own);
            scope.has([&own.program, &own.script], [&own.host, &shown.host], own.reason, shown.sign)
        };
        let groups: Vec<_> = self.groups.all.iter().zip(&findings.places).map(has).collect();
        let has_the_rest = scope.has([""; 2], [""; 2], None, None);
        let is_in = |row: &&Row| {
            scope.has_time(row.first)
                && cells.get(row.cell) == Some(&true)
                && row.group.map_or(has_the_rest, |group| groups.get(group) == Some(&true))
        };
        self.rows.all.iter().filter(is_in).collect()
    }

    fn names(&self, cells: &[usize]) -> Vec<Arc<str>> {
        let mut names: Vec<_> =
            cells.iter().filter_map(|&it| Some(Arc::clone(&self.cells.get(it)?.name))).collect();
        names.sort();
        names.dedup();
        names
    }

    fn shown(&self, finding: &Finding, part: &Part, review: Option<&Standing>) -> ShownGroup {
        let (mut cells, (first, last)) = (self.names(&part.cells), part.times.unwrap_or_default());
        let cell_count = cells.len();
        let more_cells = cells.split_off(cell_count.min(MAX_CELLS_OF_GROUP));
        let (first, last) = (Moment::at(first), Moment::at(last));
        ShownGroup {
            sum: part.sum,
            first,
            last,
            cells,
            more_cells,
            cell_count,
            ..ShownGroup::of(finding, review)
        }
    }

    /// Those with signs first, then those with denials, then the latest.
    fn shown_cells(&self, totals: &[Totals], signs: &HashMap<Arc<str>, u64>) -> Vec<ShownCell> {
        let mut by_name = HashMap::<_, ShownCell>::new();
        for (cell, totals) in self.cells.iter().zip(totals).filter(|(_, totals)| totals.first.is_some()) {
            let mut totals = Totals { signs: signs.get(&cell.name).copied().unwrap_or(0), ..totals.clone() };
            by_name.get(&cell.name).into_iter().for_each(|earlier| totals.absorb(&earlier.totals));
            let (name, labels) = (Arc::clone(&cell.name), Arc::clone(&cell.labels));
            by_name.insert(&cell.name, ShownCell { name, labels, is_open: cell.is_open, totals });
        }
        let mut cells: Vec<_> = by_name.into_values().collect();
        cells.sort_by_cached_key(|ShownCell { name, totals, .. }| {
            (Reverse((totals.signs, totals.denied, totals.last)), Arc::clone(name))
        });
        cells
    }
}

impl Findings {
    pub(super) fn place_of(&self, row: &Row) -> Option<usize> {
        self.places.get(row.group?).copied()
    }

    pub(super) fn group(&self, place: usize) -> Option<&Group> {
        self.all.get(place).map(|finding| &finding.group)
    }
}

fn parts(rows: &[&Row], findings: &Findings) -> Vec<Part> {
    let (mut parts, mut known) = (vec![Part::default(); findings.all.len()], HashSet::new());
    for row in rows {
        let Some((place, part)) = findings.place_of(row).and_then(|it| Some((it, parts.get_mut(it)?))) else {
            continue;
        };
        let (first, last) = part.times.unwrap_or((row.first, row.last));
        part.times = Some((first.min(row.first), last.max(row.last)));
        part.sum += &row.sum;
        // A cell's rows mostly come together.
        if part.cells.last() != Some(&row.cell) && known.insert((place, row.cell)) {
            part.cells.push(row.cell);
        }
    }
    parts
}

/// The shortest for which the bars of `rows` fit.
pub(super) fn interval_for(rows: &[&Row]) -> i64 {
    let times = || rows.iter().filter(|row| row.sum.count > 0).map(|row| row.first);
    let span = times().max().unwrap_or(0) - times().min().unwrap_or(0);
    INTERVALS.into_iter().find(|interval| span / interval < MAX_BARS).unwrap_or(span)
}

impl ShownGroup {
    /// With no cells, and no sums.
    pub(super) fn of(finding: &Finding, review: Option<&Standing>) -> Self {
        let (group, rules) = (finding.group.clone(), remedy::rules_for(&finding.group));
        let is_denial = group.reason.is_some() && group.class != Class::Failed;
        Self {
            id: id_of(&group),
            why: finding.why(),
            meaning: group.sign.map(Sign::meaning),
            requests: group
                .attempts
                .requests
                .iter()
                .map(|(method, path, _)| format!("{method} {path}"))
                .collect(),
            remedy: is_denial.then(|| Remedy::of(&rules)),
            review: review.cloned(),
            class: group.class,
            sign: group.sign,
            program: group.program,
            script: group.script,
            host: group.host,
            port: group.port,
            reason: group.reason,
            secret: group.secret,
            rule: group.rule,
            detail: group.detail,
            new: group.is_new,
            sum: Sum::default(),
            first: group.first,
            last: group.last,
            cells: Vec::new(),
            more_cells: Vec::new(),
            cell_count: 0,
            rules,
        }
    }

    /// Whether any is of this cell, or of a cell of this machine.
    pub fn has_records_of(&self, holder: &str) -> bool {
        self.cells.iter().chain(&self.more_cells).any(|name| log_name(name) == holder)
    }

    /// The time of its last record.
    pub fn last(&self) -> Moment {
        self.last
    }

    /// What would allow it, or why nothing is offered.
    pub fn rules(&self) -> Result<&[Addition], &'static str> {
        self.rules.as_deref().map_err(|why| *why)
    }

    /// It in one line.
    pub fn subject(&self) -> String {
        let who = if self.script.is_empty() { &self.program } else { &self.script };
        format!("{who} {}: {}", endpoint(&self.host, self.port), self.why).trim_start().to_owned()
    }
}

impl Totals {
    fn add(&mut self, row: &Row, group: Option<&Group>) {
        let Sum { records, count, bytes_out, bytes_in, tokens_in, tokens_out, .. } = row.sum;
        let [allowed, denied, failed] = kinds_of(group).map(|is_so| if is_so { count } else { 0 });
        let (first, last) = (Some(Moment::at(row.first)), Some(Moment::at(row.last)));
        self.absorb(&Self {
            records,
            allowed,
            denied,
            failed,
            signs: 0,
            bytes_out,
            bytes_in,
            tokens_in,
            tokens_out,
            first,
            last,
        });
    }

    fn absorb(&mut self, other: &Self) {
        for (total, more) in [
            (&mut self.records, other.records),
            (&mut self.allowed, other.allowed),
            (&mut self.denied, other.denied),
            (&mut self.failed, other.failed),
            (&mut self.bytes_out, other.bytes_out),
            (&mut self.bytes_in, other.bytes_in),
            (&mut self.tokens_in, other.tokens_in),
            (&mut self.tokens_out, other.tokens_out),
        ] {
            *total = total.saturating_add(more);
        }
        (self.first, self.last) = (self.first.or(other.first).min(other.first), self.last.max(other.last));
    }
}

/// Whether its decisions allowed, denied and failed. A refused program, and some signs, are none of these.
fn kinds_of(group: Option<&Group>) -> [bool; 3] {
    let Some(Group { class, reason, .. }) = group else { return [false; 3] };
    [*class == Class::Allowed, reason.is_some() && *class != Class::Failed, *class == Class::Failed]
}

impl Timeline {
    fn add(&mut self, row: &Row, group: Option<&Group>) {
        let [allowed, denied, failed] = kinds_of(group);
        let lanes = [allowed, denied || failed, group.is_some_and(|group| group.class == Class::Attack)];
        if row.sum.count > 0 {
            let counts = self.intervals.entry(row.first.div_euclid(self.milliseconds)).or_default();
            counts.iter_mut().zip(lanes).filter(|it| it.1).for_each(|(count, _)| *count += row.sum.count);
        }
    }
}
