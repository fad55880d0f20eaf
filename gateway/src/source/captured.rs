//! What the kernel's sources have in common: a captured network, read by an `Intake`.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use cellgate_cell::{Container, Identity, Interface, NamespaceId, Network};
use cellgate_proxy::Proxy;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, block_in_place};
use tokio_util::sync::CancellationToken;

use crate::error::{GatewayError, failed_to};
use crate::intake::Intake;
use crate::live::Adopt;

/// A container's namespace and a path to it, once its runtime has made one.
pub(crate) type Reported = Arc<OnceLock<(NamespaceId, PathBuf)>>;

/// What must live as long as the network is read.
pub(super) enum Holder {
    Nothing,
    Interface(Interface),
    Container(Container),
}

pub(crate) struct Captured {
    network: oneshot::Receiver<Network>,
    /// Missing if programs cannot be known.
    identity: Option<Identity>,
    holder: Holder,
    lacks_dhcp: bool,
}

pub(crate) struct Reading {
    stopped: CancellationToken,
    /// Whether the task is to give its sockets, and not close them.
    is_handed_over: Arc<AtomicBool>,
    task: JoinHandle<io::Result<Vec<OwnedFd>>>,
}

impl Captured {
    pub(super) fn ready(network: Network, holder: Holder) -> Self {
        let (sender, receiver) = oneshot::channel();
        let lacks_dhcp = network.capture.has_guests() && network.dhcp.is_none();
        drop(sender.send(network));
        Self { network: receiver, identity: None, holder, lacks_dhcp }
    }

    pub(super) fn awaited(network: oneshot::Receiver<Network>, identity: Identity, holder: Holder) -> Self {
        Self { network, identity: Some(identity), holder, lacks_dhcp: false }
    }

    pub(super) fn reported(&self) -> Option<Reported> {
        if let Holder::Container(container) = &self.holder { Some(container.namespace()) } else { None }
    }

    /// It is for the guests of a device, and another server has the port of DHCP.
    pub(super) fn lacks_dhcp(&self) -> bool {
        self.lacks_dhcp
    }

    pub(super) fn adopt(&self) -> Option<Adopt> {
        let identity = self.identity.clone()?;
        Some(Arc::new(move |policy| identity.adopt(policy)))
    }

    pub(super) fn start(self, proxy: &Arc<Proxy>) -> Result<Reading, GatewayError> {
        let Self { mut network, identity, holder, .. } = self;
        let (proxy, stopped) = (Arc::clone(proxy), CancellationToken::new());
        let identity = identity.unwrap_or_else(Identity::unavailable);
        let start = move |network| {
            Intake::start(network, &identity, &proxy).map_err(failed_to("watch the cell's network"))
        };
        let started = network.try_recv().ok().map(&start).transpose()?;
        let (until, is_handed_over) = (stopped.clone(), Arc::new(AtomicBool::new(false)));
        let keeps_sockets = Arc::clone(&is_handed_over);
        let task = tokio::spawn(async move {
            let start = |network| {
                start(network).inspect_err(|error| tracing::warn!(%error, "a container stays closed")).ok()
            };
            let intake = match started {
                Some(intake) => Some(intake),
                None => until.run_until_cancelled(&mut network).await.and_then(Result::ok).and_then(start),
            };
            until.cancelled().await;
            if !keeps_sockets.load(SeqCst) {
                if let Some(intake) = intake {
                    intake.close().await;
                }
                // Dropping it talks to the kernel, and waits for threads.
                block_in_place(|| drop(holder));
                return Ok(Vec::new());
            }
            let mut sockets = Vec::from_iter(block_in_place(|| holder.hand_over())?);
            // A container may have been wired at the last moment.
            if let Some(intake) = intake.or_else(|| network.try_recv().ok().and_then(start)) {
                sockets.extend(intake.hand_over().await?);
            }
            Ok(sockets)
        });
        Ok(Reading { stopped, is_handed_over, task })
    }
}

impl Holder {
    fn hand_over(self) -> io::Result<Option<OwnedFd>> {
        match self {
            Self::Nothing => Ok(None),
            Self::Interface(interface) => Ok(Some(interface.hand_over())),
            Self::Container(container) => container.hand_over().map(Some),
        }
    }
}

impl Reading {
    /// Returns once every socket is closed.
    pub(super) async fn stop(self) {
        self.stopped.cancel();
        if let Err(error) = self.task.await {
            tracing::warn!(%error, "a source did not stop cleanly");
        }
    }

    pub(super) async fn hand_over(self) -> io::Result<Vec<OwnedFd>> {
        self.is_handed_over.store(true, SeqCst);
        self.stopped.cancel();
        self.task.await?
    }
}
