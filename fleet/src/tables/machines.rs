//! Machines, and which gateways hold them.
//!
//! Taking a hold and making a change both lock the machine's row, and a change reads the holds only once it has
//! that lock. So a gateway either reads the change, or is sent an order about it.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_postgres::Row;

use super::gateways::{Member, Sent};
use crate::Result;
use crate::database::{Database, Lane};
use crate::key::random;
use crate::pool::Work;

/// Longer than any gateway goes on out of touch.
const ORDER_LIFE: Duration = Duration::from_hours(24);

/// A machine as it is stored.
pub struct Machine<T> {
    /// The SHA-256 of its public key.
    pub key: String,
    /// Once set, it is never cleared.
    pub is_revoked: bool,
    /// It rises with each change of `terms`.
    pub revision: i64,
    /// All that a gateway needs to serve it.
    pub terms: T,
}

/// A machine to store.
pub struct NewMachine<'a, T> {
    /// Its name.
    pub name: &'a str,
    /// The SHA-256 of its public key.
    pub key: &'a str,
    /// It was revoked before it came to the fleet.
    pub is_revoked: bool,
    /// It is forgotten when it has left.
    pub is_ephemeral: bool,
    /// For finding it.
    pub labels: &'a BTreeMap<String, String>,
    /// How it is listed while no gateway serves it, as JSON.
    pub summary: String,
    /// All that a gateway needs to serve it.
    pub terms: &'a T,
    /// What it has spent of its own limits, by key.
    pub counts: Vec<(String, String)>,
}

/// What came of adding a machine.
#[derive(Debug, Eq, PartialEq)]
pub enum Enrolled {
    /// It is stored.
    Done,
    /// Its invitation has no use left, or is gone.
    Uninvited,
    /// Another has its name or its key.
    Taken,
}

/// A gateway's claim to hear of changes to a machine.
#[derive(Clone)]
pub struct Hold {
    machine: String,
    /// So that a release which arrives late does not end a later hold.
    ticket: i64,
}

impl Database {
    /// Stores a machine and takes a use of its invitation, or does neither.
    pub async fn add_machine<T: Serialize>(
        &self,
        machine: &NewMachine<'_, T>,
        invitation: Option<&str>,
    ) -> Result<Enrolled> {
        let NewMachine { name, key, is_revoked, is_ephemeral, labels, summary, terms, counts } = machine;
        let (sealed, labels) =
            (self.keys.seal(&sealed_as(name, key), terms)?, serde_json::to_string(labels)?);
        let mut work = self.transaction(Lane::General).await?;
        // It has longer for its first connection, which may be one of a crowd.
        let insert =
            "INSERT INTO machines (name, key, is_revoked, is_ephemeral, labels, summary, sealed, left_at)
            SELECT $1, $2, $3, $4, $5::text::jsonb, $6, $7, now() + interval '30s'
            WHERE NOT EXISTS (SELECT FROM cells WHERE name = $1 AND NOT is_machine)
            ON CONFLICT DO NOTHING RETURNING 1";
        if work
            .row(insert, &[name, key, is_revoked, is_ephemeral, &labels, summary, &sealed])
            .await?
            .is_none()
        {
            return work.undo().await.map(|()| Enrolled::Taken);
        }
        for (key, value) in counts {
            work.rows("INSERT INTO counts VALUES ($1, $2, $3)", &[key, name, value]).await?;
        }
        let take = "UPDATE invitations SET uses_left = uses_left - 1
            WHERE id = $1 AND uses_left IS DISTINCT FROM 0 AND (expires IS NULL OR expires > now()) RETURNING 1";
        if invitation.is_some() && work.row(take, &[&invitation]).await?.is_none() {
            return work.undo().await.map(|()| Enrolled::Uninvited);
        }
        work.finish().await.map(|()| Enrolled::Done)
    }

    /// The one that has this name and, if that is another, the one that has this key.
    pub async fn machines<T: DeserializeOwned>(
        &self,
        name: &str,
        key: Option<&str>,
    ) -> Result<Vec<Machine<T>>> {
        let select =
            "SELECT name, key, is_revoked, revision, sealed FROM machines WHERE name = $1 OR key = $2";
        let rows = self.work(Lane::General).await?.last(select, &[&name, &key]).await?;
        rows.iter().map(|row| self.machine_in(row)).collect()
    }

    /// Reads a machine, and has `member` told of each later change. With a `key`, only if that is the machine's
    /// and it is not revoked.
    pub async fn hold<T: DeserializeOwned>(
        &self,
        member: &Member,
        name: &str,
        key: Option<&str>,
    ) -> Result<Option<(Machine<T>, Hold)>> {
        let hold = Hold { machine: name.to_owned(), ticket: i64::from_le_bytes(random()?) };
        let statement = "WITH machine AS (
                UPDATE machines SET left_at = NULL
                WHERE name = $1 AND ($2::text IS NULL OR key = $2 AND NOT is_revoked)
                RETURNING name, key, is_revoked, revision, sealed
            ), held AS (
                INSERT INTO holds SELECT name, $3, $4 FROM machine
                ON CONFLICT (machine, gateway) DO UPDATE SET ticket = excluded.ticket
            ) SELECT * FROM machine";
        let rows = self
            .work(Lane::General)
            .await?
            .last(statement, &[&name, &key, &member.name, &hold.ticket])
            .await?;
        rows.first().map(|row| Ok((self.machine_in(row)?, hold))).transpose()
    }

    /// Each hold comes with how long its machine has been gone.
    pub async fn release(&self, member: &Member, holds: &[(Hold, Duration)]) -> Result<()> {
        let (names, tickets): (Vec<_>, Vec<_>) = holds.iter().map(|(it, _)| (&it.machine, it.ticket)).unzip();
        let gone: Vec<_> = holds.iter().map(|(_, time)| time.as_secs_f64()).collect();
        let statement = "WITH released AS (
                DELETE FROM holds USING unnest($2::text[], $3::bigint[], $4::float8[]) AS given (name, ticket, gone)
                WHERE gateway = $1 AND machine = given.name AND holds.ticket = given.ticket RETURNING machine, gone
            ) UPDATE machines SET left_at = greatest(left_at, now() - make_interval(secs => gone))
            FROM released WHERE name = machine";
        self.work(Lane::General)
            .await?
            .last(statement, &[&member.name, &names, &tickets, &gone])
            .await
            .map(drop)
    }

    /// Replaces its terms, and sends `order` to its holders. `None` if it is no longer at `revision`.
    pub async fn change_machine(
        &self,
        (name, key, revision): (&str, &str, i64),
        terms: &impl Serialize,
        order: &impl Serialize,
    ) -> Result<Option<Vec<Sent>>> {
        let sealed = self.keys.seal(&sealed_as(name, key), terms)?;
        let mut work = self.transaction(Lane::General).await?;
        let update = "UPDATE machines SET revision = revision + 1, sealed = $4
            WHERE name = $1 AND key = $2 AND revision = $3 RETURNING 1";
        let is_found = work.row(update, &[&name, &key, &revision, &sealed]).await?.is_some();
        self.conclude(work, name, is_found, order, None).await
    }

    /// Revokes it, and sends `order` to its holders. `None` if there is no such machine, or it has another key.
    pub async fn revoke_machine(
        &self,
        name: &str,
        key: Option<&str>,
        order: &impl Serialize,
    ) -> Result<Option<Vec<Sent>>> {
        let mut work = self.transaction(Lane::General).await?;
        let update = "UPDATE machines SET is_revoked = true WHERE name = $1 AND ($2::text IS NULL OR key = $2) RETURNING 1";
        let is_found = work.row(update, &[&name, &key]).await?.is_some();
        self.conclude(work, name, is_found, order, None).await
    }

    /// Forgets it, and sends `order` to its holders. `None` if there is no such machine, or it has another key.
    pub async fn remove_machine(
        &self,
        name: &str,
        key: Option<&str>,
        order: &impl Serialize,
    ) -> Result<Option<Vec<Sent>>> {
        let mut work = self.transaction(Lane::General).await?;
        let lock = "SELECT 1 FROM machines WHERE name = $1 AND ($2::text IS NULL OR key = $2) FOR UPDATE";
        let is_found = work.row(lock, &[&name, &key]).await?.is_some();
        self.conclude(work, name, is_found, order, Some("DELETE FROM machines WHERE name = $1")).await
    }

    /// Sends `order` to its holders, and changes nothing.
    pub async fn tell_holders(&self, name: &str, order: &impl Serialize) -> Result<Vec<Sent>> {
        Ok(self.conclude(self.work(Lane::General).await?, name, true, order, None).await?.unwrap_or_default())
    }

    async fn conclude(
        &self,
        mut work: Work,
        name: &str,
        is_found: bool,
        order: &impl Serialize,
        last: Option<&'static str>,
    ) -> Result<Option<Vec<Sent>>> {
        if !is_found {
            return work.finish().await.map(|()| None);
        }
        let holders = work.rows("SELECT gateway FROM holds WHERE machine = $1", &[&name]).await?;
        let holders: Vec<String> = holders.iter().map(|row| row.get(0)).collect();
        let sent = self.send_in(&mut work, &holders, order, Some(ORDER_LIFE)).await?;
        if let Some(statement) = last {
            work.rows(statement, &[&name]).await?;
        }
        work.finish().await.map(|()| Some(sent))
    }

    fn machine_in<T: DeserializeOwned>(&self, row: &Row) -> Result<Machine<T>> {
        let terms = self.keys.open(&sealed_as(row.get(0), row.get(1)), row.get(4))?;
        Ok(Machine { key: row.get(1), is_revoked: row.get(2), revision: row.get(3), terms })
    }
}

fn sealed_as(name: &str, key: &str) -> String {
    format!("machine {name} ({key})")
}
