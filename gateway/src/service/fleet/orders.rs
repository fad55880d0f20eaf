//! What one gateway asks of another, by way of the database.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use cellgate_fleet::{DatabaseError, Sent};
use cellgate_proxy::Answer;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio_util::task::TaskTracker;

use super::{Fleet, Result};
use crate::allow::Allow;
use crate::error::{ErrorKind, GatewayError, Problem, failed_to};
use crate::rule_trial::RuleRequest;
use crate::service::Service;
use crate::unaccepted::Unaccepted;

/// An order about a cell is dropped unless it is taken within this time, and its reply is awaited for the next.
const LIFE: Duration = Duration::from_secs(5);
const PATIENCE: Duration = Duration::from_secs(20);
/// For those that need no secret fetched.
pub(super) const SHORT_PATIENCE: Duration = Duration::from_secs(3);
const REPLY_TRIES: u32 = 3600;
const REPLY_PAUSE: Duration = Duration::from_secs(1);

/// Each begins with the name of a cell or a machine, or the id of a question.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Order {
    /// With who revokes it.
    RevokeMachine(String, String),
    /// Its row has changed, or gone.
    MachineChanged(String),
    /// There is a new standing answer for it.
    MachineAnswered(String),
    Revoke(String, String),
    Detach(String),
    Reload(String, Option<String>),
    Allow(String, Allow),
    Rotate(String, String, String),
    Guest(String),
    Rules(String, RuleRequest),
    Policy(String),
    Answer(String, Answer),
}

type Reply = std::result::Result<Value, (ErrorKind, String, Option<Unaccepted>)>;

impl Fleet {
    /// Starts on each order that is new. Gives the revocations among them.
    pub(super) fn take_orders(
        self: &Arc<Self>,
        service: &Arc<Service>,
        orders: Vec<(i64, std::result::Result<Order, DatabaseError>)>,
        taken: &mut HashSet<i64>,
    ) -> TaskTracker {
        let (earlier, revocations) =
            (std::mem::replace(taken, orders.iter().map(|it| it.0).collect()), TaskTracker::new());
        for (id, order) in orders.into_iter().filter(|(id, _)| !earlier.contains(id)) {
            let revoking = matches!(order, Ok(Order::Revoke(..) | Order::RevokeMachine(..)))
                .then(|| revocations.token());
            let (fleet, service) = (Arc::clone(self), Arc::clone(service));
            tokio::spawn(async move {
                let pass = if revoking.is_none() { Some(service.gate.enter().await) } else { None };
                let done = async { Box::pin(fleet.carry_out(&service, order?)).await }.await;
                drop((revoking, pass));
                let reply: [(i64, Reply); 1] =
                    [(id, done.map_err(|it| (it.kind(), it.to_string(), it.unaccepted().cloned())))];
                for _ in 0..REPLY_TRIES {
                    if fleet.database().reply(&reply).await.is_ok() {
                        break;
                    }
                    tokio::time::sleep(REPLY_PAUSE).await;
                }
            });
        }
        revocations.close();
        revocations
    }

    async fn carry_out(&self, service: &Arc<Service>, order: Order) -> Result<Value> {
        fn json(done: impl Serialize) -> Result<Value> {
            serde_json::to_value(done).map_err(failed_to("write the reply"))
        }
        match order {
            Order::RevokeMachine(name, by) => json(self.cut_off(service, &name, &by).await?),
            Order::MachineChanged(name) => {
                let _turn = self.changing.take(&name).await;
                json(self.follow(service, &name).await.map(|()| true)?)
            }
            Order::MachineAnswered(name) => json(self.recall_answers(&name).await.map(|()| true)?),
            Order::Revoke(name, by) => json(service.revoke(&name, &by).await?),
            Order::Detach(name) => json(service.detach(&name).await.map(|()| true)?),
            Order::Reload(name, accepted) => json(service.reload(&name, accepted.as_deref()).await?),
            Order::Allow(name, allow) => json(service.allow(&name, &allow).await?),
            Order::Rotate(name, secret, value) => json(service.rotate(&name, &secret, value).await?),
            Order::Rules(name, request) => json(service.try_rules(&name, &request).await?),
            Order::Policy(name) => json(service.policy_of(&name)?),
            Order::Guest(name) => json(service.guest_config(&name)?),
            Order::Answer(id, answer) => json(self.answer_here(service, &id, answer).await?),
        }
    }

    /// Has another gateway carry an order out, and gives what came of it.
    pub(super) async fn ask<T: DeserializeOwned>(&self, gateway: String, order: Order) -> Result<T> {
        let sent = self.database().send(std::slice::from_ref(&gateway), &order, Some(LIFE)).await?;
        self.outcomes(&sent, PATIENCE).await.pop().flatten().ok_or(Problem::SilentGateway(gateway))?
    }

    /// `None` for each gateway that did not answer.
    pub(super) async fn outcomes<T: DeserializeOwned>(
        &self,
        sent: &[Sent],
        patience: Duration,
    ) -> Vec<Option<Result<T>>> {
        let outcome = |reply: Reply| match reply {
            Ok(value) => serde_json::from_value(value).map_err(failed_to("read another gateway's reply")),
            Err((kind, message, unaccepted)) => Err(GatewayError::relayed(kind, message, unaccepted)),
        };
        self.database().replies(sent, patience).await.into_iter().map(|reply| reply.map(outcome)).collect()
    }

    /// Waits for the holders of a machine, and gives a warning for each that has not done as it was told.
    pub(super) async fn await_holders(&self, sent: &[Sent]) -> Vec<String> {
        let warning = |(Sent { gateway, .. }, outcome): (&Sent, Option<Result<Value>>)| match outcome {
            Some(Ok(_)) => None,
            Some(Err(error)) => Some(format!("gateway {gateway} could not follow: {error}")),
            None => Some(format!("gateway {gateway} has not answered yet")),
        };
        sent.iter().zip(self.outcomes(sent, SHORT_PATIENCE).await).filter_map(warning).collect()
    }
}
