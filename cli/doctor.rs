//! `cellgate doctor`.

use std::process::ExitCode;

use cellgate_cell::{Check, Finding};

use crate::verdict::{exit_code, print};

#[derive(clap::Args)]
pub(crate) struct Args {}

pub(crate) fn run(_: Args) -> ExitCode {
    let mut checks = cellgate_cell::examine_host();
    checks.push(Check::new("write to the state directory", state_directory()));

    let works = !checks.iter().any(|check| matches!(check.finding, Finding::Broken(_)));
    let verdict = if works { "Cells work on this host." } else { "Apply the remedy, then run this again." };
    let report: String = checks.iter().map(line).collect();
    exit_code(print(format_args!("{report}\n{verdict}\n")).map(|()| works))
}

/// A remedy is not indented, so that it can be pasted into a shell.
fn line(check: &Check) -> String {
    let subject = check.subject;
    match &check.finding {
        Finding::Works => format!("ok      {subject}\n"),
        Finding::Limited(limit) => format!("note    {subject}: {limit}\n"),
        Finding::Broken(remedy) => format!("FAILED  {subject}\n\n{remedy}\n\n"),
    }
}

fn state_directory() -> Finding {
    match cellgate_gateway::state_dir() {
        Ok(state) => {
            // If it is not there yet, `run` will make it in the nearest folder that is.
            let nearest = state.ancestors().find(|folder| folder.exists()).unwrap_or(&state);
            tempfile::tempfile_in(nearest).map_or_else(
                |cause| {
                    let state = state.display();
                    Finding::Broken(format!(
                        "{state}: {cause}\nSet CELLGATE_HOME to a folder that you can write."
                    ))
                },
                |_| Finding::Works,
            )
        }
        Err(error) => Finding::Broken(error.to_string()),
    }
}
