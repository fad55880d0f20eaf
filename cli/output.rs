//! How commands print, and how those that either work or do not end.

use std::error::Error;
use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use cellgate_gateway::{ErrorKind, GatewayError};

pub(crate) const UNUSABLE: u8 = 2;

pub(crate) type Outcome = Result<(), Box<dyn Error>>;

#[derive(Debug, thiserror::Error)]
#[error("error: cannot write the output: {0}")]
struct OutputError(io::Error);

pub(crate) fn conclude(outcome: Outcome) -> ExitCode {
    outcome.map_or_else(
        |error| {
            report(&*error);
            ExitCode::from(match kind_of(&*error) {
                ErrorKind::Unavailable | ErrorKind::NoAnswer => 3,
                ErrorKind::NotFound => 4,
                ErrorKind::Conflict => 5,
                ErrorKind::SecretUnavailable => 6,
                ErrorKind::SourceUnusable => 7,
                ErrorKind::UpgradeFailed => 8,
                _ => UNUSABLE,
            })
        },
        |()| ExitCode::SUCCESS,
    )
}

/// The same for a command that has `--json`, with which a failure is JSON on standard output too.
pub(crate) fn conclude_as(json: bool, outcome: Outcome) -> ExitCode {
    if let (true, Err(error)) = (json, &outcome) {
        // The first failure is the one to report.
        print_json(&serde_json::json!({"code": kind_of(&**error), "message": error.to_string()})).ok();
    }
    conclude(outcome)
}

fn kind_of(error: &(dyn Error + 'static)) -> ErrorKind {
    let mut causes = std::iter::successors(Some(error), |&error| error.source());
    causes.find_map(|cause| cause.downcast_ref().map(GatewayError::kind)).unwrap_or(ErrorKind::Failed)
}

pub(crate) fn print(text: impl Display) -> Outcome {
    let mut stdout = io::BufWriter::new(io::stdout().lock());
    written(write!(stdout, "{text}").and_then(|()| stdout.flush()))
}

/// A reader that leaves early, as `head` does, is not a failure.
pub(crate) fn written(result: io::Result<()>) -> Outcome {
    match result {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(OutputError(error).into()),
        _ => Ok(()),
    }
}

pub(crate) fn print_json(value: &impl serde::Serialize) -> Outcome {
    print(format_args!("{}\n", serde_json::to_string(value)?))
}

/// The mistakes in a policy come with their own heading.
pub(crate) fn report(error: &(dyn Error + 'static)) {
    if kind_of(error) == ErrorKind::InvalidPolicy || error.is::<OutputError>() {
        to_stderr(error);
    } else {
        say(error);
    }
    if let Some(command) = crate::accept::accepting_command(error) {
        to_stderr(format_args!("To accept it, run:\n    {command}"));
    }
}

pub(crate) fn say(message: impl Display) {
    to_stderr(format_args!("cellgate: {message}"));
}

/// A closed standard error must not change the exit status, as `eprintln!`'s panic would.
fn to_stderr(text: impl Display) {
    writeln!(io::stderr().lock(), "{text}").ok();
}

/// Left-aligned columns. The last is not padded.
pub(crate) fn print_table<const N: usize>(rows: &[[String; N]]) -> Outcome {
    let width = |column: usize| rows.iter().filter_map(|row| Some(row.get(column)?.chars().count())).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or_default());
    let line = |row: &[String; N]| {
        let padded: String = row.iter().zip(widths).map(|(text, width)| format!("{text:width$}  ")).collect();
        format!("{}\n", padded.trim_end())
    };
    print(rows.iter().map(line).collect::<String>())
}

pub(crate) fn counted<N: Display + From<u8> + PartialEq>(count: N, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1.into() { "" } else { "s" })
}
