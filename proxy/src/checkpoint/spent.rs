//! How much of each limit a cell has used, for its owner to see.

use std::time::SystemTime;

use cellgate_policy_lang::spelled;

use super::Checkpoint;

/// One total of a `[[limit]]`, or a rule's `upload_limit`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Spent {
    /// The name of the limit, or of the rule.
    pub name: String,
    /// `requests`, `tokens` or `bytes`.
    pub unit: &'static str,
    /// Missing if its count cannot be read.
    pub used: Option<u64>,
    /// What is allowed.
    pub total: u64,
    /// How soon it starts again, as a policy writes that.
    pub per: Option<String>,
    /// The label whose cells share it.
    pub shared_by: Option<String>,
}

impl Checkpoint {
    pub(crate) fn spent(&self) -> Vec<Spent> {
        let (mut spent, now) = (Vec::new(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        for limit in self.snapshot().policy.limits() {
            let (requests, tokens) = self.limits.used(limit, now).unzip();
            for (unit, used, total) in
                [("requests", requests, limit.requests), ("tokens", tokens, limit.tokens)]
            {
                let (name, per, shared_by) =
                    (limit.name.to_string(), limit.per.map(spelled), limit.shared_by.clone());
                spent.extend(total.map(|total| Spent { name, unit, used, total, per, shared_by }));
            }
        }
        for (rule, allowance) in self.in_force.read().allowances() {
            let (name, (used, total)) = (rule.to_string(), allowance.used());
            spent.push(Spent { name, unit: "bytes", used: Some(used), total, per: None, shared_by: None });
        }
        spent
    }
}
