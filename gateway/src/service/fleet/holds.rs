//! The machines that this gateway has open. It takes one up when that connects, and lets it go when it has been
//! absent, so a gateway's memory and the changes that it hears of do not grow with the fleet.

use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cellgate_fleet::{DatabaseError, Hold, Machine, Sent};
use tokio::task::block_in_place;

use super::orders::Order;
use super::{Fleet, Result};
use crate::attachment::Attachment;
use crate::error::Problem;
use crate::events::EndCause;
use crate::live::Change;
use crate::name::CellName;
use crate::process::tell_owner;
use crate::service::attached::{AttachedCell, OpenCause};
use crate::service::enrolment::ABSENCE;
use crate::service::{Membership, Service};
use crate::store::{StoredCell, Terms};

/// For a machine that is not ephemeral. Opening it again would fetch its secrets again.
const LINGER: Duration = Duration::from_mins(10);

#[derive(Clone)]
pub(super) struct Held {
    pub(super) cell: Arc<AttachedCell>,
    pub(super) key: String,
    hold: Hold,
    revision: i64,
    is_ephemeral: bool,
    /// When it was last asked for. A connection may be about to follow.
    wanted: Instant,
}

/// A machine that was revoked here while the database was away.
#[derive(Clone)]
pub(super) struct Unrecorded {
    pub(super) name: String,
    pub(super) key: String,
    pub(super) by: String,
}

impl Fleet {
    pub(super) fn held(&self, name: &str) -> Option<Held> {
        self.held.lock().get(name).cloned()
    }

    /// The machine that a connection is for, opened if it can be.
    pub(in crate::service) async fn machine(
        &self,
        service: &Service,
        name: &CellName,
        key: &str,
    ) -> std::result::Result<Arc<AttachedCell>, Membership> {
        let find = async {
            if !self.is_in_touch() {
                return Err(DatabaseError::Away.into());
            }
            let _pass = service.gate.enter().await;
            match self.open(service, name.as_str(), Some(key)).await? {
                Some(cell) => Ok(Ok(cell)),
                None => self.refusal(name, key).await.map(Err),
            }
        };
        find.await.unwrap_or_else(|error| {
            tracing::debug!(%error, "a machine was turned away");
            Err(self.excuse())
        })
    }

    /// The machine that has this key, and whether it is revoked.
    pub(in crate::service) async fn machine_with(&self, key: &str) -> Result<Option<(Attachment, bool)>> {
        let found = self.database().machines::<Terms>("", Some(key)).await?.pop();
        Ok(found.map(|it| (it.terms.attachment().clone(), it.is_revoked)))
    }

    /// If it stays closed, its status says why.
    pub(super) async fn open(
        &self,
        service: &Service,
        name: &str,
        key: Option<&str>,
    ) -> Result<Option<Arc<AttachedCell>>> {
        let cell = self.hold(service, name, key).await?;
        if let Some(cell) = cell.as_ref().filter(|cell| cell.live().is_none()) {
            drop(cell.open(service, OpenCause::Restart).await);
            self.held.lock().get_mut(name).into_iter().for_each(|held| held.wanted = Instant::now());
        }
        Ok(cell)
    }

    /// With a `key`, only if that is the machine's. `None` if there is no such machine.
    pub(super) async fn hold(
        &self,
        service: &Service,
        name: &str,
        key: Option<&str>,
    ) -> Result<Option<Arc<AttachedCell>>> {
        let (member, _turn) = (self.member.read().await, self.holding.take(name).await);
        service.refuse_unless_serving()?;
        if let Some(held) =
            self.held.lock().get_mut(name).filter(|held| key.is_none_or(|key| held.key == key))
        {
            held.wanted = Instant::now();
            return Ok(Some(Arc::clone(&held.cell)));
        }
        let member = member.as_ref().ok_or(DatabaseError::Away)?;
        let Some((machine, hold)) = self.database().hold::<Terms>(member, name, key).await? else {
            return Ok(None);
        };
        // A namesake that has been removed, and that this gateway has yet to hear of.
        self.let_go_in_turn(service, name).await;
        let (key, revision, is_ephemeral) =
            (machine.key.clone(), machine.revision, machine.terms.attachment().is_ephemeral());
        let cell = self
            .take_up(service, name, machine)
            .inspect_err(|_| self.unreleased.lock().push((hold.clone(), Duration::ZERO)))?;
        let held =
            Held { cell: Arc::clone(&cell), key, hold, revision, is_ephemeral, wanted: Instant::now() };
        self.held.lock().insert(name.to_owned(), held);
        Ok(Some(cell))
    }

    fn take_up(&self, service: &Service, name: &str, machine: Machine<Terms>) -> Result<Arc<AttachedCell>> {
        let taken = || Problem::AlreadyAttached(name.to_owned()).into();
        // Asked first too, so that the rules of a cell of that name are not replaced.
        if service.named(name).is_some() {
            return Err(taken());
        }
        let cell = AttachedCell::from_stored(block_in_place(|| self.shared.take_up(machine))?);
        match service.attached.lock().entry(name.to_owned()) {
            Entry::Occupied(_) => Err(taken()),
            Entry::Vacant(place) => Ok(Arc::clone(place.insert(cell.into()))),
        }
    }

    /// Closes it here. It stays a machine of the fleet.
    pub(super) async fn let_go(&self, service: &Service, name: &str) {
        let _turn = self.holding.take(name).await;
        self.let_go_in_turn(service, name).await;
    }

    async fn let_go_in_turn(&self, service: &Service, name: &str) {
        let Some(held) = self.held(name) else { return };
        let absence = held.absence(service);
        service.remove(&held.cell, EndCause::Detached).await.unwrap_or_else(tell_owner);
        self.held.lock().remove(name);
        self.unreleased.lock().push((held.hold, absence));
    }

    pub(in crate::service) async fn release_absent(&self, service: &Service) {
        let is_done_with = |held: &Held| {
            let is_asking = || held.cell.live().is_some_and(|live| live.questions().next().is_some());
            if held.is_ephemeral {
                held.absence(service) >= ABSENCE
            } else {
                held.absence(service) >= LINGER && !is_asking()
            }
        };
        let all: Vec<_> = self.held.lock().values().cloned().collect();
        for name in all.iter().filter(|held| is_done_with(held)).map(|held| held.cell.name.as_str()) {
            let _turn = self.holding.take(name).await;
            if self.held(name).as_ref().is_some_and(is_done_with) {
                self.let_go_in_turn(service, name).await;
            }
        }
        let member = self.member.read().await.clone();
        let holds = std::mem::take(&mut *self.unreleased.lock());
        if let Some(member) = member.filter(|_| !holds.is_empty())
            && self.database().release(&member, &holds).await.is_err()
        {
            self.unreleased.lock().extend(holds);
        }
    }

    /// Revokes the copy that is here, and says how many connections that cut.
    pub(super) async fn cut_off(&self, service: &Service, name: &str, by: &str) -> Result<usize> {
        let revoke = async || match self.held(name).filter(|held| !held.cell.is_revoked()) {
            Some(held) => held.cell.revoke(&service.store, by).await,
            None => Ok(0),
        };
        let cut = revoke().await?;
        // One that is being taken up may have been read just before it was revoked.
        let _turn = self.holding.take(name).await;
        Ok(cut + revoke().await?)
    }

    /// Tells the database of the revocations that it missed.
    pub(super) async fn record_revocations(&self) -> Result<()> {
        loop {
            let Some(missed) = self.unrecorded.lock().first().cloned() else { return Ok(()) };
            let order = Order::RevokeMachine(missed.name.clone(), missed.by);
            self.database().revoke_machine(&missed.name, Some(&missed.key), &order).await?;
            self.unrecorded.lock().retain(|other| other.key != missed.key);
        }
    }

    /// Brings the copy that is here into line with the database, or else lets it go. Call it in the turn for changing.
    pub(super) async fn follow(&self, service: &Service, name: &str) -> Result<()> {
        let turn = self.holding.take(name).await;
        let Some(held) = self.held(name) else { return Ok(()) };
        drop(turn);
        let followed = self.try_to_follow(service, &held).await;
        if !matches!(followed, Ok(true)) {
            self.let_go(service, name).await;
        }
        followed.map(drop)
    }

    async fn try_to_follow(
        &self,
        service: &Service,
        Held { cell, key, revision, .. }: &Held,
    ) -> Result<bool> {
        let machine = self.database().machines::<Terms>(cell.name.as_str(), None).await?.pop();
        let Some(machine) = machine.filter(|machine| machine.key == *key) else { return Ok(false) };
        let latest = machine.revision;
        if latest == *revision {
            return Ok(true);
        }
        let Some(live) = cell.live() else { return Ok(false) };
        let stored = block_in_place(|| self.shared.take_up(machine))?;
        let policy = block_in_place(|| service.shared_policy(&stored))?;
        live.change(Change::Shared(policy.into(), service.store.unseal(&stored)?)).await?;
        cell.save(&service.store, |own| *own = StoredCell { revoked: own.revoked, ..stored }).await?;
        self.note_revision(cell, latest);
        Ok(true)
    }

    /// Makes a change to the copy that is here, and then to the fleet's. Also gives warnings.
    pub(super) async fn change<T>(
        &self,
        service: &Service,
        name: &str,
        change: impl Future<Output = Result<T>>,
    ) -> Result<(T, Vec<String>)> {
        let turn = self.changing.take(name).await;
        self.follow(service, name).await?;
        self.open(service, name, None).await?;
        let held = self.held(name).ok_or_else(|| Problem::NoSuchCell(name.to_owned()))?;
        let changed = change.await?;
        let sent = self.share(&held).await;
        if sent.is_err() {
            self.let_go(service, name).await;
        }
        drop(turn);
        Ok((changed, self.await_holders(&sent?).await))
    }

    async fn share(&self, Held { cell, key, revision, .. }: &Held) -> Result<Vec<Sent>> {
        let (name, terms) = (cell.name.as_str(), block_in_place(|| self.shared.terms_of(&cell.stored()))?);
        // One that was let go meanwhile has lost its saved rules.
        let is_held = self.held(name).is_some_and(|held| Arc::ptr_eq(&held.cell, cell)) && !cell.is_ending();
        let (order, lost) =
            (Order::MachineChanged(name.to_owned()), || Problem::ChangedMeanwhile(name.to_owned()));
        is_held.then_some(()).ok_or_else(lost)?;
        let sent =
            self.database().change_machine((name, key, *revision), &terms, &order).await?.ok_or_else(lost)?;
        self.note_revision(cell, revision + 1);
        Ok(sent)
    }

    fn note_revision(&self, cell: &Arc<AttachedCell>, revision: i64) {
        if let Some(held) =
            self.held.lock().get_mut(cell.name.as_str()).filter(|it| Arc::ptr_eq(&it.cell, cell))
        {
            held.revision = revision;
        }
    }

    /// Removes it from the fleet, unless it has another `key`, and gives the orders to its other holders.
    pub(in crate::service) async fn forget(
        &self,
        service: &Service,
        name: &str,
        key: Option<&str>,
    ) -> Result<Vec<Sent>> {
        let sent = self.database().remove_machine(name, key, &Order::MachineChanged(name.to_owned())).await?;
        let mut sent = sent.ok_or_else(|| Problem::NoSuchCell(name.to_owned()))?;
        self.let_go(service, name).await;
        sent.retain(|it| it.gateway != self.name);
        Ok(sent)
    }
}

impl Held {
    fn absence(&self, service: &Service) -> Duration {
        service.machines.absence(&self.key).min(self.wanted.elapsed())
    }
}
