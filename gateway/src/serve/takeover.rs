//! The new gateway's side of an upgrade. `succession` has the order of the steps.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use cellgate_cell::Channel;
use tokio::task::JoinHandle;

use crate::heritage;
use crate::service::Service;
use crate::succession::{Estate, OpenCell, PROTOCOL, Progress};

/// The running gateway has started this process, and holds its calls back.
pub(super) struct Takeover {
    channel: Channel,
    orders: Channel,
    relay: Channel,
    open_cells: Vec<OpenCell>,
}

/// Tells the running gateway how this one's start has ended.
pub(super) struct Outcome(Channel);

impl Takeover {
    /// Takes the channel from standard input, and receives the heritage. Also gives the lifeline.
    pub(super) fn begin() -> io::Result<(Self, Outcome, OwnedFd)> {
        let socket = io::stdin().as_fd().try_clone_to_owned()?;
        // No program that a secret runs may inherit it.
        rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
        let (outcome, channel) = (Outcome(socket.try_clone()?.into()), Channel::from(socket));
        let version = env!("CARGO_PKG_VERSION").to_owned();
        channel.send(&Progress::Started { protocol: PROTOCOL, version }, &[])?;
        let (Estate { heritage, open_cells }, mut descriptors) = channel.receive()?;
        let orders = descriptors.required()?.into();
        let (relay, lifeline) = (descriptors.required()?.into(), descriptors.required()?);
        heritage::receive(heritage.into_iter().zip(descriptors));
        Ok((Self { channel, orders, relay, open_cells }, outcome, lifeline))
    }

    /// Call it once all else that could fail has been done. The task ends when the old process has finished.
    pub(super) async fn complete(self, service: &Arc<Service>) -> io::Result<JoinHandle<()>> {
        let Self { channel, orders, relay, open_cells } = self;
        let readied = service.ready(open_cells).await.map_err(io::Error::other)?;
        // Any port that this version has no use for.
        heritage::receive([]);
        channel.send(&Progress::Ready, &[])?;
        let changed = service.take_over(&channel, readied).await?;
        let following = service.follow(orders, relay);
        service.cut_in_predecessor(&changed).await;
        Ok(following)
    }
}

impl Outcome {
    pub(super) fn report(self, started: Result<&[String], String>) {
        let progress = started.map_or_else(Progress::Failed, |it| Progress::Serving { notices: it.to_vec() });
        // If the old process has gone, there is nobody to tell.
        self.0.send(&progress, &[]).ok();
    }
}
