//! Sends one request, in the form that its connection needs, and again only if the origin cannot have acted on it.

use std::io;
use std::time::{Duration, Instant};

use cellgate_policy_lang::Origin;
use cellgate_vault_adapter::Outgoing;
use http::header::{CONTENT_LENGTH, HOST, PROXY_AUTHORIZATION, TRANSFER_ENCODING};
use http::request::Parts;
use http::uri::{Authority, Scheme};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode, Uri, Version};
use http_body::Body;
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1, http2};

use super::pool::{Lease, Sender};
use super::rewind::{Rewindable, Uploading};
use super::{Origins, Transport};
use crate::BoxError;
use crate::checkpoint::{Checkpoint, Clearance, Direction, Fault, causes, root_cause};
use crate::net::{refused_by_parent, tls_fault};
use crate::protocol::http::head::tokens;
use crate::protocol::http::paced::Paced;
use crate::protocol::http::upload::Upload;

const MAX_ATTEMPTS: usize = 4;
const KEEP_ALIVE: HeaderName = HeaderName::from_static("keep-alive");

type Outbound = Request<Paced<Rewindable>>;

pub(in crate::protocol::http) struct Sent {
    pub(in crate::protocol::http) response: Response<Incoming>,
    pub(in crate::protocol::http) lease: Lease,
    pub(in crate::protocol::http) upload: Option<Uploading>,
}

/// Why there is no response. What the client is told decides whether it tries again.
pub(in crate::protocol::http) enum Failed {
    /// The origin did not begin on it, but its body is too long to have been kept.
    Declined(Fault),
    /// A kept connection ended, and the request may have taken effect.
    Lost(Fault),
    Otherwise(Fault),
}

impl From<Fault> for Failed {
    fn from(fault: Fault) -> Self {
        Self::Otherwise(fault)
    }
}

/// One attempt that failed.
struct Miss {
    cause: BoxError,
    fate: Fate,
}

enum Fate {
    Unsent(Box<Outbound>),
    Declined,
    Refused,
    NeedsHttp1,
    /// The connection failed, as opposed to the one stream.
    Lost,
    Failed,
}

impl Origins {
    /// `request` has an origin-form target and a `Host` header.
    pub(in crate::protocol::http) async fn send(
        &self,
        checkpoint: &Checkpoint,
        clearance: &Clearance,
        transport: Transport,
        mut lease: Lease,
        request: Request<Outgoing<Upload>>,
    ) -> Result<Sent, Failed> {
        let origin = clearance.origin();
        let mut request = request.map(Rewindable::new);
        let is_forwarded = transport.forwarder(clearance).is_some();
        if is_forwarded {
            // The parent dials what the target names, so it gets the cleared origin and not the client's `Host`.
            *request.uri_mut() = absolute(request.uri(), Scheme::HTTP, origin.to_string().as_bytes())
                .map_err(|cause| Fault::unreachable(origin, cause))?;
            let authorization =
                clearance.snapshot().vault.parent_authorization().await.map_err(Fault::from)?;
            request.headers_mut().extend(authorization.map(|value| (PROXY_AUTHORIZATION, value)));
        }

        let (upload, is_safe) = (request.body().uploading(), request.method().is_safe());
        let mut attempts = 1;
        loop {
            let (head, body) = request.into_parts();
            let may_repeat = !lease.is_http1() || (is_safe && lease.is_reused);
            let bookmark = may_repeat.then(|| body.bookmark(checkpoint));
            let (body, asked) = (Paced::new(body, clearance, Direction::ToOrigin), Instant::now());
            let (sent, head) = match &mut lease.link.sender {
                Sender::Http1(sender) => {
                    let copy = may_repeat.then(|| head.clone());
                    (over_http1(sender, Request::from_parts(head, body)).await, copy)
                }
                Sender::Http2 { sender, .. } => {
                    let sent = tokio::select! {
                        biased;
                        sent = over_http2(sender, transport, &head, body) => sent,
                        () = lease.link.pulse.stays_silent(asked), if lease.is_reused => {
                            Err(Box::new(Miss { cause: io::Error::from(io::ErrorKind::TimedOut).into(), fate: Fate::Lost }))
                        }
                    };
                    (sent, Some(head))
                }
            };
            let Miss { cause, fate } = match sent {
                Ok(response)
                    if is_forwarded && response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED =>
                {
                    return Err(refused_by_parent(origin, response.status()).into());
                }
                // Some servers close an idle connection with this, which may cross the next request.
                Ok(response)
                    if response.status() == StatusCode::REQUEST_TIMEOUT && may_repeat && lease.is_http1() =>
                {
                    Miss { cause: "it timed an idle connection out".into(), fate: Fate::Lost }
                }
                Ok(response) => {
                    lease.link.pulse.answered();
                    lease.idle_limit = idle_limit(response.headers());
                    return Ok(Sent { response, lease, upload });
                }
                Err(miss) => *miss,
            };
            let fault = blame(origin, &*cause);
            let rewound = || Some(Request::from_parts(head?, bookmark?.rewind()?));
            let again = match fate {
                Fate::Unsent(request) => Ok(request.map(|paced| paced.body)),
                Fate::NeedsHttp1 if transport == Transport::Tls => {
                    lease.fall_back_to_http1();
                    rewound().ok_or(Failed::Declined as fn(_) -> _)
                }
                Fate::Refused => {
                    lease.assume_few_streams();
                    rewound().ok_or(Failed::Declined as _)
                }
                Fate::Declined => rewound().ok_or(Failed::Declined as _),
                Fate::Lost if lease.is_reused => is_safe.then(rewound).flatten().ok_or(Failed::Lost as _),
                Fate::Lost => Err(Failed::Otherwise as _),
                Fate::NeedsHttp1 | Fate::Failed => return Err(fault.into()),
            };
            lease.retire(asked);
            request = match again {
                Ok(request) if attempts < MAX_ATTEMPTS => request,
                Ok(_) => return Err(fault.into()),
                Err(failed) => return Err(failed(fault)),
            };
            attempts += 1;
            lease = Box::pin(self.lease(clearance, transport, None, Some(Instant::now()))).await?;
        }
    }
}

async fn over_http1(
    sender: &mut http1::SendRequest<Paced<Rewindable>>,
    mut request: Outbound,
) -> Result<Response<Incoming>, Box<Miss>> {
    *request.version_mut() = Version::HTTP_11;
    // Left to itself, hyper would drop a GET's body of unknown length.
    if !request.body().is_end_stream() && !request.headers().contains_key(CONTENT_LENGTH) {
        request.headers_mut().insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    sender.try_send_request(request).await.map_err(|mut error| {
        let (unsent, error) = (error.take_message(), error.into_error());
        let fate = unsent
            .map(Box::new)
            .map_or(if error.is_user() { Fate::Failed } else { Fate::Lost }, Fate::Unsent);
        Box::new(Miss { cause: error.into(), fate })
    })
}

async fn over_http2(
    sender: &mut http2::SendRequest<Paced<Rewindable>>,
    transport: Transport,
    head: &Parts,
    body: Paced<Rewindable>,
) -> Result<Response<Incoming>, Box<Miss>> {
    let mut request = Request::new(body);
    *request.method_mut() = head.method.clone();
    *request.version_mut() = Version::HTTP_2;
    *request.headers_mut() = head.headers.clone();
    let host = request.headers_mut().remove(HOST);
    let scheme = if transport.is_encrypted() { Scheme::HTTPS } else { Scheme::HTTP };
    *request.uri_mut() = absolute(&head.uri, scheme, host.as_ref().map_or(b"", HeaderValue::as_bytes))
        .map_err(|cause| Box::new(Miss { cause, fate: Fate::Failed }))?;
    sender.try_send_request(request).await.map_err(missed_over_http2)
}

/// RFC 9113, section 8.7: a refused stream, or one above a GOAWAY's last stream, was not processed.
fn missed_over_http2(mut error: TrySendError<Outbound>) -> Box<Miss> {
    let (was_unsent, error) = (error.take_message().is_some(), error.into_error());
    let fate = match causes(&error).find_map(|cause| cause.downcast_ref::<h2::Error>()) {
        _ if was_unsent => Fate::Declined,
        Some(h2) if h2.is_remote() => match (h2.is_go_away(), h2.reason()) {
            (_, Some(h2::Reason::HTTP_1_1_REQUIRED)) => Fate::NeedsHttp1,
            (true, Some(h2::Reason::NO_ERROR)) => Fate::Declined,
            (false, Some(h2::Reason::REFUSED_STREAM)) => Fate::Refused,
            (true, _) => Fate::Lost,
            (false, _) => Fate::Failed,
        },
        Some(h2) if h2.is_reset() => Fate::Failed,
        _ => Fate::Lost,
    };
    Box::new(Miss { cause: error.into(), fate })
}

fn blame(origin: &Origin, cause: &(dyn std::error::Error + 'static)) -> Fault {
    tls_fault(origin, cause).unwrap_or_else(|| Fault::unreachable(origin, root_cause(cause)))
}

/// From `Keep-Alive: timeout=5`, which the client would have heeded.
fn idle_limit(headers: &HeaderMap) -> Option<Duration> {
    let seconds = tokens(headers, &KEEP_ALIVE).find_map(|token| token.strip_prefix(b"timeout="))?;
    str::from_utf8(seconds).ok()?.parse().ok().map(Duration::from_secs)
}

fn absolute(target: &Uri, scheme: Scheme, authority: &[u8]) -> Result<Uri, BoxError> {
    let mut parts = target.clone().into_parts();
    parts.scheme = Some(scheme);
    parts.authority = Some(Authority::try_from(authority)?);
    Ok(Uri::from_parts(parts)?)
}
