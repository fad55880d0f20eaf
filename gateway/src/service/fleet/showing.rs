//! Tells the database of the cells that are here. A change of state goes at once. Counts wait their turn, so that
//! the cost of showing them has a bound.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use cellgate_fleet::Shown;
use cellgate_proxy::Counts;
use serde::Serialize;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::{Fleet, Result};
use crate::error::failed_to;
use crate::service::Service;
use crate::service::attached::AttachedCell;
use crate::status::{CellStatus, MachineStatus};

const INTERVAL: Duration = Duration::from_millis(200);
/// Each cell of a gateway makes the counts of all wait this much longer, within the bounds.
const WAIT_FOR_EACH: Duration = Duration::from_millis(20);
const WAITS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_mins(1));
/// A cell works without the database, so a slow one does not hold up its making for longer.
const MAX_SHOWING_WAIT: Duration = Duration::from_secs(2);
/// For what no sketch shows.
const REFRESH: Duration = Duration::from_mins(10);

/// What is quick to learn of a cell, and shows whether its status has changed.
#[derive(Default)]
struct Sketch {
    state: State,
    questions: Option<String>,
    traffic: [u64; 4],
}

#[derive(Default, PartialEq)]
struct State {
    /// The address of its snapshot, which a reload or a new start replaces.
    terms: usize,
    is_revoked: bool,
    /// Of a machine: its connections, and when one last ended.
    presence: Option<(usize, Instant)>,
}

type Sketches = HashMap<String, (Sketch, Instant)>;

impl Fleet {
    pub(super) async fn keep_showing(self: Arc<Self>, service: Arc<Service>) {
        let (mut shown, mut joining) = (None, 0);
        while !service.is_stopping.load(SeqCst) {
            let waiting = std::mem::take(&mut *self.awaiting_showing.lock());
            // What the database has is not known after a failure, or after it has given this gateway up.
            let is_rejoined = std::mem::replace(&mut joining, self.joinings.load(SeqCst)) != joining;
            if self.is_in_touch() {
                let showing = self.show(&service, shown.take().filter(|_| !is_rejoined)).await;
                shown = showing.inspect_err(|error| tracing::debug!(%error, "the cells were not shown")).ok();
            } else {
                shown = None;
            }
            drop(waiting);
            timeout(INTERVAL, self.showing_is_awaited.notified()).await.ok();
        }
    }

    /// Returns when the database has been told of every cell that is here now, or that has failed.
    pub(super) async fn until_shown(&self) {
        let (shown, is_shown) = oneshot::channel();
        self.awaiting_showing.lock().push(shown);
        self.showing_is_awaited.notify_one();
        timeout(MAX_SHOWING_WAIT, is_shown).await.ok();
    }

    async fn show(self: &Arc<Self>, service: &Service, shown: Option<Sketches>) -> Result<Sketches> {
        let (is_whole, mut earlier, cells) = (shown.is_none(), shown.unwrap_or_default(), service.all());
        let wait =
            WAIT_FOR_EACH.saturating_mul(cells.len().try_into().unwrap_or(u32::MAX)).clamp(WAITS.0, WAITS.1);
        let (mut sketches, mut changed) = (Sketches::new(), Vec::new());
        for cell in cells.iter().filter(|cell| cell.was_opened()) {
            let (name, sketch) = (cell.name.to_string(), Sketch::of(service, cell)?);
            let before = earlier.remove(&name);
            let has_news = before.as_ref().is_none_or(|(before, _)| before.questions != sketch.questions);
            if has_news && sketch.questions.is_some() && sketch.state.presence.is_some() {
                let (fleet, name) = (Arc::clone(self), name.clone());
                // If this fails, the question waits for the owner.
                tokio::spawn(async move { fleet.recall_answers(&name).await.is_ok() });
            }
            let is_current = |(before, when): &(Sketch, Instant)| {
                let is_idle = before.traffic == sketch.traffic && sketch.state.terms != 0;
                !has_news
                    && before.state == sketch.state
                    && when.elapsed() < if is_idle { REFRESH } else { wait }
            };
            let kept = before.filter(is_current);
            if kept.is_none() {
                changed.push(self.shown(service, cell, sketch.questions.clone()).await?);
            }
            sketches.insert(name, kept.unwrap_or((sketch, Instant::now())));
        }
        let gone: Vec<_> = earlier.into_keys().collect();
        if is_whole || !changed.is_empty() || !gone.is_empty() {
            self.database().show(&self.name, &changed, (!is_whole).then_some(&gone)).await?;
        }
        Ok(sketches)
    }

    async fn shown(
        &self,
        service: &Service,
        cell: &AttachedCell,
        questions: Option<String>,
    ) -> Result<Shown> {
        let (status, is_machine) = match cell.paired_key() {
            Some(key) => (json(&self.machine_here(service.machines.status(&key, cell).await))?, true),
            None => (json(&self.cell_here(cell.status().await))?, false),
        };
        let labels = (*cell.stored().attachment.labels).clone();
        Ok(Shown { name: cell.name.to_string(), is_machine, labels, status, questions })
    }

    pub(super) fn cell_here(&self, status: CellStatus) -> CellStatus {
        CellStatus { gateway: Some(self.name.clone()), ..status }
    }

    /// Its policy is the database's copy, so what this gateway's files hold is no cause for a warning.
    pub(super) fn machine_here(&self, mut status: MachineStatus) -> MachineStatus {
        status.traffic =
            status.traffic.map(|traffic| CellStatus { warning: None, ..self.cell_here(traffic) });
        status
    }
}

impl Sketch {
    fn of(service: &Service, cell: &AttachedCell) -> Result<Self> {
        let presence = cell.paired_key().map(|key| service.machines.presence(&key));
        let state = State { terms: 0, is_revoked: cell.is_revoked(), presence };
        let Some(live) = cell.live() else { return Ok(Self { state, ..Self::default() }) };
        let (Counts { allowed, refused, bytes_in, .. }, questions) =
            (live.proxy.counts(), Vec::from_iter(live.questions()));
        Ok(Self {
            state: State { terms: Arc::as_ptr(&live.proxy.snapshot()).addr(), ..state },
            questions: (!questions.is_empty()).then(|| json(&questions)).transpose()?,
            traffic: [live.proxy.connections() as u64, allowed, refused.values().sum(), bytes_in],
        })
    }
}

fn json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(failed_to("describe a cell"))
}
