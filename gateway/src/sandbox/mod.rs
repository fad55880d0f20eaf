//! Cells for sandboxes that an engine starts and stops: cellgate as an OCI runtime, and as a CNI plugin.
//!
//! Each is a short-lived client of `serve`, and keeps what its next call needs in a `Folder`.

mod choice;
mod cni;
mod engine_socket;
mod error;
mod folder;
mod invocation;
mod kit;
mod pod;
mod runtime;

pub use self::cni::answer_cni;
pub use self::error::SandboxError;
pub use self::runtime::{Runtime, RuntimeOptions};

/// Names the policy of a container or a pod.
const ANNOTATION: &str = "cellgate.policy";

/// Safe as part of a file's name. It has no dot, since one divides a namespace from a policy's name.
fn is_plain_name(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|next| next.is_ascii_alphanumeric() || "-_".contains(next))
}
