//! `cellgate policy`: the author's tools. None opens a socket or reads a secret.

mod check;
mod explain;
mod logs;

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use cellgate_policy_lang::{Diagnostics, Diff, JSON_SCHEMA, Policy, Preset};

use crate::verdict::{Verdict, exit_code, print};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Report every mistake in a policy, and warn of what it probably does not mean
    Check(check::Args),
    /// Say what a policy decides about one request, and what would change that
    Explain(explain::Args),
    /// Run a policy's [[test]] cases
    Test {
        /// A policy file, or preset:NAME
        file: PathBuf,
    },
    /// Compare what two policies allow; exits 1 if they differ
    Diff {
        /// The policy in force
        old: PathBuf,
        /// The policy to replace it
        new: PathBuf,
    },
    /// List the logged decisions that a policy would change; exits 1 if there are any
    Replay {
        /// A policy file, or preset:NAME
        file: PathBuf,
        /// A cell's log, or its name
        log: PathBuf,
    },
    /// Print the narrowest rules that would allow what a log shows as denied
    Suggest {
        /// A cell's log, or its name
        log: PathBuf,
    },
    /// List the built-in presets, or print one
    Presets {
        /// The preset to print
        name: Option<String>,
    },
    /// Print a JSON Schema of the policy file, for editors
    Schema,
}

pub(crate) fn run(args: Args) -> ExitCode {
    exit_code(match args.command {
        Command::Check(args) => check::check(&args),
        Command::Explain(args) => explain::explain(&args),
        Command::Test { file } => check::test(&file),
        Command::Diff { old, new } => diff(&old, &new),
        Command::Replay { file, log } => logs::replay(&file, &log),
        Command::Suggest { log } => logs::suggest(&log),
        Command::Presets { name: Some(name) } => print_preset(&name),
        Command::Presets { name: None } => list_presets(),
        Command::Schema => print(JSON_SCHEMA).map(|()| true),
    })
}

fn diff(old: &Path, new: &Path) -> Verdict {
    let diff = Diff::between(&load(old)?, &load(new)?);
    let conclusion = match (diff.is_empty(), diff.may_widen()) {
        (true, _) => "The two policies mean the same.\n",
        (false, false) => "The new policy only narrows.\n",
        (false, true) => "",
    };
    print(format_args!("{diff}{conclusion}"))?;
    Ok(diff.is_empty())
}

fn list_presets() -> Verdict {
    let width = Preset::all().iter().map(|preset| preset.name().len()).max().unwrap_or(0);
    for preset in Preset::all() {
        print(format_args!("{:width$}  {}\n", preset.name(), preset.summary()))?;
    }
    Ok(true)
}

fn print_preset(name: &str) -> Verdict {
    let policy = Policy::from_sources(None, &[name.to_owned()]).map_err(|found| shown(&found))?;
    policy.sources().try_for_each(|source| print(source.text()))?;
    Ok(true)
}

fn load(file: &Path) -> Result<Policy, String> {
    read(file).map_err(|found| shown(&found))
}

fn read(file: &Path) -> Result<Policy, Diagnostics> {
    match file.to_str().filter(|name| name.starts_with("preset:")) {
        Some(preset) => Policy::from_sources(None, &[preset.to_owned()]),
        None => Policy::load(file),
    }
}

/// As standard error should show them.
fn shown(diagnostics: &Diagnostics) -> String {
    let wants_colour =
        io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    if wants_colour { diagnostics.styled() } else { diagnostics.to_string() }
}
