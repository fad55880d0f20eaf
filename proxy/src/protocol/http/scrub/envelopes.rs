//! Finds where the messages of a length-prefixed stream end.
//!
//! A message may end in the byte that a secret begins with. If that byte were held back, the client would
//! wait for it while the server waited for the client. No secret spans two messages, so none need be held.

use http::HeaderMap;
use http::header::CONTENT_TYPE;

const COMPRESSED: u8 = 1;

#[derive(Clone, Copy)]
enum Kind {
    /// gRPC, gRPC-Web and Connect: a byte of flags, then the length of what follows.
    Grpc,
    /// AWS event streams: the length of the whole message.
    Aws,
}

pub(super) struct Envelopes {
    kind: Kind,
    prefix: Vec<u8>,
    left: usize,
}

impl Envelopes {
    pub(super) fn of(headers: &HeaderMap) -> Option<Self> {
        let kind = match headers.get(CONTENT_TYPE)?.as_bytes().strip_prefix(b"application/")? {
            text if text.starts_with(b"grpc-web-text") => return None,
            text if text.starts_with(b"grpc") || text.starts_with(b"connect+") => Kind::Grpc,
            text if text.starts_with(b"vnd.amazon.eventstream") => Kind::Aws,
            _ => return None,
        };
        Some(Self { kind, prefix: Vec::new(), left: 0 })
    }

    /// Whether a message ends exactly where `chunk` does.
    pub(super) fn end_with(&mut self, mut chunk: &[u8]) -> Result<bool, &'static str> {
        loop {
            let skipped = self.left.min(chunk.len());
            self.left -= skipped;
            let Some((&byte, rest)) = chunk.split_at(skipped).1.split_first() else {
                return Ok(self.left == 0 && self.prefix.is_empty());
            };
            chunk = rest;
            self.prefix.push(byte);
            self.left = match (self.kind, self.prefix.as_slice()) {
                (Kind::Grpc, [flags]) if flags & COMPRESSED != 0 => {
                    return Err("a compressed message cannot be scanned");
                }
                (Kind::Grpc, &[_, a, b, c, d]) => u32::from_be_bytes([a, b, c, d]) as usize,
                (Kind::Aws, &[a, b, c, d]) => (u32::from_be_bytes([a, b, c, d]) as usize).saturating_sub(4),
                _ => continue,
            };
            self.prefix.clear();
        }
    }
}
