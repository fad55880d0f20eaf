//! What a gateway and its successor say to each other. Two versions of cellgate speak it, so any change that the
//! older could not read needs a new [`PROTOCOL`].
//!
//! ```text
//!  old                                           new
//!   starts the binary                       ◀── Started
//!   holds calls back; Estate               ──▶  loads every policy and secret
//!                                           ◀── Ready, or Failed: the old one carries on
//!   stops reading; a Cell each; Done       ──▶  opens the logs, and reads
//!                                           ◀── Serving
//!   finishes its connections; Relayed      ──▶  writes their records
//!                                           ◀── an Order, if a cell is revoked, changed or ended
//! ```

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use cellgate_audit::Record;
use cellgate_cell::Channel;
use cellgate_proxy::{GivenNames, Spending, StandingAnswers, UploadCounts};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::task::block_in_place;

use crate::name::CellName;

pub(crate) const PROTOCOL: u32 = 2;
/// How long an order may take, beyond any grace that it gives.
const ORDER_TIME: Duration = Duration::from_secs(5);

/// What an upgrade did.
#[derive(Debug, Deserialize, Serialize)]
pub struct Upgraded {
    /// The version that was running.
    pub from: String,
    /// The version that is.
    pub to: String,
    /// The process that now serves.
    pub pid: u32,
    /// How many open cells it took over.
    pub cells: usize,
    /// How many connections the old process is finishing.
    pub connections: usize,
    /// What the new one said as it started.
    pub notices: Vec<String>,
}

/// From the new process.
#[derive(Deserialize, Serialize)]
pub(crate) enum Progress {
    Started { protocol: u32, version: String },
    Ready,
    Failed(String),
    Serving { notices: Vec<String> },
}

/// With the channels for each [`Order`] and for what is [`Relayed`], the lifeline, and a descriptor for each name in `heritage`.
#[derive(Deserialize, Serialize)]
pub(crate) struct Estate {
    pub(crate) heritage: Vec<String>,
    pub(crate) open_cells: Vec<OpenCell>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct OpenCell {
    pub(crate) name: CellName,
    /// From `allow --session`. They are part of the policy that the new process must be able to load.
    pub(crate) session_rules: Vec<String>,
}

#[derive(Deserialize, Serialize)]
pub(crate) enum Bequest {
    /// With the sockets of its source.
    Cell(CellName, CellMemory),
    Done,
}

/// What a cell has that is not in the store.
#[derive(Deserialize, Serialize)]
pub(crate) struct CellMemory {
    pub(crate) names: GivenNames,
    pub(crate) answers: StandingAnswers,
    pub(crate) spent: UploadCounts,
    /// `[[on]]` may have done that since the store was read.
    pub(crate) is_revoked: bool,
}

/// What the old process can no longer do itself. Each is sent with the cell's name.
#[derive(Deserialize, Serialize)]
pub(crate) enum Relayed<'a> {
    /// Answered by its `seq`, or by why it was not written.
    Record(Box<Record<'a>>),
    Spending(Spending),
    /// For `[[on]]`, with what the log is to name.
    Revoke(String),
}

/// Sent with the cell's name, and a socket for the number of connections that it cut.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) enum Order {
    Revoke,
    Cut,
    CloseIdle,
    /// End every connection within this time, and write no more.
    Settle(Duration),
}

/// The way to the gateway that this one replaced. It is empty if there was none, or that has finished.
#[derive(Default)]
pub(crate) struct Predecessor(pub(crate) Mutex<Option<Channel>>);

impl Predecessor {
    /// Returns once it is carried out, with the number of connections that it cut.
    pub(crate) async fn order(&self, cell: &CellName, order: Order) -> usize {
        if self.0.lock().is_none() {
            return 0;
        }
        let grace = if let Order::Settle(grace) = order { grace } else { Duration::ZERO };
        let carried_out = async {
            let (mut answer, theirs) = UnixStream::pair()?;
            block_in_place(|| self.send(cell, order, theirs))?;
            tokio::time::timeout(grace + ORDER_TIME, answer.read_u32()).await?
        };
        let cut =
            carried_out.await.inspect_err(|error| tracing::debug!(%error, "the last gateway did not answer"));
        cut.unwrap_or(0) as usize
    }

    /// A channel that has failed is closed, on which the other process cuts all that it has.
    fn send(&self, cell: &CellName, order: Order, answer: UnixStream) -> io::Result<()> {
        let mut slot = self.0.lock();
        let channel = slot.take().ok_or(io::ErrorKind::NotConnected)?;
        channel.set_patience(Some(ORDER_TIME))?;
        channel.send(&(cell, order), &[answer.as_fd()]).map(|()| *slot = Some(channel))
    }
}
