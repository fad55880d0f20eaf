//! `cellgate usage`.

use std::path::PathBuf;

use cellgate_audit::{Filter, Moment, Records, Usage, UsageBy, UsageRow};
use cellgate_policy_lang::printable;

use super::{failure, logs_or_all, warn};
use crate::output::{print, print_json, print_table};
use crate::verdict::Verdict;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Logs, directories of logs, or cells' names [default: every log in the state directory]
    #[arg(value_name = "LOG")]
    logs: Vec<PathBuf>,
    /// What to total by
    #[arg(long, value_name = "cell|label:KEY", default_value = "cell")]
    by: UsageBy,
    /// From this time on: 90m, 7d, 2026-01-31 or "2026-01-31 09:30" in UTC, or RFC 3339
    #[arg(long, value_name = "TIME")]
    since: Option<Moment>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Verdict {
    let mut records = Records::new(Filter::default(), false);
    logs_or_all(&args.logs)?.iter().try_for_each(|log| records.add(log)).map_err(failure)?;
    let usage = Usage::of(&mut records, &args.by, args.since).map_err(failure)?;
    warn(&mut records);
    let printed = match (args.json, usage.usage.is_empty()) {
        (true, _) => print_json(&usage),
        (false, true) => print("No traffic is on record.\n"),
        (false, false) => print_table(&table(&args.by, &usage.usage)),
    };
    printed.map(|()| true).map_err(failure)
}

fn table(by: &UsageBy, rows: &[UsageRow]) -> Vec<[String; 8]> {
    let first = if let UsageBy::Label(key) = by { &key.to_uppercase() } else { "CELL" };
    let heading =
        [first, "REQUESTS", "CONNECTIONS", "DENIED", "BYTES OUT", "BYTES IN", "TOKENS IN", "TOKENS OUT"];
    let line = |row: &UsageRow| {
        let name = if row.name.is_empty() { "-".into() } else { printable(&row.name).into_owned() };
        let [a, b, c, d, e, f, g] = [
            row.requests,
            row.connections,
            row.denied,
            row.bytes_out,
            row.bytes_in,
            row.tokens_in,
            row.tokens_out,
        ]
        .map(|count| count.to_string());
        [name, a, b, c, d, e, f, g]
    };
    [heading.map(str::to_owned)].into_iter().chain(rows.iter().map(line)).collect()
}
