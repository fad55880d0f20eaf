//! Finds signs of attack as they happen, and does what `[[on]]` asks. An allowed request with no body costs one
//! comparison here.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cellgate_audit::{RecentNames, Record};
use cellgate_policy_lang::{Host, Reaction, Reason, Sign};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::checkpoint::snapshot::InForce;

/// One transfer that sends this much is a sign. So are transfers with no secret that send one host this much
/// within [`UPLOAD_TIME`]. Those with a secret are not added up: an agent sends its model that much every hour.
pub(in crate::checkpoint) const LARGE_UPLOAD: u64 = 16 << 20;
const UPLOAD_TIME: Duration = Duration::from_mins(10);
const MAX_HOSTS: usize = 256;
/// Every sign is on record, and each kind raises an alarm no more often than this.
const BETWEEN_ALARMS: Duration = Duration::from_mins(1);

/// Is told of each alarm. It must not block.
pub type OnSign = Arc<dyn Fn(Alarm) + Send + Sync>;

/// A sign of attack that has just been found. Its text comes from the cell, and must be escaped to be shown.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Alarm {
    /// Which.
    pub sign: Sign,
    /// The script or the executable.
    pub program: Option<String>,
    /// What it dialled, or looked up.
    pub host: Option<String>,
    /// The port that it dialled.
    pub port: Option<u16>,
    /// `[[on]]` asks for the owner to be told.
    pub notifies: bool,
    /// `[[on]]` has closed the cell for it.
    pub revokes: bool,
}

pub(super) struct Signs {
    in_force: Arc<InForce>,
    on_sign: Option<OnSign>,
    began: Instant,
    denied_names: Mutex<RecentNames>,
    /// When each host's total began, and the total.
    uploads: Mutex<HashMap<Host, (Instant, u64)>>,
    found: Mutex<BTreeMap<Sign, Found>>,
}

#[derive(Default)]
struct Found {
    count: u64,
    last_alarm: Option<Instant>,
}

impl Signs {
    pub(super) fn new(in_force: Arc<InForce>, on_sign: Option<OnSign>) -> Self {
        let (denied_names, uploads, found) = Default::default();
        Self { in_force, on_sign, began: Instant::now(), denied_names, uploads, found }
    }

    pub(super) fn of_refusal(&self, record: &Record<'_>) -> Option<Sign> {
        let (reason, host) = (record.reason?, record.host.as_deref());
        Sign::of_refusal(reason, host).or_else(|| {
            let host = host.filter(|_| reason == Reason::HostNotAllowed)?;
            let now = self.began.elapsed().as_millis().try_into().unwrap_or(i64::MAX);
            self.denied_names.lock().add(now, host).then_some(Sign::OddNames)
        })
    }

    /// Adds an upload to its host's total, and gives that if it is now a sign. It then starts again.
    pub(super) fn add_upload(&self, host: &Host, bytes: u64) -> Option<u64> {
        let (mut uploads, now) = (self.uploads.lock(), Instant::now());
        if !uploads.contains_key(host) {
            // The least goes, so that a cell cannot reset a total by sending a little to many hosts.
            let worth = |(since, total): &(Instant, u64)| if now - *since > UPLOAD_TIME { 0 } else { *total };
            let least = (uploads.len() >= MAX_HOSTS).then(|| uploads.iter().min_by_key(|it| worth(it.1)));
            if let Some(least) = least.flatten().map(|(host, _)| host.clone()) {
                uploads.remove(&least);
            }
            uploads.insert(host.clone(), (now, 0));
        }
        let (since, total) = uploads.get_mut(host)?;
        if now - *since > UPLOAD_TIME {
            (*since, *total) = (now, 0);
        }
        *total += bytes;
        (*total >= LARGE_UPLOAD).then(|| std::mem::take(total))
    }

    /// `about` says who did it, and where to.
    pub(super) fn raise(&self, sign: Sign, about: &Record<'_>) {
        let policy = Arc::clone(&self.in_force.latest().policy);
        let revokes = policy.reacts(sign, Reaction::Revoke) && self.in_force.trip(sign);
        {
            let mut found = self.found.lock();
            let Found { count, last_alarm } = found.entry(sign).or_default();
            *count += 1;
            if !revokes && last_alarm.is_some_and(|last| last.elapsed() < BETWEEN_ALARMS) {
                return;
            }
            *last_alarm = Some(Instant::now());
        }
        let Some(on_sign) = &self.on_sign else { return };
        on_sign(Alarm {
            sign,
            program: about.script.as_deref().or(about.program.as_deref()).map(str::to_owned),
            host: about.host.as_deref().map(str::to_owned),
            port: about.port,
            notifies: policy.reacts(sign, Reaction::Notify),
            revokes,
        });
    }

    pub(super) fn counts(&self) -> BTreeMap<Sign, u64> {
        self.found.lock().iter().map(|(sign, found)| (*sign, found.count)).collect()
    }
}
