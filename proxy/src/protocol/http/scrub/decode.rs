//! Undoes a `Content-Encoding` as the body streams, a bounded piece at a time however far it inflates.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use async_compression::tokio::bufread::{
    BrotliDecoder, DeflateDecoder, GzipDecoder, ZlibDecoder, ZstdDecoder,
};
use async_compression::zstd::DParameter;
use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt, future};
use http::HeaderMap;
use http_body::{Body, Frame};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, BodyStream};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

use crate::BoxError;

const PIECE: usize = 32 * 1024;
/// RFC 9659 limits zstd's window in HTTP to 8 MiB.
const ZSTD_WINDOW_LOG: u32 = 23;

#[derive(Clone, Copy)]
pub(crate) enum Coding {
    Brotli,
    Deflate,
    Gzip,
    Zstd,
}

impl Coding {
    pub(crate) fn has_large_window(self) -> bool {
        matches!(self, Self::Brotli | Self::Zstd)
    }

    /// The most that its decoder holds, with one piece.
    pub(crate) fn memory(self) -> usize {
        let window = match self {
            Self::Brotli => 1 << 24,
            Self::Zstd => 1 << ZSTD_WINDOW_LOG,
            Self::Deflate | Self::Gzip => 64 * 1024,
        };
        window + PIECE
    }

    pub(crate) fn named(name: &[u8]) -> Option<Self> {
        let known = [
            ("br", Self::Brotli),
            ("deflate", Self::Deflate),
            ("gzip", Self::Gzip),
            ("x-gzip", Self::Gzip),
            ("zstd", Self::Zstd),
        ];
        known
            .into_iter()
            .find(|(known, _)| name.eq_ignore_ascii_case(known.as_bytes()))
            .map(|(_, coding)| coding)
    }
}

pub(crate) type Source = UnsyncBoxBody<Bytes, BoxError>;

/// `codings` are in the order that they were applied.
pub(crate) fn decode(codings: &[Coding], source: Source) -> Source {
    codings.iter().rfold(source, |source, &coding| Decoded::new(coding, source).boxed_unsync())
}

struct Decoded {
    pieces: stream::Fuse<BoxStream<'static, io::Result<Bytes>>>,
    trailers: Option<Arc<OnceLock<HeaderMap>>>,
}

impl Decoded {
    fn new(coding: Coding, body: Source) -> Self {
        let trailers = Arc::new(OnceLock::new());
        let slot = Arc::clone(&trailers);
        let chunks = BodyStream::new(body.map_err(io::Error::other)).try_filter_map(move |frame| {
            if let Some(trailers) = frame.trailers_ref() {
                slot.get_or_init(|| trailers.clone());
            }
            future::ok(frame.into_data().ok())
        });
        let decoder = stream::once(Decoder::start(coding, tokio_util::io::StreamReader::new(chunks.fuse())));
        let pieces = decoder.map_ok(|decoder| stream::try_unfold(decoder, Decoder::next_piece)).try_flatten();
        Self { pieces: pieces.boxed().fuse(), trailers: Some(trailers) }
    }
}

impl Body for Decoded {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = match ready!(self.pieces.poll_next_unpin(cx)).transpose()? {
            Some(piece) => Some(Frame::data(piece)),
            None => self.trailers.take().and_then(|trailers| trailers.get().cloned()).map(Frame::trailers),
        };
        Poll::Ready(frame.map(Ok))
    }
}

enum Decoder<R> {
    Brotli(Box<BrotliDecoder<R>>),
    Gzip(GzipDecoder<R>),
    RawDeflate(DeflateDecoder<R>),
    Zlib(ZlibDecoder<R>),
    Zstd(ZstdDecoder<R>),
    Empty,
}

impl<R: AsyncBufRead + Unpin> Decoder<R> {
    async fn start(coding: Coding, mut encoded: R) -> io::Result<Self> {
        let Some(&first) = encoded.fill_buf().await?.first() else { return Ok(Self::Empty) };
        Ok(match coding {
            Coding::Brotli => Self::Brotli(Box::new(BrotliDecoder::new(encoded))),
            // `deflate` means zlib's wrapper, but some servers leave it off, and clients accept both.
            Coding::Deflate if first & 0x0f == 8 => Self::Zlib(ZlibDecoder::new(encoded)),
            Coding::Deflate => Self::RawDeflate(DeflateDecoder::new(encoded)),
            Coding::Gzip => {
                let mut decoder = GzipDecoder::new(encoded);
                decoder.multiple_members(true);
                Self::Gzip(decoder)
            }
            Coding::Zstd => {
                let mut decoder =
                    ZstdDecoder::with_params(encoded, &[DParameter::window_log_max(ZSTD_WINDOW_LOG)]);
                decoder.multiple_members(true);
                Self::Zstd(decoder)
            }
        })
    }

    async fn next_piece(mut self) -> io::Result<Option<(Bytes, Self)>> {
        let mut piece = Vec::with_capacity(PIECE);
        let (length, encoded) = match &mut self {
            Self::Brotli(decoder) => (decoder.read_buf(&mut piece).await?, decoder.get_mut()),
            Self::Gzip(decoder) => (decoder.read_buf(&mut piece).await?, decoder.get_mut()),
            Self::RawDeflate(decoder) => (decoder.read_buf(&mut piece).await?, decoder.get_mut()),
            Self::Zlib(decoder) => (decoder.read_buf(&mut piece).await?, decoder.get_mut()),
            Self::Zstd(decoder) => (decoder.read_buf(&mut piece).await?, decoder.get_mut()),
            Self::Empty => return Ok(None),
        };
        if length > 0 {
            return Ok(Some((piece.into(), self)));
        }
        // Reading on to the body's own end brings its trailers, or the news that it broke off.
        match encoded.fill_buf().await? {
            [] => Ok(None),
            _ => Err(io::Error::other("there is more after the end of the compressed body")),
        }
    }
}
