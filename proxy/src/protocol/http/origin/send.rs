//! Sends one request, in the form that its connection needs, and again only if the origin cannot have acted on it.

use cellgate_vault_adapter::Outgoing;
use http::header::{CONTENT_LENGTH, HOST, PROXY_AUTHORIZATION, TRANSFER_ENCODING};
use http::uri::{Authority, Scheme};
use http::{HeaderValue, Request, Response, StatusCode, Uri, Version};
use http_body::Body;
use hyper::body::Incoming;

use super::pool::{Lease, Sender};
use super::rewind::{Bookmark, Rewindable};
use super::{Origins, Transport};
use crate::BoxError;
use crate::checkpoint::{Checkpoint, Clearance, Direction, Fault, causes, root_cause};
use crate::net::refused_by_parent;
use crate::protocol::http::paced::Paced;
use crate::protocol::http::upload::Upload;

const MAX_ATTEMPTS: usize = 4;

struct Failure {
    cause: BoxError,
    /// The request, if the origin is known not to have begun on it.
    untouched: Option<Request<Rewindable>>,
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
    ) -> Result<(Response<Incoming>, Lease), Fault> {
        let origin = clearance.origin();
        let mut request = request.map(Rewindable::new);
        let is_forwarded = transport.forwarder(clearance).is_some();
        if is_forwarded {
            // The parent dials what the target names, so it gets the cleared origin and not the client's `Host`.
            *request.uri_mut() = absolute(request.uri(), Scheme::HTTP, origin.to_string().as_bytes())
                .map_err(|cause| Fault::unreachable(origin, cause))?;
            let authorization = clearance.snapshot().vault.parent_authorization().await?;
            request.headers_mut().extend(authorization.map(|value| (PROXY_AUTHORIZATION, value)));
        }

        let paced = |body| Paced::new(body, clearance, Direction::ToOrigin);
        let mut attempts = 1;
        loop {
            let sent = match &mut lease.link.sender {
                Sender::Http1(sender) => over_http1(sender, request.map(paced)).await,
                Sender::Http2 { sender, .. } => {
                    let bookmark = request.body().bookmark(checkpoint);
                    over_http2(sender, transport, request.map(paced), bookmark).await
                }
            };
            request = match sent {
                Ok(response)
                    if is_forwarded && response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED =>
                {
                    return Err(refused_by_parent(origin, response.status()));
                }
                Ok(response) => return Ok((response, lease)),
                Err(failure) => match *failure {
                    Failure { untouched: Some(request), .. } if attempts < MAX_ATTEMPTS => request,
                    Failure { cause, .. } => return Err(Fault::unreachable(origin, root_cause(&*cause))),
                },
            };
            attempts += 1;
            lease.retire();
            lease = Box::pin(self.lease(clearance, transport, None)).await?;
        }
    }
}

async fn over_http1(
    sender: &mut hyper::client::conn::http1::SendRequest<Paced<Rewindable>>,
    mut request: Request<Paced<Rewindable>>,
) -> Result<Response<Incoming>, Box<Failure>> {
    *request.version_mut() = Version::HTTP_11;
    // Left to itself, hyper would drop a GET's body of unknown length.
    if !request.body().is_end_stream() && !request.headers().contains_key(CONTENT_LENGTH) {
        request.headers_mut().insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    sender.try_send_request(request).await.map_err(|mut error| {
        let untouched = error.take_message().map(|request| request.map(|paced| paced.body));
        Box::new(Failure { untouched, cause: error.into_error().into() })
    })
}

async fn over_http2(
    sender: &mut hyper::client::conn::http2::SendRequest<Paced<Rewindable>>,
    transport: Transport,
    request: Request<Paced<Rewindable>>,
    bookmark: Bookmark,
) -> Result<Response<Incoming>, Box<Failure>> {
    let (head, body) = request.into_parts();
    let mut request = Request::new(body);
    *request.method_mut() = head.method.clone();
    *request.version_mut() = Version::HTTP_2;
    *request.headers_mut() = head.headers.clone();
    let host = request.headers_mut().remove(HOST);
    let scheme = if transport.is_encrypted() { Scheme::HTTPS } else { Scheme::HTTP };
    *request.uri_mut() = absolute(&head.uri, scheme, host.as_ref().map_or(b"", HeaderValue::as_bytes))
        .map_err(|cause| Box::new(Failure { cause, untouched: None }))?;

    sender.try_send_request(request).await.map_err(|mut error| {
        let was_unsent = error.take_message().is_some();
        let error = error.into_error();
        let body = (was_unsent || was_declined(&error)).then(|| bookmark.rewind()).flatten();
        Box::new(Failure { cause: error.into(), untouched: body.map(|body| Request::from_parts(head, body)) })
    })
}

/// RFC 9113, section 8.7: a refused stream, or one above a GOAWAY's last stream, was not processed.
fn was_declined(error: &hyper::Error) -> bool {
    causes(error).filter_map(|cause| cause.downcast_ref::<h2::Error>()).any(|error| {
        let declining = if error.is_go_away() { h2::Reason::NO_ERROR } else { h2::Reason::REFUSED_STREAM };
        error.is_remote() && error.reason() == Some(declining)
    })
}

fn absolute(target: &Uri, scheme: Scheme, authority: &[u8]) -> Result<Uri, BoxError> {
    let mut parts = target.clone().into_parts();
    parts.scheme = Some(scheme);
    parts.authority = Some(Authority::try_from(authority)?);
    Ok(Uri::from_parts(parts)?)
}
