//! Cells that are made and changed through the API, with their secrets given as values.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use cellgate_vault_adapter::Supplied;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio::task::block_in_place;

use super::attached::AttachedCell;
use super::spec::{refuse_unwanted, without_effect};
use super::{Found, Service};
use crate::attachment::{Attached, Attachment};
use crate::error::{GatewayError, Problem};
use crate::live::Change;
use crate::source::Check;
use crate::status::Reloaded;

/// Makes calls about one name take turns, so that a retry which overtakes its original finds the cell made.
#[derive(Default)]
pub(super) struct Turns(Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>);

impl Turns {
    pub(super) async fn take(&self, name: &str) -> OwnedMutexGuard<()> {
        let turn = {
            let mut turns = self.0.lock();
            turns.retain(|_, turn| turn.strong_count() > 0);
            let turn = turns.get(name).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(name.to_owned(), Arc::downgrade(&turn));
            turn
        };
        turn.lock_owned().await
    }
}

impl Service {
    /// Makes a tenant's cell, or brings the one of that name into line. Values that are left out are kept.
    pub async fn put(
        self: &Arc<Self>,
        wanted: Attachment,
        supplied: Supplied,
    ) -> Result<Attached, GatewayError> {
        self.refuse_unless_serving()?;
        let name = wanted.name.to_string();
        let _turn = self.turns.take(&name).await;
        self.end_if_over(Vec::from_iter(self.named(&name)), Check::ByEntering).await.wait().await;
        match self.named(&name) {
            None => self.attach(wanted, supplied).await,
            Some(cell) => self.update(&cell, wanted, supplied).await,
        }
    }

    async fn update(
        &self,
        cell: &AttachedCell,
        wanted: Attachment,
        supplied: Supplied,
    ) -> Result<Attached, GatewayError> {
        let stored = cell.stored();
        let (now, name) = (&stored.attachment, cell.name.to_string());
        if !now.policy.is_tenants() {
            return Err(Problem::AlreadyAttached(name).into());
        }
        if !now.source.is_as_asked(&wanted.source)
            || wanted.source.identify().await?.is_some_and(|id| Some(id) != stored.source_id)
        {
            return Err(Problem::OtherSandbox { cell: name, source_name: now.source.to_string() }.into());
        }
        let source = wanted.policy.under(self.ceiling.get());
        let policy = block_in_place(|| source.load())?;
        policy.check_shared_limits(|label| wanted.labels.contains_key(label))?;
        refuse_unwanted(&supplied, &policy)?;
        // Values that cannot be decrypted can be supplied again.
        let earlier = self.store.unseal(&stored).unwrap_or_default();
        let supplied = supplied.over(&earlier, |name| policy.supplied_names().any(|wanted| wanted == name));

        let is_same =
            crate::policy_source::fingerprint(&policy, "") == stored.fingerprint && supplied == earlier;
        let set_expiry = |now: &mut Attachment| now.expires = wanted.expires;
        let mut warnings = without_effect(&policy, false);
        if !is_same || cell.live().is_none() {
            warnings = cell.change(self, Change::Policy(source, supplied), set_expiry).await?.warnings;
        } else if now.expires != wanted.expires {
            cell.save(&self.store, |stored| set_expiry(&mut stored.attachment)).await?;
        }
        // Labels are on the record that starts a cell, so new ones take a new start.
        if (&now.labels, now.max_connections) != (&wanted.labels, wanted.max_connections) {
            self.note_departure(cell.suspend(self, Duration::ZERO).await?);
            let relabel = |now: &mut Attachment| {
                (now.labels, now.max_connections) = (wanted.labels, wanted.max_connections)
            };
            cell.change(self, Change::Files { accepted: None }, relabel).await?;
        }
        cell.attached(warnings)
    }

    /// Replaces the value of one supplied secret. The next request carries it.
    pub async fn rotate(&self, name: &str, secret: &str, value: String) -> Result<Reloaded, GatewayError> {
        let _turn = self.turns.take(name).await;
        let unknown = || Problem::NoSuchSupplied { cell: name.to_owned(), secret: secret.to_owned() }.into();
        let Found::Attached(cell) = self.find(name)? else { return Err(unknown()) };
        self.refuse_unless_serving()?;
        let stored = cell.stored();
        let policy = match cell.live() {
            Some(live) => Arc::clone(&live.proxy.snapshot().policy),
            None => Arc::new(block_in_place(|| {
                stored.attachment.policy.clone().under(self.ceiling.get()).load()
            })?),
        };
        if !policy.supplied_names().any(|wanted| wanted == secret) {
            return Err(unknown());
        }
        let mut supplied = self.store.unseal(&stored).unwrap_or_default();
        supplied.set(secret.to_owned(), value);
        cell.change(self, Change::Secrets(supplied), |_| ()).await
    }
}
