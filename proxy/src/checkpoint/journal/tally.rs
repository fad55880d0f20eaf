//! The distinct refusals of one cell, for its owner to see without opening the log.

use std::collections::HashMap;
use std::net::IpAddr;

use cellgate_audit::{Event, Record};
use cellgate_policy_lang::{Caller, Reason};

/// A cell can invent names without end. The log has them all.
const MAX_KINDS: usize = 1000;

/// One kind of refusal. Its text comes from the cell, and must be escaped for wherever it is shown.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Refused {
    /// The executable, followed by its script if it has one.
    pub program: String,
    /// What it dialled.
    pub host: String,
    /// The port that it dialled.
    pub port: u16,
    /// Why it was refused.
    pub reason: Reason,
    /// What the first such record says.
    pub detail: String,
    /// How often it happened.
    pub count: u64,
    /// Who it was, the last time.
    pub caller: Caller,
    /// The method and path of the last, if it was a request.
    pub request: Option<(String, String)>,
    /// The address that was refused, the last time.
    pub address: Option<IpAddr>,
    /// It was UDP, which no rule allows.
    pub is_datagram: bool,
    /// The first missed a rule's conditions, which a rule for the whole host would undo.
    pub misses_conditions: bool,
}

/// All that a cell was refused.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct RefusedSummary {
    /// In the order in which each first happened.
    pub kinds: Vec<Refused>,
    /// Every refusal, including those of kinds past the bound on `kinds`.
    pub total: u64,
    /// What no rule covered, and was let through.
    pub observed: u64,
}

#[derive(Default)]
pub(super) struct Tally {
    summary: RefusedSummary,
    places: HashMap<(String, String, u16, Reason), usize>,
}

impl Tally {
    pub(super) fn kinds(&self) -> &[Refused] {
        &self.summary.kinds
    }

    pub(super) fn count_observed(&mut self) {
        self.summary.observed += 1;
    }

    pub(super) fn count(&mut self, record: &Record<'_>, caller: &Caller) {
        let (Some(program), Some(host), Some(port), Some(reason)) =
            (&record.program, &record.host, record.port, record.reason)
        else {
            return;
        };
        let program =
            record.script.as_ref().map_or(program.to_string(), |script| format!("{program} {script}"));
        let key = (program, host.to_string(), port, reason);
        let RefusedSummary { kinds, total, .. } = &mut self.summary;
        let request = record.method.as_deref().zip(record.path.as_deref());
        let (caller, request) = (caller.clone(), request.map(|(method, path)| (method.into(), path.into())));
        let (address, is_datagram) = (record.address, record.event == Event::Datagram);
        *total += 1;
        if let Some(kind) = self.places.get(&key).and_then(|&place| kinds.get_mut(place)) {
            kind.count += 1;
            (kind.caller, kind.request, kind.address) = (caller, request, address);
        } else if kinds.len() < MAX_KINDS {
            self.places.insert(key.clone(), kinds.len());
            let detail = record.detail.as_deref().unwrap_or_default().to_owned();
            kinds.push(Refused {
                program: key.0,
                host: key.1,
                port,
                reason,
                detail,
                count: 1,
                caller,
                request,
                address,
                is_datagram,
                misses_conditions: reason == Reason::RequestNotAllowed && record.rule.is_some(),
            });
        }
    }
}

impl From<Tally> for RefusedSummary {
    fn from(tally: Tally) -> Self {
        tally.summary
    }
}
