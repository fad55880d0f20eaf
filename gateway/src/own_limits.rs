//! The resource limits of the process that holds the secrets.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::error::{GatewayError, failed_to};

/// Call after making a cell, so that it keeps the owner's limits.
pub(crate) fn adjust() -> Result<(), GatewayError> {
    let most_files = getrlimit(Resource::Nofile).maximum;
    // A core dump would hold every secret, and land in the working directory.
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })
        .and_then(|()| setrlimit(Resource::Nofile, Rlimit { current: most_files, maximum: most_files }))
        .map_err(failed_to("set the proxy's resource limits"))
}
