//! `cellgate log summary`, `report` and `export`.

use std::fs::OpenOptions;
use std::io::{BufWriter, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use cellgate_audit::{Report, Summary, write_csv, write_ocsf};

use super::selection::{Baseline, Selection};
use super::verify::TrustArgs;
use super::{about, failure, stream, warn};
use crate::verdict::Verdict;

#[derive(clap::Args)]
pub(super) struct SummaryArgs {
    /// Print one JSON object, with every group
    #[arg(long)]
    json: bool,
    /// Print every row, and not only the leading ones
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    baseline: Baseline,
    #[command(flatten)]
    selection: Selection,
}

#[derive(clap::Args)]
pub(super) struct ReportArgs {
    /// The page to write
    #[arg(long, value_name = "FILE.html")]
    out: PathBuf,
    #[command(flatten)]
    baseline: Baseline,
    #[command(flatten)]
    trust: TrustArgs,
    #[command(flatten)]
    selection: Selection,
}

#[derive(clap::Args)]
pub(super) struct ExportArgs {
    /// What to print
    #[arg(long)]
    format: Format,
    #[command(flatten)]
    selection: Selection,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// A row for each record
    Csv,
    /// An OCSF event a line, for each connection and request
    Ocsf,
}

pub(super) fn summary(args: &SummaryArgs) -> Verdict {
    let mut records = args.selection.open(false)?;
    let mut summary = Summary::of(&mut records).map_err(failure)?;
    warn(&mut records);
    args.baseline.summary()?.inspect(|earlier| summary.compare_with(earlier));
    stream(|out| match (args.json, args.all) {
        (true, _) => Ok(summary.write_json(out)?),
        (false, true) => Ok(write!(out, "{summary:#}")?),
        (false, false) => Ok(write!(out, "{summary}")?),
    })?;
    Ok(true)
}

pub(super) fn report(args: &ReportArgs) -> Verdict {
    let mut records = args.selection.open(false)?;
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let logs = [args.selection.logs()?, args.baseline.logs()?].concat();
    if identity(&args.out).is_some_and(|out| logs.iter().any(|log| identity(log) == Some(out))) {
        return Err(about(&args.out, "this is one of the logs. Name another file with --out"));
    }
    let mut report = Report::of(&mut records, &args.trust.resolve()?).map_err(failure)?;
    warn(&mut records);
    args.baseline.summary()?.inspect(|earlier| report.compare_with(earlier));
    // The page tells what the logs tell, so it is as private as they are.
    let file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&args.out);
    let written =
        file.map(BufWriter::new).and_then(|mut out| report.write_html(&mut out).and_then(|()| out.flush()));
    written.map(|()| true).map_err(|cause| about(&args.out, cause))
}

pub(super) fn export(args: &ExportArgs) -> Verdict {
    let mut records = args.selection.open(false)?;
    stream(|out| match args.format {
        Format::Csv => write_csv(&mut records, out),
        Format::Ocsf => write_ocsf(&mut records, out),
    })?;
    warn(&mut records);
    Ok(true)
}
