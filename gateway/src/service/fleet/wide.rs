//! The owner's orders, for a cell on any gateway. Without a fleet, each is the service's own method.

use std::sync::Arc;

use cellgate_audit::ADDED;
use cellgate_fleet::{DatabaseError, Selection, Sent};
use cellgate_proxy::Answer;
use cellgate_vault_adapter::Supplied;
use serde::de::IgnoredAny;
use tokio::task::block_in_place;

use super::holds::{Held, Unrecorded};
use super::orders::{Order, SHORT_PATIENCE};
use super::{Fleet, Result};
use crate::allow::{Added, Allow, Allowed};
use crate::attachment::{Attached, Attachment};
use crate::error::{ErrorKind, GatewayError, Problem};
use crate::name::CellName;
use crate::rule_trial::{RuleRequest, RuleTrial};
use crate::service::Service;
use crate::status::{GuestConfig, PolicyOverview, Question, Reloaded};
use crate::store::Terms;

/// A service, together with the other gateways of its fleet.
#[derive(Clone, Copy)]
pub struct FleetWide<'a> {
    pub(super) service: &'a Arc<Service>,
    pub(super) fleet: Option<&'a Arc<Fleet>>,
}

/// Whose a name is.
enum Place<'a> {
    /// This gateway's, if anyone's.
    Here,
    Machine(&'a Fleet),
    Gateway(&'a Fleet, String),
}

impl Service {
    /// Its methods reach every gateway of its fleet.
    pub fn fleet_wide(self: &Arc<Self>) -> FleetWide<'_> {
        FleetWide { service: self, fleet: self.fleet.as_ref() }
    }
}

impl<'a> FleetWide<'a> {
    /// See [`Service::put`]. The caller's next call may reach another gateway, which must then find the cell.
    pub async fn put(self, wanted: Attachment, supplied: Supplied) -> Result<Attached> {
        let attached = self.service.put(wanted, supplied).await?;
        if let Some(fleet) = self.fleet {
            fleet.until_shown().await;
        }
        Ok(attached)
    }

    /// See [`Service::detach`].
    pub async fn detach(self, name: &str) -> Result<()> {
        match self.place(name).await? {
            Place::Here => self.service.detach(name).await,
            Place::Machine(fleet) => {
                fleet.await_holders(&fleet.forget(self.service, name, None).await?).await;
                Ok(())
            }
            Place::Gateway(fleet, gateway) => {
                fleet.ask::<IgnoredAny>(gateway, Order::Detach(name.to_owned())).await.map(drop)
            }
        }
    }

    /// See [`Service::reload`]. A machine's files are read here, and a cell's at its own gateway.
    pub async fn reload(self, name: &str, accepted: Option<&str>) -> Result<Reloaded> {
        let here = self.service.reload(name, accepted);
        match self.place(name).await? {
            Place::Here => here.await,
            Place::Machine(fleet) => fleet.change(self.service, name, here).await.map(with_warnings),
            Place::Gateway(fleet, gateway) => {
                fleet.ask(gateway, Order::Reload(name.to_owned(), accepted.map(str::to_owned))).await
            }
        }
    }

    /// See [`Service::rotate`].
    pub async fn rotate(self, name: &str, secret: &str, value: String) -> Result<Reloaded> {
        match self.place(name).await? {
            Place::Here => self.service.rotate(name, secret, value).await,
            Place::Machine(fleet) => fleet
                .change(self.service, name, self.service.rotate(name, secret, value))
                .await
                .map(with_warnings),
            Place::Gateway(fleet, gateway) => {
                fleet.ask(gateway, Order::Rotate(name.to_owned(), secret.to_owned(), value)).await
            }
        }
    }

    /// See [`Service::allow`]. A rule that is not saved reaches only the gateways that have the machine open now.
    pub async fn allow(self, name: &str, allow: &Allow) -> Result<Allowed> {
        let (here, order) = (self.service.allow(name, allow), Order::Allow(name.to_owned(), allow.clone()));
        let fleet = match self.place(name).await? {
            Place::Here => return here.await,
            Place::Gateway(fleet, gateway) => return fleet.ask(gateway, order).await,
            Place::Machine(fleet) => fleet,
        };
        let (mut allowed, more) = fleet.change(self.service, name, here).await?;
        if let Allowed::Added(Added { warnings, .. }) = &mut allowed {
            warnings.extend(more);
            if !allow.is_saved {
                warnings
                    .extend(fleet.await_holders(&fleet.database().tell_holders(name, &order).await?).await);
            }
        }
        Ok(allowed)
    }

    /// See [`Service::try_rules`]. For a machine, only this gateway's log is replayed.
    pub async fn try_rules(self, name: &str, request: RuleRequest) -> Result<RuleTrial> {
        let fleet = match self.place(name).await? {
            Place::Here => return self.service.try_rules(name, &request).await,
            Place::Gateway(fleet, gateway) => {
                return fleet.ask(gateway, Order::Rules(name.to_owned(), request)).await;
            }
            Place::Machine(fleet) => fleet,
        };
        let here = self.service.try_rules(name, &request);
        if !request.adds {
            fleet.open(self.service, name, None).await?;
            return here.await;
        }
        let (mut trial, warnings) = fleet.change(self.service, name, here).await?;
        trial.warnings.extend(warnings);
        Ok(trial)
    }

    /// See [`Service::policy_of`].
    pub async fn policy_of(self, name: &str) -> Result<PolicyOverview> {
        match self.place(name).await? {
            Place::Machine(fleet) if fleet.held(name).is_none_or(|held| held.cell.live().is_none()) => {
                fleet.stored_policy(self.service, name).await
            }
            Place::Here | Place::Machine(_) => self.service.policy_of(name),
            Place::Gateway(fleet, gateway) => fleet.ask(gateway, Order::Policy(name.to_owned())).await,
        }
    }

    /// See [`Service::guest_config`].
    pub async fn guest_config(self, name: &str) -> Result<GuestConfig> {
        match self.place(name).await? {
            Place::Here => {}
            Place::Machine(fleet) => drop(fleet.open(self.service, name, None).await?),
            Place::Gateway(fleet, gateway) => return fleet.ask(gateway, Order::Guest(name.to_owned())).await,
        }
        self.service.guest_config(name)
    }

    /// Cuts off every cell and machine of this name. Says how many connections were open, and gives a warning for
    /// each gateway that may still serve the machine. What is here is cut first, whatever becomes of the rest.
    pub async fn revoke(self, name: &str, by: &str) -> Result<(usize, Vec<String>)> {
        let (held, mut warnings) = (self.fleet.and_then(|fleet| fleet.held(name)), Vec::new());
        let here = self.service.revoke(name, by).await;
        let Some(fleet) = self.fleet.filter(|_| name.parse::<CellName>().is_ok()) else {
            return Ok((here?, warnings));
        };
        let ((holders, others), mut cut) = match (fleet.send_revocations(name, by).await, held, here) {
            (Ok(sent), _, Err(error)) if is_absent(&error) && (sent.0.is_some() || !sent.1.is_empty()) => {
                (sent, 0)
            }
            (Ok(sent), _, here) => (sent, here?),
            (Err(cause), Some(Held { key, .. }), _) => {
                fleet.unrecorded.lock().push(Unrecorded { name: name.to_owned(), key, by: by.to_owned() });
                return Err(Problem::RevokedOnlyHere(cause).into());
            }
            (Err(cause), None, Err(error)) if is_absent(&error) => return Err(cause.into()),
            (Err(cause), None, here) => {
                return Ok((
                    here?,
                    vec![format!("any cell of this name at another gateway goes on: {cause}")],
                ));
            }
        };
        if holders.as_ref().is_some_and(Vec::is_empty)
            && matches!(fleet.open(self.service, name, None).await, Ok(Some(_)))
        {
            // Only for the record. It is in force either way.
            drop(self.service.revoke(name, by).await);
        }
        let holders = holders.unwrap_or_default();
        for (Sent { gateway, .. }, outcome) in
            holders.iter().zip(fleet.outcomes::<usize>(&holders, SHORT_PATIENCE).await)
        {
            match outcome {
                Some(Ok(theirs)) => cut += theirs,
                _ => warnings.push(format!("gateway {gateway} has not answered. If it is only cut off, it may serve {name} until its --database-grace is over")),
            }
        }
        for (sent, outcome) in others.iter().zip(fleet.outcomes::<usize>(&others, SHORT_PATIENCE).await) {
            cut += outcome.ok_or_else(|| Problem::RevocationWaits(sent.gateway.clone()))??;
        }
        Ok((cut, warnings))
    }

    /// See [`Service::answer`].
    pub async fn answer(self, id: &str, answer: Answer) -> Result<Question> {
        let Some(fleet) = self.fleet else { return self.service.answer(id, answer).await };
        let absent = match fleet.answer_here(self.service, id, answer.clone()).await {
            Err(error) if is_absent(&error) => error,
            answered => return answered,
        };
        if let Some((key, request)) = fleet.join_request(id).await? {
            if answer.approves {
                return Err(Problem::MachineNeedsPolicy(request.machine).into());
            }
            return Ok(fleet.database().remove_join(&key).await.map(|()| Question::Machine(request))?);
        }
        let asker = fleet.questions_elsewhere().await?.into_iter().find(|(_, question)| question.id() == id);
        fleet.ask(asker.ok_or(absent)?.0, Order::Answer(id.to_owned(), answer)).await
    }

    async fn place(self, name: &str) -> Result<Place<'a>> {
        let is_own = self.service.named(name).is_some_and(|cell| cell.paired_key().is_none());
        let Some(fleet) = self.fleet.filter(|_| !is_own && name.parse::<CellName>().is_ok()) else {
            return Ok(Place::Here);
        };
        if !fleet.database().machines::<Terms>(name, None).await?.is_empty() {
            return Ok(Place::Machine(fleet));
        }
        let mut cells = fleet
            .database()
            .cells_elsewhere(&fleet.name, Selection { name: Some(name), labels: None })
            .await?;
        if cells.iter().any(|cell| !cell.is_closed) {
            cells.retain(|cell| !cell.is_closed);
        }
        match Vec::from_iter(cells.into_iter().map(|cell| cell.gateway)).as_slice() {
            [] if fleet.held(name).is_some() => Err(Problem::NoSuchCell(name.to_owned()).into()),
            [] => Ok(Place::Here),
            [gateway] => Ok(Place::Gateway(fleet, gateway.clone())),
            several => Err(Problem::Namesakes { cell: name.to_owned(), gateways: several.join(", ") }.into()),
        }
    }
}

impl Fleet {
    /// The machine is not opened, so looking at it fetches no secret and keeps no ephemeral one enrolled.
    async fn stored_policy(&self, service: &Service, name: &str) -> Result<PolicyOverview> {
        let machine = self.database().machines::<Terms>(name, None).await?.pop();
        let machine = machine.ok_or_else(|| Problem::NoSuchCell(name.to_owned()))?;
        let (cell, rules) = machine.terms.cell_and_rules();
        let mut policy = block_in_place(|| service.shared_policy(cell))?;
        if let Some(rules) = rules {
            policy = policy.with_rules(&format!("{ADDED}{name}"), rules)?;
        }
        Ok(PolicyOverview::of(&policy))
    }

    /// Gives the orders to the holders of the machine, if there is one, and to the gateways that have such a cell.
    async fn send_revocations(
        &self,
        name: &str,
        by: &str,
    ) -> std::result::Result<(Option<Vec<Sent>>, Vec<Sent>), DatabaseError> {
        let (database, selection) = (self.database(), Selection { name: Some(name), labels: None });
        let holders = database
            .revoke_machine(name, None, &Order::RevokeMachine(name.to_owned(), by.to_owned()))
            .await?;
        let gateways = Vec::from_iter(
            database.cells_elsewhere(&self.name, selection).await?.into_iter().map(|it| it.gateway),
        );
        Ok((holders, database.send(&gateways, &Order::Revoke(name.to_owned(), by.to_owned()), None).await?))
    }
}

fn is_absent(error: &GatewayError) -> bool {
    error.kind() == ErrorKind::NotFound
}

fn with_warnings((mut reloaded, more): (Reloaded, Vec<String>)) -> Reloaded {
    reloaded.warnings.extend(more);
    reloaded
}
