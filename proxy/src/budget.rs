//! `upload_limit`: how much a rule has left to send, over all of a cell's connections.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use cellgate_policy_lang::{Permit, Reason};
use http::HeaderMap;
use parking_lot::Mutex;

use crate::fault::Fault;

#[derive(Default)]
pub(crate) struct Budgets(Mutex<HashMap<Arc<str>, Arc<Allowance>>>);

struct Allowance {
    rule: String,
    limit: u64,
    left: AtomicU64,
}

/// One request's handle on its rule's allowance, if the rule has one.
#[derive(Clone)]
pub(crate) struct Budget(Option<Arc<Allowance>>);

impl Budgets {
    pub(crate) fn of(&self, permit: &Permit) -> Budget {
        Budget(permit.upload_limit().map(|limit| {
            let (rule, bytes) = (permit.rule().to_owned(), limit.bytes);
            let fresh = || Arc::new(Allowance { rule, limit: bytes, left: bytes.into() });
            Arc::clone(self.0.lock().entry(limit.rule).or_insert_with(fresh))
        }))
    }
}

impl Budget {
    /// Takes `bytes`, provided that `then` more would still fit. A refusal takes nothing.
    pub(crate) fn spend(&self, bytes: impl FnOnce() -> usize, then: u64) -> Result<(), Fault> {
        let Some(Allowance { rule, limit, left }) = self.0.as_deref() else { return Ok(()) };
        let bytes = bytes() as u64;
        let spent =
            left.try_update(Relaxed, Relaxed, |left| left.checked_sub(bytes).filter(|&rest| rest >= then));
        spent.map(drop).map_err(|left| {
            let why = format!(
                "This is more than the {left} bytes left of the rule's upload_limit of {limit} bytes. \
                 The owner could raise it."
            );
            Fault { rule: Some(rule.clone()), ..Fault::new(Reason::LimitExceeded, why) }
        })
    }
}

pub(crate) fn size_of_fields(fields: &HeaderMap) -> usize {
    fields.iter().map(|(name, value)| name.as_str().len() + value.len()).sum()
}
