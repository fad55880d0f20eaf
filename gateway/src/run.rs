//! One command in one cell, from the first record to the last.

use std::ffi::OsString;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use cellgate_audit::ADDED;
use cellgate_cell::{Cell, Declaration, Ending, IsPlanted, WithPlaceholders};
use cellgate_certs::{Authority, Trust};
use cellgate_policy_lang::Publication;
use cellgate_proxy::RefusedSummary;
use cellgate_vault_adapter::Supplied;
use tokio::runtime::Runtime;

use crate::agent::{Introduction, Resident};
use crate::allow::{Additions, SavedRules, project_of};
use crate::control::{Carrier, ControlSocket, Serving};
use crate::desk::Desk;
use crate::error::{GatewayError, failed_to};
use crate::events::Events;
use crate::exposure::Exposure;
use crate::files::state_dir;
use crate::history::{History, Writing};
use crate::intake::Intake;
use crate::labels::Labels;
use crate::live::{Adopt, CellSpec, LiveCell, PreparedCell, Wiring, may_allow_a_browser};
use crate::name::CellName;
use crate::notify::{ApprovalOptions, Notifier, Notifying};
use crate::outlet::Outlet;
use crate::policy_source::PolicySource;
use crate::process;
use crate::publish::{Published, PublishedPorts};
use crate::service::{Entrances, Service};

/// How long what the command sent just before it ended may take to reach its origin.
const GRACE: Duration = Duration::from_secs(2);
const EXIT_FAILED: u8 = 125;

/// What to run, and under which policy.
#[derive(Clone)]
#[non_exhaustive]
pub struct RunOptions {
    /// What the cell may see and reach.
    pub policy: PolicySource,
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// By default, made from the command and the time.
    pub name: Option<CellName>,
    /// For finding it, and for adding up what it uses.
    pub labels: Labels,
    /// By default, named after the cell, in the state directory.
    pub log: Option<PathBuf>,
    /// How the cell's questions reach the owner.
    pub approvals: ApprovalOptions,
    /// The fingerprint that an earlier refusal of the policy gave.
    pub accepted: Option<String>,
    /// Let through what no rule covers, and mark it.
    pub observes: bool,
    /// Whether a command that is a known agent adds its preset, and rules for the owner's MCP servers.
    pub adds_agents_preset: bool,
}

impl RunOptions {
    /// With the default name and log.
    pub fn new(policy: PolicySource, command: Vec<OsString>) -> Self {
        Self {
            policy,
            command,
            name: None,
            labels: Labels::default(),
            log: None,
            approvals: ApprovalOptions::default(),
            accepted: None,
            observes: false,
            adds_agents_preset: false,
        }
    }
}

/// How a run ended.
#[non_exhaustive]
pub struct RunReport {
    /// The command's status, 128 + its signal, 126 or 127 if it could not start, or 125 if cellgate failed.
    pub exit: u8,
    /// Why the command could not start, or how cellgate failed.
    pub failure: Option<String>,
    /// What the cell left in the project that was moved aside, and signs not yet told of, a line each.
    pub notes: Vec<String>,
    /// Ports of the cell's own `localhost` that refused it, and on which the host listens.
    pub meant_for_host: Vec<u16>,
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
    backend: Backend,
    intake: Intake,
    published: Arc<Published>,
    warnings: Vec<String>,
    introduction: Option<Introduction>,
    runtime: Runtime,
}

/// A gateway on another machine, which decides a cell's traffic and keeps its log.
pub trait RemoteGateway: Outlet {
    /// Starts to report what the cell does. Called inside the runtime.
    fn follow(self: &Arc<Self>, cell: &Cell);
    /// Lets open flows end and the last events arrive. Gives a warning for the owner, if there is one.
    fn close(self: Arc<Self>, grace: Duration) -> impl Future<Output = Result<Option<String>, GatewayError>>;
}

/// What decides the cell's traffic and keeps its log.
enum Backend {
    Local {
        live: Arc<LiveCell>,
        control: Option<Serving>,
        desk: Option<Box<Desk>>,
        notifying: Notifying,
        /// It carries out `[[on]]`, with a control socket or without.
        _service: Arc<Service>,
    },
    /// Its [`RemoteGateway::close`], not yet polled.
    Remote(Pin<Box<dyn Future<Output = Result<Option<String>, GatewayError>>>>),
}

impl Run {
    /// Call on the main thread: the cell dies with the thread that made it.
    pub fn prepare(options: RunOptions, carrier: Carrier) -> Result<Self, GatewayError> {
        let RunOptions {
            policy: mut source,
            command,
            name,
            labels,
            log,
            approvals,
            accepted,
            observes,
            adds_agents_preset,
        } = options;
        let name = name.unwrap_or_else(|| CellName::for_command(&command));
        let program = command.first().map(|program| program.to_string_lossy().into_owned());
        let runtime = Runtime::new().map_err(failed_to("start the proxy's threads"))?;
        let inside = runtime.enter();
        let (policy, mut agent) = Resident::load(&mut source, &command, adds_agents_preset)?;
        let policy = Arc::new(policy);
        let (state, exposure) = (state_dir()?, Exposure::of_view(&policy)?);
        History::of(&state).admit_absence(&source, &policy, accepted.as_deref())?;
        let approvals = approvals.resolved(exposure.writable())?;
        let authority = Authority::new(name.as_str())?;
        let here = std::env::current_dir().map_err(failed_to("find the working directory"))?;
        let project = project_of(&here).unwrap_or(here);
        let additions =
            Additions::new(Some(SavedRules::of_project(&state, &project)), Some(project), observes);
        let spec = CellSpec {
            name,
            labels,
            source,
            policy,
            log,
            state: state.clone(),
            authority,
            exposure,
            accepted,
            additions,
            supplied: Supplied::default(),
            is_last_good: false,
        };
        let mut prepared = runtime.block_on(PreparedCell::new(spec))?;

        let suspects = History::of(&state).suspects()?;
        let is_planted: IsPlanted<'_> = &|entry| suspects.include_link(entry);
        let mut declaration = declare(command, &mut prepared, is_planted)?;
        let move_in = |agent: &mut Resident| agent.move_in(&mut declaration, &prepared.snapshot.vault);
        let introduction = agent.as_mut().map(move_in).transpose()?;
        let begin = |history: History| history.begin(prepared.spec.exposure.writable(), &declaration.frozen);
        let mut writing = prepared.history.clone().map(begin).transpose()?;
        let (cell, network) = Cell::create(declaration, is_planted)?;
        prepared.spec.exposure.note_view(cell.view());
        process::adjust_limits()?;
        let ports = PublishedPorts::bind(prepared.spec.policy.cell())?;

        let mut warnings = [cell.warnings(), &prepared.warnings()].concat();
        warnings.extend(agent.into_iter().flat_map(|agent| agent.warnings));
        let (events, identity) = (Events::new(), cell.identity());
        let notifying = Notifier::spawn(&approvals, events.subscribe(), !cell.has_terminal());
        let adopt: Adopt = Arc::new(move |policy| identity.adopt(policy));
        let (kind, settings) = ("run".to_owned(), approvals.proxy_settings());
        let wiring =
            Wiring { kind, settings, adopt: Some(adopt), program: program.as_deref(), machine: None };
        let live = prepared.start(wiring, &events)?;
        let intake = Intake::start(network, &cell.identity(), &live.proxy)
            .map_err(failed_to("watch the cell's network"))?;
        let published = ports.serve(&cell.inbound(), &live.proxy);
        live.trajectory().follow(&cell);

        let desk = cell.has_terminal().then(|| Desk::open(&live, events.subscribe()));
        let desk = desk.transpose().map_err(failed_to("watch for denials"))?;

        let socket = format!("run-{}-{:08x}.sock", std::process::id(), fastrand::u32(..));
        let entrances = Entrances { published: Arc::clone(&published), inbound: cell.inbound() };
        let control = ControlSocket::bind(&state, socket);
        let service =
            Service::new(state, approvals, events, Some(Arc::clone(&live))).with_entrances(entrances);
        service.react_to_signs();
        let control =
            control.map(|socket| socket.serve(Arc::clone(&service), carrier)).inspect_err(|error| {
                warnings.push(format!("this cell cannot be reloaded, revoked or answered: {error}"))
            });
        writing.iter_mut().try_for_each(Writing::wait_until_durable)?;
        drop(inside);
        let backend = Backend::Local { live, control: control.ok(), desk, notifying, _service: service };
        Ok(Self { cell, writing, backend, intake, published, warnings, introduction, runtime })
    }

    /// The same on a paired machine. `runtime` is the one that `remote` runs in.
    pub fn prepare_behind(
        remote: Arc<impl RemoteGateway>,
        declaration: Declaration,
        runtime: Runtime,
    ) -> Result<Self, GatewayError> {
        let (inside, policy) = (runtime.enter(), Arc::clone(&declaration.policy));
        let writable = cellgate_cell::writable_directories(&policy)?;
        let history = History::of(&declaration.state);
        let suspects = history.suspects()?;
        let mut writing = history.begin(&writable, &declaration.frozen)?;
        let (cell, network) = Cell::create(declaration, &|link| suspects.include_link(link))?;
        process::adjust_limits()?;
        if !policy.cell().forward().is_empty() {
            let cause = std::io::Error::other(
                "on a paired machine, host.cellgate.internal is the gateway's host. Remove the key",
            );
            return Err(failed_to("use `[cell] forward`")(cause));
        }
        let published = PublishedPorts::bind(policy.cell())?.serve(&cell.inbound(), &remote);
        let intake = Intake::start(network, &cell.identity(), &remote)
            .map_err(failed_to("watch the cell's network"))?;
        remote.follow(&cell);
        writing.wait_until_durable()?;
        drop(inside);
        let (backend, warnings) = (Backend::Remote(Box::pin(remote.close(GRACE))), cell.warnings().to_vec());
        Ok(Self {
            cell,
            writing: Some(writing),
            backend,
            intake,
            published,
            warnings,
            introduction: None,
            runtime,
        })
    }

    /// The files and variables in which the cell sees no credential, as a list in words.
    pub fn masked(&self) -> Option<&str> {
        self.cell.masked()
    }

    /// The file of rules that `cellgate allow` has saved for this project, if there is one.
    pub fn saved_rules(&self) -> Option<String> {
        let Backend::Local { live, .. } = &self.backend else { return None };
        let policy = &live.proxy.snapshot().policy;
        policy.additions().find_map(|source| source.name().strip_prefix(ADDED)).map(str::to_owned)
    }

    /// What to tell the owner, if the command is an agent under its preset.
    pub fn introduction(&self) -> Option<&Introduction> {
        self.introduction.as_ref()
    }

    /// The ports of the cell that are on the host's loopback, each with the port that it got there.
    pub fn published(&self) -> Vec<Publication> {
        self.published.ports()
    }

    /// What the owner should know before the command starts.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Runs the command, settles every connection that it made, and closes the log.
    pub fn finish(self) -> RunReport {
        let Self { cell, writing, mut backend, intake, published, runtime, .. } = self;
        let desk = if let Backend::Local { desk, .. } = &mut backend { desk.take() } else { None };
        let Ending { exit, notes } = cell.run(desk.map(|desk| desk as _));
        let (exit, failure) = match exit {
            Ok(exit) => (exit.code(), exit.failure().map(str::to_owned)),
            Err(error) => (EXIT_FAILED, Some(error.to_string())),
        };
        cell.kill();
        let mut report = RunReport {
            exit,
            failure,
            notes,
            meant_for_host: Vec::new(),
            refused: RefusedSummary::default(),
            log: None,
            warning: None,
        };
        let closed = runtime.block_on(async {
            intake.drain().await;
            published.close(GRACE).await;
            backend.close(&mut report).await
        });
        process::stop_threads(runtime);
        report.meant_for_host = cell.ports_meant_for_host();
        drop((cell, writing));
        match closed {
            Ok(()) => report,
            Err(error) => RunReport { exit: EXIT_FAILED, failure: Some(error.to_string()), ..report },
        }
    }
}

impl Backend {
    async fn close(self, report: &mut RunReport) -> Result<(), GatewayError> {
        match self {
            Self::Local { live, control, notifying, _service, .. } => {
                // Commands are taken to the end, so that `revoke` can cut what is still flowing.
                report.refused = live.proxy.settle(GRACE).await;
                if let Some(control) = control {
                    control.stop().await;
                }
                report.notes.extend(notifying.finish().await);
                report.log = Some(live.log.path().to_owned());
                live.log.close(Some(report.exit)).await
            }
            Self::Remote(closing) => closing.await.map(|warning| report.warning = warning),
        }
    }
}

fn declare(
    command: Vec<OsString>,
    prepared: &mut PreparedCell,
    is_planted: IsPlanted<'_>,
) -> Result<Declaration, GatewayError> {
    let PreparedCell { spec, snapshot, log, .. } = prepared;
    let trust = Trust::new(&spec.authority, &snapshot.roots, may_allow_a_browser(&snapshot.policy))?;
    let hidden = [&snapshot.vault.private_paths(), log.hidden()].concat();
    let vault = Arc::clone(&snapshot.vault);
    let with_placeholders: WithPlaceholders = Arc::new(move |text| vault.with_placeholders(text));
    Ok(Declaration {
        name: spec.name.to_string(),
        command,
        policy: Arc::clone(&snapshot.policy),
        variables: [trust.variables, snapshot.vault.placeholder_variables()].concat(),
        withheld_variables: snapshot.vault.private_variables(),
        with_placeholders: (!snapshot.policy.secrets().is_empty()).then_some(with_placeholders),
        placeholders: snapshot
            .policy
            .secrets()
            .iter()
            .map(|secret| secret.placeholder().to_owned())
            .collect(),
        state: spec.state.clone(),
        frozen: spec.exposure.guard(snapshot, &hidden, is_planted),
        hidden,
        files: trust.files,
        ssh: snapshot.policy.ssh_setup(|| spec.authority.ssh_public_key()),
        home: None,
        home_files: [trust.home_files, snapshot.vault.placeholder_files()].concat(),
    })
}
