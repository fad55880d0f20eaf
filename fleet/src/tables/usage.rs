//! What cells have used, by the minute.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::records::Stream;
use crate::Result;
use crate::database::{Database, Lane};

type Labels = BTreeMap<String, String>;

/// What follows from some records of a gateway's own feed.
pub struct Tally<T> {
    /// The gateway's cursor before them, and after them.
    pub cursors: Range<u64>,
    /// The totals.
    pub used: Vec<Used<T>>,
    /// The labels of each log that has started meanwhile, or `None` for one that has stopped.
    pub starts: BTreeMap<String, Option<Labels>>,
}

/// What one cell used in one minute.
#[derive(Serialize)]
pub struct Used<T> {
    /// In minutes since 1970.
    pub minute: i64,
    /// Those that it had then.
    pub labels: Labels,
    /// It has the cell's `name`, and a field for each amount of the table `usage`.
    #[serde(flatten)]
    pub amounts: T,
}

impl Database {
    /// The labels of each log that was open at the gateway's cursor.
    pub async fn starts(&self, gateway: &str) -> Result<BTreeMap<String, Labels>> {
        let select = "SELECT cell, labels::text FROM starts WHERE gateway = $1";
        let rows = self.work(Lane::Background).await?.last(select, &[&gateway]).await?;
        rows.iter().map(|row| Ok((row.get(0), serde_json::from_str(row.get(1))?))).collect()
    }

    /// Adds it, unless the gateway's cursor is not where it begins. Says whether it did.
    pub async fn add_usage<T: Serialize>(&self, gateway: &str, tally: &Tally<T>) -> Result<bool> {
        let (used, starts) = (serde_json::to_string(&tally.used)?, serde_json::to_string(&tally.starts)?);
        let Some(work) = self.advance(gateway, Stream::Usage, &tally.cursors).await? else {
            return Ok(false);
        };
        let statement = "WITH given AS (
                SELECT * FROM jsonb_each($3::text::jsonb)
            ), stopped AS (
                DELETE FROM starts USING given WHERE gateway = $1 AND cell = key AND value = 'null'
            ), started AS (
                INSERT INTO starts SELECT $1, key, value FROM given WHERE value <> 'null'
                ON CONFLICT (gateway, cell) DO UPDATE SET labels = excluded.labels
            ) INSERT INTO usage AS had
            SELECT to_timestamp(minute * 60), $1, name, encode(substr(sha256(convert_to(labels::text, 'UTF8')), 1, 16), 'hex')::uuid,
                labels, requests, connections, denied, bytes_out, bytes_in, tokens_in, tokens_out
            FROM json_to_recordset($2::text::json) AS used (minute bigint, name text, labels jsonb, requests numeric,
                connections numeric, denied numeric, bytes_out numeric, bytes_in numeric, tokens_in numeric,
                tokens_out numeric)
            ON CONFLICT (minute, gateway, cell, labels_digest) DO UPDATE SET
                requests = had.requests + excluded.requests, connections = had.connections + excluded.connections,
                denied = had.denied + excluded.denied,
                bytes_out = had.bytes_out + excluded.bytes_out, bytes_in = had.bytes_in + excluded.bytes_in,
                tokens_in = had.tokens_in + excluded.tokens_in, tokens_out = had.tokens_out + excluded.tokens_out";
        work.last(statement, &[&gateway, &used, &starts]).await.map(|_| true)
    }

    /// The totals of each cell or of each value of a label, by name, from the minute that `since` is in.
    /// That is in milliseconds since 1970.
    pub async fn usage<T: DeserializeOwned>(
        &self,
        label: Option<&str>,
        since: Option<i64>,
    ) -> Result<Vec<T>> {
        let select = "SELECT row_to_json(total)::text FROM (
                SELECT CASE WHEN $1::text IS NULL THEN cell ELSE coalesce(labels ->> $1, '') END AS name,
                    least(sum(requests), most) AS requests, least(sum(connections), most) AS connections,
                    least(sum(denied), most) AS denied,
                    least(sum(bytes_out), most) AS bytes_out, least(sum(bytes_in), most) AS bytes_in,
                    least(sum(tokens_in), most) AS tokens_in, least(sum(tokens_out), most) AS tokens_out
                FROM usage, (SELECT 18446744073709551615 AS most) AS bound
                WHERE minute >= to_timestamp($2::bigint / 60000 * 60) GROUP BY 1, most
            ) AS total ORDER BY name COLLATE \"C\"";
        let rows =
            self.work(Lane::Reports).await?.last(select, &[&label, &since.unwrap_or(0).max(0)]).await?;
        rows.iter().map(|row| Ok(serde_json::from_str(row.get(0))?)).collect()
    }
}
