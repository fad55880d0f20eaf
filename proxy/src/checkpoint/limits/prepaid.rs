//! Limits whose counts other gateways change too. They are charged between two looks at an action, under no lock.

use std::sync::Arc;

use cellgate_policy_lang::Limit;

use super::meter::{Count, Meter};
use super::{Charge, Kept, Limits, scope_of, take, uncounted};
use crate::checkpoint::{CountScope, Fault, SharedCounts};
use crate::read::tokens::Estimate;

/// Charges for an action that is not yet allowed. Dropping it refunds them.
#[derive(Default)]
pub(in crate::checkpoint) struct Prepaid(Vec<Charge>);

pub(super) struct SharedMeter {
    counts: Arc<dyn SharedCounts>,
    scope: CountScope,
    key: String,
    /// The count as this cell last saw it, for showing.
    copy: Option<Arc<Meter>>,
}

impl Limits {
    pub(in crate::checkpoint) fn shared_among(&self, limits: &[Arc<Limit>]) -> Vec<Arc<Limit>> {
        limits.iter().filter(|limit| self.shared_for(limit).is_some()).cloned().collect()
    }

    pub(super) fn shared_for(&self, limit: &Limit) -> Option<&Arc<dyn SharedCounts>> {
        self.shared.as_ref().filter(|counts| counts.has(scope_of(limit)))
    }

    /// Charges all of `limits`, or none. A count that cannot be changed refuses.
    pub(in crate::checkpoint) async fn prepay(
        &self,
        limits: &[Arc<Limit>],
        estimate: Option<Estimate>,
    ) -> Result<Prepaid, Fault> {
        let mut prepaid = Prepaid::default();
        for limit in limits {
            let Some(counts) = self.shared_for(limit).cloned() else { continue };
            let meter = SharedMeter {
                counts,
                scope: scope_of(limit),
                key: self.key(limit),
                copy: self.meter(limit).ok(),
            };
            // A task of its own, so that a charge which comes after its client has gone is refunded.
            let charged = tokio::spawn(meter.charge(Arc::clone(limit), estimate)).await;
            prepaid.0.append(&mut charged.map_err(|cause| uncounted(limit, &format!(": {cause}")))??.0);
        }
        Ok(prepaid)
    }
}

impl SharedMeter {
    async fn charge(self, limit: Arc<Limit>, estimate: Option<Estimate>) -> Result<Prepaid, Fault> {
        let terms = Arc::clone(&limit);
        let taken = self.update(move |count, now| take(&terms, count, now, estimate)).await;
        let (since, tokens) = taken.map_err(|cause| uncounted(&limit, &format!(": {cause}")))??;
        Ok(Prepaid(vec![Charge { kept: Kept::Elsewhere(self), limit, since, tokens }]))
    }

    /// The change is made whether or not this is awaited.
    pub(super) fn update<T: Send + 'static, F: FnOnce(&mut Count, u64) -> T + Send + 'static>(
        &self,
        change: F,
    ) -> impl Future<Output = Result<T, String>> {
        let copy = self.copy.clone();
        self.counts.update(self.scope, &self.key, move |text, now| {
            let mut count = Count::parse(text.as_bytes())?;
            let result = change(&mut count, now);
            *text = count.spelled()?;
            copy.iter().try_for_each(|copy| copy.update(|copy| *copy = count))?;
            Ok(result)
        })
    }
}

impl Prepaid {
    /// A reload may have replaced the limits meanwhile.
    pub(in crate::checkpoint) fn is_for(&self, limits: &[Arc<Limit>]) -> bool {
        self.0.iter().map(|charge| Arc::as_ptr(&charge.limit)).eq(limits.iter().map(Arc::as_ptr))
    }

    pub(super) fn into_charges(mut self) -> Vec<Charge> {
        std::mem::take(&mut self.0)
    }
}

impl Drop for Prepaid {
    fn drop(&mut self) {
        self.0.iter().for_each(Charge::refund);
    }
}
