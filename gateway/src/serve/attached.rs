//! One attached cell, from `attach` to `detach`, across restarts of the gateway.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cellgate_certs::Authority;
use cellgate_policy_lang::Policy;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Attached, Attachment, Premises};
use crate::control::{CellStatus, Kit, Reloaded};
use crate::error::{GatewayError, Problem, blocking};
use crate::exposure::Exposure;
use crate::gate::{Gate, Plan, Prepared, Start};
use crate::policy_source::fingerprint;
use crate::source::{Running, Source};
use crate::stored;

/// All that is needed to bring the cell back.
#[derive(Clone, Deserialize, Serialize)]
struct Saved {
    attachment: Attachment,
    /// The certificate and key that the cell has been told to trust. Missing until it is first opened.
    authority: Option<String>,
    /// Of the policy that the owner last put in force.
    fingerprint: String,
    revoked: bool,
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
    is_leaving: bool,
    is_detached: bool,
}

impl AttachedCell {
    pub(super) fn folder(state: &Path) -> PathBuf {
        state.join("cells")
    }

    pub(super) fn new(state: &Path, attachment: Attachment) -> Self {
        let path = saved_at(state, attachment.name.as_str());
        Self::with(path, Saved { attachment, authority: None, fingerprint: String::new(), revoked: false })
    }

    pub(super) fn read(path: PathBuf) -> Result<Self, GatewayError> {
        stored::read(&path).map(|saved| Self::with(path, saved))
    }

    fn with(path: PathBuf, saved: Saved) -> Self {
        let state = State {
            saved,
            gate: Err("it is being attached".to_owned()),
            is_leaving: false,
            is_detached: false,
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

    /// `is_asked` says that the owner has just asked for the policy as it now stands.
    pub(super) async fn open(&self, premises: &Premises, is_asked: bool) -> Result<Attached, GatewayError> {
        let mut running = self.running.lock().await;
        if running.is_some() || self.state.lock().is_leaving {
            return Err(Problem::Closed("another order has just changed it".to_owned()).into());
        }
        let opened = Box::pin(self.try_to_open(premises, is_asked, &mut running)).await;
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
        is_asked: bool,
        running: &mut Option<Running>,
    ) -> Result<Attached, GatewayError> {
        let Saved { mut attachment, authority, fingerprint: approved, .. } = self.state.lock().saved.clone();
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
        })
        .await?;
        prepared.plan.exposure.refuse_if_cell_sees(&prepared.terms.vault)?;

        let wired = attachment.source.wire(&policy).await?;
        prepared.plan.kind = attachment.source.to_string();
        let (source, mut warnings, adopt) = (prepared.plan.kind.clone(), prepared.warnings(), wired.adopt());
        warnings.extend(without_effect(&policy, adopt.is_some()));
        self.save(|saved| {
            saved.attachment = attachment;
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
            *running = Some(wired.start(&gate.proxy)?);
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
                warnings: self.open(premises, true).await?.warnings,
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

    /// Closes the cell and its log, and gives back its gate for the last totals.
    pub(super) async fn suspend(&self, grace: Duration) -> Result<Option<Arc<Gate>>, GatewayError> {
        let mut running = self.running.lock().await;
        let Some(running) = running.take() else { return Ok(None) };
        running.stop().await;
        let closed = Err("it is being closed".to_owned());
        let Ok(gate) = std::mem::replace(&mut self.state.lock().gate, closed) else { return Ok(None) };
        gate.proxy.settle(grace).await;
        gate.log.close(None).await.map(|()| Some(gate))
    }

    /// Leaves nothing but the log. The inner result is that of [`Self::suspend`].
    pub(super) async fn detach(&self) -> Result<Result<Option<Arc<Gate>>, GatewayError>, GatewayError> {
        self.state.lock().is_leaving = true;
        let suspended = self.suspend(Duration::ZERO).await;
        let removed = self.remove().await;
        let state = &mut *self.state.lock();
        state.is_leaving = state.is_detached;
        removed.map(|()| suspended)
    }

    async fn remove(&self) -> Result<(), GatewayError> {
        let _one_at_a_time = self.running.lock().await;
        let Saved { attachment, authority, .. } = self.state.lock().saved.clone();
        if authority.is_some() {
            attachment.source.remove().await?;
        }
        self.state.lock().is_detached = true;
        stored::remove(&self.path)
    }

    fn save(&self, change: impl FnOnce(&mut Saved)) -> Result<(), GatewayError> {
        tokio::task::block_in_place(|| {
            let mut state = self.state.lock();
            change(&mut state.saved);
            if state.is_detached { Ok(()) } else { stored::write(&self.path, &state.saved) }
        })
    }
}

/// Keeps a cell whose sandbox is gone from coming back, when there is no gateway to detach it.
pub(crate) fn forget(state: &Path, cell: &str) -> Result<(), GatewayError> {
    stored::remove(&saved_at(state, cell))
}

fn saved_at(state: &Path, cell: &str) -> PathBuf {
    AttachedCell::folder(state).join(format!("{cell}.json"))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_saved_in_format_1_still_opens() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/format-1/cell.json");
        let Saved { attachment, authority, revoked, .. } = stored::read(&path).unwrap();

        assert_eq!(attachment.source.to_string(), "listen 127.0.0.1:3128");
        assert_eq!(attachment.policy.to_string(), "/etc/cellgate/review.toml preset:pypi");
        assert!(
            revoked && attachment.source.variables(&attachment.name)[0].1.starts_with("http://review:0f")
        );
        assert!(Authority::restore("review", &authority.unwrap()).unwrap().server_for("api.test").is_ok());
    }
}
