//! One attached cell, from `attach` to `detach`, across restarts of the gateway.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cellgate_certs::Authority;
use cellgate_policy_lang::Policy;
use cellgate_proxy::Ledger;
use parking_lot::Mutex;

use super::claims::Claims;
use super::ended::Ended;
use super::saved::Saved;
use super::{Attached, Attachment, Premises};
use crate::control::{CellStatus, Kit, Reloaded};
use crate::error::{GatewayError, Problem, blocking};
use crate::exposure::Exposure;
use crate::gate::{Gate, Plan, Prepared, Start};
use crate::history::History;
use crate::policy_source::fingerprint;
use crate::source::{Check, Presence, Reported, Running, Source, SourceId};
use crate::stored;
use crate::visitors::Visitors;

/// How long what a sandbox sent just before it ended may take to reach its origin.
const LAST_BYTES_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Leaving {
    /// By the owner's order, which also undoes the wiring.
    Detached,
    /// With its sandbox.
    Ended,
}

/// On whose word a cell is opened.
#[derive(Clone, Copy)]
pub(super) enum Opening<'a> {
    /// Nobody's, so only if nothing has changed.
    Restart,
    /// The owner's, for the policy and the sandbox as they now stand.
    Order { accepted: Option<&'a str> },
}

pub(super) struct AttachedCell {
    path: PathBuf,
    state: Mutex<State>,
    /// Held while the cell is opened, reloaded or closed. `status` and `revoke` never wait for it.
    running: tokio::sync::Mutex<Option<Running>>,
}

struct State {
    saved: Saved,
    /// Or why the cell is closed.
    gate: Result<Arc<Gate>, String>,
    /// From the start of `detach`, so that no other order opens it between the steps.
    leaving: Option<Leaving>,
    is_detached: bool,
    /// Where its namespace was last found.
    last_seen: Option<PathBuf>,
    /// For a container, until its namespace is in `saved`.
    reported: Option<Reported>,
}

impl AttachedCell {
    pub(super) fn new(state: &Path, attachment: Attachment) -> Self {
        Self::with(Saved::path(state, attachment.name.as_str()), Saved::new(attachment))
    }

    pub(super) fn read(path: PathBuf) -> Result<Self, GatewayError> {
        Saved::read(&path).map(|saved| Self::with(path, saved))
    }

    fn with(path: PathBuf, saved: Saved) -> Self {
        let state = State {
            saved,
            gate: Err("it is being attached".to_owned()),
            leaving: None,
            is_detached: false,
            last_seen: None,
            reported: None,
        };
        Self { path, state: Mutex::new(state), running: tokio::sync::Mutex::default() }
    }

    pub(super) fn name(&self) -> String {
        self.state.lock().saved.attachment.name.to_string()
    }

    pub(super) fn paired_key(&self) -> Option<String> {
        match &self.state.lock().saved.attachment.source {
            Source::Paired { key } => Some(key.clone()),
            _ => None,
        }
    }

    pub(super) fn is_revoked(&self) -> bool {
        self.state.lock().saved.revoked
    }

    pub(super) fn gate(&self) -> Option<Arc<Gate>> {
        self.state.lock().gate.clone().ok()
    }

    pub(super) fn status(&self) -> CellStatus {
        let State { saved: Saved { attachment, .. }, gate, .. } = &*self.state.lock();
        match gate {
            Ok(gate) => gate.status(),
            Err(why) => CellStatus::closed(
                &attachment.name,
                attachment.source.to_string(),
                &attachment.policy,
                why.clone(),
            ),
        }
    }

    pub(super) fn kit(&self) -> Result<Kit, GatewayError> {
        let State { saved: Saved { attachment, .. }, gate, .. } = &*self.state.lock();
        let mut kit = gate.as_ref().map_err(|why| Problem::Closed(why.clone()))?.kit();
        kit.variables.extend(attachment.source.variables(&attachment.name));
        Ok(kit)
    }

    pub(super) async fn open(
        &self,
        premises: &Premises,
        opening: Opening<'_>,
    ) -> Result<Attached, GatewayError> {
        let mut running = self.running.lock().await;
        if running.is_some() || self.state.lock().leaving.is_some() {
            return Err(Problem::Closed("another order has just changed it".to_owned()).into());
        }
        let opened = Box::pin(self.try_to_open(premises, opening, &mut running)).await;
        if let Err(error) = &opened {
            let (name, cause) = (self.name(), error.to_string());
            let remedy =
                format!("`cellgate reload {name}` tries again, and `cellgate detach {name}` gives it up");
            self.state.lock().gate = Err(format!("{}. {remedy}", cause.trim_end().trim_end_matches('.')));
        }
        opened
    }

    async fn try_to_open(
        &self,
        premises: &Premises,
        opening: Opening<'_>,
        running: &mut Option<Running>,
    ) -> Result<Attached, GatewayError> {
        let Saved { mut attachment, authority, fingerprint: approved, mut source_id, .. } =
            self.state.lock().saved.clone();
        let (is_asked, accepted) = match opening {
            Opening::Restart => (false, None),
            Opening::Order { accepted } => (true, accepted.map(str::to_owned)),
        };
        if source_id.is_none() && attachment.source.goes_by_name() {
            source_id =
                if is_asked { attachment.source.identify().await? } else { Err(Problem::Unidentified)? };
        }
        premises.claims.take(attachment.name.as_str(), &attachment.source, source_id.as_ref())?;
        let source = attachment.policy.clone();
        let policy = Arc::new(blocking(move || source.load()).await?);
        if !is_asked && fingerprint(&policy, "") != approved {
            return Err(Problem::PolicyChanged.into());
        }
        let name = attachment.name.as_str();
        let mut settings = premises.asking.settings_for(&attachment.name, true);
        settings.search_domains = attachment.search_domains()?;
        settings.most_connections = attachment.most_connections.unwrap_or(premises.most_connections);
        settings.is_resumed = authority.is_some();
        settings.log_may_stall = attachment.log.is_some();
        let (path, is_resumed) = (self.ledger_path(), settings.is_resumed);
        let open_ledger = move || {
            if !is_resumed {
                stored::remove(&path)?;
            }
            Ok(Ledger::open(path.clone()).map_err(|cause| Problem::Unrestored { path, cause })?)
        };
        settings.ledger = Arc::new(blocking(open_ledger).await?);
        let exposure = Exposure::of_mounts(attachment.source.mounts(), &policy)?;
        // The notifier runs as the owner, so a container must not be able to replace it.
        premises.asking.clone().resolved(exposure.writable())?;
        let mut prepared = Prepared::new(Plan {
            name: attachment.name.clone(),
            kind: String::new(),
            source: attachment.policy.clone(),
            policy: Arc::clone(&policy),
            log: attachment.log.clone(),
            state: premises.state.clone(),
            authority: authority
                .map_or_else(|| Authority::new(name), |saved| Authority::restore(name, &saved))?,
            exposure,
            accepted,
        })
        .await?;
        prepared.plan.exposure.refuse_if_cell_sees(&prepared.terms.vault)?;

        let wired = attachment.source.wire(&policy, &mut source_id).await?;
        if let Source::Container(container) = &attachment.source {
            let (history, writable) = (History::of(&premises.state), prepared.plan.exposure.writable());
            tokio::task::block_in_place(|| history.begin_while(&container.witness(), writable))?;
        }
        prepared.plan.kind = attachment.source.to_string();
        let (source, mut warnings, adopt) = (prepared.plan.kind.clone(), prepared.warnings(), wired.adopt());
        warnings.extend(without_effect(&policy, adopt.is_some()));
        self.save(|saved| {
            saved.attachment = attachment;
            saved.source_id = source_id;
            saved.authority = Some(prepared.plan.authority.save());
            saved.fingerprint = fingerprint(&policy, "");
        })?;

        let (name, machine) = (self.name(), self.paired_key().map(|_| self.name()));
        let gate = prepared.start(Start { settings, adopt, program: None, machine: machine.as_deref() })?;
        {
            let mut state = self.state.lock();
            if state.saved.revoked {
                gate.revoke();
            }
            state.reported = wired.reported();
            *running = Some(wired.start(&gate.proxy, Visitors::in_log(gate.log.log()))?);
            state.gate = Ok(Arc::clone(&gate));
        }
        Ok(Attached { name, source, log: gate.log.path().to_owned(), kit: self.kit()?, warnings })
    }

    /// Opens the cell if it is closed.
    pub(super) async fn reload(
        &self,
        premises: &Premises,
        accepted: Option<&str>,
    ) -> Result<Reloaded, GatewayError> {
        let one_at_a_time = self.running.lock().await;
        let Some(gate) = self.gate() else {
            drop(one_at_a_time);
            return Ok(Reloaded {
                warnings: self.open(premises, Opening::Order { accepted }).await?.warnings,
                ..Reloaded::default()
            });
        };
        let mut reloaded = gate.reload(accepted).await?;
        let policy = gate.terms().policy;
        reloaded.warnings.extend(without_effect(&policy, gate.knows_programs()));
        let unsaved = self.save(|saved| saved.fingerprint = fingerprint(&policy, "")).err();
        reloaded
            .warnings
            .extend(unsaved.map(|error| format!("the cell will stay closed after a restart: {error}")));
        Ok(reloaded)
    }

    /// Cuts first, and saves afterwards.
    pub(super) fn revoke(&self) -> Result<usize, GatewayError> {
        let cut = {
            let mut state = self.state.lock();
            state.saved.revoked = true;
            state.gate.as_ref().map_or(0, |gate| gate.revoke())
        };
        self.save(|_| ()).map(|()| cut)
    }

    /// Closes the cell and its log, and gives back its gate for the last totals. Meanwhile it can be revoked.
    pub(super) async fn suspend(&self, grace: Duration) -> Result<Option<Arc<Gate>>, GatewayError> {
        let mut running = self.running.lock().await;
        let Some(running) = running.take() else { return Ok(None) };
        running.stop().await;
        let Some(gate) = self.gate() else { return Ok(None) };
        gate.proxy.settle(grace).await;
        self.state.lock().gate = Err("it is being closed".to_owned());
        gate.log.close(None).await.map(|()| Some(gate))
    }

    /// Leaves nothing but the log. The inner result is that of [`Self::suspend`].
    pub(super) async fn leave(
        &self,
        how: Leaving,
    ) -> Result<Result<Option<Arc<Gate>>, GatewayError>, GatewayError> {
        self.state.lock().leaving = Some(how);
        let suspended =
            self.suspend(if how == Leaving::Ended { LAST_BYTES_TIME } else { Duration::ZERO }).await;
        let removed = self.remove(how).await;
        let state = &mut *self.state.lock();
        state.leaving = state.is_detached.then_some(how);
        removed.map(|()| suspended)
    }

    async fn remove(&self, how: Leaving) -> Result<(), GatewayError> {
        let _one_at_a_time = self.running.lock().await;
        let Saved { attachment, authority, source_id, .. } = self.state.lock().saved.clone();
        if authority.is_some() && how == Leaving::Detached {
            attachment.source.remove(source_id).await?;
        }
        if let (Source::Container(container), Leaving::Ended) = (&attachment.source, how) {
            // Its runtime may never come to do this, as after a power failure.
            stored::remove(&container.witness())?;
        }
        // After the first time, the file could be a namesake's.
        let was_detached = std::mem::replace(&mut self.state.lock().is_detached, true);
        if was_detached {
            Ok(())
        } else {
            stored::remove(&self.path).and_then(|()| stored::remove(&self.ledger_path()))
        }
    }

    /// What it has spent of its upload limits.
    fn ledger_path(&self) -> PathBuf {
        self.path.with_extension("spent")
    }

    /// What to keep of it, if its sandbox has gone. It blocks.
    pub(super) fn ended(&self, check: Check) -> Option<Ended> {
        self.note_reported_namespace();
        let state = self.state.lock();
        let Saved { attachment: Attachment { source, .. }, source_id, authority, .. } = &state.saved;
        // One that is being attached has no sandbox yet.
        authority.as_ref()?;
        let check = if state.gate.is_ok() { Check::FromOutside } else { check };
        let (source, id, last_seen) = (source.clone(), source_id.clone(), state.last_seen.clone());
        drop(state);
        if let Presence::Here(path) = source.presence(id.as_ref(), last_seen.as_deref(), check) {
            self.state.lock().last_seen = path.or(last_seen);
            return None;
        }
        // Detaching takes the mark off an interface, which has not gone for that.
        if self.state.lock().leaving == Some(Leaving::Detached) {
            return None;
        }
        Some(Ended { interface: source.interface().map(str::to_owned).zip(id.and_then(|id| id.interface())) })
    }

    fn note_reported_namespace(&self) {
        let reported = self.state.lock().reported.take_if(|reported| reported.get().is_some());
        if let Some((id, path)) = reported.as_ref().and_then(|reported| reported.get()) {
            self.state.lock().last_seen = Some(path.clone());
            // Unsaved, it stays closed after a restart, as any container does.
            self.save(|saved| saved.source_id = Some(SourceId::Namespace(id.clone()))).unwrap_or_default();
        }
    }

    /// Takes up the claim that it had before a restart.
    pub(super) fn reclaim(&self, claims: &Claims) {
        let Saved { attachment, source_id, .. } = &self.state.lock().saved;
        if source_id.is_some() {
            // If another cell has it, opening says so.
            claims.take(attachment.name.as_str(), &attachment.source, source_id.as_ref()).unwrap_or_default();
        }
    }

    pub(super) fn has_interface(&self, name: &str) -> bool {
        self.state.lock().saved.attachment.source.interface() == Some(name)
    }

    fn save(&self, change: impl FnOnce(&mut Saved)) -> Result<(), GatewayError> {
        tokio::task::block_in_place(|| {
            let mut state = self.state.lock();
            change(&mut state.saved);
            if state.is_detached { Ok(()) } else { state.saved.write(&self.path) }
        })
    }
}

/// A warning for each part of `policy` that cannot apply to an attached cell.
fn without_effect(policy: &Policy, knows_programs: bool) -> Vec<String> {
    let unmatchable = |rule| {
        format!(
            "rule `{rule}` can never match: it names programs, and this cell's cannot be known. \
             Write programs = [\"*\"]"
        )
    };
    let mut warnings: Vec<_> =
        policy.rules_naming_programs().filter(|_| !knows_programs).map(unmatchable).collect();
    if let keys @ [_, ..] = policy.cell().keys_for_run() {
        warnings.push(format!(
            "only `cellgate run` applies these keys of [cell]: {}. Set the same in the sandbox itself",
            keys.join(", ")
        ));
    }
    warnings
}
