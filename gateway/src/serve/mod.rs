//! `cellgate serve`: many cells in one process.

mod attached;
mod attachment;
mod cells;
mod claims;
mod ended;
mod machines;
mod metrics;
mod saved;

use std::fs::{File, TryLockError};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinSet;

pub use self::attachment::{Attached, Attachment};
use self::cells::Cells;
use self::claims::Claims;
pub(crate) use self::saved::forget;
use crate::control::{ControlSocket, GATEWAY_SOCKET, Serving};
use crate::error::{GatewayError, Problem, failed_to};
use crate::notify::Asking;
use crate::state::{create_private, state_dir};
use crate::threads;
use crate::{own_limits, port};

/// Cells whose lookups hang hold a few dozen of these each, and must leave some for the rest.
const MOST_BLOCKING_THREADS: usize = 4096;

/// How to serve.
#[non_exhaustive]
pub struct ServeOptions {
    /// How cells' questions reach the owner.
    pub asking: Asking,
    /// Where to accept paired machines.
    pub pairing: Option<SocketAddr>,
    /// Where to offer Prometheus metrics.
    pub metrics: Option<SocketAddr>,
    /// How long open connections may take to end at shutdown.
    pub grace: Duration,
}

impl Default for ServeOptions {
    fn default() -> Self {
        Self { asking: Asking::default(), pairing: None, metrics: None, grace: Duration::from_secs(10) }
    }
}

/// What all of a gateway's cells have in common.
pub(crate) struct Premises {
    pub(crate) state: PathBuf,
    pub(crate) asking: Asking,
    /// Unless a cell is given its own limit.
    pub(crate) most_connections: u32,
    claims: Claims,
}

/// A gateway that is taking orders, with the cells of its last run attached again.
pub struct Gateway {
    cells: Arc<Cells>,
    services: JoinSet<()>,
    control: Serving,
    stop_signals: [Signal; 2],
    grace: Duration,
    notices: Vec<String>,
    runtime: Runtime,
    _lock: File,
}

impl Gateway {
    /// Only one can use a state directory at a time.
    pub fn start(options: ServeOptions) -> Result<Self, GatewayError> {
        let state = state_dir()?;
        let lock = lock(&state)?;
        own_limits::adjust()?;
        let runtime =
            Builder::new_multi_thread().enable_all().max_blocking_threads(MOST_BLOCKING_THREADS).build();
        let runtime = runtime.map_err(failed_to("start the proxy's threads"))?;
        let inside = runtime.enter();
        let watch = |kind| signal(kind).map_err(failed_to("watch for signals"));
        let stop_signals = [watch(SignalKind::terminate())?, watch(SignalKind::interrupt())?];

        let control = ControlSocket::bind(&state, GATEWAY_SOCKET.to_owned())?;
        let premises = Premises {
            state,
            asking: options.asking.resolved(&[])?,
            most_connections: fair_share(),
            claims: Claims::default(),
        };
        let cells = Cells::new(premises);
        let (mut services, mut notices) = (JoinSet::new(), Vec::new());
        if let Some(address) = options.metrics {
            let listener = port::listen(address).map_err(|cause| Problem::Listen { address, cause })?;
            notices.extend(
                listener.local_addr().map(|address| format!("metrics are at http://{address}/metrics")),
            );
            services.spawn(metrics::serve(listener, Arc::clone(&cells)));
        }
        let pairing = options.pairing.map(|address| machines::open(address, &cells)).transpose()?;
        notices.extend(cells.machines.url().map(|url| format!("machines pair with {url}")));
        notices.extend(runtime.block_on(cells.restore())?);
        // Only now, or a machine that has not yet been restored would be told that it is unknown.
        services.extend(pairing);
        services.spawn(Arc::clone(&cells).watch_sandboxes());
        let control = control.serve(Arc::clone(&cells));
        drop(inside);
        Ok(Self {
            cells,
            services,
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
            cells,
            mut services,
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
            services.shutdown().await;
            // Orders are taken to the end, so that `revoke` can cut what is still flowing.
            let failures = cells.suspend(grace).await;
            control.stop().await;
            failures
        });
        threads::stop(runtime);
        failures
    }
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

/// A connection can take six descriptors, and one cell must not be able to take most of the process's.
fn fair_share() -> u32 {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    u32::try_from(descriptors / 16).unwrap_or(u32::MAX).clamp(16, 4096)
}
