//! Puts a machine's events in its log, each exactly once. Every record carries the event's own number, so the log
//! itself says what has been received, even after a crash.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use cellgate_audit::{NewRecord, Refused, Traffic, last_reported};
use cellgate_policy_lang::{Origin, Reason};
use tokio::sync::Mutex;

use crate::error::{GatewayError, Problem, blocking, failed_to};
use crate::gate::Gate;
use crate::pairing::{Batch, Happening};
use crate::trajectory::Trajectory;

/// Runs beyond these are forgotten, and looked up in the log if they are heard from again.
const MOST_RUNS: usize = 4096;

/// The number of the last event that each run has in the log.
#[derive(Default)]
pub(super) struct Receipts(Mutex<HashMap<u64, u64>>);

impl Receipts {
    pub(super) async fn record(&self, gate: &Arc<Gate>, batch: Batch) -> Result<(), GatewayError> {
        let mut receipts = self.0.lock().await;
        let run = format!("{:016x}", batch.run);
        let mut last = match receipts.get(&batch.run) {
            Some(last) => *last,
            None if batch.is_resent => {
                let (run, gate) = (run.clone(), Arc::clone(gate));
                blocking(move || {
                    last_reported(gate.log.path(), &run)
                        .map_err(io::Error::other)
                        .map_err(failed_to("read the log"))
                })
                .await?
            }
            None => 0,
        };
        if gate.proxy.is_settled() {
            return Err(Problem::Closed("it is being closed".to_owned()).into());
        }
        if receipts.len() >= MOST_RUNS {
            receipts.clear();
        }
        let (cell, log, policy) = (gate.cell_on_machine(&batch.cell), gate.log.log(), gate.terms().policy);
        let trajectory = Trajectory::new(log, &gate.proxy, &policy);
        for (number, happening) in (batch.first..u64::MAX).zip(batch.events) {
            if number <= last {
                continue;
            }
            let write = |record: NewRecord<'_>| log.defer(record.in_cell(Some(&cell)).reported(&run, number));
            let is_datagram = matches!(happening, Happening::Datagram { .. });
            match happening {
                Happening::Activity(activity) => write(trajectory.record(&activity))?,
                Happening::Inbound(visit) => write(visit.record())?,
                Happening::Datagram { caller, host, port } | Happening::Unsent { caller, host, port } => {
                    let Ok(host) = host.parse() else { continue };
                    let (caller, origin) = (caller.under(&policy), Origin { host, port });
                    write(if is_datagram {
                        let refused = Refused::new(Reason::ProtocolNotAllowed, "Only TCP leaves a cell.");
                        NewRecord::datagram(&caller, &origin, refused)
                    } else {
                        let why =
                            "The machine reset it, since the gateway was out of reach or turned it away.";
                        Traffic::connection(&caller, &origin)
                            .refused(Refused::new(Reason::UpstreamUnreachable, why))
                    })?
                }
            };
            last = number;
        }
        log.flush()?;
        receipts.insert(batch.run, last);
        Ok(())
    }
}
