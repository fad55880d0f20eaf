//! One command in one cell, from the first record to the last.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cellgate_cell::{Cell, Declaration};
use cellgate_certs::{Authority, Roots, Trust};
use cellgate_policy_lang::{Policy, Selector, Source};
use cellgate_proxy::{Parts, Proxy, RefusedSummary};
use cellgate_vault_adapter::{Surroundings, Vault};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::Runtime;

use crate::error::{GatewayError, failed_to};
use crate::intake::Intake;
use crate::name::CellName;
use crate::publish::Published;
use crate::record::CellLog;
use crate::state::state_dir;
use crate::trajectory::Trajectory;

/// How long what the command sent just before it ended may take to reach its origin.
const GRACE: Duration = Duration::from_secs(2);
const EXIT_FAILED: u8 = 125;

/// What to run, and under which policy.
#[non_exhaustive]
pub struct RunOptions {
    /// What the cell may see and reach.
    pub policy: Policy,
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// By default, made from the command and the time.
    pub name: Option<CellName>,
    /// By default, named after the cell, in the state directory.
    pub log: Option<PathBuf>,
}

impl RunOptions {
    /// With the default name and log.
    pub fn new(policy: Policy, command: Vec<OsString>) -> Self {
        Self { policy, command, name: None, log: None }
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
    intake: Intake,
    published: Published,
    proxy: Arc<Proxy>,
    log: CellLog,
    warnings: Vec<String>,
    runtime: Runtime,
}

impl Run {
    /// Call on the main thread: the cell dies with the thread that made it.
    pub fn prepare(options: RunOptions) -> Result<Self, GatewayError> {
        let RunOptions { policy, command, name, log } = options;
        let program = command.first().cloned().unwrap_or_default();
        let (policy, name) = (Arc::new(policy), name.unwrap_or_else(|| CellName::after(&program)));
        let state = state_dir()?;
        let runtime = Runtime::new().map_err(failed_to("start the proxy's threads"))?;

        let roots = Arc::new(Roots::load(policy.upstream().ca_files())?);
        let vault = runtime.block_on(open_vault(&policy, &state, &roots))?;
        let authority = Authority::new(name.as_str())?;
        let trust = Trust::new(&authority, &roots, may_allow_a_browser(&policy))?;
        let log = CellLog::open(&state, log, &name, &policy)?;

        let policy_files = policy.sources().filter_map(Source::path).map(Path::to_owned);
        let (cell, network) = Cell::create(Declaration {
            name: name.as_str().to_owned(),
            command,
            policy: Arc::clone(&policy),
            variables: [trust.variables, vault.placeholder_variables()].concat(),
            withheld_variables: vault.private_variables(),
            hidden: [&vault.private_paths(), log.hidden()].concat(),
            frozen: policy_files.chain(roots.files().iter().cloned()).collect(),
            files: trust.files,
            home_files: [trust.home_files, vault.placeholder_files()].concat(),
        })?;
        adjust_own_limits().map_err(failed_to("set the proxy's resource limits"))?;
        let published = Published::open(policy.cell().publish(), &cell.inbound(), log.log(), &runtime)?;
        log.start(Some(&program.to_string_lossy()), None, &policy, &roots, runtime.handle())?;

        let warnings = [cell.warnings(), &vault.warnings(), log.warnings()].concat();
        let (proxy, intake) = {
            let _inside = runtime.enter();
            let own_address = cellgate_cell::OWN_ADDRESS.into();
            let proxy = Proxy::new(Parts {
                policy: Arc::clone(&policy),
                log: Arc::clone(log.log()),
                authority,
                roots,
                vault,
                own_address,
            });
            let intake = Intake::start(network, &cell.identity(), &proxy)
                .map_err(failed_to("watch the cell's network"))?;
            (proxy, intake)
        };
        Trajectory::new(log.log(), &proxy, &policy).follow(&cell);
        Ok(Self { cell, intake, published, proxy, log, warnings, runtime })
    }

    /// What the owner should know before the command starts.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Runs the command, settles every connection that it made, and closes the log.
    pub fn finish(self) -> Report {
        let Self { cell, intake, published, proxy, log, runtime, .. } = self;
        let (exit, failure) = match cell.run() {
            Ok(exit) => (exit.code(), exit.failure().map(str::to_owned)),
            Err(error) => (EXIT_FAILED, Some(error.to_string())),
        };
        cell.kill();
        let refused = runtime.block_on(async {
            intake.drain().await;
            published.close(GRACE).await;
            proxy.settle(GRACE).await
        });
        let closed = runtime.block_on(log.close(Some(exit)));
        // A lookup that the system's resolver is still making cannot be cancelled, only left behind.
        runtime.shutdown_background();

        let log = log.path().to_owned();
        match closed {
            Ok(()) => Report { exit, failure, refused, log },
            Err(error) => Report { exit: EXIT_FAILED, failure: Some(error.to_string()), refused, log },
        }
    }
}

async fn open_vault(policy: &Arc<Policy>, state: &Path, roots: &Arc<Roots>) -> Result<Vault, GatewayError> {
    let roots = Arc::clone(roots);
    let surroundings = Surroundings {
        state_dir: state.to_owned(),
        cell_writable: cellgate_cell::writable_directories(policy)?,
        tls: Arc::new(move || roots.client()),
    };
    Ok(Vault::open(Arc::clone(policy), surroundings).await?)
}

fn may_allow_a_browser(policy: &Policy) -> bool {
    let is_browser = |selector: &Selector| {
        let name = selector.as_str().to_ascii_lowercase();
        ["brave", "chrom", "edge", "electron", "headless", "opera", "vivaldi"]
            .iter()
            .any(|part| name.contains(part))
    };
    policy.allows_unnamed_programs() || policy.selectors().iter().any(is_browser)
}

/// After the cell exists, so that it keeps the owner's limits.
fn adjust_own_limits() -> rustix::io::Result<()> {
    // A core dump would hold every secret, and land in the working directory.
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    let most_files = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most_files, maximum: most_files })
}
