//! `cellgate policy check` and `cellgate policy test`.

use std::path::{Path, PathBuf};

use cellgate_cell::Programs;

use super::{Verdict, load, print, read, shown};

#[derive(clap::Args)]
pub(super) struct Args {
    /// A policy file, or preset:NAME
    file: PathBuf,
    /// Exit 1 if there is a warning
    #[arg(long)]
    strict: bool,
}

pub(super) fn check(args: &Args) -> Verdict {
    let name = args.file.display();
    let policy = read(&args.file)
        .map_err(|found| format!("{}\n\n{name}: {}", shown(&found), counted(found.errors(), "error")))?;
    cellgate_cell::check_entries(&policy).map_err(|error| format!("error: {error}\n\n{name}: 1 error"))?;
    let warnings = policy.warnings(Programs::resolve(&policy).missing());
    if warnings.warnings() == 0 {
        return print(format_args!("{name}: ok\n")).map(|()| true);
    }
    eprintln!("{}\n", shown(&warnings));
    print(format_args!("{name}: valid, with {}\n", counted(warnings.warnings(), "warning")))?;
    Ok(!args.strict)
}

pub(super) fn test(file: &Path) -> Verdict {
    let policy = load(file)?;
    let programs = Programs::resolve(&policy);
    let outcomes = policy.run_tests(&|name| programs.identify(name));
    if outcomes.is_empty() {
        eprintln!("warning: {} has no [[test]] cases", file.display());
    }
    outcomes.iter().try_for_each(|outcome| print(format_args!("{outcome}\n")))?;
    let passed = outcomes.iter().filter(|outcome| outcome.passed()).count();
    print(format_args!("{passed} passed, {} failed\n", outcomes.len() - passed))?;
    Ok(passed == outcomes.len())
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
