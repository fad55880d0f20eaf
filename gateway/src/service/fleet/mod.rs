//! A gateway's part in a fleet.
//!
//! | Module | Job |
//! |---|---|
//! | `presence` | Checks in, and closes the cells when it has been out of touch for too long |
//! | `orders` | Carries out what other gateways ask |
//! | `holds`, `joins` | Opens a machine when it connects, and keeps it as the database has it |
//! | `answers`, `counts` | The owner's standing answers, and what is spent of limits |
//! | `showing`, `shipping` | Tell the database of this gateway's cells, and give it their records |
//! | `board` | Gives the console the fleet's records |
//! | `wide`, `view` | What the API does and lists, for cells on any gateway |

mod answers;
mod board;
mod counts;
mod holds;
mod joins;
mod orders;
mod presence;
mod shipping;
mod showing;
mod view;
mod wide;

use std::collections::HashMap;
use std::env;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use cellgate_audit::LiveBoard;
use cellgate_fleet::{Address, Database, FleetKey, Hold, Member, Stream};
use cellgate_policy_lang::Policy;
use cellgate_proxy::{Lease, Ledger, Settings};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, RwLock, oneshot};
use tokio::task::{JoinSet, block_in_place};

use self::board::FleetRecords;
use self::counts::Counts;
use self::holds::{Held, Unrecorded};
use self::shipping::Shipper;
pub use self::view::RecordStream;
pub use self::wide::FleetWide;
use super::Service;
use super::tenants::Turns;
use crate::error::{GatewayError, Problem};
use crate::files;
use crate::history::History;
use crate::name::CellName;
use crate::policy_source::{LastGood, PolicySource, fingerprint};
use crate::process::{random, tell_owner};
use crate::store::{Shared, StoredCell};

type Result<T> = std::result::Result<T, GatewayError>;

const IDENTITY: &str = "fleet-member.json";
const GRACES: RangeInclusive<Duration> = Duration::from_secs(5)..=Duration::from_hours(1);
/// How long a gateway that is stopping tries to hand over its last records.
const LEAVING_TIME: Duration = Duration::from_secs(5);
const FOR_EVER: Duration = Duration::from_hours(24 * 3650);

/// Which fleet to be part of.
#[non_exhaustive]
pub struct FleetOptions {
    address: Address,
    key: FleetKey,
    /// How long cells go on while the database is out of reach.
    pub grace: Duration,
    /// How long the database keeps records and usage.
    pub keep: Duration,
}

pub(super) struct Fleet {
    shared: Arc<Shared>,
    /// This gateway's.
    name: String,
    grace: Duration,
    keep: Duration,
    lease: Arc<Lease>,
    /// Read while a hold is taken, and written while the gateway joins, which ends all its holds.
    member: RwLock<Option<Member>>,
    joinings: AtomicU64,
    held: Mutex<HashMap<String, Held>>,
    /// Holds that the database has yet to hear the end of, each with its machine's absence.
    unreleased: Mutex<Vec<(Hold, Duration)>>,
    unrecorded: Mutex<Vec<Unrecorded>>,
    /// For taking a machine up or letting it go.
    holding: Turns,
    /// For changing its terms, which can take as long as a secret store does.
    changing: Turns,
    /// Each is dropped after the next showing.
    awaiting_showing: Mutex<Vec<oneshot::Sender<()>>>,
    showing_is_awaited: Notify,
    counts: Arc<Counts>,
    tasks: Mutex<JoinSet<()>>,
    shippers: [tokio::sync::Mutex<Shipper>; 2],
}

#[derive(Deserialize, Serialize)]
struct Identity {
    name: CellName,
}

impl FleetOptions {
    /// The URL is `url`, else `CELLGATE_DATABASE`. `None` if there is neither.
    pub fn new(url: Option<String>) -> Result<Option<Self>> {
        let variable = |name| env::var(name).ok().filter(|value| !value.trim().is_empty());
        let Some(url) = url.or_else(|| variable("CELLGATE_DATABASE")) else { return Ok(None) };
        Ok(Some(Self {
            address: Address::new(&url, variable("PGPASSWORD"))?,
            key: FleetKey::new(&variable("CELLGATE_FLEET_KEY").unwrap_or_default())?,
            grace: Duration::from_mins(1),
            keep: Duration::from_hours(7 * 24),
        }))
    }

    pub(crate) async fn open(&self, state: &Path) -> Result<Arc<Shared>> {
        Ok(Shared::new(state, Database::open(self.address.clone(), &self.key).await?))
    }
}

impl Service {
    /// Call it on a new service, before anything else has it. Also gives what the owner should know.
    pub(crate) async fn use_database(self: &mut Arc<Self>, options: &FleetOptions) -> Result<Vec<String>> {
        if !GRACES.contains(&options.grace) {
            return Err(Problem::BadFleetOption("--database-grace is from 5s to 1h").into());
        }
        let service = Arc::get_mut(self).ok_or(Problem::Stopping)?;
        let shared = options.open(&service.state).await?;
        let (mut notices, name) =
            block_in_place(|| Ok::<_, GatewayError>((shared.import(false)?, own_name(&service.state)?)))?;
        notices.push(format!("this is gateway {name} of the fleet in {}", shared.database.address()));
        let (lease, member, joinings, held, unreleased, unrecorded, holding, changing) = Default::default();
        service.store = shared.store();
        service.board = LiveBoard::new(Box::new(FleetRecords::new(&shared, &service.state)));
        service.fleet = Some(Arc::new(Fleet {
            tasks: Mutex::default(),
            counts: Counts::new(&shared),
            shippers: [Stream::Records, Stream::Usage].map(|stream| Shipper::new(stream).into()),
            grace: options.grace,
            keep: options.keep,
            shared,
            name,
            lease,
            member,
            joinings,
            held,
            unreleased,
            unrecorded,
            holding,
            changing,
            awaiting_showing: Mutex::default(),
            showing_is_awaited: Notify::new(),
        }));
        Ok(notices)
    }

    /// Joins the fleet, if it has one, and follows it until the process ends. Call it once the stored cells are
    /// loaded and before they open, so that they hear of any revocation first.
    pub(crate) async fn join_fleet(self: &Arc<Self>) -> Result<()> {
        let Some(fleet) = &self.fleet else { return Ok(()) };
        let joined = fleet.join(self).await;
        fleet.spawn(Arc::clone(fleet).keep_showing(Arc::clone(self)));
        for stream in [Stream::Records, Stream::Usage] {
            fleet.spawn(Arc::clone(fleet).keep_shipping(Arc::clone(self), stream));
        }
        joined
    }

    /// For a process that is about to take over from a gateway, which hears of revocations until it has.
    pub(crate) fn inherit_lease(&self) {
        self.fleet.iter().for_each(|fleet| fleet.lease.set_end(Instant::now() + fleet.grace));
    }

    /// For the process that is taken over from. Its successor cuts what is left here, on a revocation or a lapse.
    pub(super) async fn retire_from_fleet(self: &Arc<Self>) {
        let Some(fleet) = &self.fleet else { return };
        fleet.let_all_go(self).await;
        let mut tasks = std::mem::take(&mut *fleet.tasks.lock());
        tasks.shutdown().await;
        fleet.database().set_away(false);
        fleet.lease.set_end(Instant::now() + FOR_EVER);
    }

    /// Call it once every log is closed.
    pub(crate) async fn leave_fleet(&self) {
        let Some(fleet) = &self.fleet else { return };
        let leave = async {
            fleet.counts.settle().await;
            for shipper in &fleet.shippers {
                while shipper.lock().await.ship(fleet, &self.feed).await?.is_zero() {}
            }
            let member = fleet.member.read().await.clone();
            let Some(member) = member else { return Ok(()) };
            Ok::<_, GatewayError>(fleet.database().leave(&member).await?)
        };
        if !matches!(tokio::time::timeout(LEAVING_TIME, leave).await, Ok(Ok(()))) {
            tell_owner(
                "some records have not reached the fleet's database. They go when this gateway next starts",
            );
        }
    }

    /// Whether it is part of one.
    pub fn is_in_fleet(&self) -> bool {
        self.fleet.is_some()
    }

    /// Whether other gateways can serve it too.
    pub(super) fn is_shared(&self, cell: &StoredCell) -> bool {
        self.is_in_fleet() && cell.machine_key().is_some()
    }

    /// The policy that was last put in force for a machine, at whichever gateway. It blocks.
    pub(super) fn shared_policy(&self, machine: &StoredCell) -> Result<Policy> {
        self.fixed_policy(&machine.attachment.policy, machine.last_good.as_ref(), &machine.fingerprint)
    }

    /// Its text is as it was. Its roots are this machine's files, unless they differ and a cell could have written them.
    pub(super) fn fixed_policy(
        &self,
        source: &PolicySource,
        texts: Option<&LastGood>,
        was: &str,
    ) -> Result<Policy> {
        let (policy, is_trusted) = match texts.map(|texts| texts.load_here(source)).transpose()? {
            Some((policy, None)) => (policy, true),
            Some((policy, Some(roots))) => {
                let suspects = History::of(&self.state).suspects()?;
                let host_keys = roots.known_hosts().files().map(|(path, _)| path);
                let is_suspect =
                    roots.files().iter().map(AsRef::as_ref).chain(host_keys).any(|it| suspects.include(it));
                (policy, !is_suspect)
            }
            None => {
                let policy = source.clone().under(self.ceiling.get()).load()?;
                let is_same = source.file().is_none() || fingerprint(&policy, "") == was;
                (policy, is_same)
            }
        };
        if is_trusted { Ok(policy) } else { Err(Problem::PolicyChanged.into()) }
    }
}

impl Fleet {
    fn database(&self) -> &Database {
        &self.shared.database
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.lock().spawn(task);
    }

    pub(super) fn has_lapsed(&self) -> bool {
        self.lease.left().is_zero()
    }

    /// Puts a cell under this gateway's lease, and has it count where other gateways do.
    pub(super) fn bind(&self, cell: &StoredCell, settings: &mut Settings) {
        let counts = self.counts.of(cell);
        if cell.machine_key().is_some() {
            settings.ledger = Arc::new(Ledger::shared(Arc::clone(&counts)));
        }
        (settings.shared_counts, settings.lease) = (Some(counts), Some(Arc::clone(&self.lease)));
    }
}

/// It stays with the state directory, whose feed the database has a cursor in.
fn own_name(state: &Path) -> Result<String> {
    let path = state.join(IDENTITY);
    if !path.exists() {
        files::write_new(
            &path,
            &Identity { name: CellName::of_this_machine().for_key(&hex::encode(random::<8>()?)) },
        )?;
    }
    Ok(files::read::<Identity>(&path)?.name.to_string())
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_identity_in_format_1_is_kept() {
        let samples = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/fleet-1");
        assert_eq!(super::own_name(samples.as_ref()).unwrap(), "node-1-0f3a9c1e5b8d");
    }
}
