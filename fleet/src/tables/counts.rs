//! What has been spent of shared limits. A count changes only under its row's lock, by the database's clock.

use crate::Result;
use crate::database::{Database, Lane};

/// Is given a count's text, which is empty at first, and the time in microseconds since 1970.
pub type CountChange = Box<dyn FnOnce(&mut String, u64) + Send>;

impl Database {
    /// Makes all of `changes`, in order, in one transaction. A count that has a `machine` ends with it.
    pub async fn change_count(
        &self,
        key: &str,
        machine: Option<&str>,
        changes: Vec<CountChange>,
    ) -> Result<()> {
        let mut work = self.transaction(Lane::Limits).await?;
        let lock = "SELECT value, (extract(epoch FROM clock_timestamp()) * 1000000)::bigint
            FROM (SELECT value FROM counts WHERE key = $1 FOR UPDATE) AS locked";
        let row = match work.row(lock, &[&key]).await? {
            Some(row) => row,
            None => {
                work.rows("INSERT INTO counts VALUES ($1, $2, '') ON CONFLICT DO NOTHING", &[&key, &machine])
                    .await?;
                work.one(lock, &[&key]).await?
            }
        };
        let (mut value, now): (String, i64) = (row.get(0), row.get(1));
        changes.into_iter().for_each(|change| change(&mut value, now.cast_unsigned()));
        if value != row.get::<_, &str>(0) {
            work.rows("UPDATE counts SET value = $2 WHERE key = $1", &[&key, &value]).await?;
        }
        work.finish().await
    }
}
