//! One attached cell, from `attach` to `detach`, across restarts of the gateway.

mod handover;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cellgate_proxy::Snapshot;
use parking_lot::Mutex;
use tokio::task::block_in_place;

pub(super) use self::handover::{Inheritance, Readied};
use super::Service;
use super::claims::Claims;
use super::spec::without_effect;
use crate::attachment::{Attached, Attachment, Expiry};
use crate::error::{GatewayError, Problem};
use crate::events::EndCause;
use crate::files;
use crate::history::History;
use crate::live::{CellSpec, Change, LiveCell, PreparedCell, Wiring};
use crate::name::CellName;
use crate::policy_source::{LastGood, fingerprint};
use crate::source::{Check, Presence, Reported, Running, Source, SourceId};
use crate::status::{CellStatus, GuestConfig, Reloaded};
use crate::store::{EndedCell, Store, StoredCell};
use crate::succession::{CellMemory, Order};

/// How long what a sandbox sent just before it ended may take to reach its origin.
const LAST_BYTES_TIME: Duration = Duration::from_secs(2);

/// The shortest and the longest wait between attempts to open a closed cell.
const RETRY_PAUSES: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(15));

#[derive(Clone, Copy)]
pub(super) enum OpenCause<'a> {
    /// Nobody has asked, so the cell opens only as it last was.
    Restart,
    /// The owner asks for it, with the policy and the sandbox as they are now.
    Command { accepted: Option<&'a str> },
}

pub(super) struct AttachedCell {
    pub(super) name: CellName,
    /// Never held over I/O.
    state: Mutex<State>,
    /// Held while the cell is opened, reloaded or closed. `status` and `revoke` never wait for it.
    running: tokio::sync::Mutex<Option<Running>>,
    /// Held while the store is changed, so that the latest state is the last to be written.
    saving: tokio::sync::Mutex<()>,
}

struct State {
    stored: StoredCell,
    /// Or why the cell is closed.
    live: Result<Arc<LiveCell>, String>,
    /// Set from the start of its end, so that no command opens it between the steps.
    ending: Option<EndCause>,
    /// It is no longer in the store.
    is_removed: bool,
    /// Where its namespace was last found.
    last_seen: Option<PathBuf>,
    /// For a container, until its namespace is in `stored`.
    reported: Option<Reported>,
    /// It runs on a policy that its files no longer hold.
    is_last_good: bool,
    /// When to try opening it again, and how long it was last left.
    retry: (Option<Instant>, Duration),
}

impl AttachedCell {
    /// `supplied` is sealed.
    pub(super) fn new(attachment: Attachment, supplied: Option<String>) -> Self {
        let fingerprint = String::new();
        Self::from_stored(StoredCell {
            attachment,
            authority: None,
            fingerprint,
            revoked: false,
            source_id: None,
            supplied,
            last_good: None,
        })
    }

    pub(super) fn from_stored(stored: StoredCell) -> Self {
        let (name, live) = (stored.attachment.name.clone(), Err("it is being attached".to_owned()));
        let state = State {
            stored,
            live,
            ending: None,
            is_removed: false,
            last_seen: None,
            reported: None,
            is_last_good: false,
            retry: (None, Duration::ZERO),
        };
        let (running, saving) = Default::default();
        Self { name, state: Mutex::new(state), running, saving }
    }

    pub(super) fn paired_key(&self) -> Option<String> {
        match &self.state.lock().stored.attachment.source {
            Source::Paired { key } => Some(key.clone()),
            _ => None,
        }
    }

    pub(super) fn has_interface(&self, name: &str) -> bool {
        self.state.lock().stored.attachment.source.interface() == Some(name)
    }

    pub(super) fn is_revoked(&self) -> bool {
        self.state.lock().stored.revoked
    }

    pub(super) fn is_ending(&self) -> bool {
        self.state.lock().ending.is_some()
    }

    pub(super) fn was_opened(&self) -> bool {
        self.state.lock().stored.authority.is_some()
    }

    pub(super) fn live(&self) -> Option<Arc<LiveCell>> {
        self.state.lock().live.clone().ok()
    }

    pub(super) fn stored(&self) -> StoredCell {
        self.state.lock().stored.clone()
    }

    pub(super) async fn status(&self) -> CellStatus {
        let (live, expires, is_last_good) = {
            let state = self.state.lock();
            (state.live.clone(), state.stored.attachment.expires, state.is_last_good)
        };
        let status = match live {
            Ok(live) => {
                CellStatus { warning: is_last_good.then(|| self.last_good_warning()), ..live.status().await }
            }
            Err(why) => {
                let Attachment { source, policy, labels, .. } = self.stored().attachment;
                CellStatus::closed(&self.name, &labels, source.to_string(), &policy, why)
            }
        };
        CellStatus { expires: expires.map(|expiry| expiry.to_string()), ..status }
    }

    fn last_good_warning(&self) -> String {
        format!(
            "its policy has changed, and it keeps the last good one until `cellgate reload {}`",
            self.name
        )
    }

    /// Whether it is closed, and due for another try. It says so once for each failure.
    pub(super) fn is_due_for_retry(&self) -> bool {
        self.state.lock().retry.0.take_if(|due| *due <= Instant::now()).is_some()
    }

    pub(super) fn has_expired(&self) -> bool {
        let stored = &self.state.lock().stored;
        stored.authority.is_some() && stored.attachment.expires.is_some_and(Expiry::has_come)
    }

    /// What the owner is told of a cell that is open.
    pub(super) fn attached(&self, warnings: Vec<String>) -> Result<Attached, GatewayError> {
        let live = self.state.lock().live.clone().map_err(Problem::Closed)?;
        let (name, source) = (self.name.to_string(), self.stored().attachment.source.to_string());
        Ok(Attached { name, source, log: live.log.path().to_owned(), guest: self.guest_config()?, warnings })
    }

    pub(super) fn guest_config(&self) -> Result<GuestConfig, GatewayError> {
        let live = self.state.lock().live.clone().map_err(Problem::Closed)?;
        let (mut config, source) = (live.guest_config(), self.stored().attachment.source);
        config.variables.extend(block_in_place(|| source.variables(&self.name)));
        Ok(config)
    }

    pub(super) async fn open(
        &self,
        service: &Service,
        cause: OpenCause<'_>,
    ) -> Result<Attached, GatewayError> {
        self.open_with(service, cause, None).await
    }

    pub(super) async fn open_with(
        &self,
        service: &Service,
        cause: OpenCause<'_>,
        inheritance: Option<Inheritance>,
    ) -> Result<Attached, GatewayError> {
        let mut running = self.running.lock().await;
        if running.is_some() || self.is_ending() {
            return Err(Problem::Closed("another command has just changed it".to_owned()).into());
        }
        let opened = Box::pin(self.try_to_open(service, cause, inheritance, &mut running)).await;
        let state = &mut *self.state.lock();
        state.retry.0 = None;
        if let Err(error) = &opened {
            let (name, cause) = (&self.name, error.to_string());
            let again = if error.may_pass() { "It is tried again by itself, or by" } else { "To try again:" };
            let remedy = format!("{again} `cellgate reload {name}`. `cellgate detach {name}` gives it up");
            state.live = Err(format!("{}. {remedy}", cause.trim_end().trim_end_matches('.')));
            let pause = (state.retry.1 * 2).clamp(RETRY_PAUSES.0, RETRY_PAUSES.1);
            state.retry = (error.may_pass().then(|| Instant::now() + pause), pause);
        }
        opened
    }

    async fn try_to_open(
        &self,
        service: &Service,
        cause: OpenCause<'_>,
        inheritance: Option<Inheritance>,
        running: &mut Option<Running>,
    ) -> Result<Attached, GatewayError> {
        let mut stored = self.stored();
        let source = &stored.attachment.source;
        if stored.source_id.is_none() && source.goes_by_name() {
            stored.source_id = match cause {
                OpenCause::Restart => return Err(Problem::Unidentified.into()),
                OpenCause::Command { .. } => source.identify().await?,
            };
        }
        service.claims.take(self.name.as_str(), source, stored.source_id.as_ref())?;
        let (Readied { loaded, settings, is_continued }, sockets, remembered) = match inheritance {
            Some(Inheritance {
                readied,
                sockets,
                state: CellMemory { names, answers, spent, is_revoked },
            }) => {
                self.state.lock().stored.revoked |= is_revoked;
                readied.settings.ledger.take_over(spent);
                (readied, Some(sockets), Some((names, answers)))
            }
            None => (Readied::new(service, &stored, cause, Vec::new()).await?, None, None),
        };
        let prepared = PreparedCell { is_continued, ..loaded.open_log()? };
        let (CellSpec { exposure, authority, .. }, policy) = (&prepared.spec, &prepared.snapshot.policy);
        block_in_place(|| exposure.refuse_if_cell_sees(&prepared.snapshot.vault))?;

        let StoredCell { mut attachment, mut source_id, .. } = stored;
        let wired = attachment.source.wire(policy, &mut source_id, sockets).await?;
        if let Source::Container(container) = &attachment.source {
            block_in_place(|| {
                History::of(&service.state).begin_while(&container.witness(), exposure.writable())
            })?;
        }
        let (source, mut warnings, adopt) =
            (attachment.source.to_string(), prepared.warnings(), wired.adopt());
        warnings.extend(without_effect(policy, adopt.is_some()).into_iter().chain(wired.warning()));
        // Traffic waits meanwhile, and an upgrade changes nothing of a cell that no file declares.
        let is_stored = remembered.is_some() && !attachment.is_declared;
        let last_good = LastGood::of(&attachment.policy, &prepared.spec.policy, &prepared.snapshot.roots);
        self.state.lock().is_last_good = prepared.spec.is_last_good;
        let change = |stored: &mut StoredCell| {
            (stored.attachment, stored.source_id, stored.last_good) = (attachment, source_id, last_good);
            (stored.authority, stored.fingerprint) = (Some(authority.save()), fingerprint(policy, ""));
        };
        if !is_stored {
            self.save(&service.store, change).await?;
        }

        let machine = self.paired_key().map(|_| self.name.as_str());
        let wiring = Wiring { kind: source, settings, adopt, program: None, machine };
        let live = block_in_place(|| prepared.start(wiring, &service.events))?;
        remembered.into_iter().for_each(|(names, answers)| live.proxy.take_over(names, answers));
        // Traffic starts under the lock, so a revocation either finds the live cell or is found here.
        loop {
            {
                let mut state = self.state.lock();
                if !state.stored.revoked || live.proxy.is_revoked() {
                    state.reported = wired.reported();
                    *running = Some(wired.start(&live.proxy)?);
                    state.live = Ok(Arc::clone(&live));
                    break;
                }
            }
            live.revoke("").await;
        }
        if !live.log.is_in_state_directory() {
            block_in_place(|| service.feed.include(live.log.path())).unwrap_or_else(|cause| {
                warnings.push(format!("its records will not be among the events: {cause}"))
            });
        }
        self.attached(warnings)
    }

    /// Puts a change in force and stores it, with `more`. A closed cell is opened.
    pub(super) async fn change(
        &self,
        service: &Service,
        change: Change<'_>,
        more: impl FnOnce(&mut Attachment),
    ) -> Result<Reloaded, GatewayError> {
        let one_at_a_time = self.running.lock().await;
        let (source, sealed, accepted) = match &change {
            Change::Files { accepted } => (None, None, *accepted),
            Change::Policy(source, values) => {
                (Some(source.clone()), Some(service.store.seal(&self.name, values)?), None)
            }
            Change::Secrets(values) | Change::Shared(_, values) => {
                (None, Some(service.store.seal(&self.name, values)?), None)
            }
        };
        let is_asked = !matches!(change, Change::Secrets(_));
        let note = |stored: &mut StoredCell| {
            source.into_iter().for_each(|source| stored.attachment.policy = source);
            sealed.into_iter().for_each(|sealed| stored.supplied = sealed);
            more(&mut stored.attachment);
        };
        let Some(live) = self.live() else {
            if !self.was_opened() {
                return Err(Problem::Closed("it could not be attached".to_owned()).into());
            }
            self.save(&service.store, note).await?;
            drop(one_at_a_time);
            let cause = if is_asked { OpenCause::Command { accepted } } else { OpenCause::Restart };
            let Attached { warnings, .. } = self.open(service, cause).await?;
            return Ok(Reloaded { warnings, ..Reloaded::default() });
        };
        let mut reloaded = live.change(change).await?;
        // What is open there was decided by the last policy, and has the last secrets.
        let order = if reloaded.changes.is_empty() || !is_asked { Order::CloseIdle } else { Order::Cut };
        reloaded.cut += service.predecessor.order(&self.name, order).await;
        let Snapshot { policy, roots, .. } = &*live.proxy.snapshot();
        reloaded.warnings.extend(without_effect(policy, live.knows_programs()));
        self.state.lock().is_last_good &= !is_asked;
        let note_all = |stored: &mut StoredCell| {
            note(stored);
            stored.fingerprint = fingerprint(policy, "");
            stored.last_good = LastGood::of(&stored.attachment.policy, policy, roots);
        };
        if let Err(error) = self.save(&service.store, note_all).await {
            reloaded.warnings.push(format!("a restart will undo this: {error}"));
        }
        Ok(reloaded)
    }

    /// Cuts first, and saves afterwards.
    pub(super) async fn revoke(&self, store: &Store, by: &str) -> Result<usize, GatewayError> {
        self.state.lock().stored.revoked = true;
        let cut = if let Some(live) = self.live() { live.revoke(by).await } else { 0 };
        self.save(store, |_| ()).await.map(|()| cut)
    }

    /// Closes the cell and its log, and gives it back for the last totals. Meanwhile it can be revoked.
    pub(super) async fn suspend(
        &self,
        service: &Service,
        grace: Duration,
    ) -> Result<Option<Arc<LiveCell>>, GatewayError> {
        let mut running = self.running.lock().await;
        let Some(running) = running.take() else { return Ok(None) };
        running.stop().await;
        let Some(live) = self.live() else { return Ok(None) };
        // Its last records there must come before this log closes.
        tokio::join!(live.proxy.settle(grace), service.predecessor.order(&self.name, Order::Settle(grace)));
        self.state.lock().live = Err("it is being closed".to_owned());
        live.log.close(None).await.map(|()| Some(live))
    }

    /// Leaves nothing but the log. The inner result is that of [`Self::suspend`].
    pub(super) async fn end(
        &self,
        service: &Service,
        cause: EndCause,
    ) -> Result<Result<Option<Arc<LiveCell>>, GatewayError>, GatewayError> {
        self.state.lock().ending = Some(cause);
        let grace = if cause == EndCause::SandboxGone { LAST_BYTES_TIME } else { Duration::ZERO };
        let suspended = self.suspend(service, grace).await;
        let removed = self.remove(&service.store, cause).await;
        let state = &mut *self.state.lock();
        state.ending = state.is_removed.then_some(cause);
        removed.map(|()| suspended)
    }

    async fn remove(&self, store: &Store, cause: EndCause) -> Result<(), GatewayError> {
        let _one_at_a_time = self.running.lock().await;
        let StoredCell { attachment, authority, source_id, .. } = self.stored();
        if authority.is_some() && cause == EndCause::Detached {
            attachment.source.remove(source_id).await?;
        }
        if let (Source::Container(container), Some(_)) = (&attachment.source, &authority) {
            block_in_place(|| container.dismiss());
        }
        if let (Source::Container(container), EndCause::SandboxGone) = (&attachment.source, cause) {
            // Its runtime may never come to do this, as after a power failure.
            block_in_place(|| files::remove(&container.witness()))?;
        }
        let _saving = self.saving.lock().await;
        // After the first time, the stored cell could be a namesake.
        let was_removed = std::mem::replace(&mut self.state.lock().is_removed, true);
        if was_removed { Ok(()) } else { store.with(|store| store.remove_cell(&self.name)) }
    }

    /// If its sandbox has gone, marks it as ending and gives what to keep of it. It blocks.
    pub(super) fn check_if_gone(&self, check: Check) -> Option<EndedCell> {
        let state = self.state.lock();
        let StoredCell { attachment: Attachment { source, .. }, source_id, authority, .. } = &state.stored;
        // One that is being attached has no sandbox yet.
        authority.as_ref()?;
        let check = if state.live.is_ok() { Check::FromOutside } else { check };
        let (source, id, last_seen) = (source.clone(), source_id.clone(), state.last_seen.clone());
        drop(state);
        if let Presence::Here(path) = source.presence(id.as_ref(), last_seen.as_deref(), check) {
            self.state.lock().last_seen = path.or(last_seen);
            return None;
        }
        // Detaching takes the mark off an interface, which then only seems to have gone.
        if *self.state.lock().ending.get_or_insert(EndCause::SandboxGone) != EndCause::SandboxGone {
            return None;
        }
        Some(self.remains())
    }

    /// Marks it as ending, unless it is already, and gives what to keep of it.
    pub(super) fn expire(&self) -> Option<EndedCell> {
        let is_first = *self.state.lock().ending.get_or_insert(EndCause::Expired) == EndCause::Expired;
        is_first.then(|| self.remains())
    }

    fn remains(&self) -> EndedCell {
        let StoredCell { attachment, source_id, .. } = self.stored();
        let id = source_id.and_then(|id| id.interface());
        EndedCell { interface: attachment.source.interface().map(str::to_owned).zip(id) }
    }

    /// A container's namespace is known only once its runtime has reported it.
    pub(super) async fn save_reported_namespace(&self, store: &Store) {
        let reported = self.state.lock().reported.take_if(|reported| reported.get().is_some());
        let Some((id, path)) = reported.as_ref().and_then(|reported| reported.get()) else { return };
        self.state.lock().last_seen = Some(path.clone());
        // If this fails, the process that watches its programs still knows the namespace.
        self.save(store, |stored| stored.source_id = Some(SourceId::Namespace(id.clone()))).await.ok();
    }

    /// For a cell that is closed. Opening it stores the change.
    pub(super) fn amend(&self, stored: StoredCell) {
        self.state.lock().stored = stored;
    }

    /// Takes up the claim that it had before a restart.
    pub(super) fn reclaim(&self, claims: &Claims) {
        if let StoredCell { attachment, source_id: Some(id), .. } = self.stored() {
            // If another cell has it, opening says so.
            claims.take(self.name.as_str(), &attachment.source, Some(&id)).ok();
        }
    }

    pub(super) async fn save(
        &self,
        store: &Store,
        change: impl FnOnce(&mut StoredCell),
    ) -> Result<(), GatewayError> {
        change(&mut self.state.lock().stored);
        let _saving = self.saving.lock().await;
        if self.state.lock().is_removed {
            return Ok(());
        }
        store.with(|store| store.save_cell(&self.stored()))
    }
}
