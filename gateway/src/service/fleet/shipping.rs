//! Gives the database this gateway's records, and their totals. The logs are the queue, so traffic never waits. The
//! cursor is the database's, and moves with what it takes in, so nothing arrives twice or is passed over.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use cellgate_audit::{CursorError, Feed, FeedReader, MinuteUsage, log_name};
use cellgate_fleet::{Batch, Reported, Stream, Tally, Used};
use serde::Deserialize;
use tokio::task::block_in_place;

use super::{Fleet, Result};
use crate::error::failed_to;
use crate::process::tell_owner;
use crate::service::Service;

/// Of the records that are read for one transaction.
const MAX_BATCH_BYTES: usize = 1 << 20;
const MAX_TALLY_BYTES: usize = 1 << 30;
const RECORDS_PAUSE: Duration = Duration::from_millis(500);
/// Each row of totals puts the next ones off by this much, within the bounds.
const PAUSE_FOR_EACH: Duration = Duration::from_millis(10);
const USAGE_PAUSES: (Duration, Duration) = (Duration::from_secs(1), Duration::from_mins(1));
/// The owner is told after this many failures in a row, while the database is otherwise in reach.
const MAX_FAILURES: u32 = 5;

pub(super) struct Shipper {
    stream: Stream,
    /// Missing whenever it may differ from the database's.
    place: Option<Place>,
}

struct Place {
    cursor: u64,
    reader: FeedReader,
    usage: MinuteUsage,
}

#[derive(Deserialize)]
struct Numbered {
    cell: String,
    run: String,
    run_seq: u64,
}

impl Fleet {
    pub(super) async fn keep_shipping(self: Arc<Self>, service: Arc<Service>, stream: Stream) {
        let (Some(shipper), mut failures) = (self.shippers.get(stream as usize), 0) else { return };
        loop {
            let shipped = shipper.lock().await.ship(&self, &service.feed).await;
            failures = if shipped.is_err() && self.is_in_touch() { failures + 1 } else { 0 };
            if let (Err(error), MAX_FAILURES) = (&shipped, failures) {
                tell_owner(format_args!("records are waiting here, since {error}"));
            }
            tokio::time::sleep(shipped.unwrap_or(USAGE_PAUSES.0)).await;
        }
    }
}

impl Shipper {
    pub(super) fn new(stream: Stream) -> Self {
        Self { stream, place: None }
    }

    /// Makes one transaction, and gives the pause before the next. That is zero if more is waiting.
    pub(super) async fn ship(&mut self, fleet: &Fleet, feed: &Arc<Feed>) -> Result<Duration> {
        let mut place = match self.place.take() {
            Some(place) => place,
            None => Place::find(fleet, feed, self.stream).await?,
        };
        let (is_taken, pause) = match self.stream {
            Stream::Records => place.ship_records(fleet).await?,
            Stream::Usage => place.ship_usage(fleet).await?,
        };
        self.place = is_taken.then(|| Place { cursor: place.reader.cursor(), ..place });
        Ok(if is_taken { pause } else { Duration::ZERO })
    }
}

impl Place {
    async fn find(fleet: &Fleet, feed: &Arc<Feed>, stream: Stream) -> Result<Self> {
        let (cursor, mut usage) =
            (fleet.database().cursor(&fleet.name, stream).await?, MinuteUsage::default());
        if matches!(stream, Stream::Usage) {
            usage.open = fleet.database().starts(&fleet.name).await?;
        }
        let reader = block_in_place(|| {
            let next = match feed.reader(Some(cursor)) {
                Err(CursorError::Forgotten(_)) => Some(0),
                Err(CursorError::Unknown(_)) => None,
                found => return found,
            };
            tell_owner(
                "this gateway's logs no longer have the place that the database had got to, so it may lack some records",
            );
            feed.reader(next)
        });
        Ok(Self { cursor, reader: reader.map_err(unreadable)?, usage })
    }

    async fn ship_records(&mut self, fleet: &Fleet) -> Result<(bool, Duration)> {
        let mut records = Vec::new();
        let is_full = read(&mut self.reader, MAX_BATCH_BYTES, |line| {
            let reported = reported(&line);
            records.push((line, reported));
        })?;
        let Some(cursors) = self.cursors() else { return Ok((true, RECORDS_PAUSE)) };
        let is_taken = fleet.database().add_records(&fleet.name, &Batch { cursors, records }).await?;
        Ok((is_taken, if is_full { Duration::ZERO } else { RECORDS_PAUSE }))
    }

    async fn ship_usage(&mut self, fleet: &Fleet) -> Result<(bool, Duration)> {
        let is_full = read(&mut self.reader, MAX_TALLY_BYTES, |line| self.usage.add(&line))?;
        let Some(cursors) = self.cursors() else { return Ok((true, USAGE_PAUSES.0)) };
        let MinuteUsage { open, changed, rows } = &mut self.usage;
        let starts = std::mem::take(changed)
            .into_iter()
            .map(|cell| (cell.clone(), open.get(&cell).cloned()))
            .collect();
        let used = std::mem::take(rows).into_iter().map(|((minute, _, labels), amounts)| Used {
            minute,
            labels,
            amounts,
        });
        let tally = Tally { cursors, used: used.collect(), starts };
        let pause = PAUSE_FOR_EACH.saturating_mul(tally.used.len().try_into().unwrap_or(u32::MAX));
        let is_taken = fleet.database().add_usage(&fleet.name, &tally).await?;
        Ok((is_taken, if is_full { Duration::ZERO } else { pause.clamp(USAGE_PAUSES.0, USAGE_PAUSES.1) }))
    }

    /// `None` if nothing has been read.
    fn cursors(&self) -> Option<Range<u64>> {
        Some(self.cursor..self.reader.cursor()).filter(|it| it.start != it.end)
    }
}

/// Reads up to the present, or about `most` bytes. Says whether it stopped for that.
fn read(reader: &mut FeedReader, most: usize, mut take: impl FnMut(String)) -> Result<bool> {
    block_in_place(|| {
        let (mut bytes, present) = (0, reader.present().map_err(unreadable)?);
        while bytes < most && reader.cursor() < present {
            let records = reader.read().map_err(unreadable)?;
            if records.is_empty() {
                break;
            }
            bytes += records.iter().map(|(_, line)| line.len()).sum::<usize>();
            records.into_iter().for_each(|(_, line)| take(line));
        }
        Ok(bytes >= most)
    })
}

fn reported(line: &str) -> Option<Reported> {
    let Numbered { cell, run, run_seq } =
        line.contains("\"run_seq\":").then(|| serde_json::from_str(line).ok())??;
    let run = format!("{}/{run}", log_name(&cell));
    // A machine chooses the number, and one that the database could not take would hold every record up.
    let number = i64::try_from(run_seq).ok().filter(|number| *number < i64::MAX && !run.contains('\0'))?;
    Some(Reported { run, number })
}

fn unreadable(error: CursorError) -> crate::error::GatewayError {
    failed_to("read the logs")(std::io::Error::other(error))
}
