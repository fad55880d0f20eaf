//! The old gateway's side of an upgrade. `succession` has the order of the steps.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{self, PathBuf};
use std::process::{Child, Command};
use std::sync::Arc;
use std::time::Duration;
use std::{env, thread};

use cellgate_cell::Channel;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, JoinSet};

use super::lifeline::{Lifeline, block_stop_signals};
use crate::heritage;
use crate::name::CellName;
use crate::service::Service;
use crate::succession::{Estate, Order, PROTOCOL, Progress, Upgraded};

/// The flag with which a gateway starts its successor.
pub const TAKE_OVER: &str = "--take-over";
/// For each step of the new process, and for the calls that are under way to end.
const STEP_TIME: Duration = Duration::from_secs(30);

/// A new process that is able to take every cell over, and has none yet.
pub(super) struct Successor {
    process: Child,
    version: String,
    channel: Channel,
    orders: Channel,
    relay: Channel,
}

/// One that has them.
pub(super) struct Succeeded {
    obeying: JoinHandle<()>,
    draining: JoinSet<()>,
}

/// The path by which this process was started, with its links unresolved, since a package may point them elsewhere.
pub(super) fn own_path() -> io::Result<PathBuf> {
    let (real, name) = (env::current_exe()?, PathBuf::from(env::args_os().next().unwrap_or_default()));
    let on_path: Vec<_> =
        env::split_paths(&env::var_os("PATH").unwrap_or_default()).map(|it| it.join(&name)).collect();
    let mut candidates = if name.components().count() > 1 { vec![name] } else { on_path }.into_iter();
    candidates.find(|path| path.canonicalize().is_ok_and(|it| it == real)).map_or(Ok(real), path::absolute)
}

impl Successor {
    /// If this succeeds, calls are being held back. If not, nothing has changed.
    pub(super) async fn start(
        binary: &path::Path,
        service: &Service,
        lifeline: &Lifeline,
    ) -> Result<Self, String> {
        let spawn = || {
            let (channel, theirs) = Channel::pair()?;
            channel.set_patience(Some(STEP_TIME))?;
            let words = env::args_os().skip(1).filter(|word| word != TAKE_OVER);
            io::Result::Ok((Command::new(binary).args(words).arg(TAKE_OVER).stdin(theirs).spawn()?, channel))
        };
        let (mut process, channel) =
            spawn().map_err(|cause| format!("cannot run {}: {cause}", binary.display()))?;
        let cause = match prepare(&channel, service, lifeline).await {
            Ok((version, orders, relay)) => return Ok(Self { process, version, channel, orders, relay }),
            Err(cause) => cause,
        };
        // Before any call is taken again, since it has the sockets too.
        let ended = process.kill().and_then(|()| process.wait());
        service.gate().resume();
        let binary = binary.display();
        Err(match cause.kind() {
            ErrorKind::WouldBlock => format!("{binary} was not ready in {} seconds", STEP_TIME.as_secs()),
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                let status = ended.ok().and_then(|it| it.code()).map(|code| format!(", with status {code}"));
                format!(
                    "{binary} ended{}. The gateway's standard error may say why",
                    status.unwrap_or_default()
                )
            }
            _ => format!("{binary}: {cause}"),
        })
    }

    /// There is no way back from this.
    pub(super) async fn hand_over(self, service: &Arc<Service>) -> io::Result<(Upgraded, Succeeded)> {
        let Self { process, version, channel, orders, relay } = self;
        let obeying = obey(orders, Arc::clone(service))?;
        channel.set_patience(None)?;
        let draining = service.hand_over(&channel, relay).await?;
        let Progress::Serving { notices } = progress(&channel)? else {
            return Err(ErrorKind::InvalidData.into());
        };
        let upgraded = Upgraded {
            from: env!("CARGO_PKG_VERSION").to_owned(),
            to: version,
            pid: process.id(),
            cells: draining.len(),
            connections: service.open_connections(),
            notices,
        };
        Ok((upgraded, Succeeded { obeying, draining }))
    }
}

/// Gives its version, and the channels for orders and for what is relayed.
async fn prepare(
    channel: &Channel,
    service: &Service,
    lifeline: &Lifeline,
) -> io::Result<(String, Channel, Channel)> {
    let Progress::Started { protocol: PROTOCOL, version } = progress(channel)? else {
        return Err(io::Error::other("it cannot take over from this version. Restart the gateway instead"));
    };
    let paused = tokio::time::timeout(STEP_TIME, service.gate().pause()).await;
    paused.map_err(|_| io::Error::other("a call that is under way did not end. Try again"))?;

    let ((orders, their_orders), (relay, their_relay)) = (Channel::pair()?, Channel::pair()?);
    let (heritage, held): (_, Vec<_>) = heritage::copies()?.into_iter().unzip();
    let descriptors: Vec<_> = [their_orders, their_relay, lifeline.copy()?].into_iter().chain(held).collect();
    let estate = Estate { heritage, open_cells: service.open_cells().await };
    channel.send(&estate, &descriptors.iter().map(OwnedFd::as_fd).collect::<Vec<_>>())?;
    let Progress::Ready = progress(channel)? else { return Err(ErrorKind::InvalidData.into()) };
    Ok((version, orders, relay))
}

fn progress(channel: &Channel) -> io::Result<Progress> {
    match channel.receive()?.0 {
        Progress::Failed(why) => Err(io::Error::other(why)),
        progress => Ok(progress),
    }
}

/// The task ends when the successor has gone.
fn obey(channel: Channel, service: Arc<Service>) -> io::Result<JoinHandle<()>> {
    let (sender, mut orders) = mpsc::unbounded_channel();
    thread::Builder::new().name("orders".into()).spawn(move || {
        // Orders must be obeyed even if this fails.
        block_stop_signals().ok();
        while channel.receive::<(CellName, Order)>().is_ok_and(|order| sender.send(order).is_ok()) {}
    })?;
    Ok(tokio::spawn(async move {
        while let Some(((cell, order), mut answer)) = orders.recv().await {
            let service = Arc::clone(&service);
            tokio::spawn(async move {
                let cut = service.obey(&cell, order).await.try_into().unwrap_or(u32::MAX);
                UnixStream::from_std(answer.required()?.into())?.write_u32(cut).await
            });
        }
    }))
}

impl Succeeded {
    /// Returns when no connection is left, here or in the process before, which needs this one to relay its records.
    /// It returns at once if the successor has gone, since nothing could then be recorded or revoked.
    pub(super) async fn finished(self, predecessor: Option<JoinHandle<()>>) {
        let Self { obeying, mut draining } = self;
        let drained = async {
            while draining.join_next().await.is_some() {}
            if let Some(predecessor) = predecessor {
                predecessor.await.ok();
            }
        };
        tokio::select! {
            _ = obeying => {}
            () = drained => {}
        }
    }
}
