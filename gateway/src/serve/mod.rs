//! `cellgate serve`: many cells in one process.

mod metrics;

use std::error::Error;
use std::fs::{File, TryLockError};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use cellgate_certs::Roots;
use cellgate_policy_lang::Policy;
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinSet;

use crate::control::{Carrier, ControlSocket, GATEWAY_SOCKET, Serving};
use crate::declared::Declared;
use crate::error::{GatewayError, Problem, failed_to};
use crate::events::Events;
use crate::files::{create_private, state_dir};
use crate::history::History;
use crate::notify::{ApprovalOptions, Notifier};
use crate::policy_source::PolicySource;
use crate::service::Service;
use crate::webhook::Webhook;
use crate::{port, process};

/// Cells whose lookups hang hold a few dozen of these each, and must leave some for the rest.
const MAX_BLOCKING_THREADS: usize = 4096;

/// How to serve.
#[non_exhaustive]
pub struct ServeOptions {
    /// How cells' questions reach the owner.
    pub approvals: ApprovalOptions,
    /// The ways in, besides the control socket.
    pub frontends: Vec<Box<dyn Frontend>>,
    /// Where to offer Prometheus metrics.
    pub metrics: Option<SocketAddr>,
    /// Where to send alerts: a URL, or `file:PATH`.
    pub webhook: Option<String>,
    /// How long open connections may take to end at shutdown.
    pub grace: Duration,
    /// The file of cells that are to exist.
    pub cells: Option<PathBuf>,
    /// The most that a policy which is sent to the API may have.
    pub ceiling: Option<PathBuf>,
    /// The fingerprint that an earlier refusal of the ceiling gave.
    pub accepted: Option<String>,
}

impl Default for ServeOptions {
    fn default() -> Self {
        Self {
            approvals: ApprovalOptions::default(),
            frontends: Vec::new(),
            metrics: None,
            webhook: None,
            grace: Duration::from_secs(10),
            cells: None,
            ceiling: None,
            accepted: None,
        }
    }
}

/// A way in to the service that another crate provides, such as the pairing port.
pub trait Frontend {
    /// Called inside the runtime, before any cell is opened.
    fn bind(&self, service: &Arc<Service>) -> Result<BoundFrontend, Box<dyn Error + Send + Sync>>;
}

/// A frontend that has its socket.
pub struct BoundFrontend {
    /// Tells the owner where it is.
    pub notice: String,
    /// Runs from when the stored cells are back until shutdown.
    pub serve: Pin<Box<dyn Future<Output = ()> + Send>>,
}

/// A gateway that is taking commands, with the cells of its last run attached again.
pub struct Gateway {
    service: Arc<Service>,
    tasks: JoinSet<()>,
    control: Serving,
    stop_signals: [Signal; 2],
    grace: Duration,
    notices: Vec<String>,
    runtime: Runtime,
    _lock: File,
}

impl Gateway {
    /// Only one can use a state directory at a time.
    pub fn start(options: ServeOptions, carrier: Carrier) -> Result<Self, GatewayError> {
        let state = state_dir()?;
        let lock = lock(&state)?;
        process::adjust_limits()?;
        let runtime =
            Builder::new_multi_thread().enable_all().max_blocking_threads(MAX_BLOCKING_THREADS).build();
        let runtime = runtime.map_err(failed_to("start the proxy's threads"))?;
        let inside = runtime.enter();
        let watch = |kind| signal(kind).map_err(failed_to("watch for signals"));
        let stop_signals = [watch(SignalKind::terminate())?, watch(SignalKind::interrupt())?];

        let control = ControlSocket::bind(&state, GATEWAY_SOCKET.to_owned())?;
        let approvals = options.approvals.resolved(&[])?;
        let service = Service::new(state.clone(), approvals.clone(), Events::new(), None);
        if let Some(file) = options.ceiling {
            service.set_ceiling(ceiling(&state, file, options.accepted.as_deref())?);
        }
        let (mut tasks, mut notices) = (JoinSet::new(), Vec::new());
        let webhook = options.webhook.map(|url| Webhook::open(&url, &state)).transpose()?;
        if let Some(webhook) = &webhook {
            notices.push(webhook.notice());
            webhook.spawn(service.subscribe());
        }
        service.react_to_signs();
        if let Some((listener, address)) = options.metrics.map(port::listen).transpose()? {
            notices.push(format!("metrics are at http://{address}/metrics"));
            tasks.spawn(metrics::serve(listener, Arc::clone(&service), webhook));
        }
        let frontends = options.frontends.iter().map(|frontend| frontend.bind(&service));
        let frontends: Vec<_> = frontends.collect::<Result<_, _>>().map_err(Problem::Frontend)?;
        notices.extend(frontends.iter().map(|frontend| frontend.notice.clone()));
        notices.extend(service.load()?);
        service.declare(options.cells.as_deref().map(Declared::read).transpose()?.unwrap_or_default())?;
        Notifier::spawn(&approvals, service.subscribe(), true);
        notices.extend(runtime.block_on(service.resume()));
        // Only now, or a machine that has not yet been restored would be told that it is unknown.
        tasks.extend(frontends.into_iter().map(|frontend| frontend.serve));
        tasks.spawn(Arc::clone(&service).watch_cells());
        let control = control.serve(Arc::clone(&service), carrier);
        drop(inside);
        Ok(Self {
            service,
            tasks,
            control,
            stop_signals,
            grace: options.grace,
            notices,
            runtime,
            _lock: lock,
        })
    }

    /// What the owner should know: ports, and cells that stayed closed.
    pub fn notices(&self) -> &[String] {
        &self.notices
    }

    /// Serves until SIGTERM or SIGINT, lets open connections end, and closes every log. Cells stay attached
    /// and closed until the next start. Returns the logs that could not be closed.
    pub fn run(self) -> Vec<GatewayError> {
        let Self {
            service,
            mut tasks,
            control,
            stop_signals: [mut terminate, mut interrupt],
            grace,
            runtime,
            ..
        } = self;
        let failures = runtime.block_on(async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            tasks.shutdown().await;
            // Commands are taken to the end, so that `revoke` can cut what is still flowing.
            let failures = service.suspend(grace).await;
            control.stop().await;
            failures
        });
        process::stop_threads(runtime);
        failures
    }
}

/// It decides what every tenant may have, so no cell may have widened it.
fn ceiling(state: &Path, file: PathBuf, accepted: Option<&str>) -> Result<Policy, GatewayError> {
    let source = PolicySource::new(Some(file), Vec::new()).absolute();
    let policy = source.load()?;
    History::of(state).admit(&source, &policy, &Roots::load(policy.upstream().ca_files())?, accepted)?;
    Ok(policy)
}

fn lock(state: &Path) -> Result<File, GatewayError> {
    create_private(state)?;
    let file = File::create(state.join("serve.lock")).map_err(failed_to("lock the state directory"))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(Problem::AlreadyServing(state.to_owned()).into()),
        Err(TryLockError::Error(cause)) => Err(failed_to("lock the state directory")(cause)),
    }
}
