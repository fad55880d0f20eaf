//! Requests to join, which can be made at one gateway and approved at another.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Result;
use crate::database::{Database, Lane};

impl Database {
    /// Gives the request that now waits for this key, which is the earlier one if that is for the same name.
    /// `None` if `most` are waiting already.
    pub async fn add_join<T: DeserializeOwned + Serialize>(
        &self,
        (name, key): (&str, &str),
        request: &T,
        life: Duration,
        most: usize,
    ) -> Result<Option<T>> {
        let (sealed, most) = (self.keys.seal(&sealed_as(key), request)?, i64::try_from(most).unwrap_or(0));
        let insert = "INSERT INTO joins SELECT $1, $2, now() + make_interval(secs => $3), $4
            WHERE (SELECT count(*) FROM joins WHERE expires > now() AND key <> $1) < $5
            ON CONFLICT (key) DO UPDATE SET name = excluded.name, expires = excluded.expires, sealed = excluded.sealed
            WHERE joins.name <> excluded.name OR joins.expires <= now()";
        self.work(Lane::General)
            .await?
            .last(insert, &[&key, &name, &life.as_secs_f64(), &sealed, &most])
            .await?;
        Ok(self.joins(Some(key)).await?.pop().map(|(_, request)| request))
    }

    /// Each with its key, oldest first: all, or only that of one key.
    pub async fn joins<T: DeserializeOwned>(&self, key: Option<&str>) -> Result<Vec<(String, T)>> {
        let select = "SELECT key, sealed FROM joins WHERE expires > now() AND ($1::text IS NULL OR key = $1) ORDER BY expires";
        let rows = self.work(Lane::General).await?.last(select, &[&key]).await?;
        rows.iter().map(|row| Ok((row.get(0), self.keys.open(&sealed_as(row.get(0)), row.get(1))?))).collect()
    }

    /// One that is not there is no error.
    pub async fn remove_join(&self, key: &str) -> Result<()> {
        self.work(Lane::General).await?.last("DELETE FROM joins WHERE key = $1", &[&key]).await.map(drop)
    }
}

fn sealed_as(key: &str) -> String {
    format!("the request to join of {key}")
}
