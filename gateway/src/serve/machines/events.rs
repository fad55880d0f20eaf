//! Puts a machine's events in its log, each exactly once. Every record carries the event's own number, so the log
//! itself says what has been received, even after a crash.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::sync::Arc;

use cellgate_audit::{Decision, Event, Record};
use cellgate_policy_lang::{Origin, Reason};
use tokio::sync::Mutex;

use crate::error::{GatewayError, Problem, blocking, failed_to};
use crate::gate::Gate;
use crate::pairing::{Batch, Happening};
use crate::publish::inbound_record;
use crate::record::CellLog;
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
                blocking(move || last_in_log(&gate.log, &run).map_err(failed_to("read the log"))).await?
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
            let write = |mut record: Record<'_>| {
                (record.cell, record.run, record.run_seq) =
                    (cell.to_string().into(), Some(run.clone().into()), Some(number));
                log.defer(record).map(drop)
            };
            let (event, reason, detail, caller, host, port) = match happening {
                Happening::Activity(activity) => {
                    write(trajectory.record(&activity))?;
                    last = number;
                    continue;
                }
                Happening::Inbound { port } => {
                    write(inbound_record(port))?;
                    last = number;
                    continue;
                }
                Happening::Datagram { caller, host, port } => (
                    Event::Datagram,
                    Reason::ProtocolNotAllowed,
                    "Only TCP leaves a cell.",
                    caller,
                    host,
                    port,
                ),
                Happening::Unsent { caller, host, port } => {
                    let why = "The machine reset it, since the gateway was out of reach or turned it away.";
                    (Event::Connection, Reason::UpstreamUnreachable, why, caller, host, port)
                }
            };
            let Ok(host) = host.parse() else { continue };
            let (caller, origin) = (caller.under(&policy), Origin { host, port });
            let mut record = Record::of_attempt(event, &caller, &origin);
            record.decision = Some(if reason.is_error() { Decision::Error } else { Decision::Deny });
            (record.reason, record.detail) = (Some(reason), Some(detail.into()));
            write(record)?;
            last = number;
        }
        log.flush()?;
        receipts.insert(batch.run, last);
        Ok(())
    }
}

/// Looks in the live file, and then in the rotated parts from the newest back.
fn last_in_log(log: &CellLog, run: &str) -> io::Result<u64> {
    let mut last = last_in_file(log.path(), run)?;
    let mut parts = log.log().parts()?;
    while let (0, Some(part)) = (last, parts.pop()) {
        last = last_in_file(&part, run)?;
    }
    Ok(last)
}

fn last_in_file(path: &Path, run: &str) -> io::Result<u64> {
    let mut last = 0;
    for line in BufReader::new(File::open(path)?).split(b'\n') {
        let line = line?;
        if memchr::memmem::find(&line, run.as_bytes()).is_some()
            && let Ok(record) = serde_json::from_slice::<Record<'_>>(&line)
            && record.run.as_deref() == Some(run)
        {
            last = last.max(record.run_seq.unwrap_or_default());
        }
    }
    Ok(last)
}
