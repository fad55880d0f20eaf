//! Takes logs to one collector. A bookmark passes a record once it is accepted or set aside, and no sooner.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cellgate_audit::{OtlpRecord, Position};
use cellgate_certs::Roots;
use cellgate_policy_lang::printable;
use cellgate_vault_adapter::OwnerDialler;
use http::StatusCode;
use tokio::sync::{Mutex, Semaphore};
use tokio::task::block_in_place;

use super::aside::{Aside, Objection};
use super::bookmarks::{Bookmark, Bookmarks, Cursor};
use super::environment::{Endpoint, Misconfigured};
use super::link::{Link, MAX_RETRY_AFTER, Undelivered, Verdict};
use crate::process::tell_owner;

pub(super) const SWEEP_INTERVAL: Duration = Duration::from_secs(30);
/// Bounds the connections, and the batches in memory, however many cells are behind.
const MAX_IN_FLIGHT: usize = 8;
/// Of a collector's own words, in characters.
const MAX_QUOTED: usize = 200;

pub(super) struct Collector {
    pub(super) link: Link,
    pub(super) bookmarks: Bookmarks,
    aside: Aside,
    in_flight: Semaphore,
    swept: Mutex<Option<Instant>>,
    /// What earlier processes set aside because their requests were refused.
    unsent: parking_lot::Mutex<Vec<PathBuf>>,
    /// The complaint that the owner last heard, which is not repeated while it lasts.
    complaint: parking_lot::Mutex<Option<String>>,
}

impl Collector {
    pub(super) fn new(
        endpoint: Endpoint,
        state: &Path,
        roots: &Arc<Roots>,
        dialler: &OwnerDialler,
    ) -> Result<Self, Misconfigured> {
        let aside = Aside::of(state, &endpoint.url);
        Ok(Self {
            bookmarks: Bookmarks::of(state, &endpoint.url),
            link: Link::new(endpoint, roots, dialler)?,
            unsent: aside.files(&[Objection::Request]).unwrap_or_default().into(),
            aside,
            in_flight: Semaphore::new(MAX_IN_FLIGHT),
            swept: Mutex::new(None),
            complaint: None.into(),
        })
    }

    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        self.link.is_same_as(&other.link) && self.bookmarks == other.bookmarks
    }

    /// For `log ship`: a sweep, and another try for all that was set aside. Gives the number of logs.
    pub(super) async fn ship_everything(&self) -> Result<usize, Undelivered> {
        let all = [Objection::Request, Objection::Records];
        *self.unsent.lock() = self.aside.files(&all)?;
        let logs = self.sweep().await?;
        if self.aside.files(&all)?.is_empty() {
            return Ok(logs);
        }
        Err(io::Error::other(format!("the records that it refuses are in {}", self.aside.folder().display()))
            .into())
    }

    /// Delivers what earlier runs left behind, unless that was done a moment ago. Gives the number of logs.
    pub(super) async fn sweep(&self) -> Result<usize, Undelivered> {
        let (mut swept, mut logs) = (self.swept.lock().await, 0);
        if swept.is_some_and(|time| time.elapsed() < SWEEP_INTERVAL) {
            return Ok(0);
        }
        *swept = Some(Instant::now());
        let mut failure = self.send_unsent().await.err();
        let mut abandoned = block_in_place(|| self.bookmarks.abandoned());
        while let Some(mut bookmark) = block_in_place(|| abandoned.next()) {
            match self.catch_up(&mut bookmark).await.and_then(|_| Ok(block_in_place(|| bookmark.remove())?)) {
                Ok(()) => logs += 1,
                Err(cause) if self.link.is_down() => return Err(cause),
                // One log that cannot be read does not hold up the others.
                Err(cause) => failure = Some(cause),
            }
        }
        failure.map_or(Ok(logs), Err)
    }

    /// Deals with everything after the bookmark. False if the collector refused the last request as such.
    pub(super) async fn catch_up(&self, bookmark: &mut Bookmark) -> Result<bool, Undelivered> {
        let mut is_welcome = true;
        loop {
            let _turn = self.in_flight.acquire().await;
            let records = read_batch(&bookmark.cursor).await?;
            let Some(first) = records.first().map(|record| record.seq) else { return Ok(is_welcome) };
            if let Some(seq) = bookmark.cursor.seq.filter(|seq| first > seq + 1) {
                tell_owner(format_args!(
                    "records {} to {} of {} were gone before they could be shipped",
                    seq + 1,
                    first - 1,
                    bookmark.cursor.log.display()
                ));
                bookmark.cursor.seq = Some(first - 1);
            }
            is_welcome = self.deliver(&records, bookmark, &mut Vec::new()).await?;
        }
    }

    /// Stops at the first that is refused as such, since the others would be too.
    async fn send_unsent(&self) -> Result<(), Undelivered> {
        loop {
            let Some(file) = self.unsent.lock().first().cloned() else { return Ok(()) };
            let (mut bookmark, mut kept) =
                (Bookmark::in_memory(Cursor::new(&file, Position::START)), Vec::new());
            let records = read_batch(&bookmark.cursor).await?;
            let is_welcome = self.deliver(&records, &mut bookmark, &mut kept).await?;
            if !records.is_empty() && !kept.contains(&file) {
                block_in_place(|| crate::files::remove(&file)).map_err(io::Error::other)?;
            }
            self.unsent.lock().retain(|other| is_welcome && *other != file);
        }
    }

    /// Halves what is refused for its content, until each bad record stands alone. No request is repeated.
    /// `kept` gains the files of what is set aside.
    async fn deliver(
        &self,
        records: &[OtlpRecord],
        bookmark: &mut Bookmark,
        kept: &mut Vec<PathBuf>,
    ) -> Result<bool, Undelivered> {
        let (mut pieces, mut is_welcome) = (vec![records], true);
        while let Some(piece) = pieces.pop() {
            let (Some(first), Some(last)) = (piece.first(), piece.last()) else { continue };
            let which = match (first.seq, last.seq, bookmark.cursor.log.display()) {
                (first, last, log) if first == last => format!("record {first} of {log}"),
                (first, last, log) => format!("records {first} to {last} of {log}"),
            };
            match self.link.post(piece).await? {
                Verdict::Accepted(remark) => self.note_acceptance(remark, &which),
                Verdict::Refused(status)
                    if Objection::of(status) == Objection::Records && piece.len() > 1 =>
                {
                    let (earlier, later) = piece.split_at(piece.len() / 2);
                    pieces.extend([later, earlier]);
                    continue;
                }
                Verdict::Refused(status) => {
                    is_welcome &= Objection::of(status) == Objection::Records;
                    kept.extend(self.set_aside(piece, status, &which, bookmark)?);
                }
            }
            (bookmark.cursor.next, bookmark.cursor.seq) = (last.end, Some(last.seq));
            block_in_place(|| bookmark.save())?;
        }
        Ok(is_welcome)
    }

    /// OTLP forbids sending again what a collector dropped of a request that it accepted.
    fn note_acceptance(&self, remark: Option<(i64, String)>, which: &str) {
        let Some((dropped, words)) = remark else { return *self.complaint.lock() = None };
        let (name, words) = (self.link.name(), words.chars().take(MAX_QUOTED).collect::<String>());
        let said = if words.is_empty() { words } else { format!(": {}", printable(&words)) };
        if dropped > 0 {
            tell_owner(format_args!("{name} dropped {dropped} of {which}{said}"));
        } else {
            self.complain(&said, &format!("{name} took {which} with a warning{said}"));
        }
    }

    /// `None` if there is no state directory to keep them in.
    fn set_aside(
        &self,
        records: &[OtlpRecord],
        status: StatusCode,
        which: &str,
        bookmark: &Bookmark,
    ) -> Result<Option<PathBuf>, Undelivered> {
        let (objection, folder) = (Objection::of(status), self.aside.folder().display());
        let refused = format!("{} answered {status} to {which}", self.link.name());
        let advice = match objection {
            Objection::Records => "`cellgate log ship` tries again",
            Objection::Request => {
                "Check the endpoint and OTEL_EXPORTER_OTLP_HEADERS, then run `cellgate log ship`"
            }
        };
        match block_in_place(|| self.aside.keep(records, objection)) {
            Ok(file) => {
                let message = format!(
                    "{refused}. What it refuses is set aside in {folder}, and the rest go on. {advice}"
                );
                self.complain(status.as_str(), &message);
                Ok(Some(file))
            }
            Err(_) if !bookmark.is_stored() && !bookmark.cursor.log.starts_with(self.aside.folder()) => {
                self.complain(status.as_str(), &format!("{refused}. What it refuses stays only in the log"));
                Ok(None)
            }
            Err(cause) => {
                let cause = format!("{refused}, and nothing can be set aside in {folder}: {cause}");
                self.complain("full", &format!("{cause}. The records wait in their log"));
                Err(Undelivered { cause, retry_after: Some(MAX_RETRY_AFTER) })
            }
        }
    }

    fn complain(&self, about: &str, message: &str) {
        let is_new = self.complaint.lock().replace(about.to_owned()).is_none_or(|last| last != about);
        if is_new {
            tell_owner(message);
        }
    }
}

async fn read_batch(cursor: &Cursor) -> io::Result<Vec<OtlpRecord>> {
    let (log, from) = (cursor.log.clone(), cursor.next);
    tokio::task::spawn_blocking(move || {
        OtlpRecord::read_batch(&log, from)
            .map_err(|cause| io::Error::other(format!("{}: {cause}", log.display())))
    })
    .await?
}
