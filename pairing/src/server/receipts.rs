//! Puts a machine's events in its log, each exactly once. Every record carries the event's own number, so the log
//! itself says what has been received, even after a crash.

use std::collections::HashMap;
use std::sync::Arc;

use cellgate_gateway::{CellName, GatewayError, LiveCell};
use cellgate_policy_lang::{Origin, Policy};
use cellgate_proxy::{Report, Reported};

use crate::protocol::{Batch, MachineEvent, SentCaller};

/// Runs beyond these are forgotten, and looked up in the log if they are heard from again.
const MAX_RUNS: usize = 4096;

/// By the key of each machine that is connected, or was lately.
#[derive(Default)]
pub(super) struct Receipts(parking_lot::Mutex<HashMap<String, Arc<MachineReceipts>>>);

/// The number of the last event that each run has in the log.
#[derive(Default)]
pub(super) struct MachineReceipts(tokio::sync::Mutex<HashMap<u64, u64>>);

impl Receipts {
    pub(super) fn of(&self, key: &str) -> Arc<MachineReceipts> {
        let mut machines = self.0.lock();
        // Only when it would grow, so that this is seldom.
        if machines.len() == machines.capacity() {
            machines.retain(|_, receipts| Arc::strong_count(receipts) > 1);
        }
        Arc::clone(machines.entry(key.to_owned()).or_default())
    }
}

impl MachineReceipts {
    pub(super) async fn record(
        self: Arc<Self>,
        live: Arc<LiveCell>,
        batch: Batch,
    ) -> Result<(), GatewayError> {
        let mut receipts = self.0.lock().await;
        let (cell, run) = (qualified(&live, &batch.cell), Arc::<str>::from(format!("{:016x}", batch.run)));
        // It is taken out, so that after a failure below the log is asked how far this got.
        let mut last = match receipts.remove(&batch.run) {
            Some(last) => last,
            None if batch.is_resent => live.last_reported(&run)?,
            None => 0,
        };
        let (policy, mut activities) = (Arc::clone(&live.proxy().snapshot().policy), Vec::new());
        for (number, event) in (batch.first..u64::MAX).zip(batch.events) {
            if number <= last {
                continue;
            }
            last = number;
            if let MachineEvent::Activity(activity) = event {
                activities.push((number, activity));
            } else if let Some(event) = reported(event, &policy) {
                // Records keep the order of their numbers. This also fails once the log is being closed.
                live.record_activities(&cell, &run, &std::mem::take(&mut activities))?;
                let (cell, run) = (Arc::clone(&cell), Arc::clone(&run));
                live.proxy().record_report(Report { cell, run, number, event }).await?;
            }
        }
        live.record_activities(&cell, &run, &activities)?;
        if receipts.len() >= MAX_RUNS {
            receipts.clear();
        }
        receipts.insert(batch.run, last);
        Ok(())
    }
}

/// What the records call one of a machine's cells.
pub(super) fn qualified(machine: &LiveCell, cell: &CellName) -> Arc<str> {
    format!("{}/{cell}", machine.name()).into()
}

/// For the checkpoint. `None` if it is no traffic, or names no host.
fn reported(event: MachineEvent, policy: &Policy) -> Option<Reported> {
    let refused = |kind: fn(_, _) -> Reported, caller: SentCaller, host: String, port| {
        Some(kind(caller.under(policy), Origin { host: host.parse().ok()?, port }))
    };
    match event {
        MachineEvent::Activity(_) => None,
        MachineEvent::Inbound(visit) => Some(match visit.refusal() {
            Some((reason, detail)) => Reported::InboundRefused(visit.port, reason, detail),
            None => Reported::Inbound(visit.port),
        }),
        MachineEvent::Lookup(lookup) => Some(Reported::Lookup(lookup)),
        MachineEvent::Datagram { caller, host, port } => refused(Reported::Datagram, caller, host, port),
        MachineEvent::Unsent { caller, host, port } => refused(Reported::Unsent, caller, host, port),
    }
}
