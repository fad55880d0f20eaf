//! The process that holds the secrets: its limits, its threads and its standard error.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::Runtime;

use crate::error::{GatewayError, failed_to};

/// A lookup that the system's resolver is still making cannot be cancelled, only left behind.
const SHUTDOWN_TIME: Duration = Duration::from_millis(500);

/// Call after making a cell, so that it keeps the owner's limits.
pub(crate) fn adjust_limits() -> Result<(), GatewayError> {
    let max_files = getrlimit(Resource::Nofile).maximum;
    // A core dump would hold every secret, and land in the working directory.
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })
        .and_then(|()| setrlimit(Resource::Nofile, Rlimit { current: max_files, maximum: max_files }))
        .map_err(failed_to("set the proxy's resource limits"))
}

/// Runs work that reads files or computes at length, off the threads that carry traffic.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, GatewayError> + Send + 'static,
) -> Result<T, GatewayError> {
    tokio::task::spawn_blocking(work).await.map_err(failed_to("finish a background task"))?
}

/// Waits for every task to be dropped, which ends any program that it started.
pub(crate) fn stop_threads(runtime: Runtime) {
    runtime.shutdown_timeout(SHUTDOWN_TIME);
}

/// For what cannot wait until the cell ends.
pub(crate) fn tell_owner(message: impl Display) {
    // A closed standard error must not stop the gateway, and a full one must not stop a worker.
    tokio::task::block_in_place(|| writeln!(io::stderr().lock(), "cellgate: {message}").ok());
}

pub(crate) fn random<const N: usize>() -> Result<[u8; N], GatewayError> {
    let mut bytes = [0; N];
    let filled = aws_lc_rs::rand::fill(&mut bytes).map_err(|_| io::Error::other("there is no randomness"));
    filled.map(|()| bytes).map_err(failed_to("make a key"))
}

/// The name of the user that this process runs as, or else the number.
pub fn own_account() -> String {
    let user = nix::unistd::geteuid();
    nix::unistd::User::from_uid(user).ok().flatten().map_or_else(|| format!("uid {user}"), |user| user.name)
}
