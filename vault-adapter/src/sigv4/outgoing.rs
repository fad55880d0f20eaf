//! The body of a request on its way to the origin.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::Full;

use super::ChunkSigner;
use crate::BoxError;

/// The client's body as it is sent on: the same bytes, but for the signatures of an `aws-chunked` upload.
pub struct Outgoing<B>(Kind<B>);

enum Kind<B> {
    Unchanged(B),
    /// Read to its end, in order to be hashed.
    Held(Full<Bytes>),
    Resigned {
        body: B,
        signer: Box<ChunkSigner>,
        _reserved: Box<dyn Send>,
    },
}

impl<B> Outgoing<B> {
    /// For a request that gets no secret.
    pub fn unchanged(body: B) -> Self {
        Self(Kind::Unchanged(body))
    }

    /// `reserved` is kept until the last of `body` has been sent.
    pub(super) fn held(body: Vec<u8>, reserved: impl Send + 'static) -> Self {
        struct Held<R>(Vec<u8>, R);

        impl<R> AsRef<[u8]> for Held<R> {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        Self(Kind::Held(Full::new(Bytes::from_owner(Held(body, reserved)))))
    }

    pub(super) fn resigned(body: B, signer: ChunkSigner, reserved: impl Send + 'static) -> Self {
        Self(Kind::Resigned { body, signer: Box::new(signer), _reserved: Box::new(reserved) })
    }
}

impl<B> Body for Outgoing<B>
where
    B: Body<Data = Bytes> + Unpin,
    B::Error: Into<BoxError>,
{
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match &mut self.0 {
            Kind::Unchanged(body) => Pin::new(body).poll_frame(context).map_err(Into::into),
            Kind::Held(body) => Pin::new(body).poll_frame(context).map_err(Into::into),
            Kind::Resigned { body, signer, .. } => loop {
                let Some(frame) = ready!(Pin::new(&mut *body).poll_frame(context)) else {
                    return Poll::Ready(signer.finish().err().map(|error| Err(error.into())));
                };
                let signed = match frame.map_err(Into::into)?.into_data() {
                    Ok(data) => signer.push(&data)?,
                    Err(trailers) => return Poll::Ready(Some(Ok(trailers))),
                };
                if !signed.is_empty() {
                    return Poll::Ready(Some(Ok(Frame::data(signed))));
                }
            },
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Kind::Unchanged(body) => body.is_end_stream(),
            Kind::Held(body) => body.is_end_stream(),
            Kind::Resigned { .. } => false,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Kind::Unchanged(body) => body.size_hint(),
            Kind::Held(body) => body.size_hint(),
            Kind::Resigned { .. } => SizeHint::new(),
        }
    }
}

impl<B> fmt::Debug for Outgoing<B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Outgoing").finish_non_exhaustive()
    }
}
