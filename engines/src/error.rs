//! Why a container or a pod was not started.

use std::io;
use std::path::{Path, PathBuf};

use cellgate_cell::AttachError;
use cellgate_gateway::GatewayError;

use crate::names::{ANNOTATION, VARIABLE};

/// Why a container or a pod was not started. The message names the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct EngineError(#[from] Problem);

#[derive(Debug, thiserror::Error)]
pub(crate) enum Problem {
    #[error(transparent)]
    Gateway(#[from] GatewayError),
    #[error(transparent)]
    Attach(#[from] AttachError),
    #[error(
        "{error}. An engine cannot pass that on, so first run: cellgate run --policy {policy} --accept {fingerprint} -- true"
    )]
    Unaccepted { error: GatewayError, policy: String, fingerprint: String },
    #[error("expected a runc command line with one container's id, in UTF-8")]
    Usage,
    #[error("`{0}` could start a process outside its cell, so this runtime does not do it")]
    Unsupported(String),
    #[error("cannot run {}: {cause}. Install runc, or give its path with --runc", path.display())]
    NoRunc { path: PathBuf, cause: io::Error },
    #[error("the container names no policy. Give it the annotation {ANNOTATION} or the variable {VARIABLE}")]
    NoPolicy,
    #[error("the container's {ANNOTATION} and {VARIABLE} name different policies. Give only one")]
    TwoPolicies,
    #[error(
        "the image mentions {VARIABLE} or {ANNOTATION}, and an image cannot choose its policy. Build it without"
    )]
    ChosenByImage,
    #[error(
        "cannot read the container's image, to check that it did not choose the policy. Use the annotation \
         {ANNOTATION} if the engine is not Podman, or fix the policy with `cellgate runtime --policy FILE`"
    )]
    ImageUnread,
    #[error("{0:?} is no policy's name, which has only letters, digits, `-` and `_`")]
    PolicyName(String),
    #[error("this pod must name a policy. Give it the annotation {ANNOTATION}")]
    PodNeedsPolicy,
    #[error("the container runtime did not pass {0}. Set it up as cellgate's Kubernetes guide says")]
    NotPassed(&'static str),
    #[error("a pod on the host's network cannot be a cell. Remove hostNetwork")]
    HostNetwork,
    #[error("the container {0} exists already")]
    Exists(String),
    #[error("{0} was not started in a cell under this state directory. Start it again")]
    Unknown(String),
    #[error("the mount of {} would give the container cellgate's control socket. Share another directory", .0.display())]
    SharesState(PathBuf),
    #[error("with {}, the container could start another that is no cell. Leave that socket out of its mounts", .0.display())]
    SharesEngine(PathBuf),
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
}

/// For `map_err`.
pub(crate) fn at(path: &Path) -> impl FnOnce(io::Error) -> Problem {
    move |cause| Problem::File { path: path.to_owned(), cause }
}
