//! `cellgate shell` and `cellgate publish`: the owner's ways into a cell that is running.

use std::error::Error;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use cellgate_api::Control;
use cellgate_gateway::{CellStatus, project_of};
use cellgate_policy_lang::{Publication, printable};

use crate::output::{self, Outcome, print, say};
use crate::run::{EXIT_FAILED, announced};

#[derive(clap::Args)]
pub(crate) struct ShellArgs {
    /// The cell [default: the one that runs in this project, or the only one]
    #[arg(value_name = "CELL")]
    cell: Option<String>,
    /// What to run [default: the cell's $SHELL]
    #[arg(last = true, value_name = "CMD")]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
pub(crate) struct PublishArgs {
    /// The cell's port, or HOST:CELL. If the host's is taken, or is 0, a free one is used
    #[arg(value_name = "PORT")]
    port: Publication,
    /// The cell [default: the one that runs in this project, or the only one]
    #[arg(long, value_name = "CELL")]
    cell: Option<String>,
}

pub(crate) fn shell(args: ShellArgs) -> ExitCode {
    let enter = || {
        let control = Control::new()?;
        let connection = control.shell(&chosen(&control, args.cell)?)?;
        Ok::<_, Box<dyn Error>>(cellgate_cell::run_shell(connection, args.command)?)
    };
    match enter() {
        Ok(exit) => {
            exit.failure().map(printable).iter().for_each(say);
            ExitCode::from(exit.code())
        }
        Err(error) => {
            output::report(&*error);
            ExitCode::from(EXIT_FAILED)
        }
    }
}

pub(crate) fn publish(args: PublishArgs) -> Outcome {
    let control = Control::new()?;
    let port = control.publish(&chosen(&control, args.cell)?, args.port)?;
    print(format_args!("{}\n", announced(&port)))
}

fn chosen(control: &Control, named: Option<String>) -> Result<String, Box<dyn Error>> {
    if let Some(name) = named {
        return Ok(name);
    }
    let (here, status) = (std::env::current_dir()?, control.status()?);
    status.warnings.iter().for_each(|warning| say(format_args!("warning: {warning}")));
    let runs: Vec<&CellStatus> = status.cells.iter().filter(|cell| cell.project.is_some()).collect();
    let project = project_around(&here, runs.iter().copied());
    let near: Vec<&CellStatus> = runs.iter().copied().filter(|cell| cell.project == project).collect();
    // In a project with no cell, another project's is not what was meant.
    let names: Vec<&str> =
        if project.is_some() { near } else { runs }.iter().map(|cell| cell.name.as_str()).collect();
    match names.as_slice() {
        [only] => Ok((*only).to_owned()),
        [] => Err("no cell of `cellgate run` is running here. Name one that `cellgate status` lists".into()),
        _ => Err(format!("several cells are running. Name one of: {}", names.join(", ")).into()),
    }
}

/// A project with no mark of its own is known by the cell that runs in it.
pub(crate) fn project_around<'a>(
    here: &Path,
    cells: impl Iterator<Item = &'a CellStatus>,
) -> Option<PathBuf> {
    let above = || cells.filter_map(|cell| cell.project.clone()).filter(|it| here.starts_with(it)).max();
    project_of(here).or_else(above)
}
