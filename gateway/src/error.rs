//! Why a cell could not be started, or could not go on.

use std::io;
use std::path::PathBuf;

use cellgate_audit::LogError;
use cellgate_cell::CellError;
use cellgate_certs::CertError;
use cellgate_vault_adapter::VaultError;

/// A failure of cellgate itself, as opposed to the command that it runs.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct GatewayError(Box<Problem>);

impl<P: Into<Problem>> From<P> for GatewayError {
    fn from(problem: P) -> Self {
        Self(Box::new(problem.into()))
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Problem {
    #[error(transparent)]
    Cell(#[from] CellError),
    #[error(transparent)]
    Certificates(#[from] CertError),
    #[error(transparent)]
    Log(#[from] LogError),
    #[error(transparent)]
    Secret(#[from] VaultError),
    #[error("a cell's name is 1 to 64 letters, digits, `-`, `_` or `.`, and begins with a letter or digit")]
    BadName,
    #[error("there is no home directory to keep state in. Set CELLGATE_HOME to a folder that you can write")]
    NoStateDirectory,
    #[error("cannot create {}: {cause}. Set CELLGATE_HOME to a folder that you can write, or give --log", path.display())]
    StateDirectory { path: PathBuf, cause: io::Error },
    #[error("the log {} is also the command's input or output, which the cell could change. Name another with --log", .0.display())]
    LogIsStdio(PathBuf),
    #[error("cannot use {}, the key that signs logs: {cause}", path.display())]
    LogKey { path: PathBuf, cause: io::Error },
    #[error("cannot publish port {port}: {cause}. Free it, or name another in `[cell] publish`")]
    Publish { port: u16, cause: io::Error },
    #[error("cannot {step}: {cause}")]
    System { step: &'static str, cause: io::Error },
}

/// For `map_err`: `step` completes "cannot".
pub(crate) fn failed_to<E: Into<io::Error>>(step: &'static str) -> impl FnOnce(E) -> GatewayError {
    move |cause| Problem::System { step, cause: cause.into() }.into()
}
