//! `upload_limit`: how much a rule has left to send, over all of a cell's connections.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use cellgate_policy_lang::{Permit, Reason, UploadLimit};
use http::HeaderMap;
use parking_lot::Mutex;

use crate::fault::Fault;

/// What has been spent under each rule. It outlasts a reload, which may change the limit.
#[derive(Default)]
pub(crate) struct Budgets(Mutex<HashMap<Arc<str>, Arc<AtomicU64>>>);

/// One request's handle on its rule's allowance, if the rule has one.
#[derive(Clone)]
pub(crate) struct Budget(Option<(UploadLimit, Arc<AtomicU64>)>);

impl Budgets {
    pub(crate) fn of(&self, permit: &Permit) -> Budget {
        Budget(permit.upload_limit().map(|limit| {
            let spent = Arc::clone(self.0.lock().entry(Arc::clone(&limit.rule)).or_default());
            (limit, spent)
        }))
    }
}

impl Budget {
    /// Takes `bytes`, provided that `then` more would still fit. A refusal takes nothing.
    pub(crate) fn spend(&self, bytes: impl FnOnce() -> usize, then: u64) -> Result<(), Fault> {
        let Some((UploadLimit { rule, bytes: limit }, spent)) = &self.0 else { return Ok(()) };
        let bytes = bytes() as u64;
        let fits = |total: &u64| total.checked_add(then).is_some_and(|all| all <= *limit);
        spent.try_update(Relaxed, Relaxed, |spent| spent.checked_add(bytes).filter(fits)).map(drop).map_err(
            |spent| {
                let left = limit.saturating_sub(spent);
                let why = format!(
                    "This is more than the {left} bytes left of the rule's upload_limit of {limit} bytes. \
                 The owner could raise it."
                );
                Fault { rule: Some(rule.to_string()), ..Fault::new(Reason::LimitExceeded, why) }
            },
        )
    }
}

pub(crate) fn size_of_fields(fields: &HeaderMap) -> usize {
    fields.iter().map(|(name, value)| name.as_str().len() + value.len()).sum()
}
