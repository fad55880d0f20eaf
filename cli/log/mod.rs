//! `cellgate log`: the reviewer's tools.

mod digest;
mod export;
mod selection;
mod show;
pub(crate) mod usage;
mod verify;

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, StdoutLock, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use cellgate_audit::{Archive, Records, ReviewError};
use cellgate_policy_lang::{Policy, printable};

use crate::verdict::{Verdict, exit_code, print};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List what happened, merging several logs by time
    Show(show::Args),
    /// Group the denials, signs of attack first, and total the uses of secrets and the bytes sent
    Summary(digest::SummaryArgs),
    /// Write one HTML page to review or pass on
    Report(digest::ReportArgs),
    /// Print the records as JSON, CSV or OCSF, once or as they are written
    Export(export::Args),
    /// Check a log's chain and signatures; exits 1 and names the first bad line if it is not whole
    Verify(verify::Args),
    /// Print the public key that verifies this machine's logs
    Key,
    /// Send an OTLP collector the records that ended cells could not deliver, and those set aside
    Ship {
        /// The policy whose [log] otlp names the collector [default: OTEL_EXPORTER_OTLP_ENDPOINT]
        #[arg(long, value_name = "FILE")]
        policy: Option<PathBuf>,
    },
}

pub(crate) fn run(args: Args) -> ExitCode {
    exit_code(match args.command {
        Command::Show(args) => show::show(&args),
        Command::Summary(args) => digest::summary(&args),
        Command::Report(args) => digest::report(&args),
        Command::Export(args) => export::export(&args),
        Command::Verify(args) => verify::verify(&args),
        Command::Key => verify::key(),
        Command::Ship { policy } => ship(policy.as_deref()),
    })
}

fn logs_or_all(named: &[PathBuf]) -> Result<Vec<PathBuf>, String> {
    if !named.is_empty() {
        return located(named);
    }
    let archive = archive()?;
    archive.logs().map_err(|cause| about(&archive.folder(), cause))
}

fn ship(policy: Option<&Path>) -> Verdict {
    let policy = Policy::from_sources(policy, &[]).map_err(|mistakes| mistakes.to_string())?;
    let logs = cellgate_gateway::ship_logs(policy.into()).map_err(failure)?;
    print(format_args!("Up to date. Logs that were behind: {logs}\n")).map(|()| true)
}

fn archive() -> Result<Archive, String> {
    let state = cellgate_gateway::state_dir().map_err(failure)?;
    Ok(Archive::new(&state))
}

/// The files that the arguments stand for: themselves, the logs in a folder, or a cell's log in the archive.
pub(crate) fn located(arguments: &[PathBuf]) -> Result<Vec<PathBuf>, String> {
    let mut logs = Vec::new();
    for path in arguments {
        if path.is_dir() {
            let found = cellgate_audit::logs_in(path).map_err(|cause| about(path, cause))?;
            if found.is_empty() {
                return Err(about(path, "there is no .jsonl file in this folder"));
            }
            logs.extend(found);
        } else {
            let archived =
                archive().ok().map(|archive| archive.folder().join(path).with_added_extension("jsonl"));
            let is_name = path.components().count() == 1 && !path.exists();
            logs.push(archived.filter(|log| is_name && log.exists()).unwrap_or_else(|| path.clone()));
        }
    }
    Ok(logs)
}

/// Writes to standard output. False if its reader has left, as `head` does, which is not a failure.
fn stream(
    write: impl FnOnce(&mut BufWriter<StdoutLock<'_>>) -> Result<(), ReviewError>,
) -> Result<bool, String> {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    match write(&mut out).and_then(|()| Ok(out.flush()?)) {
        Err(ReviewError::Output(cause)) if cause.kind() == ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).map_err(failure),
    }
}

fn warn(records: &mut Records) {
    records.take_warnings().iter().for_each(|warning| eprintln!("warning: {warning}"));
}

fn failure(cause: impl Display) -> String {
    format!("error: {cause}")
}

fn about(file: &Path, cause: impl Display) -> String {
    printable(&format!("error: {}: {cause}", file.display())).into_owned()
}
