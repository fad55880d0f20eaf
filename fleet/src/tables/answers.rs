//! The owner's answers that stand for a machine, at whichever gateway it asks next.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Result;
use crate::database::{Database, Lane};

impl Database {
    /// It replaces any earlier answer of its kind to `topic`. With no `life`, it lasts as long as the machine.
    pub async fn add_answer(
        &self,
        (machine, topic): (&str, &str),
        is_once: bool,
        life: Option<Duration>,
        answer: &impl Serialize,
    ) -> Result<()> {
        let (sealed, life) =
            (self.keys.seal(&sealed_as(machine, topic), answer)?, life.map(|it| it.as_secs_f64()));
        let insert = "INSERT INTO answers VALUES ($1, $2, $3, now() + make_interval(secs => $4), $5)
            ON CONFLICT (machine, topic, is_once) DO UPDATE SET expires = excluded.expires, sealed = excluded.sealed";
        self.work(Lane::General)
            .await?
            .last(insert, &[&machine, &topic, &is_once, &life, &sealed])
            .await
            .map(drop)
    }

    /// Uses up the answer to `once`, or else reads the one to `lasting`. It comes with the time that it has left.
    pub async fn take_answer<T: DeserializeOwned>(
        &self,
        machine: &str,
        once: &str,
        lasting: &str,
    ) -> Result<Option<(T, Option<Duration>)>> {
        let statement = "WITH taken AS (
                DELETE FROM answers WHERE machine = $1 AND topic = $2 AND is_once RETURNING topic, sealed
            ) SELECT topic, sealed, NULL::float8 FROM taken
            UNION ALL SELECT topic, sealed, extract(epoch FROM expires - now())::float8 FROM answers
            WHERE machine = $1 AND topic = $3 AND NOT is_once AND (expires IS NULL OR expires > now())
                AND NOT EXISTS (SELECT FROM taken)";
        let rows = self.work(Lane::General).await?.last(statement, &[&machine, &once, &lasting]).await?;
        let Some(row) = rows.first() else { return Ok(None) };
        let left = row.get::<_, Option<f64>>(2).map(|it| Duration::try_from_secs_f64(it).unwrap_or_default());
        Ok(Some((self.keys.open(&sealed_as(machine, row.get(0)), row.get(1))?, left)))
    }
}

fn sealed_as(machine: &str, topic: &str) -> String {
    format!("the answer to {topic} of {machine}")
}
