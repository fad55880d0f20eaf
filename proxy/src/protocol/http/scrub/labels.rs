//! What a response's head says of its body's form.

use http::header::{CONTENT_ENCODING, CONTENT_RANGE};
use http::{HeaderMap, HeaderName, StatusCode};

use super::decode::Coding;
use crate::protocol::http::head::tokens;

const GRPC_ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");
const GZIP_MAGIC: &[u8] = b"\x1f\x8b\x08";
const MAX_CODINGS: usize = 2;

/// Codings that some client undoes, and cellgate cannot. Any other label, such as the `utf-8` that object stores
/// repeat from an upload, means nothing to a client.
const UNREADABLE: [&str; 13] = [
    "aes128gcm",
    "bzip2",
    "compress",
    "dcb",
    "dcz",
    "exi",
    "lz4",
    "lzma",
    "pack200-gzip",
    "sdch",
    "snappy",
    "snappy-framed",
    "xz",
];

/// The codings to undo, or else what cannot be.
pub(super) fn codings(headers: &HeaderMap) -> Result<Vec<Coding>, &'static str> {
    if tokens(headers, &GRPC_ENCODING).any(|coding| !coding.eq_ignore_ascii_case(b"identity")) {
        return Err("compressed gRPC messages");
    }
    let is_unreadable = |name: &[u8]| {
        let name = name.to_ascii_lowercase();
        UNREADABLE.iter().any(|known| name.strip_prefix(b"x-").unwrap_or(&name) == known.as_bytes())
    };
    if tokens(headers, &CONTENT_ENCODING).any(is_unreadable) {
        return Err("a compression other than gzip, deflate, br or zstd");
    }
    let codings: Vec<Coding> = tokens(headers, &CONTENT_ENCODING).filter_map(Coding::named).collect();
    if codings.len() > MAX_CODINGS {
        return Err("more than two layers of compression");
    }
    Ok(codings)
}

/// No client can decode a later range by itself, nor a file labelled gzip that begins as neither gzip nor zlib does.
pub(super) fn can_be_decoded(codings: &[Coding], extent: Option<Extent>, start: &[u8]) -> bool {
    match (extent, codings, start) {
        (Some(Extent::Later), ..) => start.starts_with(GZIP_MAGIC),
        (_, [Coding::Gzip], [first, ..]) => matches!(first, 0x1f | 0x78),
        _ => true,
    }
}

/// Which part of a file a range is.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Extent {
    Start,
    Later,
}

impl Extent {
    /// `None` if the response is no range.
    pub(super) fn of(status: StatusCode, headers: &HeaderMap) -> Option<Self> {
        let is_start =
            headers.get(CONTENT_RANGE).is_some_and(|range| range.as_bytes().starts_with(b"bytes 0-"));
        (status == StatusCode::PARTIAL_CONTENT).then_some(if is_start { Self::Start } else { Self::Later })
    }
}
