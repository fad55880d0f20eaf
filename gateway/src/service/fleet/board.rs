//! The fleet's records, for the console.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cellgate_audit::{Archive, RecordSource, log_name};
use cellgate_fleet::Page;
use serde::Deserialize;
use tokio::runtime::Handle;

use crate::name::CellName;
use crate::store::Shared;

/// Reads what `/v1/events` does.
pub(super) struct FleetRecords {
    shared: Arc<Shared>,
    /// This gateway's own logs.
    folder: PathBuf,
    after: u64,
    /// Without it, every cell.
    only: Option<HashSet<String>>,
    logs: Logs,
}

/// Tells logs apart. A machine has one of its name at each gateway, and the database does not say which is whose.
#[derive(Default)]
struct Logs {
    /// For each, its name and its last `seq`.
    ends: Vec<(String, u64)>,
    by_name: HashMap<String, Vec<usize>>,
}

#[derive(Default, Deserialize)]
struct Head<'a> {
    seq: u64,
    #[serde(borrow)]
    cell: Cow<'a, str>,
}

impl FleetRecords {
    pub(super) fn new(shared: &Arc<Shared>, state: &Path) -> Self {
        let folder = Archive::new(state).folder();
        Self { shared: Arc::clone(shared), folder, after: 0, only: None, logs: Logs::default() }
    }
}

impl RecordSource for FleetRecords {
    fn read(&mut self, take: &mut dyn FnMut(usize, &[u8])) -> io::Result<()> {
        loop {
            let page = Handle::current().block_on(self.shared.database.records_after(self.after));
            let Page::Records(records) =
                page.map_err(|it| io::Error::new(io::ErrorKind::NotConnected, it))?
            else {
                // All that is still kept is newer than all that was read.
                self.after = 0;
                continue;
            };
            let Some((last, _)) = records.last() else { return Ok(()) };
            self.after = *last;
            for (_, line) in &records {
                let Head { seq, cell } = serde_json::from_str(line).unwrap_or_default();
                let name = log_name(&cell);
                if self.only.as_ref().is_none_or(|only| only.contains(name)) {
                    take(self.logs.continued_by(name, seq), line.as_bytes());
                }
            }
        }
    }

    fn again(&self, logs: &[usize]) -> Box<dyn RecordSource> {
        let only = logs.iter().filter_map(|&log| Some(self.logs.ends.get(log)?.0.clone())).collect();
        let (shared, folder) = (Arc::clone(&self.shared), self.folder.clone());
        Box::new(Self { shared, folder, after: 0, only: Some(only), logs: Logs::default() })
    }

    fn place(&self, log: usize) -> Result<PathBuf, String> {
        let (name, _) = self.logs.ends.get(log).ok_or_else(String::new)?;
        // Of the logs of one name, at most one is here.
        let is_first = self.logs.by_name.get(name).and_then(|logs| logs.first()) == Some(&log);
        let file = self.folder.join(format!("{name}.jsonl"));
        let is_here = is_first && name.parse::<CellName>().is_ok() && file.exists();
        is_here.then_some(file).ok_or_else(|| name.clone())
    }
}

impl Logs {
    /// The log of this name that has come nearest to `seq`, or a new one if each is past it.
    fn continued_by(&mut self, name: &str, seq: u64) -> usize {
        let known = self.by_name.get(name).into_iter().flatten();
        let behind =
            known.filter_map(|&log| Some((self.ends.get(log)?.1, log))).filter(|it| it.0 < seq.max(1));
        let log = behind.max().map_or(self.ends.len(), |(_, log)| log);
        if let Some((_, last)) = self.ends.get_mut(log) {
            *last = seq;
        } else {
            self.ends.push((name.to_owned(), seq));
            self.by_name.entry(name.to_owned()).or_default().push(log);
        }
        log
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_logs_of_one_machine_are_told_apart_by_their_numbers() {
        let records = [("a", 1), ("a", 2), ("a", 1), ("b", 1), ("a", 3), ("a", 2), ("a", 9)];
        let mut logs = super::Logs::default();
        assert_eq!(records.map(|(name, seq)| logs.continued_by(name, seq)), [0, 0, 1, 2, 0, 1, 0]);
    }
}
