//! What an action has taken from its limits, until its answer says what it cost.

use cellgate_audit::Tokens;

use super::meter::Count;
use super::{Charge, Kept, interval};
use crate::read::tokens::Estimate;

/// Tokens that are never settled, as after a crash, stay spent.
pub(in crate::checkpoint) struct Reserved {
    pub(super) charges: Vec<Charge>,
    estimate: Option<Estimate>,
}

impl Reserved {
    pub(super) fn new(estimate: Option<Estimate>) -> Self {
        Self { charges: Vec::new(), estimate }
    }

    /// For an action that is refused after all.
    pub(in crate::checkpoint) fn refund(self) {
        self.charges.iter().for_each(Charge::refund);
    }

    /// What an answer is taken to have cost that gave no last count: all that it could have. If it is whole and
    /// hides no work, its `length` bounds it.
    pub(in crate::checkpoint) fn at_most(&self, seen: Option<Tokens>, length: Option<u64>) -> Option<Tokens> {
        let Some(Estimate { input, may_hide_work, .. }) = self.estimate else { return seen };
        let reserved =
            self.charges.iter().map(|charge| charge.tokens.saturating_sub(input)).max().unwrap_or(0);
        let seen = seen.unwrap_or_default();
        Some(Tokens {
            input: Some(seen.input).filter(|seen| *seen > 0).unwrap_or(input),
            output: length
                .filter(|_| !may_hide_work)
                .map_or(reserved, |it| it.min(reserved))
                .max(seen.output),
        })
    }

    pub(in crate::checkpoint) fn settle(&self, cost: Tokens) {
        for charge in self.charges.iter().filter(|charge| charge.limit.tokens.is_some()) {
            let (reserved, cost) = (charge.tokens, cost.input.saturating_add(cost.output));
            charge.adjust(move |count| {
                count.tokens = count.tokens.saturating_sub(reserved).saturating_add(cost)
            });
        }
    }
}

impl Charge {
    pub(super) fn refund(&self) {
        let (tokens, interval) = (self.tokens, interval(&self.limit));
        self.adjust(move |count| {
            count.requests = count.requests.saturating_sub(1);
            count.tokens = count.tokens.saturating_sub(tokens);
            count.rested = count.rested.saturating_sub(interval);
        });
    }

    /// A charge belongs to the period in which it was made.
    fn adjust(&self, change: impl FnOnce(&mut Count) + Send + 'static) {
        let since = self.since;
        let adjust = move |count: &mut Count| (count.since == since).then(|| change(count));
        match &self.kept {
            Kept::Elsewhere(meter) => drop(meter.update(|count, _| adjust(count))),
            Kept::Here(meter) => {
                if let Err(error) = meter.update(adjust) {
                    tracing::debug!(%error, "what was reserved from a limit stays spent");
                }
            }
        }
    }
}
