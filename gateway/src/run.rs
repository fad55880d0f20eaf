//! One command in one cell, from the first record to the last.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cellgate_cell::{Cell, Declaration, Ending, WithPlaceholders};
use cellgate_certs::{Authority, Trust};
use cellgate_policy_lang::{Policy, Selector};
use cellgate_proxy::RefusedSummary;
use tokio::runtime::Runtime;

use crate::control::{ControlSocket, Desk, Order, Reply, Serving, obey_among};
use crate::error::{GatewayError, failed_to};
use crate::exposure::Exposure;
use crate::gate::{Adopt, Gate, Plan, Prepared, Start};
use crate::history::{History, Writing};
use crate::intake::Intake;
use crate::machine::Uplink;
use crate::publish::Published;
use crate::trajectory::Trajectory;
use crate::visitors::Visitors;
use crate::{Asking, CellName, PairingUrl, PolicySource, own_limits, state_dir, threads};

/// How long what the command sent just before it ended may take to reach its origin.
const GRACE: Duration = Duration::from_secs(2);
const EXIT_FAILED: u8 = 125;

/// What to run, and under which policy.
#[non_exhaustive]
pub struct RunOptions {
    /// What the cell may see and reach.
    pub policy: PolicySource,
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// By default, made from the command and the time.
    pub name: Option<CellName>,
    /// By default, named after the cell, in the state directory.
    pub log: Option<PathBuf>,
    /// How the cell's questions reach the owner.
    pub asking: Asking,
    /// A gateway that this machine is paired with. It then has the policy, the log and the questions.
    pub gateway: Option<PairingUrl>,
    /// The fingerprint that an earlier refusal of the policy gave.
    pub accepted: Option<String>,
}

impl RunOptions {
    /// With the default name and log.
    pub fn new(policy: PolicySource, command: Vec<OsString>) -> Self {
        Self {
            policy,
            command,
            name: None,
            log: None,
            asking: Asking::default(),
            gateway: None,
            accepted: None,
        }
    }
}

/// How a run ended.
#[non_exhaustive]
pub struct Report {
    /// The command's status, 128 + its signal, 126 or 127 if it could not start, or 125 if cellgate failed.
    pub exit: u8,
    /// Why the command could not start, or how cellgate failed.
    pub failure: Option<String>,
    /// What the cell left in the project that was moved aside, a line each.
    pub notes: Vec<String>,
    /// What the cell was refused.
    pub refused: RefusedSummary,
    /// Where the records are, unless a gateway has them.
    pub log: Option<PathBuf>,
    /// What went wrong between a paired machine and its gateway.
    pub warning: Option<String>,
}

/// A cell that is confined, wired and on record, and whose command has not yet started.
pub struct Run {
    cell: Cell,
    /// After `cell`, which must have ended when this is dropped.
    writing: Option<Writing>,
    keeper: Keeper,
    intake: Intake,
    published: Published,
    warnings: Vec<String>,
    runtime: Runtime,
}

/// What decides the cell's traffic and keeps its log.
enum Keeper {
    ThisProcess { gate: Arc<Gate>, control: Option<Serving> },
    Gateway(Arc<Uplink>),
}

impl Run {
    /// Call on the main thread: the cell dies with the thread that made it.
    pub fn prepare(mut options: RunOptions) -> Result<Self, GatewayError> {
        let program = options.command.first().cloned().unwrap_or_default();
        let name = options.name.take().unwrap_or_else(|| CellName::after(&program));
        let runtime = Runtime::new().map_err(failed_to("start the proxy's threads"))?;
        let handle = runtime.handle().clone();
        let _inside = handle.enter();
        match options.gateway.take() {
            Some(gateway) => Self::behind(&gateway, &name, options.command, runtime),
            None => Self::alone(options, name, &program.to_string_lossy(), runtime),
        }
    }

    fn alone(
        options: RunOptions,
        name: CellName,
        program: &str,
        runtime: Runtime,
    ) -> Result<Self, GatewayError> {
        let RunOptions { policy: source, command, log, asking, accepted, .. } = options;
        let policy = Arc::new(source.load()?);
        let (state, exposure) = (state_dir()?, Exposure::of_view(&policy)?);
        let asking = asking.resolved(exposure.writable())?;
        let (authority, kind) = (Authority::new(name.as_str())?, "run".to_owned());
        let plan =
            Plan { name, kind, source, policy, log, state: state.clone(), authority, exposure, accepted };
        let mut prepared = runtime.block_on(Prepared::new(plan))?;

        let declaration = declare(command, &mut prepared)?;
        let begin = |history: History| history.begin(prepared.plan.exposure.writable(), &declaration.frozen);
        let mut writing = prepared.history.clone().map(begin).transpose()?;
        let (cell, network) = Cell::create(declaration)?;
        prepared.plan.exposure.note_view(cell.view());
        own_limits::adjust()?;
        let (settings, visitors) = (prepared.terms.policy.cell(), Visitors::in_log(prepared.log.log()));
        let published = Published::open(settings, &cell.inbound(), &visitors, &prepared.cutoff, &runtime)?;

        let mut warnings = [cell.warnings(), &prepared.warnings()].concat();
        let (settings, identity) =
            (asking.settings_for(&prepared.plan.name, !cell.has_terminal()), cell.identity());
        let adopt: Adopt = Arc::new(move |policy| identity.adopt(policy));
        let gate =
            prepared.start(Start { settings, adopt: Some(adopt), program: Some(program), machine: None })?;
        let intake = Intake::start(network, &cell.identity(), &gate.proxy)
            .map_err(failed_to("watch the cell's network"))?;
        Trajectory::new(gate.log.log(), &gate.proxy, &gate.terms().policy).follow(&cell);
        let socket = format!("run-{}-{:08x}.sock", std::process::id(), fastrand::u32(..));
        let control =
            ControlSocket::bind(&state, socket).map(|socket| socket.serve(Arc::clone(&gate))).inspect_err(
                |error| warnings.push(format!("this cell cannot be reloaded, revoked or answered: {error}")),
            );
        writing.iter_mut().try_for_each(Writing::wait_until_durable)?;
        let keeper = Keeper::ThisProcess { gate, control: control.ok() };
        Ok(Self { cell, writing, keeper, intake, published, warnings, runtime })
    }

    fn behind(
        gateway: &PairingUrl,
        name: &CellName,
        command: Vec<OsString>,
        runtime: Runtime,
    ) -> Result<Self, GatewayError> {
        let state = state_dir()?;
        let (uplink, declaration) = runtime.block_on(Uplink::open(gateway, &state, name, command))?;
        let policy = Arc::clone(&declaration.policy);
        let writable = cellgate_cell::writable_directories(&policy)?;
        let mut writing = Some(History::of(&state).begin(&writable, &declaration.frozen)?);
        let (cell, network) = Cell::create(declaration)?;
        own_limits::adjust()?;
        let reporter = Arc::clone(&uplink);
        let visitors = Visitors::new(move |visit| reporter.record_visit(visit));
        let published = Published::open(policy.cell(), &cell.inbound(), &visitors, &uplink.cutoff, &runtime)?;
        let intake = Intake::start(network, &cell.identity(), &uplink)
            .map_err(failed_to("watch the cell's network"))?;
        uplink.follow(&cell);
        writing.iter_mut().try_for_each(Writing::wait_until_durable)?;
        let warnings = cell.warnings().to_vec();
        Ok(Self { cell, writing, keeper: Keeper::Gateway(uplink), intake, published, warnings, runtime })
    }

    /// The files and variables in which the cell sees no credential, as a list in words.
    pub fn masked(&self) -> Option<&str> {
        self.cell.masked()
    }

    /// What the owner should know before the command starts.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Runs the command, settles every connection that it made, and closes the log.
    pub fn finish(self) -> Report {
        let Self { cell, writing, keeper, intake, published, runtime, .. } = self;
        let Ending { exit, notes } = cell.run();
        let (exit, failure) = match exit {
            Ok(exit) => (exit.code(), exit.failure().map(str::to_owned)),
            Err(error) => (EXIT_FAILED, Some(error.to_string())),
        };
        cell.kill();
        let mut report =
            Report { exit, failure, notes, refused: RefusedSummary::default(), log: None, warning: None };
        let closed = runtime.block_on(async {
            intake.drain().await;
            published.close(GRACE).await;
            keeper.close(&mut report).await
        });
        threads::stop(runtime);
        drop((cell, writing));
        match closed {
            Ok(()) => report,
            Err(error) => Report { exit: EXIT_FAILED, failure: Some(error.to_string()), ..report },
        }
    }
}

impl Keeper {
    async fn close(self, report: &mut Report) -> Result<(), GatewayError> {
        match self {
            Self::ThisProcess { gate, control } => {
                // Orders are taken to the end, so that `revoke` can cut what is still flowing.
                report.refused = gate.proxy.settle(GRACE).await;
                if let Some(control) = control {
                    control.stop().await;
                }
                report.log = Some(gate.log.path().to_owned());
                gate.log.close(Some(report.exit)).await
            }
            Self::Gateway(uplink) => uplink.close(GRACE).await.map(|warning| report.warning = warning),
        }
    }
}

impl Desk for Gate {
    async fn obey(self: Arc<Self>, order: Order) -> Reply {
        obey_among(&[self], order).await
    }
}

fn declare(command: Vec<OsString>, prepared: &mut Prepared) -> Result<Declaration, GatewayError> {
    let Prepared { plan, terms, log, .. } = prepared;
    let trust = Trust::new(&plan.authority, &terms.roots, may_allow_a_browser(&terms.policy))?;
    let hidden = [&terms.vault.private_paths(), log.hidden()].concat();
    let vault = Arc::clone(&terms.vault);
    let with_placeholders: WithPlaceholders = Arc::new(move |text| vault.with_placeholders(text));
    Ok(Declaration {
        name: plan.name.to_string(),
        command,
        policy: Arc::clone(&terms.policy),
        variables: [trust.variables, terms.vault.placeholder_variables()].concat(),
        withheld_variables: terms.vault.private_variables(),
        with_placeholders: (!terms.policy.secrets().is_empty()).then_some(with_placeholders),
        placeholders: terms.policy.secrets().iter().map(|secret| secret.placeholder().to_owned()).collect(),
        state: plan.state.clone(),
        frozen: plan.exposure.guard(terms, &hidden),
        hidden,
        files: trust.files,
        home_files: [trust.home_files, terms.vault.placeholder_files()].concat(),
    })
}

pub(crate) fn may_allow_a_browser(policy: &Policy) -> bool {
    let is_browser = |selector: &Selector| {
        let name = selector.as_str().to_ascii_lowercase();
        ["brave", "chrom", "edge", "electron", "headless", "opera", "vivaldi"]
            .iter()
            .any(|part| name.contains(part))
    };
    policy.allows_unnamed_programs() || policy.selectors().iter().any(is_browser)
}
