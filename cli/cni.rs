//! cellgate as a CNI plugin, which a container runtime starts with `CNI_COMMAND` and no arguments.

use std::env;
use std::io::{self, Read, Write};
use std::process::ExitCode;

pub(crate) fn is_asked() -> bool {
    env::args_os().len() == 1 && env::var_os("CNI_COMMAND").is_some()
}

pub(crate) fn run() -> ExitCode {
    let mut configuration = Vec::new();
    // One that is cut short is not valid JSON, and is refused as such.
    io::stdin().read_to_end(&mut configuration).ok();
    let answer = cellgate_engines::answer_cni(&configuration);
    let (Ok(json) | Err(json)) = &answer;
    let printed = write!(io::stdout(), "{json}").and_then(|()| io::stdout().flush());
    if answer.is_ok() && printed.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
