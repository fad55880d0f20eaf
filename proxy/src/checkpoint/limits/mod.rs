//! `[[limit]]`: charges each action to the limits on it, or refuses it and charges none.

mod meter;
mod prepaid;
mod reserved;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_lc_rs::digest::{SHA256, digest};
use cellgate_policy_lang::{Limit, Reason, spelled};
use parking_lot::Mutex;

use self::meter::{Count, Meter};
pub(super) use self::prepaid::Prepaid;
use self::prepaid::SharedMeter;
pub(super) use self::reserved::Reserved;
use super::{CountScope, Fault, Hint, SharedCounts};
use crate::read::tokens::Estimate;

/// What is reserved for an answer that its request does not bound. No model writes more.
const UNBOUNDED_ANSWER: u64 = 128_000;

/// Where a cell's counts are kept. With the default, they last as long as the process.
#[derive(Clone, Debug, Default)]
pub struct CountPlaces {
    /// The folder of the counts that outlast a cell, or that cells share.
    pub common: Option<PathBuf>,
    /// Cells with the same one share a count that has `per`: a cell's name, or the project of a run.
    pub heir: String,
    /// For `shared_by`.
    pub labels: BTreeMap<String, String>,
}

/// Its file, if it has one, and its limit's id.
type MeterKey = (Option<PathBuf>, String);

pub(super) struct Limits {
    places: CountPlaces,
    /// The folder of the counts that are for this cell's life, if that is longer than the process's.
    own: Option<PathBuf>,
    shared: Option<Arc<dyn SharedCounts>>,
    meters: Mutex<HashMap<MeterKey, Arc<Meter>>>,
    /// By their limit, of which each policy has its own.
    known: Mutex<Vec<(Arc<Limit>, Arc<Meter>)>>,
}

/// What one action has taken from one limit.
pub(super) struct Charge {
    kept: Kept,
    limit: Arc<Limit>,
    since: u64,
    tokens: u64,
}

enum Kept {
    Here(Arc<Meter>),
    Elsewhere(SharedMeter),
}

impl Limits {
    pub(super) fn new(
        places: CountPlaces,
        own: Option<PathBuf>,
        shared: Option<Arc<dyn SharedCounts>>,
    ) -> Self {
        Self { places, own, shared, meters: Mutex::default(), known: Mutex::default() }
    }

    /// `prepaid` has the charges to those of `limits` that are shared.
    pub(super) fn charge(
        &self,
        limits: &[Arc<Limit>],
        estimate: Option<Estimate>,
        prepaid: Option<Prepaid>,
    ) -> Result<Reserved, Fault> {
        let mut reserved = Reserved::new(estimate);
        reserved.charges = prepaid.map(Prepaid::into_charges).unwrap_or_default();
        if limits.is_empty() {
            return Ok(reserved);
        }
        let now = micros(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        for limit in limits.iter().filter(|limit| self.shared_for(limit).is_none()) {
            let charged = self.meter(limit).and_then(|meter| {
                let taken = meter.update(|count| take(limit, count, now, estimate))?;
                Ok(taken.map(|(since, tokens)| Charge {
                    kept: Kept::Here(meter),
                    limit: Arc::clone(limit),
                    since,
                    tokens,
                }))
            });
            match charged.unwrap_or_else(|cause| Err(self.uncounted(limit, &cause))) {
                Ok(charge) => reserved.charges.push(charge),
                Err(fault) => {
                    reserved.refund();
                    return Err(fault);
                }
            }
        }
        Ok(reserved)
    }

    /// The requests and the tokens that count against it now.
    pub(super) fn used(&self, limit: &Arc<Limit>, now: Duration) -> Option<(u64, u64)> {
        let count = self.meter(limit).and_then(|meter| meter.update(|count| *count)).ok()?;
        // A shared count is not known here until this cell has been charged to it.
        (count.since > 0 || self.shared_for(limit).is_none()).then_some(())?;
        let is_over = limit.per.is_some_and(|per| count.since.saturating_add(micros(per)) <= micros(now));
        Some(if is_over { (0, 0) } else { (count.requests, count.tokens) })
    }

    fn meter(&self, limit: &Arc<Limit>) -> io::Result<Arc<Meter>> {
        let mut known = self.known.lock();
        if let Some((_, meter)) = known.iter().find(|(known, _)| Arc::ptr_eq(known, limit)) {
            return Ok(Arc::clone(meter));
        }
        let (key, mut meters) = ((self.file(limit), limit.id.clone()), self.meters.lock());
        let meter = match (meters.get(&key), &key.0) {
            (Some(meter), _) => Arc::clone(meter),
            (None, Some(file)) => Arc::new(Meter::open(file)?),
            (None, None) => Arc::new(Meter::Memory(Mutex::default())),
        };
        meters.insert(key, Arc::clone(&meter));
        known.retain(|(known, _)| Arc::strong_count(known) > 1);
        known.push((Arc::clone(limit), Arc::clone(&meter)));
        Ok(meter)
    }

    /// The meter of a shared limit is only a copy, in memory.
    fn file(&self, limit: &Limit) -> Option<PathBuf> {
        self.shared_for(limit).is_none().then_some(())?;
        let folder = if scope_of(limit) == CountScope::Life { &self.own } else { &self.places.common };
        Some(folder.as_ref()?.join(self.key(limit)).with_extension("json"))
    }

    /// Cells that lack the label share a count too, so that leaving it off gains nothing.
    fn key(&self, limit: &Limit) -> String {
        let CountPlaces { heir, labels, .. } = &self.places;
        let scope = match (&limit.shared_by, limit.per) {
            (Some(label), _) => [label.as_str(), labels.get(label).map_or("", String::as_str)],
            (None, Some(_)) => ["", heir],
            (None, None) => ["", ""],
        };
        let hash = digest(&SHA256, [scope.join("\0"), limit.id.clone()].join("\0").as_bytes());
        hash.as_ref().iter().take(16).map(|byte| format!("{byte:02x}")).collect()
    }

    fn uncounted(&self, limit: &Limit, cause: &io::Error) -> Fault {
        uncounted(limit, &format!(" in {}: {cause}", self.file(limit).unwrap_or_default().display()))
    }
}

fn scope_of(limit: &Limit) -> CountScope {
    match (&limit.shared_by, limit.per) {
        (Some(_), _) => CountScope::Label,
        (None, Some(_)) => CountScope::Name,
        (None, None) => CountScope::Life,
    }
}

fn uncounted(limit: &Limit, how: &str) -> Fault {
    Fault {
        for_owner: Some(format!("The count of limit `{}` cannot be kept{how}.", limit.name)),
        ..exceeded(limit, "cannot be counted, so nothing was sent. The owner's log has the cause")
    }
}

/// Gives the start of the period, and the tokens that are now reserved. A refusal changes nothing.
fn take(
    limit: &Limit,
    stored: &mut Count,
    now: u64,
    estimate: Option<Estimate>,
) -> Result<(u64, u64), Fault> {
    let mut count = *stored;
    let ends = |count: &Count| limit.per.map(|per| count.since.saturating_add(micros(per)));
    if count.since == 0 || ends(&count).is_some_and(|end| end <= now) {
        count = Count { since: now, rested: count.rested, ..Count::default() };
    }
    let spent = |what: String| {
        let wait = |end: u64| spelled(Duration::from_mins((end - now).div_ceil(60_000_000)));
        let again = ends(&count).map(|end| format!("It starts again in {}, or the", wait(end)));
        exceeded(limit, &format!("{what}. {} owner could raise it", again.as_deref().unwrap_or("The")))
    };
    if let Some(total) = limit.requests.filter(|total| count.requests >= *total) {
        return Err(spent(format!("allows {total} requests, and all have been made")));
    }
    let tokens = match (limit.tokens.map(|total| (total, total.saturating_sub(count.tokens))), estimate) {
        (Some((total, 0)), _) => {
            return Err(spent(format!("allows {total} tokens, and all are spent or reserved")));
        }
        (Some((total, left)), Some(Estimate { input, output, answers, .. })) => {
            let most = output.unwrap_or(UNBOUNDED_ANSWER).saturating_mul(answers).saturating_add(input);
            // With no bound it takes all that is left, so that nothing else starts beside it.
            let least = if output.is_none() && answers == 1 { input + 1 } else { most };
            if least > left {
                return Err(spent(format!(
                    "has {left} of its {total} tokens left, and this request could take {most}"
                )));
            }
            most.min(left)
        }
        _ => 0,
    };
    if let Some(rate) = limit.rate {
        let period = micros(rate.period);
        // A clock that was set back must not close the limit for that long.
        count.rested = count.rested.clamp(now, now + period) + interval(limit);
        if let Some(early) = count.rested.checked_sub(now + period).filter(|early| *early > 0) {
            stored.rested = stored.rested.min(now + period);
            let wait = Duration::from_secs(early.div_ceil(1_000_000));
            let fault = exceeded(limit, &format!("allows {rate}. Try again in {}", spelled(wait)));
            return Err(Fault { hint: Some(Box::new(Hint::RetryAfter(wait))), ..fault });
        }
    }
    *stored = Count { requests: count.requests + 1, tokens: count.tokens + tokens, ..count };
    Ok((count.since, tokens))
}

/// How long the rate takes to give one request back.
fn interval(limit: &Limit) -> u64 {
    limit.rate.map_or(0, |rate| micros(rate.period / rate.count))
}

fn micros(time: Duration) -> u64 {
    time.as_micros().try_into().unwrap_or(u64::MAX)
}

fn exceeded(limit: &Limit, how: &str) -> Fault {
    let why = format!("Limit `{}` {how}.", limit.name);
    Fault { rule: Some(limit.name.to_string()), ..Fault::new(Reason::LimitExceeded, why) }
}
