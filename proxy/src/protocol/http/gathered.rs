//! The body of an answer that refuses an upload midway, read ahead so that it leaves with its head.
//!
//! At such a head, curl ends its upload short of the length that it declared. HTTP/2 makes that an error, and the
//! reset discards whatever of the answer has not yet been sent.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body::Body;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use tokio::time::timeout;

use super::download::Download;
use crate::BoxError;

/// An explanation is shorter and quicker than this. Anything else streams on from here.
const MAX_GATHERED: usize = 16 << 10;
const PATIENCE: Duration = Duration::from_secs(1);

pub(super) async fn gather(mut body: Download) -> impl Body<Data = Bytes, Error = BoxError> + Unpin {
    let (mut frames, mut size) = (Vec::new(), 0);
    let read = async {
        // A download gives its end or its error again when it is next asked.
        while size < MAX_GATHERED
            && let Some(Ok(frame)) = body.frame().await
        {
            size += frame.data_ref().map_or(0, Bytes::len);
            frames.push(Ok(frame));
        }
    };
    timeout(PATIENCE, read).await.ok();
    body.await_head_again();
    StreamBody::new(stream::iter(frames).chain(BodyStream::new(body)))
}
