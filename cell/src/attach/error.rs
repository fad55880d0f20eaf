//! Why a namespace, a device or a container could not be wired.

use std::io;
use std::path::PathBuf;

use crate::CellError;

/// Why a namespace, a device or a container could not be wired. The message names the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct AttachError(Problem);

impl AttachError {
    /// Whether trying again cannot help.
    pub fn is_final(&self) -> bool {
        matches!(&self.0, Problem::Orphaned(cause) if cause.kind() != io::ErrorKind::WouldBlock)
    }
}

impl<P: Into<Problem>> From<P> for AttachError {
    fn from(problem: P) -> Self {
        Self(problem.into())
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Problem {
    #[error(transparent)]
    Kernel(#[from] CellError),
    #[error(
        "cannot open {}: {cause}. Name a network namespace that the gateway can see, such as \
         /run/netns/NAME or /proc/PID/ns/net", path.display()
    )]
    NoNamespace { path: PathBuf, cause: io::Error },
    #[error("{} is not a network namespace. Name one such as /run/netns/NAME or /proc/PID/ns/net", .0.display())]
    NotANamespace(PathBuf),
    #[error("{} is the gateway's own network namespace. Make one for the cell with `unshare --net`", .0.display())]
    OwnNamespace(PathBuf),
    #[error("the gateway's user does not own {}. Run `cellgate serve` as its owner, or as root", .0.display())]
    ForeignNamespace(PathBuf),
    #[error(
        "{} has another way out, through {}. Delete what is listed, or start the sandbox with no network",
        path.display(), devices.join(", ")
    )]
    AnotherWayOut { path: PathBuf, devices: Vec<String> },
    #[error(
        "{0} is already a cell's, or another program has port 1 or 53 there. Detach that cell, or stop the program"
    )]
    Taken(String),
    #[error("{0} is no longer the one that was attached")]
    Replaced(String),
    #[error(
        "there is no interface {0:?} where the gateway runs. Create it first: ip tuntap add NAME mode tap"
    )]
    NoInterface(String),
    #[error("{name} cannot be a cell's interface, because {why}")]
    UnfitInterface { name: String, why: String },
    #[error(
        "wiring {0} changes the host's firewall. Run `cellgate serve` as root, or with CAP_NET_ADMIN and \
         CAP_NET_BIND_SERVICE"
    )]
    Unprivileged(String),
    #[error("cannot use the container's configuration {}: {cause}", path.display())]
    Configuration { path: PathBuf, cause: io::Error },
    #[error(
        "a container that shares the host's or another's {0} namespace cannot be a cell. Give it its own"
    )]
    SharesNamespace(&'static str),
    #[error(
        "a container with the capability {0} could leave its cell. Start it without that, and unprivileged"
    )]
    Capability(String),
    #[error("the container's seccomp profile cannot be used, because {0}. Use the engine's default profile")]
    Profile(String),
    #[error(
        "the gateway cannot find the container in its cell's network namespace. Run `cellgate serve` as \
         the same user as the runtime, and in the same pid namespace"
    )]
    OutsideItsCell,
    #[error("the container's cell did not answer: {0}. See whether `cellgate status` lists it")]
    NoGateway(io::Error),
    #[error(
        "the process that watched its programs has gone ({0}), so it can start none. Restart the container"
    )]
    Orphaned(io::Error),
    #[error("{0}")]
    Reported(String),
}

impl Problem {
    /// A port in use means that `source` is wired already.
    pub(super) fn wiring(source: impl ToString, error: CellError) -> Self {
        match error {
            CellError::Failed { cause, .. } if cause.kind() == io::ErrorKind::AddrInUse => {
                Self::Taken(source.to_string())
            }
            other => Self::Kernel(other),
        }
    }
}
