//! The selectors that a program has a claim to, and which of those claims can be trusted.

use std::collections::BTreeMap;

use cellgate_policy_lang::Selector;

/// Why a claim cannot be trusted, with the remedy. `None` for a sound one.
pub(super) type Taint = Option<String>;

#[derive(Clone, Default, Eq, PartialEq)]
pub(super) struct Claims(BTreeMap<Selector, Taint>);

impl Claims {
    pub(super) fn sound<'a>(selectors: impl IntoIterator<Item = &'a Selector>) -> Self {
        Self(selectors.into_iter().map(|selector| (selector.clone(), None)).collect())
    }

    /// Where both claim a selector, a sound claim outranks a tainted one.
    pub(super) fn and(mut self, other: Self) -> Self {
        for (selector, taint) in other.0 {
            if self.0.get(&selector).is_none_or(|_| taint.is_none()) {
                self.0.insert(selector, taint);
            }
        }
        self
    }

    pub(super) fn only(&self, keep: impl Fn(&Selector) -> bool) -> Self {
        let mut kept = self.clone();
        kept.0.retain(|selector, _| keep(selector));
        kept
    }

    /// Taints every claim if `check` finds a reason. It is not run when there is no claim.
    pub(super) fn checked(mut self, check: impl FnOnce() -> Taint) -> Self {
        if let Some(why) = (!self.is_empty()).then(check).flatten() {
            self.0.values_mut().for_each(|taint| *taint = Some(why.clone()));
        }
        self
    }

    pub(super) fn has(&self, selector: &Selector) -> bool {
        self.0.contains_key(selector)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A reason, if there are claims and none is sound.
    pub(super) fn shared_taint(&self) -> Taint {
        self.0.values().cloned().reduce(|first, next| next.and(first)).flatten()
    }

    pub(super) fn selectors(&self, with_tainted: bool) -> Vec<Selector> {
        let kept = self.0.iter().filter(|(_, taint)| with_tainted || taint.is_none());
        kept.map(|(selector, _)| selector.clone()).collect()
    }
}
