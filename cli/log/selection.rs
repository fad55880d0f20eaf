//! The arguments that choose logs, and records within them.

use std::path::PathBuf;

use cellgate_audit::{Event, Filter, Moment, Pattern, Records, Summary};
use cellgate_policy_lang::Reason;
use serde::de::DeserializeOwned;
use serde::de::value::{Error, StrDeserializer};

use super::{archive, failure, located, logs_or_all};

#[derive(clap::Args)]
pub(super) struct Selection {
    /// Logs, directories of logs, or cells' names [default: every log in the state directory]
    #[arg(value_name = "LOG")]
    logs: Vec<PathBuf>,
    #[command(flatten)]
    filter: FilterArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Filters (repeat one to accept any of its values; * is a wildcard)")]
struct FilterArgs {
    /// Only denials
    #[arg(long)]
    denied: bool,
    /// Only this cell, or the cells of this paired machine
    #[arg(long)]
    cell: Vec<Pattern>,
    /// Only this program or script, by path or by file name
    #[arg(long)]
    program: Vec<Pattern>,
    /// Only this host
    #[arg(long, value_parser = Pattern::of_host)]
    host: Vec<Pattern>,
    /// Only this reason, such as host_not_allowed
    #[arg(long, value_parser = word::<Reason>)]
    reason: Vec<Reason>,
    /// Only uses of this secret
    #[arg(long)]
    secret: Vec<Pattern>,
    /// Only this kind of record, such as request, exec or file
    #[arg(long, value_parser = word::<Event>)]
    event: Vec<Event>,
    /// From this time on: 90m, 7d, 2026-01-31 or "2026-01-31 09:30" in UTC, or RFC 3339
    #[arg(long, value_name = "TIME")]
    since: Option<Moment>,
    /// Before this time
    #[arg(long, value_name = "TIME")]
    until: Option<Moment>,
}

#[derive(clap::Args)]
pub(super) struct Baseline {
    /// Mark what this earlier log, or directory of logs, does not have as new
    #[arg(long, value_name = "LOG", visible_alias = "baseline")]
    against: Vec<PathBuf>,
}

impl Selection {
    pub(super) fn filter(&self) -> Filter {
        let FilterArgs { denied, cell, program, host, reason, secret, event, since, until } = &self.filter;
        let mut filter = Filter::default();
        (filter.denied, filter.since, filter.until) = (*denied, *since, *until);
        (filter.cells, filter.programs, filter.hosts) = (cell.clone(), program.clone(), host.clone());
        (filter.reasons, filter.secrets, filter.events) = (reason.clone(), secret.clone(), event.clone());
        filter
    }

    pub(super) fn open(&self, follows: bool) -> Result<Records, String> {
        let (mut records, logs) = (Records::new(self.filter(), follows), self.logs()?);
        if logs.is_empty() {
            eprintln!("cellgate: there are no logs in {} yet", archive()?.folder().display());
        }
        logs.iter().try_for_each(|log| records.add(log)).map_err(failure)?;
        Ok(records)
    }

    /// As they are now: a folder may have more later.
    pub(super) fn logs(&self) -> Result<Vec<PathBuf>, String> {
        logs_or_all(&self.logs)
    }
}

impl Baseline {
    pub(super) fn logs(&self) -> Result<Vec<PathBuf>, String> {
        located(&self.against)
    }

    pub(super) fn summary(&self) -> Result<Option<Summary>, String> {
        if self.against.is_empty() {
            return Ok(None);
        }
        let mut records = Records::new(Filter::default(), false);
        self.logs()?.iter().try_for_each(|log| records.add(log)).map_err(failure)?;
        let summary = Summary::of(&mut records).map_err(failure)?;
        super::warn(&mut records);
        Ok(Some(summary))
    }
}

/// A word of the log's own vocabulary. The error lists the others.
fn word<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    let spelled = text.to_ascii_lowercase().replace('-', "_");
    T::deserialize(StrDeserializer::<Error>::new(&spelled))
        .map_err(|error| error.to_string().replace("variant", "word"))
}
