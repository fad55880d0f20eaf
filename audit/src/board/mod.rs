//! What the console and the report show. A [`Board`] takes each record once, and keeps sums that any filter can be
//! applied to afterwards.
//!
//! | Module | Job |
//! |---|---|
//! | `rows` | The sums: by cell, group and time, in bounded memory |
//! | `scope`, `overview` | A filter, and all the numbers under it |
//! | `triage`, `remedy` | A group's id, its review, and the rule that would allow it |
//! | `story`, `chain` | One cell's steps, and whether its log is whole |
//! | `source`, `live` | Where records come from, and a board that keeps up with them |
//! | `report` | A board that is frozen, for a page with no server |

mod chain;
mod live;
mod overview;
mod remedy;
mod report;
mod rows;
mod scope;
mod source;
mod story;
mod triage;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

pub use self::chain::Chain;
pub use self::live::LiveBoard;
pub use self::overview::{Overview, ShownGroup};
pub use self::report::Report;
use self::rows::{Rows, Sum};
pub use self::scope::Scope;
pub use self::source::{LogFolder, RecordSource};
pub use self::story::ShownStory;
use self::triage::Marks;
pub use self::triage::record_review;
use crate::Event;
use crate::review::{Entry, Seen, Unanswered};
use crate::summary::{Groups, OTHERS};
use crate::text::clipped;

const MAX_CELLS: usize = 200_000;
const LONGEST_CELL: usize = 130;

type Labels = Arc<BTreeMap<String, String>>;

#[derive(Default)]
struct Board {
    groups: Groups,
    rows: Rows,
    marks: Marks,
    /// A name that is used again with other labels has a second entry.
    cells: Vec<Cell>,
    latest: HashMap<Arc<str>, usize>,
    /// The labels of each log's last run, which the cells of a paired machine have too.
    labels: HashMap<usize, Labels>,
    /// The group of each allowed decision.
    open: Unanswered<usize>,
}

struct Cell {
    name: Arc<str>,
    labels: Labels,
    /// It has a `start`, and no `stop` yet.
    is_open: bool,
    logs: BTreeSet<usize>,
}

impl Board {
    fn add(&mut self, Seen { log, line, entry }: &Seen<'_>) {
        if entry.event == Event::Review {
            return self.marks.add(line, entry.time);
        }
        let index = self.cell_of(*log, entry);
        let Some(cell) = self.cells.get(index) else { return };
        let time = entry.time.millisecond();
        let route = match entry.outcome_of() {
            Some(seq) => self.open.take(*log, seq),
            None => entry.answers.and_then(|seq| self.open.get(*log, seq).copied()),
        };
        let group = self.groups.count(*log, entry, &cell.name, route);
        if let Some(group) = group.filter(|_| entry.is_allowed_traffic()) {
            self.open.insert(*log, entry.seq, group);
        }
        if group.is_some() {
            self.rows.add(index, group, time, &Sum { records: 1, count: 1, ..Sum::default() });
        }
        if group.is_none() || route.is_some() || entry.event == Event::Outcome {
            let sum = Sum {
                records: group.is_none().into(),
                count: 0,
                failed: entry.reason.is_some().into(),
                bytes_out: entry.bytes_out.unwrap_or(0),
                bytes_in: entry.bytes_in.unwrap_or(0),
                tokens_in: entry.tokens_in.unwrap_or(0),
                tokens_out: entry.tokens_out.unwrap_or(0),
            };
            self.rows.add(index, route, time, &sum);
        }
    }

    fn cell_of(&mut self, log: usize, entry: &Entry<'_>) -> usize {
        let mut name = clipped(&entry.cell, LONGEST_CELL);
        let is_start = entry.event == Event::Start;
        if is_start && !name.contains('/') {
            self.labels.insert(log, Arc::new(entry.labels.clone()));
        }
        let labels = || self.labels.get(&log).cloned().unwrap_or_default();
        let is_same =
            |&index: &usize| !is_start || self.cells.get(index).is_some_and(|it| it.labels == labels());
        let mut known = self.latest.get(&*name).copied().filter(is_same);
        if known.is_none() && self.cells.len() >= MAX_CELLS {
            (name, known) = (OTHERS.into(), self.latest.get(OTHERS).copied());
        }
        let (index, is_new) = (known.unwrap_or(self.cells.len()), known.is_none());
        if is_new {
            let (name, labels) = (Arc::<str>::from(name), labels());
            self.latest.insert(Arc::clone(&name), index);
            self.cells.push(Cell { name, labels, is_open: false, logs: BTreeSet::new() });
        }
        if let Some(cell) = self.cells.get_mut(index) {
            cell.is_open = is_start || (cell.is_open && entry.event != Event::Stop);
            cell.logs.insert(log);
        }
        index
    }

    /// The logs that have records of a cell.
    fn logs_of(&self, name: &str) -> Vec<usize> {
        let cells = self.cells.iter().filter(|cell| *cell.name == *name);
        cells.flat_map(|cell| &cell.logs).copied().collect::<BTreeSet<_>>().into_iter().collect()
    }
}
