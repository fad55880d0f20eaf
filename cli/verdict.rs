//! The result of a command that answers yes or no.

use std::fmt::Display;
use std::process::ExitCode;

/// Yes or no, or the message for input that cannot be used.
pub(crate) type Verdict = Result<bool, String>;

pub(crate) fn exit_code(answer: Verdict) -> ExitCode {
    match answer {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(message) => {
            eprintln!("{message}");
            ExitCode::from(2)
        }
    }
}

pub(crate) fn print(text: impl Display) -> Result<(), String> {
    crate::output::print(text).map_err(|error| error.to_string())
}
