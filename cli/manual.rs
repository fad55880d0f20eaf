//! `cellgate completions` and `cellgate man`, both made from the command line's own definition.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Command;
use clap_complete::Shell;

use crate::verdict::{exit_code, print};

#[derive(clap::Args)]
pub(crate) struct CompletionsArgs {
    /// The shell to print a script for
    shell: Shell,
}

#[derive(clap::Args)]
pub(crate) struct ManArgs {
    /// Write a page for every subcommand into this directory
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub(crate) fn completions(args: CompletionsArgs, mut command: Command) -> ExitCode {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "cellgate", &mut script);
    exit_code(print(String::from_utf8_lossy(&script)).map(|()| true))
}

pub(crate) fn man(args: ManArgs, command: Command) -> ExitCode {
    let mut page = Vec::new();
    let written = match &args.out {
        Some(directory) => {
            std::fs::create_dir_all(directory).and_then(|()| clap_mangen::generate_to(command, directory))
        }
        None => clap_mangen::Man::new(command).render(&mut page),
    };
    let written = written.map_err(|error| format!("error: cannot write the manual: {error}"));
    exit_code(written.and_then(|()| print(String::from_utf8_lossy(&page))).map(|()| true))
}
