//! `cellgate log`: the reviewer's tools.

mod verify;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use cellgate_audit::Archive;
use cellgate_policy_lang::printable;

use crate::policy::exit_code;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Check a log's chain and signatures; exits 1 and names the first bad line if it is not whole
    Verify(verify::Args),
    /// Print the public key that verifies this machine's logs
    Key,
}

pub(crate) fn run(args: Args) -> ExitCode {
    exit_code(match args.command {
        Command::Verify(args) => verify::verify(&args),
        Command::Key => verify::key(),
    })
}

fn archive() -> Result<Archive, String> {
    let state = cellgate_gateway::state_dir().map_err(|cause| format!("error: {cause}"))?;
    Ok(Archive::new(&state))
}

/// The files that the arguments stand for: themselves, the logs in a folder, or a cell's log in the archive.
fn located(arguments: &[PathBuf]) -> Result<Vec<PathBuf>, String> {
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

fn about(file: &Path, cause: impl Display) -> String {
    printable(&format!("error: {}: {cause}", file.display())).into_owned()
}
