//! What the kernel's sources have in common: a captured network, read by an `Intake`.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use cellgate_cell::{Container, Identity, Interface, NamespaceId, Network};
use cellgate_proxy::Proxy;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::error::{GatewayError, failed_to};
use crate::intake::Intake;
use crate::live::Adopt;

/// A container's namespace and a path to it, once its runtime has made one.
pub(crate) type Reported = Arc<OnceLock<(NamespaceId, PathBuf)>>;

/// What must live as long as the network is read.
pub(super) enum Holder {
    Nothing,
    Interface(#[expect(dead_code, reason = "it is held for what dropping it does")] Interface),
    Container(Container),
}

pub(crate) struct Captured {
    network: oneshot::Receiver<Network>,
    /// Missing if programs cannot be known.
    identity: Option<Identity>,
    holder: Holder,
}

pub(crate) struct Reading {
    stopped: CancellationToken,
    task: JoinHandle<()>,
}

impl Captured {
    pub(super) fn ready(network: Network, holder: Holder) -> Self {
        let (sender, receiver) = oneshot::channel();
        drop(sender.send(network));
        Self { network: receiver, identity: None, holder }
    }

    pub(super) fn awaited(network: oneshot::Receiver<Network>, identity: Identity, holder: Holder) -> Self {
        Self { network, identity: Some(identity), holder }
    }

    pub(super) fn reported(&self) -> Option<Reported> {
        if let Holder::Container(container) = &self.holder { Some(container.namespace()) } else { None }
    }

    pub(super) fn adopt(&self) -> Option<Adopt> {
        let identity = self.identity.clone()?;
        Some(Arc::new(move |policy| identity.adopt(policy)))
    }

    pub(super) fn start(self, proxy: &Arc<Proxy>) -> Result<Reading, GatewayError> {
        let Self { mut network, identity, holder } = self;
        let (proxy, stopped) = (Arc::clone(proxy), CancellationToken::new());
        let identity = identity.unwrap_or_else(Identity::unavailable);
        let start = move |network| {
            Intake::start(network, &identity, &proxy).map_err(failed_to("watch the cell's network"))
        };
        let started = network.try_recv().ok().map(&start).transpose()?;
        let until = stopped.clone();
        let task = tokio::spawn(async move {
            let intake = match started {
                Some(intake) => Some(intake),
                None => until.run_until_cancelled(network).await.and_then(Result::ok).and_then(|network| {
                    start(network)
                        .inspect_err(|error| tracing::warn!(%error, "a container stays closed"))
                        .ok()
                }),
            };
            until.cancelled().await;
            if let Some(intake) = intake {
                intake.close().await;
            }
            // Dropping it talks to the kernel, and waits for threads.
            tokio::task::block_in_place(|| drop(holder));
        });
        Ok(Reading { stopped, task })
    }
}

impl Reading {
    /// Returns once every socket is closed.
    pub(super) async fn stop(self) {
        self.stopped.cancel();
        self.task.await.unwrap_or_else(|error| tracing::warn!(%error, "a source did not stop cleanly"));
    }
}
