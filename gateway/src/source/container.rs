//! A container or a pod that the OCI runtime started.

use std::fmt;
use std::path::PathBuf;

use cellgate_cell::{Descriptors, Earlier, NamespaceId};
use cellgate_policy_lang::Policy;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::Netns;
use super::captured::{Captured, Holder};
use crate::error::GatewayError;

/// What `cellgate runtime` tells `serve` about a container.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Container {
    /// Where the runtime reports.
    socket: PathBuf,
    /// A pod's outlasts its containers. A lone container's does not exist yet.
    pub(super) namespace: Option<Netns>,
    /// The host's files that it is given, and whether it can write them.
    pub(super) shared: Vec<(PathBuf, bool)>,
    was_expected: bool,
}

impl Container {
    /// One with a network namespace of its own. `shared` is its mounts, and whether each is writable.
    pub fn alone(socket: PathBuf, shared: Vec<(PathBuf, bool)>) -> Self {
        Self { socket, namespace: None, shared, was_expected: false }
    }

    /// A pod, whose containers share `namespace`.
    pub fn pod(socket: PathBuf, namespace: Netns) -> Self {
        Self { namespace: Some(namespace), ..Self::alone(socket, Vec::new()) }
    }

    /// A file that exists until the container has gone, whatever becomes of the gateway: it is in the runtime's folder.
    pub(crate) fn witness(&self) -> PathBuf {
        self.socket.with_file_name("running")
    }

    /// Notes that it now has a gateway, and says what had become of the last.
    pub(super) fn expect(&mut self, inherited: Option<Descriptors>) -> Earlier {
        match (std::mem::replace(&mut self.was_expected, true), inherited) {
            (_, Some(sockets)) => Earlier::HandedOver(sockets),
            (true, None) => Earlier::Stopped,
            (false, None) => Earlier::Never,
        }
    }

    /// For a cell that has ended.
    pub(crate) fn dismiss(&self) {
        cellgate_cell::Container::dismiss(&self.socket);
    }

    pub(super) fn wire(
        &self,
        policy: &Policy,
        id: Option<&NamespaceId>,
        earlier: Earlier,
    ) -> Result<Captured, GatewayError> {
        let path = self.namespace.as_ref().zip(id).map(|(namespace, id)| namespace.path_to(id));
        let namespace = path.as_deref().zip(id);
        let (sender, network) = oneshot::channel();
        // Nobody receives once the cell is detached, and the network then closes.
        let deliver = move |network| drop(sender.send(network));
        let (reception, identity) =
            cellgate_cell::Container::expect(&self.socket, policy, namespace, earlier, deliver)?;
        Ok(Captured::awaited(network, identity, Holder::Container(reception)))
    }
}

impl fmt::Display for Container {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(f, "pod {namespace}"),
            None => f.write_str("container"),
        }
    }
}
