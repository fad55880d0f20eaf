//! Opens the database, and brings its schema up to date.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::key::{FleetKey, Keys, random};
use crate::pool::{Pool, Work};
use crate::{Address, DatabaseError, Result};

/// In order. One that has been released is never edited, and a new one must leave the last release's statements
/// working, since gateways are upgraded one at a time.
const MIGRATIONS: [&str; 1] = [include_str!("../migrations/001.sql")];

/// The lock's number is the ASCII of `cellgate`. `IF NOT EXISTS` would need the right to create a schema.
const PREPARE: &str = "
    SELECT pg_advisory_xact_lock(7162249995249349733);
    DO $$ BEGIN IF to_regnamespace('cellgate') IS NULL THEN CREATE SCHEMA cellgate; END IF; END $$;
    CREATE TABLE IF NOT EXISTS migrations (version integer PRIMARY KEY, applied timestamptz NOT NULL DEFAULT now())";

/// A fleet's database, as one gateway has it open.
pub struct Database {
    address: Arc<Address>,
    pub(crate) keys: Keys,
    /// Each kind of work has connections of its own, so that no other can hold up a revocation or a request.
    pools: [Pool; 5],
    is_away: AtomicBool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Lane {
    CheckIn,
    Limits,
    /// Machines, tokens and orders.
    General,
    /// Shipping and tidying.
    Background,
    /// What the API lists and totals.
    Reports,
}

impl Database {
    /// Sets a new fleet up in an empty database. Call inside the runtime that is to use it.
    pub async fn open(address: Address, key: &FleetKey) -> Result<Self> {
        let address = Arc::new(address);
        let pool = |(size, seconds)| Pool::new(&address, size, Duration::from_secs(seconds));
        let mut work = pool((1, 120)).work().await?.transaction().await?;
        if work.one("SELECT current_setting('server_version_num')::integer < 140000", &[]).await?.get(0) {
            return Err(DatabaseError::OldServer(address.to_string()));
        }
        migrate(&mut work).await?;

        let salt = random::<32>()?.to_vec();
        let proof = key.derive(&salt)?.seal("fleet", &())?;
        work.rows("INSERT INTO fleet (salt, proof) VALUES ($1, $2) ON CONFLICT DO NOTHING", &[&salt, &proof])
            .await?;
        let fleet = work.one("SELECT salt, proof FROM fleet", &[]).await?;
        let keys = key.derive(fleet.get(0))?;
        // Before the commit, so that a gateway with the wrong key migrates nothing.
        keys.open::<()>("fleet", fleet.get(1)).map_err(|_| DatabaseError::WrongKey(address.to_string()))?;
        work.finish().await?;
        let pools = [(1, 5), (3, 6), (4, 8), (2, 60), (2, 60)].map(pool);
        Ok(Self { address, keys, pools, is_away: AtomicBool::new(false) })
    }

    /// Where it is.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// What supplied secrets are encrypted under, inside the rows that hold them.
    pub fn key_for_secrets(&self) -> &[u8; 32] {
        &self.keys.secrets
    }

    /// Whether it is known to be out of reach. Then all but a check-in fails at once.
    pub fn is_away(&self) -> bool {
        self.is_away.load(SeqCst)
    }

    /// Notes how the last check-in went, and says whether that is news.
    pub fn set_away(&self, is_away: bool) -> bool {
        if is_away {
            self.pools.iter().for_each(Pool::close_idle);
        }
        self.is_away.swap(is_away, SeqCst) != is_away
    }

    pub(crate) async fn work(&self, lane: Lane) -> Result<Work> {
        let pool = self.pools.get(lane as usize).filter(|_| lane == Lane::CheckIn || !self.is_away());
        pool.ok_or(DatabaseError::Away)?.work().await
    }

    pub(crate) async fn transaction(&self, lane: Lane) -> Result<Work> {
        self.work(lane).await?.transaction().await
    }
}

async fn migrate(work: &mut Work) -> Result<()> {
    work.script(PREPARE).await?;
    let version: i32 = work.one("SELECT coalesce(max(version), 0) FROM migrations", &[]).await?.get(0);
    let missing = usize::try_from(version).ok().and_then(|done| MIGRATIONS.get(done..));
    for (migration, number) in missing.ok_or(DatabaseError::Newer(version))?.iter().zip(version + 1..) {
        work.script(migration).await?;
        work.rows("INSERT INTO migrations (version) VALUES ($1)", &[&number]).await?;
    }
    Ok(())
}
