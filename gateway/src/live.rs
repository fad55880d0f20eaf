//! A cell whose proxy and log are open, wherever its traffic comes from.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use cellgate_audit::{LogError, NewRecord};
use cellgate_cell::Activity;
use cellgate_certs::{Authority, Roots, Trust};
use cellgate_policy_lang::{Diff, Policy, Selector};
use cellgate_proxy::{Answer, CountPlaces, Ledger, Pending, Proxy, Settings, Snapshot};
use cellgate_vault_adapter::{Supplied, Surroundings, Vault, is_within_reach};
use jiff::Timestamp;
use parking_lot::RwLock;
use tokio::runtime::Handle;
use tokio::sync::{Mutex, mpsc};
use tokio::task::block_in_place;
use tokio::time::timeout;

use crate::allow::{Added, Additions, Allow, Allowed, what_stays};
use crate::error::{GatewayError, Problem, failed_to};
use crate::events::{EventKind, Events};
use crate::exposure::Exposure;
use crate::files::create_private;
use crate::history::History;
use crate::labels::Labels;
use crate::name::CellName;
use crate::policy_source::{NEW_HOST_KEYS, NEW_ROOTS, PolicySource, acceptance, load_roots};
use crate::process::blocking;
use crate::record::CellLog;
use crate::status::{CellState, CellStatus, GuestConfig, Question, Reloaded};
use crate::trajectory::Trajectory;

/// How long `revoke` and `status` wait for a log whose disk has stalled.
const MAX_LOG_WAIT: Duration = Duration::from_millis(500);
/// The folder, in the state directory, of the counts that outlast a cell or that cells share.
const LIMITS: &str = "limits";
const LAPSED: &str = "the fleet's database is out of reach. It opens by itself when that is back";
const MAX_UNPUBLISHED_QUESTIONS: usize = 64;

/// Tells whatever identifies a cell's programs about a new policy, and gives warnings. It may block.
pub(crate) type Adopt = Arc<dyn Fn(&Arc<Policy>) -> Vec<String> + Send + Sync>;

/// What a cell is made from.
pub(crate) struct CellSpec {
    pub(crate) name: CellName,
    pub(crate) labels: Labels,
    pub(crate) source: PolicySource,
    pub(crate) policy: Arc<Policy>,
    pub(crate) log: Option<PathBuf>,
    pub(crate) state: PathBuf,
    pub(crate) authority: Authority,
    pub(crate) exposure: Exposure,
    /// The fingerprint that an earlier refusal of the policy gave.
    pub(crate) accepted: Option<String>,
    pub(crate) additions: Additions,
    pub(crate) supplied: Supplied,
    /// The policy was in force before, and is not what its files now hold.
    pub(crate) is_last_good: bool,
}

/// What a cell's snapshot is made from.
struct Inputs {
    source: PolicySource,
    /// As its source has it.
    base: Arc<Policy>,
    additions: Additions,
    supplied: Supplied,
}

/// What to make a new snapshot of.
pub(crate) enum Change<'a> {
    /// The policy's files as they are now. `accepted` is the fingerprint that an earlier refusal gave.
    Files { accepted: Option<&'a str> },
    /// Another tenant's policy, and all of its values.
    Policy(PolicySource, Supplied),
    /// The same policy, with these values.
    Secrets(Supplied),
    /// What another gateway of the fleet has put in force for this machine.
    Shared(Arc<Policy>, Supplied),
}

/// A cell whose secrets are fetched. Another process may still have its log.
pub(crate) struct LoadedCell {
    spec: CellSpec,
    snapshot: Snapshot,
    history: Option<History>,
}

/// A cell whose secrets are fetched and whose log is open, and which has recorded nothing yet.
pub(crate) struct PreparedCell {
    pub(crate) spec: CellSpec,
    pub(crate) snapshot: Snapshot,
    pub(crate) log: CellLog,
    /// Missing if there is no state directory to keep it in.
    pub(crate) history: Option<History>,
    /// Its log goes on from another process, with no new `start`.
    pub(crate) is_continued: bool,
}

/// What is known only once the cell has been wired.
pub(crate) struct Wiring<'a> {
    /// `run`, or how the cell is attached.
    pub(crate) kind: String,
    pub(crate) settings: Settings,
    pub(crate) adopt: Option<Adopt>,
    pub(crate) program: Option<&'a str>,
    pub(crate) machine: Option<&'a str>,
}

/// One cell, or all the cells of one paired machine. Its proxy holds the only snapshot of the terms in force.
pub struct LiveCell {
    pub(crate) name: CellName,
    pub(crate) labels: Labels,
    pub(crate) proxy: Arc<Proxy>,
    pub(crate) log: CellLog,
    pub(crate) ledger: Arc<Ledger>,
    events: Events,
    kind: String,
    started: Timestamp,
    source: PolicySource,
    state: PathBuf,
    exposure: Exposure,
    adopt: Option<Adopt>,
    project: Option<PathBuf>,
    /// Held for all of a change.
    reloading: Mutex<Inputs>,
    /// Held for writing while the snapshot is replaced.
    swapping: RwLock<()>,
    /// Held by the thread that flushes the log for `status`, so that a stalled disk ties up only one.
    flushing: Arc<Mutex<()>>,
}

impl LoadedCell {
    pub(crate) async fn new(spec: CellSpec) -> Result<Self, GatewayError> {
        let roots = Arc::new(block_in_place(|| load_roots(&spec.policy))?);
        let history = match block_in_place(|| create_private(&spec.state)) {
            Ok(()) => Some(History::of(&spec.state)),
            // Only the history can say that a project's policy was accepted.
            Err(error) if spec.source.project().is_some() => return Err(error),
            Err(_) => None,
        };
        if let Some(history) = history.as_ref().filter(|_| !spec.source.is_tenants() && !spec.is_last_good) {
            // Before any secret is fetched, since a policy can name commands to run.
            block_in_place(|| history.admit(&spec.source, &spec.policy, &roots, spec.accepted.as_deref()))?;
        }
        let policy = block_in_place(|| spec.additions.applied_to(&spec.policy))?;
        let snapshot = open_snapshot(policy, roots, &spec.state, &spec.exposure, &spec.supplied).await?;
        Ok(Self { spec, snapshot, history })
    }

    pub(crate) fn open_log(self) -> Result<PreparedCell, GatewayError> {
        let Self { mut spec, snapshot, history } = self;
        let log = block_in_place(|| CellLog::open(&spec.state, spec.log.take(), &spec.name, &spec.policy))?;
        Ok(PreparedCell { spec, snapshot, log, history, is_continued: false })
    }
}

impl PreparedCell {
    pub(crate) async fn new(spec: CellSpec) -> Result<Self, GatewayError> {
        LoadedCell::new(spec).await?.open_log()
    }

    pub(crate) fn warnings(&self) -> Vec<String> {
        let unwatched =
            "without a state directory, nothing notices if a cell widens a policy for a later run";
        let unwatched = Vec::from_iter(self.history.is_none().then(|| unwatched.to_owned()));
        [&self.snapshot.vault.warnings(), self.log.warnings(), &unwatched].concat()
    }

    /// Records the start. Call it inside the runtime that is to serve the cell. It blocks.
    pub(crate) fn start(self, wiring: Wiring<'_>, events: &Events) -> Result<Arc<LiveCell>, GatewayError> {
        let Self {
            spec:
                CellSpec { name, labels, source, policy, state, authority, exposure, additions, supplied, .. },
            snapshot,
            log,
            is_continued,
            ..
        } = self;
        let Wiring { kind, mut settings, adopt, program, machine } = wiring;
        let start = NewRecord::start(program, machine).labelled((*labels).clone());
        let start = start.in_project(additions.project.as_deref());
        log.start((!is_continued).then_some(start), &snapshot, &Handle::current())?;
        settings.on_question = Some(publish_questions(name.clone(), events.clone()));
        let (cell, alarms) = (name.clone(), events.clone());
        settings.on_sign = Some(Arc::new(move |alarm| alarms.publish(&cell, EventKind::Sign(alarm))));
        settings.counts = CountPlaces {
            common: Some(state.join(LIMITS)),
            // A run has a new name each time, and its project stays.
            heir: match program {
                Some(_) => additions
                    .project
                    .clone()
                    .or_else(|| env::current_dir().ok())
                    .unwrap_or_default()
                    .display()
                    .to_string(),
                None => name.to_string(),
            },
            labels: (*labels).clone(),
        };
        let (swapping, flushing) = Default::default();
        Ok(Arc::new(LiveCell {
            ledger: Arc::clone(&settings.ledger),
            proxy: Proxy::new(snapshot, Arc::clone(log.log()), authority, settings),
            events: events.clone(),
            started: Timestamp::now(),
            name,
            labels,
            log,
            kind,
            source: source.clone(),
            state,
            exposure,
            adopt,
            project: additions.project.clone(),
            reloading: Mutex::new(Inputs { source, base: policy, additions, supplied }),
            swapping,
            flushing,
        }))
    }
}

impl LiveCell {
    /// Its name.
    pub fn name(&self) -> &CellName {
        &self.name
    }

    /// Its way out.
    pub fn proxy(&self) -> &Arc<Proxy> {
        &self.proxy
    }

    /// No reload takes effect between the start and the end of `work`, which must not block.
    pub fn under_one_policy<T>(&self, work: impl FnOnce(&Policy) -> T) -> T {
        let _no_swap = self.swapping.read();
        work(&self.proxy.snapshot().policy)
    }

    /// Writes what a paired machine reports of its `cell`, each with its number in the `run`.
    pub fn record_activities(
        &self,
        cell: &str,
        run: &str,
        activities: &[(u64, Activity)],
    ) -> Result<(), GatewayError> {
        if self.proxy.is_settled() {
            return Err(Problem::Closed("it is being closed".to_owned()).into());
        }
        if activities.is_empty() {
            return Ok(());
        }
        Ok(block_in_place(|| self.trajectory().write_reported(cell, run, activities))?)
    }

    /// The number of the last event of a paired machine's `run` that is in the log.
    pub fn last_reported(&self, run: &str) -> Result<u64, GatewayError> {
        let last = block_in_place(|| cellgate_audit::last_reported(self.log.path(), run));
        last.map_err(io::Error::other).map_err(failed_to("read the log"))
    }

    pub(crate) fn trajectory(&self) -> Trajectory {
        Trajectory::new(self.log.log(), &self.proxy, &self.proxy.snapshot().policy)
    }

    pub(crate) fn knows_programs(&self) -> bool {
        self.adopt.is_some()
    }

    /// Nothing changes unless all of the policy, and every secret, can be read.
    pub(crate) async fn change(&self, change: Change<'_>) -> Result<Reloaded, GatewayError> {
        let Inputs { source, base, additions, supplied } = &mut *self.reloading.lock().await;
        let earlier = self.proxy.snapshot();
        let (new_source, new_supplied, accepted) = match &change {
            Change::Files { accepted } => (source.clone(), supplied.clone(), *accepted),
            Change::Policy(source, supplied) => (source.clone(), supplied.clone(), None),
            Change::Secrets(supplied) | Change::Shared(_, supplied) => {
                (source.clone(), supplied.clone(), None)
            }
        };
        // Before any secret is fetched, since a policy can name commands to run.
        let (files, roots) = match change {
            Change::Secrets(_) => (Arc::clone(base), Arc::clone(&earlier.roots)),
            Change::Shared(policy, _) => {
                (Arc::clone(&policy), Arc::new(block_in_place(|| load_roots(&policy))?))
            }
            _ => block_in_place(|| self.read_policy(&new_source, base, &earlier.roots, accepted))?,
        };
        let policy = block_in_place(|| additions.applied_to(&files))?;
        let changes =
            block_in_place(|| changes_between((&earlier.policy, &earlier.roots), (&policy, &roots))).0;
        let snapshot = open_snapshot(policy, roots, &self.state, &self.exposure, &new_supplied).await?;
        block_in_place(|| self.exposure.refuse_if_cell_sees(&snapshot.vault))?;
        snapshot.vault.succeed(&earlier.vault);

        let mut warnings = snapshot.vault.warnings();
        warnings.extend(unapplied(&earlier, &snapshot));
        let cut = self.put_in_force(snapshot, &mut warnings)?;
        (*source, *base, *supplied) = (new_source, files, new_supplied);
        earlier.vault.settle().await;
        Ok(Reloaded { changes, cut, warnings })
    }

    /// Adds a rule. No file of the policy is read again, and no secret is fetched.
    pub(crate) async fn allow(&self, allow: &Allow) -> Result<Allowed, GatewayError> {
        let refused = self.proxy.refused();
        let rule = match block_in_place(|| allow.complete(&refused)) {
            Ok(rule) => rule,
            Err(consent) => return Ok(Allowed::Needs(consent)),
        };
        let Inputs { base, additions, .. } = &mut *self.reloading.lock().await;
        let (saved, more) = match (allow.is_saved, additions.saved.clone()) {
            (true, None) => return Err(Problem::NoStateDirectory.into()),
            (true, Some(saved)) => {
                (Some(block_in_place(|| saved.add(&rule)).map(|()| saved)?), additions.clone())
            }
            (false, _) => (None, additions.with(&rule)),
        };
        let policy = block_in_place(|| more.applied_to(base))?;
        let mut warnings = what_stays(&policy, &rule, &refused);
        if rule.program.is_some() && !self.knows_programs() {
            warnings
                .push("This cell's programs cannot be known, so a rule that names one never matches.".into());
        }
        self.put_in_force(self.proxy.snapshot().with_rules_of(policy), &mut warnings)?;
        *additions = more;
        Ok(Allowed::Added(Added { rule, saved: saved.map(|saved| saved.path().to_owned()), warnings }))
    }

    pub(crate) async fn session_rules(&self) -> Vec<String> {
        self.reloading.lock().await.additions.session.clone()
    }

    /// Whether the cell could have written this program, so that a rule which names it would not apply.
    pub(crate) fn could_have_written(&self, program: &Path) -> bool {
        !program.exists() || is_within_reach(self.exposure.writable(), program)
    }

    /// Returns how many connections that cut.
    fn put_in_force(&self, snapshot: Snapshot, warnings: &mut Vec<String>) -> Result<usize, GatewayError> {
        let cut = block_in_place(|| {
            self.log.record_policy(&snapshot.policy)?;
            warnings.extend(self.adopt.iter().flat_map(|adopt| adopt(&snapshot.policy)));
            let _swapping = self.swapping.write();
            Ok::<_, GatewayError>(self.proxy.reload(snapshot))
        })?;
        self.events.publish(&self.name, EventKind::Reloaded);
        Ok(cut)
    }

    /// It refuses a policy that a cell may have widened.
    fn read_policy(
        &self,
        source: &PolicySource,
        earlier: &Policy,
        earlier_roots: &Roots,
        accepted: Option<&str>,
    ) -> Result<(Arc<Policy>, Arc<Roots>), GatewayError> {
        let policy = Arc::new(source.load()?);
        let roots = Arc::new(load_roots(&policy)?);
        if source.is_tenants() {
            return Ok((policy, roots));
        }
        let (changes, may_widen) = changes_between((earlier, earlier_roots), (&policy, &roots));
        if may_widen && accepted != Some(&acceptance(&policy, &roots)) {
            self.exposure.refuse_if_cell_wrote(&policy, &roots, changes)?;
        }
        History::of(&self.state).admit(source, &policy, &roots, accepted)?;
        Ok((policy, roots))
    }

    /// Returns how many connections were cut. They are cut even if the log has failed or stalled.
    pub(crate) async fn revoke(&self, by: &str) -> usize {
        let (log, name) = (Arc::clone(self.log.log()), by.to_owned());
        let recording = blocking(move || Ok(log.write(NewRecord::revoked(&name))?));
        if !matches!(timeout(MAX_LOG_WAIT, recording).await, Ok(Ok(_))) {
            tracing::warn!("a revocation is not on record yet");
        }
        let cut = self.proxy.revoke();
        let vault = Arc::clone(&self.proxy.snapshot().vault);
        tokio::spawn(async move { vault.close().await });
        self.events.publish(&self.name, EventKind::Revoked(by.to_owned()));
        cut
    }

    pub(crate) fn questions(&self) -> impl Iterator<Item = Question> {
        self.proxy.pending().into_iter().map(|pending| question(&self.name, pending))
    }

    /// `None` if this cell has no such question.
    pub(crate) async fn answer(&self, id: &str, answer: Answer) -> Result<Option<Question>, GatewayError> {
        let Some(pending) = self.proxy.answer(id, answer).await? else { return Ok(None) };
        self.events.publish(&self.name, EventKind::QuestionAnswered(id.to_owned()));
        Ok(Some(question(&self.name, pending)))
    }

    pub(crate) async fn status(&self) -> CellStatus {
        let failure = timeout(MAX_LOG_WAIT, self.log_failure()).await.ok().flatten();
        let is_lapsed = self.proxy.has_lapsed() && !self.proxy.is_revoked();
        let failure = failure.map(|it| it.to_string()).or(is_lapsed.then(|| LAPSED.to_owned()));
        let state = match &failure {
            Some(_) => CellState::Closed,
            None if self.proxy.is_revoked() => CellState::Revoked,
            None => CellState::Running,
        };
        CellStatus {
            state,
            message: failure,
            log: Some(self.log.path().to_owned()),
            started: Some(format!("{:.0}", self.started)),
            connections: self.proxy.connections(),
            pending: self.proxy.pending().len(),
            counts: self.proxy.counts(),
            project: self.project.clone(),
            ..CellStatus::closed(&self.name, &self.labels, self.kind.clone(), &self.source, String::new())
        }
    }

    async fn log_failure(&self) -> Option<LogError> {
        let (flushing, log) = (Arc::clone(&self.flushing).lock_owned().await, Arc::clone(self.log.log()));
        let flush = move || {
            let _flushing = flushing;
            Ok(log.flush().err().or_else(|| log.obstacle()))
        };
        blocking(flush).await.ok()?
    }

    pub(crate) fn guest_config(&self) -> GuestConfig {
        let Snapshot { policy, roots, vault, .. } = &*self.proxy.snapshot();
        let ssh = policy.ssh_setup(|| self.proxy.authority().ssh_public_key());
        GuestConfig {
            ca: self.proxy.authority().certificate_pem(),
            bundle: block_in_place(|| Trust::bundle(self.proxy.authority(), roots)),
            bundle_variables: Trust::variable_names().map(str::to_owned).collect(),
            variables: vault.placeholder_variables(),
            home_files: vault.placeholder_files(),
            known_hosts: ssh.map(|ssh| ssh.known_hosts()).unwrap_or_default(),
        }
    }
}

/// Also says whether they may give a cell more.
fn changes_between(earlier: (&Policy, &Roots), now: (&Policy, &Roots)) -> (String, bool) {
    let diff = Diff::between(earlier.0, now.0);
    let adds_roots = now.1.private().any(|root| !earlier.1.private().any(|known| known == root));
    let host_keys = (now.1.known_hosts() != earlier.1.known_hosts()).then_some(NEW_HOST_KEYS);
    let trust: String = adds_roots.then_some(NEW_ROOTS).into_iter().chain(host_keys).collect();
    (format!("{diff}{trust}"), diff.may_widen() || !trust.is_empty())
}

async fn open_snapshot(
    policy: Arc<Policy>,
    roots: Arc<Roots>,
    state: &Path,
    exposure: &Exposure,
    supplied: &Supplied,
) -> Result<Snapshot, GatewayError> {
    block_in_place(|| History::of(state).admit_secret_files(&policy))?;
    let for_stores = Arc::clone(&roots);
    let surroundings = Surroundings {
        state_dir: state.to_owned(),
        cell_writable: exposure.writable().to_vec(),
        tls: Arc::new(move || for_stores.client()),
    };
    let injector = Vault::open_with(Arc::clone(&policy), surroundings, supplied).await?;
    Ok(Snapshot::new(policy, roots, injector))
}

/// The task ends with the proxy, which holds the sender.
fn publish_questions(cell: CellName, events: Events) -> mpsc::Sender<Pending> {
    let (sender, mut asked) = mpsc::channel(MAX_UNPUBLISHED_QUESTIONS);
    tokio::spawn(async move {
        while let Some(pending) = asked.recv().await {
            events.publish(&cell, EventKind::QuestionAsked(question(&cell, pending)));
        }
    });
    sender
}

fn question(cell: &CellName, about: Pending) -> Question {
    Question::Traffic { cell: cell.to_string(), about: about.into() }
}

/// What a reload cannot change in a cell that already exists.
fn unapplied(earlier: &Snapshot, now: &Snapshot) -> impl Iterator<Item = String> {
    let placeholders =
        |snapshot: &Snapshot| (snapshot.vault.placeholder_variables(), snapshot.vault.placeholder_files());
    let settings = (earlier.policy.cell() != now.policy.cell() || earlier.policy.log() != now.policy.log())
        .then_some("[cell] and [log] stay as they were when the cell started");
    let placeholders = (placeholders(earlier) != placeholders(now)).then_some(
        "the cell keeps the placeholders that it was given; a new secret fills a slot that is left empty",
    );
    let hosts = |snapshot: &Snapshot| snapshot.policy.ssh_setup(String::new);
    let ssh = hosts(now).filter(|now| Some(now) != hosts(earlier).as_ref()).map(|_| {
        "the cell keeps the known_hosts that it was given; http://cellgate.internal/known_hosts has the new lines"
    });
    settings.into_iter().chain(placeholders).chain(ssh).map(str::to_owned)
}

/// Whether the cell needs its authority in the store that browsers read.
pub fn may_allow_a_browser(policy: &Policy) -> bool {
    let is_browser = |selector: &Selector| {
        let name = selector.as_str().to_ascii_lowercase();
        ["brave", "chrom", "edge", "electron", "headless", "opera", "vivaldi"]
            .iter()
            .any(|part| name.contains(part))
    };
    policy.allows_unnamed_programs() || policy.selectors().iter().any(is_browser)
}
