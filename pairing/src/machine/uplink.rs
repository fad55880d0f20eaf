//! One cell's connection to the gateway. It comes back by itself after a break, and the cell is closed meanwhile.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use cellgate_cell::{Cell, Declaration, Identity, OWN_ADDRESS};
use cellgate_certs::{Roots, Trust};
use cellgate_gateway::{CellName, GatewayError, RemoteGateway, Run, state_dir};
use cellgate_policy_lang::{Policy, Selector};
use cellgate_proxy::Dns;
use parking_lot::Mutex;
use tokio::runtime::Runtime;
use tokio::sync::{Semaphore, watch};
use tokio::task::{JoinSet, block_in_place};
use tokio_util::task::TaskTracker;

use super::connection::{Connection, DIAL_TIME, Dialler};
use super::enrol::{Admitted, INVITE_VARIABLE, admit};
use super::outbox::Outbox;
use crate::error::PairingError;
use crate::protocol::{self, CellConfig, MachineEvent, PairingUrl};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(5);
const MAX_CONNECTIONS: usize = 4000;

/// Makes a cell whose policy, secrets and log are on the first of `gateways` that answers. With `CELLGATE_INVITE`,
/// it enrols this machine if need be. Call on the main thread, as for [`Run::prepare`].
pub fn prepare_run(
    gateways: &[PairingUrl],
    name: Option<CellName>,
    command: Vec<OsString>,
) -> Result<Run, PairingError> {
    let stem = name.clone().unwrap_or_else(CellName::of_this_machine);
    let name = name.unwrap_or_else(|| CellName::for_command(&command));
    let runtime = Runtime::new().map_err(PairingError::Threads)?;
    let (uplink, declaration) =
        runtime.block_on(Uplink::open(gateways, &state_dir()?, &name, stem, command))?;
    Ok(Run::prepare_behind(uplink, declaration, runtime)?)
}

pub(super) struct Uplink {
    pub(super) dns: Dns,
    pub(super) outbox: Arc<Outbox>,
    pub(super) flows: TaskTracker,
    pub(super) room: Arc<Semaphore>,
    /// Empty while the gateway is away.
    pub(super) connection: watch::Sender<Option<Arc<Connection>>>,
    pub(super) naming: Mutex<Arc<Naming>>,
    /// True while the gateway is away, and once it has revoked this machine. Published ports are then closed.
    pub(super) is_cut: watch::Sender<bool>,
    is_fleet: bool,
    is_ephemeral: bool,
    dialler: Dialler,
    background: Mutex<JoinSet<()>>,
}

/// What the gateway calls each of the programs that this machine tells apart.
pub(super) struct Naming {
    pub(super) edition: String,
    pub(super) names: BTreeMap<Selector, Vec<String>>,
}

impl Naming {
    fn of(config: &CellConfig) -> Arc<Self> {
        Arc::new(Self { edition: config.edition.clone(), names: config.policy.gateway_names() })
    }
}

impl Uplink {
    /// Connects, and gives the declaration of the cell to make.
    async fn open(
        gateways: &[PairingUrl],
        state: &Path,
        cell: &CellName,
        stem: CellName,
        command: Vec<OsString>,
    ) -> Result<(Arc<Self>, Declaration), PairingError> {
        let Admitted { dialler, connection, config, is_ephemeral, unsent } =
            admit(gateways, state, cell, stem).await?;
        let (policy, roots) = (load(&config)?, Roots::load(&[])?);
        let trust = Trust::adding(&config.trusted, &roots, config.for_browsers)?;
        let uplink = Arc::new(Self {
            dns: Dns::new(policy.cell().address_pool(), OWN_ADDRESS.into()),
            outbox: Outbox::new(cell, unsent),
            flows: TaskTracker::new(),
            room: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            connection: watch::Sender::new(Some(Arc::new(connection))),
            naming: Mutex::new(Naming::of(&config)),
            is_cut: watch::Sender::new(false),
            background: Mutex::default(),
            is_fleet: config.is_fleet,
            is_ephemeral,
            dialler,
        });
        let declaration = Declaration {
            home: None,
            name: cell.to_string(),
            command,
            policy,
            with_placeholders: None,
            placeholders: config.variables.iter().map(|(_, placeholder)| placeholder.clone()).collect(),
            state: state.to_owned(),
            variables: [trust.variables, config.variables].concat(),
            withheld_variables: vec![INVITE_VARIABLE.to_owned()],
            hidden: vec![state.to_owned()],
            frozen: roots.files().to_vec(),
            files: trust.files,
            ssh: config.ssh,
            home_files: [trust.home_files, config.home_files].concat(),
        };
        Ok((uplink, declaration))
    }

    async fn stay_connected(self: Arc<Self>, identity: Identity) {
        let (mut pause, mut dial_time) = (FIRST_PAUSE, DIAL_TIME);
        loop {
            let serve = async {
                let connected = self.connection.borrow().clone();
                let connection = match connected {
                    Some(connection) => connection,
                    None => {
                        self.dialler.reach::<String>(protocol::HEARTBEAT, None, dial_time).await?.0.into()
                    }
                };
                let ended = tokio::select! {
                    ended = self.beat(&connection, &identity, &mut pause) => ended,
                    silence = connection.fall_silent(protocol::FLEET_SILENCE), if self.is_fleet => Err(silence),
                };
                connection.close();
                ended
            };
            let Err(error) = serve.await;
            dial_time = if pause == FIRST_PAUSE { DIAL_TIME } else { protocol::SILENCE.min(dial_time * 2) };
            tracing::debug!(%error, "the gateway is away");
            self.connection.send_replace(None);
            self.is_cut.send_replace(true);
            if error.is_final() {
                self.outbox.give_up();
            }
            // Spread out, so that a fleet does not return to a restarted gateway all at once.
            tokio::time::sleep(pause.mul_f32(0.5 + fastrand::f32())).await;
            pause = MAX_PAUSE.min(pause * 2);
        }
    }

    /// A heartbeat with no edition is answered at once, so the first shows that a new connection is good.
    async fn beat(
        &self,
        connection: &Arc<Connection>,
        identity: &Identity,
        pause: &mut Duration,
    ) -> Result<std::convert::Infallible, PairingError> {
        let mut known = String::new();
        loop {
            known = connection
                .ask(connection.request(protocol::HEARTBEAT).header(protocol::EDITION, &known), None)
                .await?;
            if known == protocol::REVOKED {
                self.is_cut.send_replace(true);
                continue;
            }
            self.is_cut.send_if_modified(std::mem::take);
            if known != self.naming.lock().edition {
                let config: CellConfig = connection.ask(connection.request(protocol::CELL), None).await?;
                let naming = block_in_place(|| {
                    let policy = load(&config)?;
                    identity.adopt(&policy);
                    Ok::<_, GatewayError>(Naming::of(&config))
                })?;
                *self.naming.lock() = naming;
            }
            self.connection.send_if_modified(|current| current.replace(Arc::clone(connection)).is_none());
            *pause = FIRST_PAUSE;
        }
    }
}

impl RemoteGateway for Uplink {
    fn follow(self: &Arc<Self>, cell: &Cell) {
        let outbox = Arc::clone(&self.outbox);
        cell.record(move |activities| {
            activities.into_iter().for_each(|it| outbox.push_or_wait(MachineEvent::Activity(it)))
        });
        let mut background = self.background.lock();
        let uplink = Arc::clone(self);
        background.spawn(async move {
            uplink.dns.report_lookups(|lookup| uplink.outbox.push(MachineEvent::Lookup(lookup))).await;
        });
        background.spawn(Arc::clone(self).stay_connected(cell.identity()));
        background.spawn(Arc::clone(&self.outbox).deliver(self.connection.subscribe()));
    }

    /// What cannot be delivered is kept for the next run.
    async fn close(self: Arc<Self>, grace: Duration) -> Result<Option<String>, GatewayError> {
        self.flows.close();
        let _cut_short = tokio::time::timeout(grace, self.flows.wait()).await;
        self.dns.last_lookups().into_iter().for_each(|lookup| self.outbox.push(MachineEvent::Lookup(lookup)));
        self.outbox.wait_until_delivered().await;
        let mut background = std::mem::take(&mut *self.background.lock());
        background.shutdown().await;
        let connection = self.connection.borrow().clone();
        if let Some(connection) = connection.filter(|_| self.is_ephemeral) {
            // If this is not heard, the gateway forgets the machine once it has been absent.
            let leave = connection.ask::<()>(connection.request(protocol::LEAVE), None);
            let _unheard = tokio::time::timeout(protocol::BEAT, leave).await;
        }
        self.outbox.keep_the_rest()
    }
}

fn load(config: &CellConfig) -> Result<Arc<Policy>, GatewayError> {
    Ok(Arc::new(config.policy.load()?))
}
