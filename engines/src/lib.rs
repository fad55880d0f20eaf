//! Cells for sandboxes that an engine starts and stops: cellgate as an OCI runtime, and as a CNI plugin.
//!
//! Each is a short-lived client of `serve`, and keeps what its next call needs in a `ContainerDir`.

#![forbid(unsafe_code)]

mod choice;
mod cni;
mod container_dir;
mod content_store;
mod engine_socket;
mod error;
mod guest;
mod invocation;
mod names;
mod pod;
mod runtime;

pub use self::cni::answer_cni;
pub use self::error::EngineError;
pub use self::runtime::{OciRuntime, RuntimeOptions};
