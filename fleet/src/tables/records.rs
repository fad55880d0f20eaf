//! The records of every gateway, as one numbered stream.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::Result;
use crate::database::{Database, Lane};
use crate::pool::Work;

/// What a gateway makes of its own feed. Each has a cursor.
#[derive(Clone, Copy)]
pub enum Stream {
    /// The records themselves.
    Records,
    /// Their totals.
    Usage,
}

/// Records that follow one another in a gateway's own feed.
pub struct Batch {
    /// The gateway's cursor before them, and after them.
    pub cursors: Range<u64>,
    /// Each line, and which event of a machine it is, if it is one.
    pub records: Vec<(String, Option<Reported>)>,
}

/// An event that a machine has numbered.
pub struct Reported {
    /// The machine and its run.
    pub run: String,
    /// Its number there.
    pub number: i64,
}

/// What follows a cursor.
pub enum Page {
    /// Records, with their numbers. There are none at the present.
    Records(Vec<(u64, String)>),
    /// The next are no longer kept.
    Forgotten,
}

impl Database {
    /// How far a gateway's own feed has been taken in.
    pub async fn cursor(&self, gateway: &str, stream: Stream) -> Result<u64> {
        let statement = "INSERT INTO cursors VALUES ($1, $2, 0)
            ON CONFLICT (gateway, stream) DO UPDATE SET position = cursors.position RETURNING position";
        let rows = self.work(Lane::Background).await?.last(statement, &[&gateway, &stream.name()]).await?;
        Ok(rows.first().map_or(0, |row| row.get::<_, i64>(0).cast_unsigned()))
    }

    /// Takes the records in, unless the gateway's cursor is not where they begin. Says whether it did.
    pub async fn add_records(&self, gateway: &str, batch: &Batch) -> Result<bool> {
        let Some(mut work) = self.advance(gateway, Stream::Records, &batch.cursors).await? else {
            return Ok(false);
        };
        let repeated = note_reported(&mut work, batch.records.iter().filter_map(|it| it.1.as_ref())).await?;
        let is_repeat =
            |it: &Reported| repeated.iter().any(|(run, span)| *run == it.run && span.contains(&it.number));
        let new = batch.records.iter().filter(|(_, reported)| !reported.as_ref().is_some_and(is_repeat));
        let lines: Vec<_> = new.map(|(line, _)| line.as_str()).collect();
        if !lines.is_empty() {
            let insert = "INSERT INTO batches (gateway, lines) VALUES ($1, $2) RETURNING id";
            let id: i64 = work.one(insert, &[&gateway, &lines.join("\n")]).await?.get(0);
            // Last, since every gateway waits for this lock.
            let number = "WITH taken AS (UPDATE feed SET last = last + $2 RETURNING last)
                UPDATE batches SET first = last - $2 + 1 FROM taken WHERE id = $1";
            work.rows(number, &[&id, &(lines.len() as u64).cast_signed()]).await?;
        }
        work.finish().await.map(|()| true)
    }

    /// A transaction that has moved the cursor. `None` if that was not at the start of `cursors`.
    pub(crate) async fn advance(
        &self,
        gateway: &str,
        stream: Stream,
        cursors: &Range<u64>,
    ) -> Result<Option<Work>> {
        let mut work = self.transaction(Lane::Background).await?;
        let update = "UPDATE cursors SET position = $4 WHERE gateway = $1 AND stream = $2 AND position = $3 RETURNING 1";
        let (from, to) = (cursors.start.cast_signed(), cursors.end.cast_signed());
        match work.row(update, &[&gateway, &stream.name(), &from, &to]).await? {
            Some(_) => Ok(Some(work)),
            None => work.undo().await.map(|()| None),
        }
    }

    /// The numbers of the first record that is kept, and of the last.
    pub async fn records_kept(&self) -> Result<(u64, u64)> {
        let mut work = self.work(Lane::Reports).await?;
        let row = work
            .one("SELECT coalesce((SELECT min(first) FROM batches), last + 1), last FROM feed", &[])
            .await?;
        work.finish()
            .await
            .map(|()| (row.get::<_, i64>(0).cast_unsigned(), row.get::<_, i64>(1).cast_unsigned()))
    }

    /// The next records after the one with this number. 0 is the oldest that is kept.
    pub async fn records_after(&self, after: u64) -> Result<Page> {
        let select = "SELECT last, first, lines FROM feed LEFT JOIN LATERAL (
                SELECT first, lines FROM batches
                WHERE last > $1 AND first >= coalesce((SELECT max(first) FROM batches WHERE first <= $1 + 1), 0)
                ORDER BY first LIMIT 4
            ) AS next ON true";
        let (mut records, mut last) = (Vec::new(), 0);
        for row in self.work(Lane::Reports).await?.last(select, &[&after.cast_signed()]).await? {
            last = row.get::<_, i64>(0).cast_unsigned();
            let Some(first) = row.get::<_, Option<i64>>(1) else { continue };
            let numbered = (first.cast_unsigned()..).zip(row.get::<_, &str>(2).split('\n'));
            records
                .extend(numbered.filter(|it| it.0 > after).map(|(number, line)| (number, line.to_owned())));
        }
        let next = records.first().map_or(last.max(after) + 1, |(number, _)| *number);
        Ok(if after > 0 && next > after + 1 { Page::Forgotten } else { Page::Records(records) })
    }
}

/// Gives those of the events that had arrived before.
async fn note_reported(
    work: &mut Work,
    events: impl Iterator<Item = &Reported>,
) -> Result<Vec<(String, Range<i64>)>> {
    // In one order for all gateways, or two could wait for each other's locks.
    let mut spans = BTreeMap::<&str, Vec<Range<i64>>>::new();
    for Reported { run, number } in events {
        let (spans, end) = (spans.entry(run).or_default(), number.saturating_add(1));
        match spans.last_mut().filter(|span| span.end == *number) {
            Some(span) => span.end = end,
            None => spans.push(*number..end),
        }
    }
    if spans.is_empty() {
        return Ok(Vec::new());
    }
    let spelled = |spans: Vec<Range<i64>>| {
        format!(
            "{{{}}}",
            Vec::from_iter(spans.iter().map(|it| format!("[{},{})", it.start, it.end))).join(",")
        )
    };
    let (runs, numbers): (Vec<_>, Vec<_>) =
        spans.into_iter().map(|(run, spans)| (run, spelled(spans))).unzip();
    // A machine chooses its numbers. One that leaves gaps without end is forgotten, and may then repeat itself.
    let statement = "WITH noted AS (
            INSERT INTO runs (run, numbers) SELECT run, numbers::int8multirange
            FROM unnest($1::text[], $2::text[]) AS given (run, numbers)
            ON CONFLICT (run) DO UPDATE
            SET repeated = runs.numbers * excluded.numbers, numbers = CASE
                WHEN (SELECT count(*) FROM unnest(runs.numbers)) > 1000 THEN excluded.numbers
                ELSE runs.numbers + excluded.numbers END
            RETURNING run, repeated
        ) SELECT run, lower(span), upper(span) FROM noted, unnest(repeated) AS span";
    Ok(work
        .rows(statement, &[&runs, &numbers])
        .await?
        .iter()
        .map(|it| (it.get(0), it.get(1)..it.get(2)))
        .collect())
}

impl Stream {
    fn name(self) -> &'static str {
        match self {
            Self::Records => "records",
            Self::Usage => "usage",
        }
    }
}
