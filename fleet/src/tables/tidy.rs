//! Removes what has had its time. Any gateway may, and one does every few seconds.

use std::time::Duration;

use crate::Result;
use crate::database::{Database, Lane};

/// Each removes a bounded amount, or is of a small table.
const EXPIRED: [&str; 7] = [
    // Such a gateway has closed its machines long since, and joins again before it opens one.
    "WITH silent AS (
        UPDATE gateways SET session = NULL WHERE session IS NOT NULL AND seen < now() - grace - interval '10s'
        RETURNING name
    ), released AS (
        DELETE FROM holds USING silent WHERE gateway = silent.name RETURNING machine
    ) UPDATE machines SET left_at = now() FROM released WHERE name = machine",
    "DELETE FROM cells USING gateways
        WHERE gateways.name = gateway AND session IS NULL AND (is_machine OR seen < now() - interval '1 day')",
    "DELETE FROM orders WHERE expires < now() - interval '10 minutes'",
    "DELETE FROM invitations WHERE uses_left = 0 OR expires < now()",
    "DELETE FROM joins WHERE expires < now()",
    "DELETE FROM answers WHERE expires < now()",
    "DELETE FROM runs WHERE began < now() - interval '30 days'",
];

impl Database {
    /// Forgets the ephemeral machines that have been gone for `absence`, if that is given. It keeps records for the
    /// longest time that any gateway wants which has been seen in the last day.
    pub async fn tidy(&self, absence: Option<Duration>) -> Result<()> {
        let mut work = self.work(Lane::Background).await?;
        let turn = "UPDATE fleet SET tidied = now() WHERE tidied NOT BETWEEN now() - interval '4s' AND now() + interval '4s'
            RETURNING (SELECT now() - max(keep) FROM gateways WHERE seen > now() - interval '1 day')";
        let Some(row) = work.row(turn, &[]).await? else { return work.finish().await };
        for statement in EXPIRED {
            work.rows(statement, &[]).await?;
        }
        let forget = "DELETE FROM machines WHERE is_ephemeral AND left_at < now() - make_interval(secs => $1)
            AND NOT EXISTS (SELECT FROM holds WHERE machine = name)";
        work.rows(forget, &[&absence.map(|it| it.as_secs_f64())]).await?;

        let oldest: Option<std::time::SystemTime> = row.get(0);
        // Only from the start, so that the stream has no hole.
        let records = "WITH head AS (SELECT first, arrived FROM batches ORDER BY first LIMIT 5000)
            DELETE FROM batches WHERE first <= (
                SELECT max(first) FROM head
                WHERE arrived < $1 AND first < coalesce((SELECT min(first) FROM head WHERE arrived >= $1), first + 1)
            )";
        work.rows(records, &[&oldest]).await?;
        let usage = "DELETE FROM usage WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM usage WHERE minute < $1::timestamptz - interval '1 minute' LIMIT 200000))";
        work.last(usage, &[&oldest]).await.map(drop)
    }
}
