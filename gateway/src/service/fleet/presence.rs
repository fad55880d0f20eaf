//! Checking in. Each check-in brings the revocations so far, so it renews the lease that every cell runs under.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use cellgate_fleet::DatabaseError;
use cellgate_policy_lang::spelled;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{Fleet, Result};
use crate::error::Problem;
use crate::process::tell_owner;
use crate::service::enrolment::ABSENCE;
use crate::service::{Membership, Service};

const INTERVAL: Duration = Duration::from_millis(250);
/// No machine is let in on the word of a check-in that is older than this.
const FRESH: Duration = Duration::from_secs(3);
/// For this long, a database that does not answer may only be busy.
const DOUBT: Duration = Duration::from_secs(8);
const TIDY_INTERVAL: Duration = Duration::from_secs(5);

impl Fleet {
    /// Checks in for the first time, and from then on.
    pub(super) async fn join(self: &Arc<Self>, service: &Arc<Service>) -> Result<()> {
        let mut taken = HashSet::new();
        let first = self.check_in(service, &mut taken).await;
        self.spawn(Arc::clone(self).keep_checking_in(Arc::clone(service), taken));
        self.spawn(Arc::clone(self).watch_lease(Arc::clone(service)));
        self.spawn(Arc::clone(self).keep_tidying());
        first
    }

    pub(super) fn is_in_touch(&self) -> bool {
        !self.database().is_away() && self.lease.left() + FRESH > self.grace
    }

    /// What to tell a machine that cannot be looked up.
    pub(in crate::service) fn excuse(&self) -> Membership {
        let may_pass = !self.has_lapsed() && self.lease.left() + DOUBT > self.grace;
        if may_pass { Membership::Busy } else { Membership::Unavailable }
    }

    async fn keep_checking_in(self: Arc<Self>, service: Arc<Service>, mut taken: HashSet<i64>) {
        let mut was_away = false;
        loop {
            sleep(INTERVAL).await;
            let failure = self.check_in(&service, &mut taken).await.err();
            self.database().set_away(failure.is_some());
            match (&failure, was_away) {
                (Some(_), false) if service.is_stopping.load(SeqCst) => {}
                (Some(error), false) => {
                    tell_owner(format_args!(
                        "{error}. Unless it is back within {}, every cell here closes",
                        spelled(self.grace)
                    ));
                }
                (None, true) => tell_owner("the fleet's database is back"),
                _ => {}
            }
            was_away = failure.is_some();
        }
    }

    /// `taken` has the orders that are being carried out, or whose replies are on their way.
    async fn check_in(self: &Arc<Self>, service: &Arc<Service>, taken: &mut HashSet<i64>) -> Result<()> {
        let (mut asked, member) = (Instant::now(), self.member.read().await.clone());
        let mut orders = match &member {
            Some(member) => self.database().check_in(member).await?,
            None => None,
        };
        self.database().set_away(false);
        self.record_revocations().await?;
        let is_rejoining = orders.is_none() || self.has_lapsed();
        if is_rejoining {
            let (is_first, is_replaced) = (member.is_none(), !self.has_lapsed());
            if !is_first {
                self.lease.set_end(Instant::now());
            }
            if service.is_stopping.load(SeqCst) {
                return Err(Problem::Stopping.into());
            }
            if is_replaced && !is_first {
                tell_owner(
                    "the database no longer knows this gateway. Was it restored, or this state directory copied?",
                );
            }
            let mut member = self.member.write().await;
            if !is_first {
                self.close_cells(service).await;
            }
            let joined = member.insert(self.database().join(&self.name, self.grace, self.keep).await?);
            self.joinings.fetch_add(1, SeqCst);
            asked = Instant::now();
            orders = self.database().check_in(joined).await?;
        }
        let revocations = self.take_orders(service, orders.ok_or(DatabaseError::Away)?, taken);
        if is_rejoining {
            revocations.wait().await;
        }
        self.lease.set_end(asked + self.grace);
        Ok(())
    }

    /// The checkpoint refuses what is new by itself. This cuts what is open.
    async fn watch_lease(self: Arc<Self>, service: Arc<Service>) {
        loop {
            while !self.has_lapsed() {
                sleep(self.lease.left().min(FRESH)).await;
            }
            self.close_cells(&service).await;
            if !service.is_stopping.load(SeqCst) {
                tell_owner(
                    "a revocation could have been missed, so every cell here is closed until the database is back",
                );
            }
            while self.has_lapsed() {
                sleep(INTERVAL).await;
            }
        }
    }

    /// Machines are let go, so that they try another gateway.
    async fn close_cells(self: &Arc<Self>, service: &Arc<Service>) {
        service.live().iter().for_each(|live| live.proxy.cut_for_lapse());
        let names: Vec<_> = service.handed_over().iter().map(|live| live.name.clone()).collect();
        service.cut_in_predecessor(&names).await;
        self.let_all_go(service).await;
    }

    pub(super) async fn let_all_go(self: &Arc<Self>, service: &Arc<Service>) {
        let names: Vec<String> = self.held.lock().keys().cloned().collect();
        let let_go = |name: String| {
            let (fleet, service) = (Arc::clone(self), Arc::clone(service));
            async move { fleet.let_go(&service, &name).await }
        };
        names.into_iter().map(let_go).collect::<JoinSet<_>>().join_all().await;
    }

    async fn keep_tidying(self: Arc<Self>) {
        let (mut in_touch_since, mut joinings) = (Instant::now(), 0);
        loop {
            sleep(TIDY_INTERVAL).await;
            let is_rejoined = std::mem::replace(&mut joinings, self.joinings.load(SeqCst)) != joinings;
            if is_rejoined || !self.is_in_touch() {
                in_touch_since = Instant::now();
            }
            // A machine cannot come back while the database is away, so that time does not count against it.
            let absence = (in_touch_since.elapsed() >= ABSENCE - TIDY_INTERVAL).then_some(ABSENCE);
            if let Err(error) = self.database().tidy(absence).await {
                tracing::debug!(%error, "the database was not tidied");
            }
        }
    }
}
