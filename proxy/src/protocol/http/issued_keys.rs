//! An answer in which AWS issues keys. It is read whole, so that the vault can take them out.

use bytes::Bytes;
use cellgate_policy_lang::Origin;
use cellgate_vault_adapter::KeyIssue;
use http::header::CONTENT_LENGTH;
use http::{Response, StatusCode};
use http_body::Body;
use http_body_util::{BodyExt, Full, Limited};

use super::scrub::unscannable;
use crate::BoxError;
use crate::checkpoint::Fault;

/// Such an answer has a few kilobytes.
const MAX_ANSWER: usize = 64 << 10;

/// `response` has been scrubbed, and so decoded.
pub(super) async fn withhold<B>(
    issue: &KeyIssue,
    origin: &Origin,
    response: Response<B>,
) -> Result<Response<Full<Bytes>>, Fault>
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
{
    let unreadable =
        || unscannable(origin, "a body that may hold keys and is cut short, encoded or over 64 KiB");
    let (mut head, body) = response.into_parts();
    let (mut body, mut whole) = (Limited::new(body, MAX_ANSWER), Vec::new());
    while let Some(frame) = body.frame().await {
        whole.extend(frame.ok().ok_or_else(unreadable)?.data_ref().into_iter().flatten());
    }
    // A range could leave out the keys' names, and the scrubber passes on a coding that nobody asked for.
    if head.status == StatusCode::PARTIAL_CONTENT || str::from_utf8(&whole).is_err() {
        return Err(unreadable());
    }
    if let Some(replaced) = issue.keep_keys(&whole)? {
        head.headers.insert(CONTENT_LENGTH, replaced.len().into());
        whole = replaced.into();
    }
    Ok(Response::from_parts(head, Full::from(whole)))
}
