//! Requests to join, which are made at one gateway and can be answered at any.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Instant;

use cellgate_fleet::{Enrolled, Machine};
use tokio::task::block_in_place;

use super::{Fleet, Result};
use crate::attachment::Attached;
use crate::error::Problem;
use crate::invitation::FixedPolicy;
use crate::name::CellName;
use crate::policy_source::PolicySource;
use crate::service::attached::OpenCause;
use crate::service::joins::{LIFE, MAX_WAITING};
use crate::service::{Greeting, Membership, Service};
use crate::status::JoinRequest;
use crate::store::{StoredCell, Terms};

impl Fleet {
    /// Why the holder of `key` is not served as `name`.
    pub(super) async fn refusal(&self, name: &CellName, key: &str) -> Result<Membership> {
        // In this order, since an approval adds the machine and then removes its request.
        let request = self.database().joins::<JoinRequest>(Some(key)).await?.pop();
        Ok(match self.machine_with(key).await?.filter(|(machine, _)| machine.name == *name) {
            Some((_, true)) => Membership::Revoked,
            // It has been approved this very moment.
            Some((_, false)) => Membership::Busy,
            None => match request {
                Some((_, JoinRequest { code, .. })) => Membership::AwaitingApproval { code },
                None => Membership::Unknown,
            },
        })
    }

    pub(in crate::service) async fn ask_to_join(
        &self,
        service: &Service,
        greeting: Greeting,
        key: &str,
        address: IpAddr,
    ) -> Result<Membership> {
        let name = greeting.machine.clone();
        let known: Vec<Machine<Terms>> = self.database().machines(name.as_str(), Some(key)).await?;
        if let Some(own) = known.iter().find(|machine| machine.key == key) {
            // A key has one name, or revoking that name would not end it.
            let is_good = !own.is_revoked && own.terms.attachment().name == name;
            return Ok(if is_good { Membership::Approved } else { Membership::Revoked });
        }
        let is_a_cells = service.named(name.as_str()).is_some_and(|cell| cell.paired_key().is_none());
        if is_a_cells || known.iter().any(|machine| !machine.is_revoked) {
            return Ok(Membership::NameTaken);
        }
        // This gateway's own list only paces the requests, and makes their codes.
        let request = {
            let mut joins = service.machines.joins.lock();
            let Membership::AwaitingApproval { code } = joins.ask(greeting, key, address, Instant::now())
            else {
                return Ok(Membership::TooManyRequests);
            };
            joins.remove(&code)
        };
        let Some(request) = request else { return Ok(Membership::TooManyRequests) };
        let waiting = self.database().add_join((name.as_str(), key), &request, LIFE, MAX_WAITING).await?;
        Ok(waiting.map_or(Membership::TooManyRequests, |it| Membership::AwaitingApproval { code: it.code }))
    }

    /// With the key that asks.
    pub(super) async fn join_request(&self, code: &str) -> Result<Option<(String, JoinRequest)>> {
        Ok(self
            .database()
            .joins::<JoinRequest>(None)
            .await?
            .into_iter()
            .find(|(_, request)| request.code == code))
    }

    pub(in crate::service) async fn approve_machine(
        &self,
        service: &Service,
        code: &str,
        policy: PolicySource,
        log: Option<PathBuf>,
        accepted: Option<String>,
    ) -> Result<Attached> {
        service.refuse_unless_serving()?;
        let (key, request) =
            self.join_request(code).await?.ok_or_else(|| Problem::NoSuchMachineRequest(code.to_owned()))?;
        let (policy, _) = block_in_place(|| FixedPolicy::read(&service.state, policy, accepted.as_deref()))?;
        let (name, mut machine) =
            (&request.machine, StoredCell::of_machine(request.machine.parse()?, &key, policy)?);
        machine.attachment.log = log;
        if let Some(earlier) =
            self.database().machines::<Terms>(name, None).await?.pop().filter(|it| it.is_revoked)
        {
            self.forget(service, name, Some(&earlier.key)).await?;
        }
        if service.store.with(|store| store.add_machine(&machine))? != Enrolled::Done {
            return Err(Problem::AlreadyAttached(name.clone()).into());
        }
        let opened = async {
            let cell = self
                .hold(service, name, Some(&key))
                .await?
                .ok_or_else(|| Problem::NoSuchCell(name.clone()))?;
            // The machine itself may have come first.
            cell.open(service, OpenCause::Restart)
                .await
                .or_else(|error| cell.attached(Vec::new()).map_err(|_| error))
        };
        let attached = opened.await;
        match attached {
            Ok(_) => self.database().remove_join(&key).await?,
            Err(_) => drop(self.forget(service, name, Some(&key)).await?),
        }
        attached
    }
}
