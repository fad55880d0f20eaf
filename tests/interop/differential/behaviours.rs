//! What origins do.

use std::collections::BTreeMap;

use async_compression::tokio::write::{BrotliEncoder, GzipEncoder};
use bytes::Bytes;
use tokio::io::AsyncWriteExt;

#[derive(Clone)]
pub(super) struct Behaviour {
    pub(super) name: &'static str,
    pub(super) method: &'static str,
    pub(super) asks: BTreeMap<&'static str, &'static str>,
    pub(super) upload: usize,
    /// How many requests the client makes, on one connection if it can.
    pub(super) times: usize,
    pub(super) over_http1: bool,
    pub(super) over_http2: bool,
    pub(super) status: u16,
    pub(super) headers: Vec<(String, Vec<u8>)>,
    pub(super) body: Bytes,
    pub(super) framing: Framing,
    pub(super) quirk: Quirk,
    /// The body comes a moment after the head.
    pub(super) pauses: bool,
    pub(super) end: End,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Framing {
    Length,
    Chunks,
    /// Whatever the headers say, if anything.
    None,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Quirk {
    None,
    /// These bytes are the whole response.
    Raw(&'static [u8]),
    /// It answers before it has read the request's body.
    Early,
    /// The body lacks its end.
    CutShort,
    /// It closes unless the request is its connection's first.
    ClosesOnReuse,
    /// It resets every other stream, or with `HTTP_1_1_REQUIRED` all of them.
    Resets(h2::Reason),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum End {
    StaysOpen,
    /// TLS's close_notify, then a FIN.
    Goodbye,
    Bare,
    Reset,
}

impl Behaviour {
    fn new(name: &'static str) -> Self {
        Self {
            name,
            method: "GET",
            asks: BTreeMap::new(),
            upload: 0,
            times: 1,
            over_http1: true,
            over_http2: true,
            status: 200,
            headers: Vec::new(),
            body: noise(1000),
            framing: Framing::Length,
            quirk: Quirk::None,
            pauses: false,
            end: End::StaysOpen,
        }
    }

    fn http1(name: &'static str) -> Self {
        Self { over_http2: false, ..Self::new(name) }
    }

    fn raw(name: &'static str, response: &'static [u8]) -> Self {
        Self { quirk: Quirk::Raw(response), end: End::Goodbye, ..Self::http1(name) }
    }

    fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.headers.push((name.to_owned(), value.as_ref().to_vec()));
        self
    }

    fn asking(mut self, name: &'static str, value: &'static str) -> Self {
        self.asks.insert(name, value);
        self
    }

    /// As an object store sends it.
    fn stored(name: &'static str, coding: &str, body: Bytes) -> Self {
        Self { body, ..Self::new(name) }
            .header("content-encoding", coding)
            .header("etag", "\"9b2cf535\"")
            .header("x-amz-checksum-crc32", "AAAAAA==")
    }
}

/// Bytes that do not compress.
fn noise(length: usize) -> Bytes {
    let next = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    let block: Vec<u8> =
        std::iter::successors(Some(1), next).map(|state| state.to_be_bytes()[0]).take(1 << 16).collect();
    Bytes::from(block.repeat(length.div_ceil(block.len()))).split_to(length)
}

async fn gzip(content: &[u8]) -> Bytes {
    let mut encoder = GzipEncoder::with_quality(Vec::new(), async_compression::Level::Precise(0));
    encoder.write_all(content).await.and(encoder.shutdown().await).unwrap();
    encoder.into_inner().into()
}

async fn brotli(content: &[u8]) -> Bytes {
    let mut encoder = BrotliEncoder::new(Vec::new());
    encoder.write_all(content).await.and(encoder.shutdown().await).unwrap();
    encoder.into_inner().into()
}

pub(super) async fn all() -> Vec<Behaviour> {
    [heads(), framings(), encodings().await, uploads(), connections()].concat()
}

fn heads() -> Vec<Behaviour> {
    use Behaviour as B;
    let empty = |name, status| B { status, body: Bytes::new(), framing: Framing::None, ..B::new(name) };
    vec![
        B::new("plain"),
        B { status: 599, ..B::new("unusual-status") },
        (0..120).fold(B::new("many-headers"), |it, number| it.header(&format!("x-{number}"), "1")),
        B::new("long-header").header("x-long", "x".repeat(12_000)),
        B::new("latin1-header").header("x-seen", b"caf\xe9"),
        B::new("empty-header").header("x-seen", ""),
        B::new("repeated-header").header("x-seen", "1").header("x-seen", "2"),
        B { method: "HEAD", ..B::new("head") },
        empty("no-content", 204),
        empty("not-modified", 304).header("content-length", "1000").header("etag", "\"1\""),
        B { over_http2: false, ..empty("no-content-with-length", 204).header("content-length", "5") },
        B::raw("no-reason-phrase", b"HTTP/1.1 200\r\nContent-Length: 2\r\n\r\nok"),
        B::raw("http10", b"HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nok"),
        B::raw("bare-line-feeds", b"HTTP/1.1 200 OK\nContent-Length: 2\n\nok"),
        B::raw("folded-header", b"HTTP/1.1 200 OK\r\nX-Note: one\r\n two\r\nContent-Length: 2\r\n\r\nok"),
        B::raw("bad-header-line", b"HTTP/1.1 200 OK\r\nno colon\r\nContent-Length: 2\r\n\r\nok"),
        B::raw(
            "unasked-continue",
            b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok",
        ),
        B::raw(
            "early-hints",
            b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok",
        ),
        B::raw(
            "offers-upgrade",
            b"HTTP/1.1 200 OK\r\nUpgrade: h2,h2c\r\nConnection: Upgrade\r\nContent-Length: 2\r\n\r\nok",
        ),
    ]
}

fn framings() -> Vec<Behaviour> {
    use Behaviour as B;
    let large = || noise(3 << 20);
    let unframed = |name, end| B { body: large(), framing: Framing::None, end, ..B::http1(name) };
    let short =
        |name, framing, end| B { body: large(), framing, quirk: Quirk::CutShort, end, ..B::http1(name) };
    vec![
        B { body: large(), framing: Framing::Chunks, ..B::new("chunks") },
        B::http1("repeated-length").header("content-length", "1000"),
        B::raw("listed-length", b"HTTP/1.1 200 OK\r\nContent-Length: 2, 2\r\n\r\nok"),
        B::raw("two-lengths", b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nContent-Length: 3\r\n\r\nok!"),
        B::raw("padded-length", b"HTTP/1.1 200 OK\r\nContent-Length:   002  \r\n\r\nok"),
        B { framing: Framing::Chunks, ..B::http1("length-and-chunks") }.header("content-length", "5"),
        B::raw(
            "chunk-extensions-and-trailers",
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: Chunked\r\n\r\n02;a=b\r\nok\r\n0\r\nX-Sum: 1\r\n\r\n",
        ),
        B::raw(
            "transfer-gzip",
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n",
        ),
        unframed("ends-by-goodbye", End::Goodbye),
        unframed("ends-by-bare-close", End::Bare),
        B { end: End::Bare, ..B::http1("length-then-bare-close") },
        short("length-cut-short", Framing::Length, End::Bare),
        short("chunks-cut-short", Framing::Chunks, End::Goodbye),
        short("chunks-then-reset", Framing::Chunks, End::Reset),
        B { over_http2: true, ..short("stream-cut-short", Framing::Chunks, End::Bare) },
        B::raw("no-answer", b""),
    ]
}

async fn encodings() -> Vec<Behaviour> {
    use Behaviour as B;
    let (small, large) = (gzip(&noise(1000)).await, gzip(&noise(17 << 20)).await);
    let range = |name, from: usize, to: usize| {
        B { status: 206, ..B::stored(name, "gzip", large.slice(from..to)) }
            .header("content-range", format!("bytes {from}-{}/{}", to - 1, large.len()))
            .asking("range", "bytes=0-")
    };
    let identity = |it: B| it.asking("accept-encoding", "identity");
    vec![
        B::stored("charset-as-encoding", "utf-8", noise(1000)),
        B::stored("stored-gzip", "gzip", small.clone()),
        identity(B::stored("stored-gzip-unasked", "gzip", small.clone())),
        identity(B::stored("stored-gzip-large", "gzip", large.clone())),
        B {
            framing: Framing::Chunks,
            ..B::stored("stored-gzip-in-chunks", "gzip", gzip(&noise(2 << 20)).await)
        },
        B::stored("stored-twice", "gzip, br", brotli(&small).await),
        B::stored("stored-mislabelled", "gzip", "plain text".into()),
        B { method: "HEAD", ..B::stored("stored-head", "gzip", small.clone()) },
        range("stored-first-range", 0, 1 << 20),
        range("stored-later-range", 1 << 20, 2 << 20),
        B { body: small, framing: Framing::Chunks, ..B::new("gzip-on-the-fly") }
            .header("content-encoding", "gzip")
            .asking("accept-encoding", "gzip"),
    ]
}

fn uploads() -> Vec<Behaviour> {
    use Behaviour as B;
    let post = |name, upload| B { method: "POST", upload, ..B::new(name) };
    vec![
        post("upload", 4 << 20),
        B { status: 429, quirk: Quirk::Early, ..post("early-answer", 20 << 20) },
        B { status: 429, quirk: Quirk::Early, pauses: true, ..post("early-answer-late-body", 20 << 20) },
        B {
            status: 413,
            quirk: Quirk::Early,
            end: End::Goodbye,
            ..post("early-answer-then-close", 20 << 20)
        },
    ]
}

fn connections() -> Vec<Behaviour> {
    use Behaviour as B;
    let reused = |name, method| B { method, times: 2, quirk: Quirk::ClosesOnReuse, ..B::http1(name) };
    let resets = |name, reason| B {
        method: "POST",
        upload: 1000,
        over_http1: false,
        quirk: Quirk::Resets(reason),
        ..B::new(name)
    };
    vec![
        B { times: 3, ..B::new("reuse") },
        B { times: 3, end: End::Goodbye, ..B::http1("says-close") }.header("connection", "close"),
        reused("closes-on-reuse-get", "GET"),
        B { upload: 1000, ..reused("closes-on-reuse-post", "POST") },
        resets("refused-stream", h2::Reason::REFUSED_STREAM),
        resets("http11-required", h2::Reason::HTTP_1_1_REQUIRED),
    ]
}
