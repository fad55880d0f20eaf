//! A ledger that other gateways spend from too. Each draws a step ahead of what it sends, and gives back the rest.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Allowance, Entry, Ledger, Rules, STEPS, Stored, VERSION};
use crate::checkpoint::{CountScope, Fault, SharedCounts};

impl Ledger {
    /// The key of the shared count. Its text is that of a ledger's file.
    pub const SHARED_KEY: &str = "uploads";

    /// One that is kept in `counts`.
    pub fn shared(counts: Arc<dyn SharedCounts>) -> Self {
        Self { shared: Some(counts), ..Self::default() }
    }

    /// If this fails, what was drawn stays spent.
    pub(super) async fn give_back(self: &Arc<Self>) {
        let Some(shared) = &self.shared else { return };
        let (_turn, rules) = (self.storing.lock().await, Arc::clone(&self.rules.lock()));
        for (rule, allowance) in self.adopt_rules(&rules) {
            let spent = allowance.meter.spent.load(Relaxed);
            let unused = allowance.meter.stored.fetch_min(spent, Relaxed).saturating_sub(spent);
            if unused > 0 {
                let rules = Arc::clone(&rules);
                let change =
                    move |text: &mut String, _| amend(text, &rules, &rule, |it| it.saturating_sub(unused));
                drop(shared.update(CountScope::Life, Self::SHARED_KEY, change));
            }
        }
    }
}

impl Allowance {
    /// Returns once this gateway has drawn all that it has spent.
    pub(super) async fn draw(&self, shared: &Arc<dyn SharedCounts>) -> Result<(), Fault> {
        let needed = self.meter.spent.load(Relaxed);
        if needed <= self.meter.stored.load(Relaxed) {
            return Ok(());
        }
        let turn = Arc::clone(&self.ledger.storing).lock_owned().await;
        let (meter, limit) = (Arc::clone(&self.meter), self.limit.clone());
        let short = needed.saturating_sub(meter.stored.load(Relaxed));
        if short == 0 {
            return Ok(());
        }
        let (rules, wanted) = (Arc::clone(&self.rules), short.saturating_add(limit.bytes / STEPS));
        let drawing = shared.update(CountScope::Life, Ledger::SHARED_KEY, move |text, _| {
            amend(text, &rules, &limit.rule, |total| total.saturating_add(wanted).min(limit.bytes).max(total))
        });
        // The turn goes with the task, which outlives a request that is cancelled.
        let drawn = tokio::spawn(async move {
            let (_turn, (before, after)) = (turn, drawing.await?);
            let own = meter.stored.fetch_add(after - before, Relaxed);
            meter.elsewhere.store(before.saturating_sub(own), Relaxed);
            Ok::<_, String>(after - before)
        });
        match drawn.await.unwrap_or_else(|cause| Err(cause.to_string())) {
            Ok(drawn) if drawn >= short => Ok(()),
            Ok(_) => Err(self.fault(format!(
                "This is more than is left of the rule's upload_limit of {} bytes. The owner could raise it.",
                self.limit.bytes
            ))),
            Err(cause) => Err(Fault {
                for_owner: Some(format!("The count for the rule's upload_limit cannot be kept: {cause}.")),
                ..self.fault(
                    "What counts against the rule's upload_limit cannot be stored, so nothing was sent."
                        .into(),
                )
            }),
        }
    }
}

/// Changes the total of one of `rules` in a ledger's text. Gives it as it was, and as it is.
fn amend(
    text: &mut String,
    rules: &Rules,
    rule: &str,
    change: impl FnOnce(u64) -> u64,
) -> io::Result<(u64, u64)> {
    let ledger = Arc::new(if text.is_empty() { Ledger::default() } else { Ledger::parse(text.as_bytes())? });
    let allowance = ledger.adopt_rules(rules).remove(rule).ok_or(io::ErrorKind::NotFound)?;
    let before = allowance.meter.spent.load(Relaxed);
    let after = change(before);
    allowance.meter.spent.store(after, Relaxed);
    let meters = std::mem::take(&mut *ledger.meters.lock());
    let uploads = Vec::from_iter(
        meters.into_iter().map(|(rule, meter)| Entry { rule, bytes: meter.spent.load(Relaxed) }),
    );
    *text = serde_json::to_string(&Stored { v: VERSION, uploads })?;
    Ok((before, after))
}
