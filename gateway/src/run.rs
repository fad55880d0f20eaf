//! One command in one cell, from the first record to the last.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cellgate_cell::{Cell, Declaration};
use cellgate_certs::{Authority, Trust};
use cellgate_policy_lang::{Policy, Selector};
use cellgate_proxy::RefusedSummary;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use crate::control::{ControlSocket, Desk, Order, Reply, obey_among};
use crate::error::{GatewayError, failed_to};
use crate::exposure::Exposure;
use crate::gate::{Gate, Plan, Prepared, Start};
use crate::intake::Intake;
use crate::publish::Published;
use crate::trajectory::Trajectory;
use crate::{Asking, CellName, PolicySource, own_limits, state_dir};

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
}

impl RunOptions {
    /// With the default name and log.
    pub fn new(policy: PolicySource, command: Vec<OsString>) -> Self {
        Self { policy, command, name: None, log: None, asking: Asking::default() }
    }
}

/// How a run ended.
#[non_exhaustive]
pub struct Report {
    /// The command's status, 128 + its signal, 126 or 127 if it could not start, or 125 if cellgate failed.
    pub exit: u8,
    /// Why the command could not start, or how cellgate failed.
    pub failure: Option<String>,
    /// What the cell was refused.
    pub refused: RefusedSummary,
    /// Where the records are.
    pub log: PathBuf,
}

/// A cell that is confined, wired and on record, and whose command has not yet started.
pub struct Run {
    cell: Cell,
    gate: Arc<Gate>,
    intake: Intake,
    published: Published,
    control: JoinSet<()>,
    warnings: Vec<String>,
    runtime: Runtime,
}

impl Run {
    /// Call on the main thread: the cell dies with the thread that made it.
    pub fn prepare(options: RunOptions) -> Result<Self, GatewayError> {
        let RunOptions { policy: source, command, name, log, asking } = options;
        let program = command.first().cloned().unwrap_or_default();
        let (policy, name) = (Arc::new(source.load()?), name.unwrap_or_else(|| CellName::after(&program)));
        let (state, exposure) = (state_dir()?, Exposure::of_view(&policy)?);
        let asking = asking.resolved(exposure.writable())?;
        let runtime = Runtime::new().map_err(failed_to("start the proxy's threads"))?;
        let inside = runtime.enter();

        let authority = Authority::new(name.as_str())?;
        let plan = Plan {
            name,
            kind: "run".to_owned(),
            source,
            policy,
            log,
            state: state.clone(),
            authority,
            exposure,
        };
        let mut prepared = runtime.block_on(Prepared::new(plan))?;
        let (cell, network) = Cell::create(declare(command, &mut prepared)?)?;
        own_limits::adjust()?;
        let ports = prepared.terms.policy.cell().publish();
        let published = Published::open(ports, &cell.inbound(), prepared.log.log(), &runtime)?;

        let mut warnings = [cell.warnings(), &prepared.warnings()].concat();
        let (settings, identity) =
            (asking.settings_for(&prepared.plan.name, !cell.has_terminal()), cell.identity());
        let gate = prepared.start(Start {
            settings,
            adopt: Some(Arc::new(move |policy| identity.adopt(policy))),
            program: Some(&program.to_string_lossy()),
            machine: None,
        })?;
        let intake = Intake::start(network, &cell.identity(), &gate.proxy)
            .map_err(failed_to("watch the cell's network"))?;
        Trajectory::new(gate.log.log(), &gate.proxy, &gate.terms().policy).follow(&cell);
        let mut control = JoinSet::new();
        match ControlSocket::bind(
            &state,
            format!("run-{}-{:08x}.sock", std::process::id(), fastrand::u32(..)),
        ) {
            Ok(socket) => drop(control.spawn(socket.serve(Arc::clone(&gate)))),
            Err(error) => {
                warnings.push(format!("this cell cannot be reloaded, revoked or answered: {error}"))
            }
        }
        drop(inside);
        Ok(Self { cell, gate, intake, published, control, warnings, runtime })
    }

    /// What the owner should know before the command starts.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Runs the command, settles every connection that it made, and closes the log.
    pub fn finish(self) -> Report {
        let Self { cell, gate, intake, published, mut control, runtime, .. } = self;
        let (exit, failure) = match cell.run() {
            Ok(exit) => (exit.code(), exit.failure().map(str::to_owned)),
            Err(error) => (EXIT_FAILED, Some(error.to_string())),
        };
        cell.kill();
        let refused = runtime.block_on(async {
            control.shutdown().await;
            intake.drain().await;
            published.close(GRACE).await;
            gate.proxy.settle(GRACE).await
        });
        let closed = runtime.block_on(gate.log.close(Some(exit)));
        // A lookup that the system's resolver is still making cannot be cancelled, only left behind.
        runtime.shutdown_background();

        let log = gate.log.path().to_owned();
        match closed {
            Ok(()) => Report { exit, failure, refused, log },
            Err(error) => Report { exit: EXIT_FAILED, failure: Some(error.to_string()), refused, log },
        }
    }
}

impl Desk for Gate {
    async fn obey(self: Arc<Self>, order: Order) -> Reply {
        obey_among(&[self], order).await
    }
}

fn declare(command: Vec<OsString>, prepared: &mut Prepared) -> Result<Declaration, GatewayError> {
    let Prepared { plan, terms, log } = prepared;
    let trust = Trust::new(&plan.authority, &terms.roots, may_allow_a_browser(&terms.policy))?;
    let hidden = [&terms.vault.private_paths(), log.hidden()].concat();
    Ok(Declaration {
        name: plan.name.to_string(),
        command,
        policy: Arc::clone(&terms.policy),
        variables: [trust.variables, terms.vault.placeholder_variables()].concat(),
        withheld_variables: terms.vault.private_variables(),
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
