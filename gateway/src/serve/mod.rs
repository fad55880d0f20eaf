//! `cellgate serve`: many cells in one process.

mod import;
mod lifeline;
mod metrics;
mod successor;
mod takeover;

use std::error::Error;
use std::fs::{self, File, TryLockError};
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cellgate_certs::Roots;
use cellgate_policy_lang::Policy;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, JoinSet};

pub use self::import::move_into_fleet;
use self::lifeline::{Lifeline, StopSignals};
pub use self::lifeline::{STAND_BY, stand_by};
pub use self::successor::TAKE_OVER;
use self::successor::{Succeeded, Successor};
use self::takeover::Takeover;
use crate::control::{Carrier, ControlSocket, GATEWAY_SOCKET, Serving, SocketDir};
use crate::declared::Declared;
use crate::error::{GatewayError, Problem, failed_to};
use crate::events::Events;
use crate::files::{create_private, state_dir};
use crate::history::History;
use crate::notify::{ApprovalOptions, Notifier};
use crate::policy_source::PolicySource;
use crate::service::{FleetOptions, Service, UpgradeRequest};
use crate::webhook::Webhook;
use crate::{heritage, port, process};

/// Cells whose lookups hang hold a few dozen of these each, and must leave some for the rest.
const MAX_BLOCKING_THREADS: usize = 4096;
/// The processes of an upgraded gateway end a moment after the one that was killed.
const LOCK_TIME: Duration = Duration::from_secs(2);
/// An answer for one attempt is fetched from the database while that attempt is held.
const MIN_PATIENCE_IN_FLEET: Duration = Duration::from_secs(2);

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
    /// A running gateway has started this one, with [`TAKE_OVER`], to replace it.
    pub takes_over: bool,
    /// The fleet to be part of.
    pub fleet: Option<FleetOptions>,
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
            takes_over: false,
            fleet: None,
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
    stop: StopSignals,
    upgrades: mpsc::Receiver<UpgradeRequest>,
    /// What an upgrade starts.
    binary: PathBuf,
    /// The gateway's end, and the other while this is the process that was first started.
    lifeline: (Lifeline, Option<Lifeline>),
    /// Ends when the gateway that this one replaced has finished.
    predecessor: Option<JoinHandle<()>>,
    grace: Duration,
    notices: Vec<String>,
    runtime: Arc<Runtime>,
    lock: OwnedFd,
}

impl Gateway {
    /// Only one can use a state directory at a time.
    pub fn start(options: ServeOptions, carrier: Carrier) -> Result<Self, GatewayError> {
        if !options.takes_over {
            return Self::open(options, carrier, None);
        }
        let (takeover, outcome, lifeline) =
            Takeover::begin().map_err(failed_to("reach the running gateway"))?;
        let started = Self::open(options, carrier, Some((takeover, lifeline)));
        outcome.report(started.as_ref().map(Self::notices).map_err(ToString::to_string));
        started
    }

    fn open(
        options: ServeOptions,
        carrier: Carrier,
        takeover: Option<(Takeover, OwnedFd)>,
    ) -> Result<Self, GatewayError> {
        let state = state_dir()?;
        let (lock, binary) = (lock(&state)?, successor::own_path().map_err(failed_to("find this binary"))?);
        process::adjust_limits()?;
        let runtime =
            Builder::new_multi_thread().enable_all().max_blocking_threads(MAX_BLOCKING_THREADS).build();
        let runtime = Arc::new(runtime.map_err(failed_to("start the proxy's threads"))?);
        let inside = runtime.enter();
        let stop = StopSignals::watch().map_err(failed_to("watch for signals"))?;
        let (takeover, lifeline) = takeover.unzip();
        let lifeline = match lifeline {
            Some(socket) => Lifeline::adopt(socket).map(|own| (own, None)),
            None => Lifeline::pair().map(|(own, first)| (own, Some(first))),
        };
        let lifeline = lifeline.map_err(failed_to("prepare for upgrades"))?;

        let control = ControlSocket::bind(&state, GATEWAY_SOCKET.to_owned())?;
        let mut approvals = options.approvals.resolved(&[])?;
        if options.fleet.is_some() {
            approvals.patience = approvals.patience.map(|it| it.max(MIN_PATIENCE_IN_FLEET));
        }
        let mut service = Service::new(state.clone(), approvals.clone(), Events::new(), None);
        let of_fleet =
            options.fleet.map(|fleet| runtime.block_on(service.use_database(&fleet))).transpose()?;
        if let Some(file) = options.ceiling {
            service.set_ceiling(ceiling(&state, file, options.accepted.as_deref())?);
        }
        let (mut tasks, mut notices) = (JoinSet::new(), of_fleet.unwrap_or_default());
        let webhook = options.webhook.map(|url| Webhook::open(&url, &state)).transpose()?;
        if let Some(webhook) = &webhook {
            notices.push(webhook.notice());
            webhook.spawn(service.subscribe());
        }
        service.react_to_signs();
        if let Some((listener, address)) = options.metrics.map(port::listen).transpose()? {
            notices.push(format!("metrics are at http://{address}/metrics"));
            tasks.spawn(metrics::serve(listener, Arc::clone(&service), webhook.clone()));
        }
        let frontends = options.frontends.iter().map(|frontend| frontend.bind(&service));
        let frontends: Vec<_> = frontends.collect::<Result<_, _>>().map_err(Problem::Frontend)?;
        notices.extend(frontends.iter().map(|frontend| frontend.notice.clone()));
        notices.extend(service.load()?);
        service.declare(options.cells.as_deref().map(Declared::read).transpose()?.unwrap_or_default())?;
        Notifier::spawn(&approvals, service.subscribe(), true);
        takeover.iter().for_each(|_| service.inherit_lease());
        let predecessor = takeover.map(|takeover| runtime.block_on(takeover.complete(&service))).transpose();
        let predecessor = predecessor.map_err(|cause| Problem::Frontend(cause.into()))?;
        let predecessor = predecessor.map(|following| {
            tokio::spawn(async move {
                following.await.ok();
                webhook.inspect(|webhook| webhook.take_up_leftovers());
            })
        });
        // After a takeover there is no way back, so it goes on trying.
        runtime
            .block_on(service.join_fleet())
            .or_else(|error| predecessor.as_ref().map(drop).ok_or(error))?;
        notices.extend(runtime.block_on(service.resume()));
        // Only now, or a machine that has not yet been restored would be told that it is unknown.
        tasks.extend(frontends.into_iter().map(|frontend| frontend.serve));
        tasks.spawn(Arc::clone(&service).watch_cells());
        tasks.spawn(Arc::clone(&service).watch_machines());
        let (upgrades, grace) = (service.upgrade_requests(), options.grace);
        let control = control.serve(Arc::clone(&service), carrier);
        drop(inside);
        Ok(Self {
            service,
            tasks,
            control,
            stop,
            upgrades,
            binary,
            lifeline,
            predecessor,
            grace,
            notices,
            runtime,
            lock,
        })
    }

    /// What the owner should know: ports, and cells that stayed closed.
    pub fn notices(&self) -> &[String] {
        &self.notices
    }

    /// Serves until SIGTERM or SIGINT, lets open connections end, and closes every log. Cells stay attached
    /// and closed until the next start. After an upgrade, it waits for its successors. Returns the exit status.
    pub fn run(mut self) -> u8 {
        let runtime = Arc::clone(&self.runtime);
        let ending = runtime.block_on(async {
            match self.serve().await {
                Some((successor, request)) => self.give_way(successor, request).await,
                None => Err(self.shut_down().await),
            }
        });
        Arc::into_inner(runtime).into_iter().for_each(process::stop_threads);
        ending.map_or_else(|status| status, lifeline::become_stand_by)
    }

    /// Until it is told to stop, or has a successor that is ready.
    async fn serve(&mut self) -> Option<(Successor, UpgradeRequest)> {
        loop {
            let request = tokio::select! {
                () = self.stop.next() => return None,
                // Killing the process that was started must be a crash of the gateway, as it was before any upgrade.
                order = self.lifeline.0.receive() => return order.map_or_else(|| std::process::exit(1), |_| None),
                request = self.upgrades.recv() => request?,
            };
            match Successor::start(&self.binary, &self.service, &self.lifeline.0).await {
                Ok(successor) => return Some((successor, request)),
                Err(why) => drop(request.send(Err(Problem::Upgrade(why).into()))),
            }
        }
    }

    async fn shut_down(self) -> u8 {
        let Self { service, mut tasks, control, upgrades, lifeline, grace, .. } = self;
        heritage::release();
        drop(upgrades);
        tasks.shutdown().await;
        // Commands are taken to the end, so that `revoke` can cut what is still flowing.
        let failures = service.suspend(grace).await;
        service.leave_fleet().await;
        control.stop().await;
        // One that is left behind only refuses its clients.
        fs::remove_file(SocketDir::path_in(service.state_dir()).join(GATEWAY_SOCKET)).ok();
        failures.iter().for_each(process::tell_owner);
        let status = u8::from(!failures.is_empty());
        lifeline.0.send(status);
        status
    }

    /// Gives the lifeline that the first process is to wait on, or else the exit status.
    async fn give_way(self, successor: Successor, request: UpgradeRequest) -> Result<OwnedFd, u8> {
        let Self { service, mut tasks, control, upgrades, lifeline: (own, first), predecessor, lock, .. } =
            self;
        heritage::release();
        drop((upgrades, own, lock));
        tasks.shutdown().await;
        let (outcome, succeeded): (_, Option<Succeeded>) = match successor.hand_over(&service).await {
            Ok((upgraded, succeeded)) => (Ok(upgraded), Some(succeeded)),
            Err(cause) => (
                Err(failed_to("finish the upgrade, and the gateway has stopped. Start it again")(cause)),
                None,
            ),
        };
        drop(request.send(outcome));
        control.stop().await;
        // A signal to stop reaches the gateway by the lifeline, and its shutdown ends the connections here too.
        succeeded.ok_or(1)?.finished(predecessor).await;
        first.ok_or(0)?.copy().map_err(|_| 1)
    }
}

/// It decides what every tenant may have, so no cell may have widened it.
fn ceiling(state: &Path, file: PathBuf, accepted: Option<&str>) -> Result<Policy, GatewayError> {
    let source = PolicySource::new(Some(file), Vec::new()).absolute();
    let policy = source.load()?;
    History::of(state).admit(&source, &policy, &Roots::load(policy.upstream().ca_files())?, accepted)?;
    Ok(policy)
}

fn lock(state: &Path) -> Result<OwnedFd, GatewayError> {
    create_private(state)?;
    let take = || {
        let (file, began) = (File::create(state.join("serve.lock"))?, Instant::now());
        loop {
            match file.try_lock() {
                Err(TryLockError::WouldBlock) if began.elapsed() < LOCK_TIME => {
                    std::thread::sleep(LOCK_TIME / 100)
                }
                locked => return locked.map(|()| file.into()).map_err(io::Error::from),
            }
        }
    };
    heritage::inherit_or("lock", take).map_err(|cause| match cause.kind() {
        io::ErrorKind::WouldBlock => Problem::AlreadyServing(state.to_owned()).into(),
        _ => failed_to("lock the state directory")(cause),
    })
}
