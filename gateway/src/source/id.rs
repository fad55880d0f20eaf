//! What ties a cell to the very namespace or device that was attached, since names are used again.

use std::path::{Path, PathBuf};

use cellgate_cell::{InterfaceId, Namespace, NamespaceId};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum SourceId {
    Namespace(NamespaceId),
    Interface(InterfaceId),
}

/// Whether a source is still there.
pub(crate) enum Presence {
    /// With a path to it, if it is a namespace and one is known.
    Here(Option<PathBuf>),
    Gone,
}

/// How far to go in telling a namespace from a later one with its inode.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum Check {
    /// Exact for as long as the cell's sockets hold the namespace.
    FromOutside,
    /// Costs a process.
    ByEntering,
}

impl SourceId {
    pub(super) fn namespace(&self) -> Option<&NamespaceId> {
        if let Self::Namespace(id) = self { Some(id) } else { None }
    }

    pub(crate) fn interface(&self) -> Option<InterfaceId> {
        if let Self::Interface(id) = self { Some(*id) } else { None }
    }
}

/// A failure to look is no proof that it is gone. Wiring checks again.
pub(super) fn find_namespace(id: &NamespaceId, usual: Option<&Path>, check: Check) -> Presence {
    let is_another = |path: &Path| Namespace::at(path).identify().is_ok_and(|found| found != *id);
    match id.find(usual) {
        Ok(None) => Presence::Gone,
        Ok(Some(path)) if check == Check::ByEntering && is_another(&path) => Presence::Gone,
        found => Presence::Here(found.ok().flatten()),
    }
}
