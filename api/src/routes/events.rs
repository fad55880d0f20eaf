//! `/v1/events`

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use cellgate_audit::CursorError;
use cellgate_gateway::{ErrorKind, RecordStream};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, StatusCode};

use crate::access::Reader;
use crate::error::{Failure, Result};
use crate::input::Query;

const POLL: Duration = Duration::from_millis(100);
/// A comment is sent after this much silence, so that each side finds out if the other has gone.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

struct Stream {
    caller: Reader,
    records: RecordStream,
    follows: bool,
}

/// Streams the records of every log, as server-sent events: `id` is the cursor, and `data` the record.
///
/// A stream ends when the gateway stops or is upgraded. Asking again from the last `id` gives no gap or repeat.
#[utoipa::path(get, path = "/v1/events", tag = "events",
    params(
        ("after" = Option<u64>, Query, nullable = false, description = "A cursor, or 0 for the start. By default, the present."),
        ("follow" = Option<bool>, Query, nullable = false, description = "With `false`, the stream ends at the present."),
    ),
    responses((status = OK, description = "The events", content_type = "text/event-stream",
        headers(("Cellgate-Cursor" = u64, description = "The cursor that the stream starts after")))))]
pub(super) async fn stream_events(caller: Reader, headers: HeaderMap, mut query: Query) -> Result<Response> {
    // A browser that reconnects repeats its first URL, and says in this header where it had got to.
    let resumed = headers.get("last-event-id").map(|id| String::from_utf8_lossy(id.as_bytes()).into_owned());
    let after = resumed.or(query.one("after")?).map(|text| text.parse::<u64>()).transpose();
    let after = after.map_err(|_| Failure::invalid("a cursor is the `id` of an event, or 0"))?;
    let follows = query.one("follow")?.map_or(Ok(true), |text| text.parse());
    let follows = follows.map_err(|_| Failure::invalid("`follow` is true or false"))?;
    query.finish()?;

    let records = caller.fleet_wide().records(after).await.map_err(|error| match &error {
        CursorError::Forgotten(_) => Failure::new(StatusCode::GONE, "cursor_expired", error),
        CursorError::Unknown(_) => Failure::of_kind(ErrorKind::NotFound, error),
        CursorError::Unreadable(cause) if cause.kind() == io::ErrorKind::NotConnected => {
            Failure::of_kind(ErrorKind::Unavailable, error)
        }
        CursorError::Unreadable(_) => Failure::of_kind(ErrorKind::Failed, error),
    })?;
    let cursor = records.cursor().to_string();
    let events = futures_util::stream::unfold(Stream { caller, records, follows }, async |mut stream| {
        let service = Arc::clone(&stream.caller);
        let text = tokio::select! {
            biased;
            () = service.gate().closed() => stream.cut_short(),
            text = stream.next() => text,
        };
        Some((text?, stream))
    });
    Ok(([(CONTENT_TYPE, "text/event-stream")], [("cellgate-cursor", cursor)], Body::from_stream(events))
        .into_response())
}

impl Stream {
    /// It is called only when the client has taken what came before, so a slow one costs nothing but its own time.
    async fn next(&mut self) -> Option<io::Result<String>> {
        let began = Instant::now();
        while self.caller.is_still_valid() {
            // The client learns the cause of a failure when it asks again.
            let Ok(records) = self.records.read().await else { break };
            if !records.is_empty() {
                let events = records.iter().map(|(id, record)| format!("id: {id}\ndata: {record}\n\n"));
                return Some(Ok(events.collect()));
            }
            self.follows.then_some(())?;
            if began.elapsed() >= KEEP_ALIVE {
                return Some(Ok(":\n\n".to_owned()));
            }
            tokio::time::sleep(POLL).await;
        }
        self.cut_short()
    }

    /// One that does not follow must break off, or its client would take what it has for all that there is.
    fn cut_short(&self) -> Option<io::Result<String>> {
        (!self.follows).then(|| Err(io::ErrorKind::Interrupted.into()))
    }
}
