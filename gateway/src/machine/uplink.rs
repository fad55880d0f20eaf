//! One cell's tie to the gateway. It comes back by itself after a break, and the cell is closed meanwhile.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use cellgate_cell::{Cell, Declaration, Identity, OWN_ADDRESS};
use cellgate_certs::{Roots, Trust};
use cellgate_policy_lang::{Policy, Selector};
use cellgate_proxy::Dns;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio_util::task::TaskTracker;

use super::connection::{Connection, Dialler};
use super::credentials::Credentials;
use super::outbox::Outbox;
use crate::CellName;
use crate::error::{GatewayError, Problem, blocking};
use crate::pairing::{self, Brief, Happening, PairingUrl, Standing};
use crate::publish::Cutoff;
use crate::visitors::Visit;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const MOST_CONNECTIONS: usize = 4000;

pub(crate) struct Uplink {
    pub(super) dns: Dns,
    pub(super) outbox: Arc<Outbox>,
    pub(super) flows: TaskTracker,
    pub(super) room: Arc<Semaphore>,
    /// Empty while the gateway is away.
    pub(super) connection: watch::Sender<Option<Arc<Connection>>>,
    pub(super) naming: Mutex<Arc<Naming>>,
    /// Cut while the gateway is away, and once it has revoked this machine.
    pub(crate) cutoff: Cutoff,
    dialler: Dialler,
    background: Mutex<JoinSet<()>>,
}

/// What the gateway calls each of the programs that this machine tells apart.
pub(super) struct Naming {
    pub(super) edition: String,
    pub(super) names: BTreeMap<Selector, Vec<String>>,
}

impl Naming {
    fn of(brief: &Brief) -> Arc<Self> {
        Arc::new(Self { edition: brief.edition.clone(), names: brief.policy.gateway_names() })
    }
}

impl Uplink {
    /// Connects, and gives the declaration of the cell to make.
    pub(crate) async fn open(
        gateway: &PairingUrl,
        state: &Path,
        cell: &CellName,
        command: Vec<OsString>,
    ) -> Result<(Arc<Self>, Declaration), GatewayError> {
        let credentials = Credentials::read(state, gateway)?.ok_or(Problem::Turned(Standing::Unknown))?;
        let dialler = Dialler::new(gateway, &credentials, Some(cell))?;
        let connection = dialler.dial().await?;
        let brief: Brief = connection.ask(connection.request(pairing::CELL), None).await?;
        let (policy, roots) = (load(&brief)?, Roots::load(&[])?);
        let trust = Trust::adding(&brief.trusted, &roots, brief.for_browsers)?;
        let uplink = Arc::new(Self {
            dns: Dns::new(policy.cell().address_pool(), OWN_ADDRESS.into()),
            outbox: Outbox::new(cell, Credentials::folder(state, gateway).join("unsent")),
            flows: TaskTracker::new(),
            room: Arc::new(Semaphore::new(MOST_CONNECTIONS)),
            connection: watch::Sender::new(Some(Arc::new(connection))),
            naming: Mutex::new(Naming::of(&brief)),
            cutoff: Cutoff::default(),
            background: Mutex::default(),
            dialler,
        });
        let declaration = Declaration {
            name: cell.to_string(),
            command,
            policy,
            with_placeholders: None,
            placeholders: brief.variables.iter().map(|(_, placeholder)| placeholder.clone()).collect(),
            state: state.to_owned(),
            variables: [trust.variables, brief.variables].concat(),
            withheld_variables: Vec::new(),
            hidden: vec![state.to_owned()],
            frozen: roots.files().to_vec(),
            files: trust.files,
            home_files: [trust.home_files, brief.home_files].concat(),
        };
        Ok((uplink, declaration))
    }

    /// Call inside the runtime.
    pub(crate) fn follow(self: &Arc<Self>, cell: &Cell) {
        let outbox = Arc::clone(&self.outbox);
        cell.record(move |activities| {
            activities.into_iter().for_each(|it| outbox.push_or_wait(Happening::Activity(it)))
        });
        let mut background = self.background.lock();
        background.spawn(Arc::clone(self).stay_connected(cell.identity()));
        background.spawn(Arc::clone(&self.outbox).deliver(self.connection.subscribe()));
    }

    /// False while the gateway is away, since the cell is closed both ways.
    pub(crate) fn record_visit(&self, visit: Visit) -> bool {
        let is_open = !self.cutoff.is_cut() && self.outbox.has_room();
        is_open.then(|| self.outbox.push(Happening::Inbound(visit))).is_some()
    }

    /// Lets open flows end and the last events arrive. What cannot be delivered is kept for the next run.
    pub(crate) async fn close(&self, grace: Duration) -> Result<Option<String>, GatewayError> {
        self.flows.close();
        tokio::time::timeout(grace, self.flows.wait()).await.unwrap_or_default();
        self.outbox.wait_until_delivered().await;
        let mut background = std::mem::take(&mut *self.background.lock());
        background.shutdown().await;
        self.outbox.keep_the_rest()
    }

    async fn stay_connected(self: Arc<Self>, identity: Identity) {
        let mut pause = FIRST_PAUSE;
        loop {
            let connected = self.connection.borrow().clone();
            let connection = match connected {
                Some(connection) => Ok(connection),
                None => self.dialler.dial().await.map(Arc::new),
            };
            let Err(error) = async { self.beat(connection?, &identity, &mut pause).await }.await;
            tracing::debug!(%error, "the gateway is away");
            self.connection.send_replace(None);
            self.cutoff.cut();
            if error.turns_machine_away() {
                self.outbox.give_up();
            }
            // Spread out, so that a fleet does not return to a restarted gateway all at once.
            tokio::time::sleep(pause.mul_f32(0.5 + fastrand::f32())).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// A heartbeat with no edition is answered at once, so the first shows that a new connection is good.
    async fn beat(
        &self,
        connection: Arc<Connection>,
        identity: &Identity,
        pause: &mut Duration,
    ) -> Result<std::convert::Infallible, GatewayError> {
        let mut known = String::new();
        loop {
            known = connection
                .ask(connection.request(pairing::HEARTBEAT).header(pairing::EDITION, &known), None)
                .await?;
            if known == pairing::REVOKED {
                self.cutoff.cut();
                continue;
            }
            self.cutoff.restore();
            if known != self.naming.lock().edition {
                let brief: Brief = connection.ask(connection.request(pairing::CELL), None).await?;
                let (policy, identity) = (load(&brief)?, identity.clone());
                blocking(move || Ok(identity.adopt(&policy))).await?;
                *self.naming.lock() = Naming::of(&brief);
            }
            self.connection.send_if_modified(|current| current.replace(Arc::clone(&connection)).is_none());
            *pause = FIRST_PAUSE;
        }
    }
}

fn load(brief: &Brief) -> Result<Arc<Policy>, GatewayError> {
    Ok(Arc::new(brief.policy.load().map_err(|mistakes| Problem::Policy(mistakes.to_string()))?))
}
