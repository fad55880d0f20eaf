//! What each gateway says of its cells, so that any gateway can list them all.

use std::collections::BTreeMap;

use crate::Result;
use crate::database::{Database, Lane};

/// One cell, or one machine, as the gateway that serves it shows it.
pub struct Shown {
    /// Its name.
    pub name: String,
    /// Otherwise it is attached to that gateway.
    pub is_machine: bool,
    /// For finding it.
    pub labels: BTreeMap<String, String>,
    /// As JSON.
    pub status: String,
    /// A JSON list, if it has any.
    pub questions: Option<String>,
}

/// Which to list. The default is all.
#[derive(Clone, Copy, Default)]
pub struct Selection<'a> {
    /// Only those of this name.
    pub name: Option<&'a str>,
    /// Only those that have each of these.
    pub labels: Option<&'a BTreeMap<String, String>>,
}

/// A cell that is attached to another gateway.
pub struct ShownCell {
    /// That gateway.
    pub gateway: String,
    /// As JSON.
    pub status: String,
    /// The gateway has stopped, or has been out of touch for so long that its cells are closed.
    pub is_closed: bool,
    /// It has not checked in lately.
    pub is_silent: bool,
}

/// A machine.
pub struct ShownMachine {
    /// Whether it is.
    pub is_revoked: bool,
    /// How it is listed while no gateway serves it, as JSON.
    pub summary: String,
    /// What each other gateway that holds it says, as JSON.
    pub statuses: Vec<String>,
}

impl Database {
    /// Replaces what `gateway` shows of `changed`, and removes `gone`. With `None`, it removes all the others.
    pub async fn show(&self, gateway: &str, changed: &[Shown], gone: Option<&[String]>) -> Result<()> {
        let names: Vec<_> = changed.iter().map(|it| &it.name).collect();
        let kinds: Vec<_> = changed.iter().map(|it| it.is_machine).collect();
        let labels: Vec<_> =
            changed.iter().map(|it| serde_json::to_string(&it.labels)).collect::<serde_json::Result<_>>()?;
        let statuses: Vec<_> = changed.iter().map(|it| &it.status).collect();
        // A question shows a request's body, and an approver must be able to believe it.
        let seal = |it: &Shown| {
            it.questions.as_ref().map(|list| self.keys.seal(&sealed_as(&it.name, gateway), list))
        };
        let questions: Vec<_> = changed.iter().map(|it| seal(it).transpose()).collect::<Result<_>>()?;
        let mut work = self.work(Lane::Background).await?;
        if gone.is_none() {
            work.rows("DELETE FROM cells WHERE gateway = $1 AND name <> ALL($2)", &[&gateway, &names])
                .await?;
        }
        let statement = "WITH given AS (
                SELECT * FROM unnest($2::text[], $3::boolean[], $4::text[], $5::text[], $6::bytea[])
                    AS given (name, is_machine, labels, status, list)
            ), gone AS (
                DELETE FROM cells WHERE gateway = $1 AND name = ANY($7)
            ), answered AS (
                DELETE FROM questions USING given WHERE gateway = $1 AND questions.name = given.name AND given.list IS NULL
            ), asked AS (
                INSERT INTO questions SELECT name, $1, list FROM given WHERE list IS NOT NULL
                ON CONFLICT (name, gateway) DO UPDATE SET sealed = excluded.sealed
            ) INSERT INTO cells SELECT name, $1, is_machine, labels::jsonb, status FROM given
            ON CONFLICT (name, gateway) DO UPDATE
            SET is_machine = excluded.is_machine, labels = excluded.labels, status = excluded.status";
        let gone = gone.unwrap_or_default();
        work.last(statement, &[&gateway, &names, &kinds, &labels, &statuses, &questions, &gone])
            .await
            .map(drop)
    }

    /// The cells that are attached to any gateway but `own`.
    pub async fn cells_elsewhere(&self, own: &str, selection: Selection<'_>) -> Result<Vec<ShownCell>> {
        let select = "SELECT gateway, status, session IS NULL OR seen < now() - grace, seen < now() - interval '10s'
            FROM cells JOIN gateways ON gateways.name = gateway
            WHERE NOT is_machine AND gateway <> $1 AND cells.name BETWEEN $2 AND $3 AND labels @> $4::text::jsonb";
        let (lane, from, to, labels) = selection.bounds()?;
        let rows = self.work(lane).await?.last(select, &[&own, &from, &to, &labels]).await?;
        let cell = |row: &tokio_postgres::Row| ShownCell {
            gateway: row.get(0),
            status: row.get(1),
            is_closed: row.get(2),
            is_silent: row.get(3),
        };
        Ok(rows.iter().map(cell).collect())
    }

    /// The machines, by name. It leaves out what `own` says of them.
    pub async fn list_machines(&self, own: &str, selection: Selection<'_>) -> Result<Vec<ShownMachine>> {
        let select = "SELECT is_revoked, summary, ARRAY(
                SELECT status FROM cells JOIN gateways ON gateways.name = gateway
                WHERE cells.name = machines.name AND is_machine AND gateway <> $1
                    AND session IS NOT NULL AND seen > now() - interval '10s'
            ) FROM machines WHERE name BETWEEN $2 AND $3 AND labels @> $4::text::jsonb ORDER BY name";
        let (lane, from, to, labels) = selection.bounds()?;
        let rows = self.work(lane).await?.last(select, &[&own, &from, &to, &labels]).await?;
        Ok(rows
            .iter()
            .map(|it| ShownMachine { is_revoked: it.get(0), summary: it.get(1), statuses: it.get(2) })
            .collect())
    }

    /// Each gateway but `own` that is in touch and has questions, with a JSON list of them for each cell.
    pub async fn questions_elsewhere(&self, own: &str) -> Result<Vec<(String, String)>> {
        let select = "SELECT gateway, questions.name, questions.sealed FROM questions JOIN gateways ON gateways.name = gateway
            WHERE gateway <> $1 AND session IS NOT NULL AND seen > now() - interval '10s'";
        let rows = self.work(Lane::General).await?.last(select, &[&own]).await?;
        let open = |row: &tokio_postgres::Row| self.keys.open(&sealed_as(row.get(1), row.get(0)), row.get(2));
        rows.iter().map(|row| Ok((row.get(0), open(row)?))).collect()
    }
}

fn sealed_as(cell: &str, gateway: &str) -> String {
    format!("questions of {cell} at {gateway}")
}

impl Selection<'_> {
    /// A range of names, so that one plan serves both for one and for all. No name sorts after `~`.
    fn bounds(&self) -> Result<(Lane, &str, &str, String)> {
        let labels = self.labels.map_or(Ok("{}".to_owned()), serde_json::to_string)?;
        Ok(self
            .name
            .map_or((Lane::Reports, "", "~", labels.clone()), |name| (Lane::General, name, name, labels)))
    }
}
