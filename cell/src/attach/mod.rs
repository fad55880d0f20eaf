//! Cells that something else made: a network namespace, the guests behind a device, a container.
//!
//! Each is wired so that it stays closed when its handle is dropped or the process dies, and can
//! then be wired again. Only `unwire` undoes the wiring.

mod container;
mod error;
mod helper;
mod interface;
mod namespace;
mod namespace_id;
mod oci;

pub use self::container::{Container, Earlier};
pub use self::error::AttachError;
pub(crate) use self::helper::{NAME as HELPER, main as helper_main};
pub use self::interface::{Interface, InterfaceId};
pub use self::namespace::{Namespace, OtherLinks};
pub use self::namespace_id::NamespaceId;
pub use self::oci::{OciConfig, OciProcess};
