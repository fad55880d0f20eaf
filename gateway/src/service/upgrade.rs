//! The cells' part in an upgrade: handing them over, taking them over, and the time when both processes have traffic.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use cellgate_audit::Record;
use cellgate_cell::{Channel, Descriptors};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinHandle, JoinSet, block_in_place};

use super::Service;
use super::attached::{AttachedCell, Inheritance, OpenCause, Readied};
use crate::error::{GatewayError, Problem, failed_to};
use crate::live::LiveCell;
use crate::name::CellName;
use crate::process::tell_owner;
use crate::succession::{Bequest, CellMemory, OpenCell, Order, Relayed, Upgraded};

const DRAIN_INTERVAL: Duration = Duration::from_millis(100);
/// For a cell's last connections to write their outcomes.
const LAST_RECORDS_TIME: Duration = Duration::from_secs(2);

/// Where to send the outcome.
pub(crate) type UpgradeRequest = oneshot::Sender<Result<Upgraded, GatewayError>>;

/// The cells that a new process is able to take over.
pub(crate) struct ReadiedCells(HashMap<String, Readied>);

impl Service {
    /// Replaces this gateway with the binary that is now on disk. The caller must hold no `Pass`.
    pub async fn upgrade(&self) -> Result<Upgraded, GatewayError> {
        self.refuse_unless_serving()?;
        let (request, outcome) = oneshot::channel();
        // If it is not taken, it is dropped, and waiting fails.
        self.upgrades.get().ok_or(Problem::Stopping)?.send(request).await.ok();
        outcome.await.map_err(|_| Problem::Upgrade("it has just been upgraded or stopped".to_owned()))?
    }

    /// Only the first call gets any.
    pub(crate) fn upgrade_requests(&self) -> mpsc::Receiver<UpgradeRequest> {
        let (sender, requests) = mpsc::channel(1);
        self.upgrades.get_or_init(|| sender);
        requests
    }

    /// A fleet's machines are not handed over. They connect again.
    pub(super) fn handed_over(&self) -> Vec<Arc<LiveCell>> {
        let live = |cell: Arc<AttachedCell>| {
            cell.live().filter(|_| !self.is_in_fleet() || cell.paired_key().is_none())
        };
        self.all().into_iter().filter_map(live).collect()
    }

    pub(crate) async fn open_cells(&self) -> Vec<OpenCell> {
        let mut open = Vec::new();
        for cell in self.handed_over() {
            open.push(OpenCell { name: cell.name.clone(), session_rules: cell.session_rules().await });
        }
        open
    }

    pub(crate) fn open_connections(&self) -> usize {
        self.live().iter().map(|cell| cell.proxy.connections()).sum()
    }

    /// Gives every open cell to the process behind `successor`. Each task ends when its cell has no connection
    /// left here. Call it off the runtime's workers, which may all wait on `relay` until the last cell has gone.
    pub(crate) async fn hand_over(
        self: &Arc<Self>,
        successor: &Channel,
        relay: Channel,
    ) -> io::Result<JoinSet<()>> {
        self.is_stopping.store(true, SeqCst);
        self.retire_from_fleet().await;
        let (mut released, mut draining) = (Vec::new(), JoinSet::new());
        for cell in self.all() {
            released.extend(cell.live().zip(cell.release_sockets().await).map(|(live, it)| (cell, live, it)));
        }
        let relay = self.successor.get_or_init(|| Arc::new(Mutex::new(relay)));
        for (attached, cell, (sockets, greetings)) in released {
            let memory = retire(&cell, attached.is_revoked(), relay);
            let sockets: Vec<_> = sockets.iter().map(OwnedFd::as_fd).collect();
            successor.send(&Bequest::Cell(cell.name.clone(), memory), &sockets)?;
            draining.spawn(async move {
                if let Some(greetings) = greetings {
                    greetings.await.ok();
                }
                while cell.proxy.connections() > 0 {
                    tokio::time::sleep(DRAIN_INTERVAL).await;
                }
                cell.proxy.settle(LAST_RECORDS_TIME).await;
            });
        }
        successor.send(&Bequest::Done, &[]).map(|()| draining)
    }

    pub(crate) async fn cut_in_predecessor(&self, cells: &[CellName]) {
        for cell in cells {
            self.predecessor.order(cell, Order::Cut).await;
        }
    }

    /// Carries out a successor's order, here and in any earlier process. Returns how many connections that cut.
    pub(crate) async fn obey(&self, name: &CellName, order: Order) -> usize {
        let here = async {
            let proxy = Arc::clone(&self.named(name.as_str())?.live()?.proxy);
            let grace = match order {
                Order::Revoke => return Some(proxy.revoke()),
                Order::CloseIdle => {
                    proxy.close_idle();
                    return None;
                }
                Order::Cut => Duration::ZERO,
                Order::Settle(grace) => grace,
            };
            let open = proxy.connections();
            proxy.settle(grace).await;
            Some(open)
        };
        let (here, earlier) = tokio::join!(here, self.predecessor.order(name, order));
        here.unwrap_or(0) + earlier
    }

    /// Fails, and names the cell, if any that is open in the running gateway could not be opened here.
    pub(crate) async fn ready(self: &Arc<Self>, open: Vec<OpenCell>) -> Result<ReadiedCells, String> {
        let mut readying = JoinSet::new();
        for OpenCell { name, session_rules } in open {
            let cell =
                self.named(name.as_str()).ok_or_else(|| format!("it cannot read the stored cell {name}"))?;
            let service = Arc::clone(self);
            readying.spawn(async move { (Box::pin(cell.ready(&service, session_rules)).await, cell) });
        }
        let mut readied = HashMap::new();
        for (outcome, cell) in readying.join_all().await {
            match outcome {
                Ok(ready) => drop(readied.insert(cell.name.to_string(), ready)),
                Err(_) if cell.is_revoked() => {}
                Err(error) => return Err(format!("it cannot open cell {}: {error}", cell.name)),
            }
        }
        Ok(ReadiedCells(readied))
    }

    /// Opens each cell as `predecessor` hands it over. Gives those whose connections there must be cut: they
    /// have failed to open, or their declaration has given them another policy.
    pub(crate) async fn take_over(
        self: &Arc<Self>,
        predecessor: &Channel,
        mut readied: ReadiedCells,
    ) -> io::Result<Vec<CellName>> {
        let mut opening = JoinSet::new();
        while let (Bequest::Cell(name, state), sockets) = predecessor.receive::<Bequest>()? {
            let Some((cell, readied)) = self.named(name.as_str()).zip(readied.0.remove(name.as_str())) else {
                continue;
            };
            let (service, inheritance) = (Arc::clone(self), Some(Inheritance { readied, sockets, state }));
            opening.spawn(async move {
                let earlier = cell.stored().fingerprint;
                let is_open = cell.open_with(&service, OpenCause::Restart, inheritance).await.is_ok();
                (!is_open || cell.stored().fingerprint != earlier).then_some(name)
            });
        }
        Ok(opening.join_all().await.into_iter().flatten().collect())
    }

    /// Writes and counts for the predecessor. The task ends when that has finished.
    pub(crate) fn follow(self: &Arc<Self>, orders: Channel, relay: Channel) -> JoinHandle<()> {
        *self.predecessor.0.lock() = Some(orders);
        let service = Arc::clone(self);
        tokio::task::spawn_blocking(move || {
            while relay
                .receive()
                .and_then(|(asked, _): (_, Descriptors)| service.answer_relayed(&relay, asked))
                .is_ok()
            {}
            *service.predecessor.0.lock() = None;
        })
    }

    fn answer_relayed(
        self: &Arc<Self>,
        relay: &Channel,
        (name, asked): (CellName, Relayed<'static>),
    ) -> io::Result<()> {
        let cell = self.named(name.as_str()).and_then(|cell| cell.live());
        match asked {
            Relayed::Record(record) => {
                let write =
                    |cell: Arc<LiveCell>| cell.log.log().write_relayed(*record).map_err(|it| it.to_string());
                let written = cell.ok_or_else(|| "the cell is closed".to_owned()).and_then(write);
                relay.send(&written.map(|written| written.seq()), &[])
            }
            Relayed::Revoke(by) => {
                // Not waited for, since what it cuts there is recorded through this channel.
                let service = Arc::clone(self);
                tokio::spawn(async move { service.revoke(name.as_str(), &by).await.map_err(tell_owner) });
                relay.send(&(), &[])
            }
            Relayed::Spending(spending) => {
                let spend =
                    |cell: Arc<LiveCell>| Handle::current().block_on(cell.ledger.spend_relayed(spending));
                relay.send(&cell.map_or(Err(u64::MAX), spend), &[])
            }
        }
    }
}

/// Cuts what is open here, and leaves the record and the store to the successor.
pub(super) fn revoke_through(
    relay: &Mutex<Channel>,
    cell: &AttachedCell,
    by: &str,
) -> Result<usize, GatewayError> {
    block_in_place(|| {
        let asked = ask::<()>(relay, &cell.name, &Relayed::Revoke(by.to_owned()));
        let cut = cell.live().map_or(0, |live| live.proxy.revoke());
        asked.map(|()| cut).map_err(failed_to("tell the new gateway"))
    })
}

/// From here on its records and its upload counts are the successor's.
fn retire(cell: &LiveCell, is_revoked: bool, relay: &Arc<Mutex<Channel>>) -> CellMemory {
    let (name, channel) = (cell.name.clone(), Arc::clone(relay));
    cell.log.hand_over(Box::new(move |record: &Record<'_>| {
        ask::<Result<u64, String>>(&channel, &name, &Relayed::Record(Box::new(record.clone())))?
            .map_err(io::Error::other)
    }));
    let (name, channel) = (cell.name.clone(), Arc::clone(relay));
    let spend = move |spending| ask(&channel, &name, &Relayed::Spending(spending)).unwrap_or(Err(u64::MAX));
    let (spent, (names, answers)) = (cell.ledger.hand_over(Arc::new(spend)), cell.proxy.retire());
    CellMemory { names, answers, spent, is_revoked }
}

fn ask<T: DeserializeOwned>(channel: &Mutex<Channel>, cell: &CellName, asked: &Relayed<'_>) -> io::Result<T> {
    let channel = channel.lock();
    channel.send(&(cell, asked), &[])?;
    Ok(channel.receive()?.0)
}
