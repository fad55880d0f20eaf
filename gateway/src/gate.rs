//! One cell as its gateway knows it, wherever its traffic comes from: what the owner can see and order.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cellgate_audit::NewRecord;
use cellgate_certs::{Authority, Roots, Trust};
use cellgate_policy_lang::{Diff, Policy};
use cellgate_proxy::{Proxy, Settings, Snapshot};
use cellgate_vault_adapter::{Surroundings, Vault};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::block_in_place;

use crate::control::{CellState, CellStatus, Kit, Reloaded};
use crate::error::{GatewayError, blocking};
use crate::exposure::Exposure;
use crate::history::History;
use crate::name::CellName;
use crate::policy_source::PolicySource;
use crate::publish::Cutoff;
use crate::record::CellLog;
use crate::state::create_private;
use crate::unseen::{NEW_ROOTS, acceptance};

/// Tells whatever identifies a cell's programs about a new policy, and gives warnings. It may block.
pub(crate) type Adopt = Arc<dyn Fn(&Arc<Policy>) -> Vec<String> + Send + Sync>;

/// What a gate is made from.
pub(crate) struct Plan {
    pub(crate) name: CellName,
    /// `run`, or how the cell is attached.
    pub(crate) kind: String,
    pub(crate) source: PolicySource,
    pub(crate) policy: Arc<Policy>,
    pub(crate) log: Option<PathBuf>,
    pub(crate) state: PathBuf,
    pub(crate) authority: Authority,
    pub(crate) exposure: Exposure,
    /// The fingerprint that an earlier refusal of the policy gave.
    pub(crate) accepted: Option<String>,
}

/// A gate whose secrets are fetched and whose log is open, and which has recorded nothing yet.
pub(crate) struct Prepared {
    pub(crate) plan: Plan,
    pub(crate) terms: Snapshot,
    pub(crate) log: CellLog,
    pub(crate) cutoff: Cutoff,
    /// Missing if there is no state directory to keep it in.
    pub(crate) history: Option<History>,
}

/// What is known only once the cell has been wired.
pub(crate) struct Start<'a> {
    pub(crate) settings: Settings,
    pub(crate) adopt: Option<Adopt>,
    pub(crate) program: Option<&'a str>,
    pub(crate) machine: Option<&'a str>,
}

pub(crate) struct Gate {
    pub(crate) name: CellName,
    pub(crate) proxy: Arc<Proxy>,
    pub(crate) log: CellLog,
    /// By a reload or a revocation.
    pub(crate) changed: Notify,
    cutoff: Cutoff,
    kind: String,
    started: Timestamp,
    source: PolicySource,
    state: PathBuf,
    exposure: Exposure,
    adopt: Option<Adopt>,
    terms: Mutex<Snapshot>,
    reloading: tokio::sync::Mutex<()>,
}

impl Prepared {
    pub(crate) async fn new(mut plan: Plan) -> Result<Self, GatewayError> {
        let roots = Arc::new(Roots::load(plan.policy.upstream().ca_files())?);
        let history = create_private(&plan.state).is_ok().then(|| History::of(&plan.state));
        if let Some(history) = &history {
            // Before any secret is fetched, since a policy can name commands to run.
            block_in_place(|| history.admit(&plan.source, &plan.policy, &roots, plan.accepted.as_deref()))?;
        }
        let terms = open_terms(Arc::clone(&plan.policy), roots, &plan.state, &plan.exposure).await?;
        let log = CellLog::open(&plan.state, plan.log.take(), &plan.name, &plan.policy)?;
        Ok(Self { plan, terms, log, cutoff: Cutoff::default(), history })
    }

    pub(crate) fn warnings(&self) -> Vec<String> {
        let unwatched =
            "without a state directory, nothing notices if a cell widens a policy for a later run";
        let unwatched = Vec::from_iter(self.history.is_none().then(|| unwatched.to_owned()));
        [&self.terms.vault.warnings(), self.log.warnings(), &unwatched].concat()
    }

    /// Records the start. Call it inside the runtime that is to serve the cell.
    pub(crate) fn start(self, start: Start<'_>) -> Result<Arc<Gate>, GatewayError> {
        let Self {
            plan: Plan { name, kind, source, state, authority, exposure, .. },
            terms,
            log,
            cutoff,
            ..
        } = self;
        log.start(start.program, start.machine, &terms, &Handle::current())?;
        Ok(Arc::new(Gate {
            proxy: Proxy::new(terms.clone(), Arc::clone(log.log()), authority, start.settings),
            changed: Notify::new(),
            cutoff,
            started: Timestamp::now(),
            adopt: start.adopt,
            terms: Mutex::new(terms),
            reloading: tokio::sync::Mutex::default(),
            name,
            log,
            kind,
            source,
            state,
            exposure,
        }))
    }
}

async fn open_terms(
    policy: Arc<Policy>,
    roots: Arc<Roots>,
    state: &Path,
    exposure: &Exposure,
) -> Result<Snapshot, GatewayError> {
    let for_stores = Arc::clone(&roots);
    let surroundings = Surroundings {
        state_dir: state.to_owned(),
        cell_writable: exposure.writable().to_vec(),
        tls: Arc::new(move || for_stores.client()),
    };
    let injector = Vault::open(Arc::clone(&policy), surroundings).await?;
    Ok(Snapshot::new(policy, roots, injector))
}

impl Gate {
    pub(crate) fn terms(&self) -> Snapshot {
        self.terms.lock().clone()
    }

    /// No reload comes between the start and the end of `work`.
    pub(crate) fn under_one_policy<T>(&self, work: impl FnOnce(&Policy) -> T) -> T {
        work(&self.terms.lock().policy)
    }

    /// What the records call one of a paired machine's cells.
    pub(crate) fn cell_on_machine(&self, cell: &CellName) -> Arc<str> {
        format!("{}/{cell}", self.name).into()
    }

    pub(crate) fn knows_programs(&self) -> bool {
        self.adopt.is_some()
    }

    /// Reads the policy again. Nothing changes unless all of it, and every secret, can be read.
    pub(crate) async fn reload(&self, accepted: Option<&str>) -> Result<Reloaded, GatewayError> {
        let _one_at_a_time = self.reloading.lock().await;
        let (earlier, source) = (self.terms(), self.source.clone());
        let compared = Arc::clone(&earlier.policy);
        let (policy, roots, diff) = blocking(move || {
            let policy = Arc::new(source.load()?);
            let roots = Arc::new(Roots::load(policy.upstream().ca_files())?);
            let diff = Diff::between(&compared, &policy);
            Ok((policy, roots, diff))
        })
        .await?;
        // Before any secret is fetched, since a policy can name commands to run.
        let adds_roots = roots.private().any(|root| !earlier.roots.private().any(|known| known == root));
        let changes = format!("{diff}{}", if adds_roots { NEW_ROOTS } else { "" });
        if (diff.may_widen() || adds_roots) && accepted != Some(&acceptance(&policy, &roots)) {
            self.exposure.refuse_if_cell_wrote(&policy, &roots, changes.clone())?;
        }
        block_in_place(|| History::of(&self.state).admit(&self.source, &policy, &roots, accepted))?;
        let terms = open_terms(policy, roots, &self.state, &self.exposure).await?;
        self.exposure.refuse_if_cell_sees(&terms.vault)?;
        terms.vault.succeed(&earlier.vault);

        let mut warnings = terms.vault.warnings();
        warnings.extend(unapplied(&earlier, &terms));
        self.log.record_policy(&terms.policy)?;
        if let Some(adopt) = self.adopt.clone() {
            let policy = Arc::clone(&terms.policy);
            warnings.extend(blocking(move || Ok(adopt(&policy))).await?);
        }
        *self.terms.lock() = terms.clone();
        let cut = self.proxy.reload(terms);
        self.changed.notify_waiters();
        earlier.vault.settle().await;
        Ok(Reloaded { changes, cut, warnings })
    }

    /// Returns how many connections were cut. They are cut even if the order cannot be recorded.
    pub(crate) fn revoke(&self) -> usize {
        self.log.log().write(NewRecord::revoked()).map(drop).unwrap_or_default();
        let cut = self.proxy.revoke() + self.cutoff.cut();
        self.changed.notify_waiters();
        cut
    }

    pub(crate) fn status(&self) -> CellStatus {
        let failure = self.log.log().flush().err().or_else(|| self.log.log().obstacle());
        let state = match &failure {
            Some(_) => CellState::Closed,
            None if self.proxy.is_revoked() => CellState::Revoked,
            None => CellState::Running,
        };
        CellStatus {
            state,
            message: failure.map(|failure| failure.to_string()),
            log: Some(self.log.path().to_owned()),
            started: Some(format!("{:.0}", self.started)),
            connections: self.proxy.connections(),
            pending: self.proxy.pending().len(),
            counts: self.proxy.counts(),
            ..CellStatus::closed(&self.name, self.kind.clone(), &self.source, String::new())
        }
    }

    pub(crate) fn kit(&self) -> Kit {
        let Snapshot { roots, vault, .. } = self.terms();
        Kit {
            ca: self.proxy.authority().certificate_pem(),
            bundle: Trust::bundle(self.proxy.authority(), &roots),
            bundle_variables: Trust::variable_names().map(str::to_owned).collect(),
            variables: vault.placeholder_variables(),
            home_files: vault.placeholder_files(),
        }
    }
}

/// What a reload cannot change in a cell that already exists.
fn unapplied(earlier: &Snapshot, now: &Snapshot) -> impl Iterator<Item = String> {
    let placeholders =
        |terms: &Snapshot| (terms.vault.placeholder_variables(), terms.vault.placeholder_files());
    let settings = (earlier.policy.cell() != now.policy.cell() || earlier.policy.log() != now.policy.log())
        .then_some("[cell] and [log] stay as they were when the cell started");
    let placeholders = (placeholders(earlier) != placeholders(now)).then_some(
        "the cell keeps the placeholders that it was given; a new secret fills a slot that is left empty",
    );
    settings.into_iter().chain(placeholders).map(str::to_owned)
}
