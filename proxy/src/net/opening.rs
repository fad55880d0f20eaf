//! Tells from a client's first bytes what it speaks.
//!
//! Anything that a server might read as TLS or HTTP must be classified as such, or it would pass
//! with its SNI or `Host` unchecked. So the tests here are looser than either specification.

use std::time::Duration;

use bytes::BytesMut;
use cellgate_policy_lang::{Origin, Reason};
use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::checkpoint::Fault;

/// Above the largest ClientHello and request line that real clients send.
pub(super) const MAX_OPENING: usize = 64 * 1024;
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r";

#[derive(Debug, Eq, PartialEq)]
pub(crate) enum Opening {
    Tls {
        server_name: Option<String>,
        /// Whether HTTP is among the protocols that it offers by ALPN. `None` if it offers none.
        offers_http: Option<bool>,
    },
    Http1,
    /// HTTP/2 without TLS, as gRPC uses it.
    Http2,
    Other,
    /// It began like TLS or HTTP, and its host cannot be read.
    Malformed(Flaw),
    /// The client closed its side without a byte.
    Nothing,
    /// The client reset the connection. What is held was never classified.
    Reset,
}

impl Opening {
    /// Whether these first bytes are enough to show that no HTTP request begins with them.
    pub(crate) fn is_other_protocol(bytes: &[u8]) -> bool {
        Classifier::default().request_line(bytes) == Some(Self::Other)
    }

    /// Whether a web server at `origin` could take it for the start of HTTPS.
    pub(crate) fn is_https(&self, origin: &Origin) -> bool {
        matches!(self, Self::Tls { offers_http, .. } if *offers_http == Some(true) || origin.has_https_port())
    }
}

#[derive(Debug, Eq, PartialEq)]
pub(crate) enum Flaw {
    BadHello,
    TooLong,
}

impl From<Flaw> for Fault {
    fn from(flaw: Flaw) -> Self {
        match flaw {
            Flaw::BadHello => Self::new(
                Reason::ProtocolNotAllowed,
                "The program began TLS, but not with a ClientHello for TLS 1.2 or later whose server name can be checked.",
            ),
            Flaw::TooLong => Self::new(
                Reason::LimitExceeded,
                format!("The ClientHello or request line is longer than the limit of {MAX_OPENING} bytes."),
            ),
        }
    }
}

/// Silence means either a client that is still loading its roots or a protocol whose server speaks first.
pub(crate) fn wait_for_first_bytes(port: u16) -> Duration {
    match port {
        80 | 443 | 8443 => Duration::from_secs(10),
        // FTP, SSH, SMTP, POP3, IMAP, mail submission, MySQL
        21 | 22 | 25 | 110 | 143 | 587 | 3306 => Duration::ZERO,
        _ => Duration::from_secs(1),
    }
}

/// Reads into `held` until it can be classified, however long that takes. May be cancelled and called again.
pub(crate) async fn read(stream: &mut (impl AsyncRead + Unpin + ?Sized), held: &mut BytesMut) -> Opening {
    let mut classifier = Classifier::default();
    loop {
        if let Some(opening) = classifier.classify(held) {
            return opening;
        }
        if held.len() >= MAX_OPENING {
            return Opening::Malformed(Flaw::TooLong);
        }
        held.reserve(2048);
        match stream.read_buf(held).await {
            Ok(0) => return classifier.at_end(held),
            Ok(_) => {}
            Err(_) => return Opening::Reset,
        }
    }
}

/// Remembers how far it has read, so that bytes sent one at a time cost no more than bytes sent together.
#[derive(Default)]
struct Classifier {
    seen: usize,
    hello: Option<Box<Acceptor>>,
    line: Line,
}

#[derive(Clone, Copy, Default)]
enum Line {
    /// Servers skip blank lines before a request.
    #[default]
    Before,
    Method,
    Rest,
}

impl Classifier {
    /// `None` until more bytes have come.
    fn classify(&mut self, held: &[u8]) -> Option<Opening> {
        match *held {
            // A record of any type, or a ClientHello under a version that lenient servers take.
            [0x14..=0x17, 3, ..] | [0x16, 0..=0x0f, _, _, _, 1, ..] => self.client_hello(held),
            [0x14..=0x17] => None,
            [0x16, 0..=0x0f, ..] if held.len() < 6 => None,
            // A ClientHello in SSL 2's format has no extensions, and can still lead to TLS 1.2.
            [0x80..=0xc0, _, 1, 3, ..] => Some(Opening::Tls { server_name: None, offers_http: None }),
            [0x80..=0xc0] | [0x80..=0xc0, _] | [0x80..=0xc0, _, 1] => None,
            _ => self.request_line(held),
        }
    }

    fn client_hello(&mut self, held: &[u8]) -> Option<Opening> {
        let acceptor = self.hello.get_or_insert_default();
        let mut fresh = held.get(self.seen..)?;
        self.seen = held.len();
        while !fresh.is_empty() {
            let accepted = acceptor.read_tls(&mut fresh).ok().and_then(|_| acceptor.accept().ok());
            // The parser's own buffer fills a little before the limit here is reached.
            let flaw = if held.len() >= MAX_OPENING - 4096 { Flaw::TooLong } else { Flaw::BadHello };
            let Some(accepted) = accepted else { return Some(Opening::Malformed(flaw)) };
            if let Some(hello) = accepted.as_ref().map(|accepted| accepted.client_hello()) {
                let is_http = |protocol: &[u8]| protocol == b"h2" || protocol.starts_with(b"http/");
                let offers_http = hello.alpn().map(|mut protocols| protocols.any(is_http));
                return Some(Opening::Tls {
                    server_name: hello.server_name().map(str::to_owned),
                    offers_http,
                });
            }
        }
        None
    }

    fn request_line(&mut self, held: &[u8]) -> Option<Opening> {
        for &byte in held.get(self.seen..)? {
            self.seen += 1;
            self.line = match (self.line, byte) {
                (Line::Before, b'\r' | b'\n' | b' ' | b'\t') => Line::Before,
                (Line::Before | Line::Method, _) if is_in_token(byte) => Line::Method,
                (Line::Method, b' ' | b'\t') => Line::Rest,
                (Line::Rest, b'\n') => return Some(whole_line(held.get(..self.seen)?)),
                (Line::Rest, 1..) => Line::Rest,
                _ => return Some(Opening::Other),
            };
        }
        None
    }

    /// No more will come, so what is held can never grow into a request.
    fn at_end(&self, held: &[u8]) -> Opening {
        match held {
            [] => Opening::Nothing,
            _ if self.hello.is_some() => Opening::Malformed(Flaw::BadHello),
            _ => Opening::Other,
        }
    }
}

/// RFC 9110, section 5.6.2. A method can be any token.
fn is_in_token(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte)
}

fn whole_line(line: &[u8]) -> Opening {
    let is_version = |word: &[u8]| word.get(..5).is_some_and(|start| start.eq_ignore_ascii_case(b"HTTP/"));
    let words = || line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    // HTTP/0.9 has no version and no headers, but its target can name a host.
    let names_a_host = words().next() == Some(b"GET") && memchr::memmem::find(line, b"://").is_some();
    if line.starts_with(HTTP2_PREFACE) {
        Opening::Http2
    } else if words().any(is_version) || names_a_host {
        Opening::Http1
    } else {
        Opening::Other
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    fn client_hello(name: &'static str, alpn: &[&str]) -> Vec<u8> {
        let mut config =
            rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
                .with_safe_default_protocol_versions()
                .unwrap()
                .with_root_certificates(rustls::RootCertStore::empty())
                .with_no_client_auth();
        config.alpn_protocols = alpn.iter().map(|protocol| protocol.as_bytes().to_vec()).collect();
        let mut hello = Vec::new();
        let mut client = rustls::ClientConnection::new(Arc::new(config), name.try_into().unwrap()).unwrap();
        client.write_tls(&mut hello).unwrap();
        hello
    }

    fn tls(name: Option<&str>, offers_http: Option<bool>) -> Option<Opening> {
        Some(Opening::Tls { server_name: name.map(str::to_owned), offers_http })
    }

    #[test]
    fn an_opening_is_classified_alike_whole_and_a_byte_at_a_time() {
        let hello = client_hello("api.test", &["h2"]);
        let in_small_records: Vec<u8> = hello[5..]
            .chunks(7)
            .flat_map(|piece| [&[0x16, 3, 1, 0, u8::try_from(piece.len()).unwrap()], piece].concat())
            .collect();
        let after_an_alert = [&[0x15, 3, 1, 0, 2, 1, 90], hello.as_slice()].concat();

        for (bytes, expected) in [
            (hello.as_slice(), tls(Some("api.test"), Some(true))),
            (&in_small_records, tls(Some("api.test"), Some(true))),
            (&client_hello("db.test", &["postgresql"]), tls(Some("db.test"), Some(false))),
            (&client_hello("127.0.0.1", &[]), tls(None, None)),
            (b"\x80\x2e\x01\x03\x03", tls(None, None)),
            (&after_an_alert, Some(Opening::Malformed(Flaw::BadHello))),
            (&hello[..hello.len() - 1], None),
            (b"GET / HTTP/1.1\r\n", Some(Opening::Http1)),
            (b"\r\n\r\nget\t/\xff  http/1.1\n", Some(Opening::Http1)),
            (b"M-SEARCH * HTTP/1.1\r\n", Some(Opening::Http1)),
            (b"1.x! / HTTP/1.1\r\n", Some(Opening::Http1)),
            (b"GET http://other.test/\r\n", Some(Opening::Http1)),
            (b"GET key\r\n", Some(Opening::Other)),
            (b"*1\r\n", Some(Opening::Other)),
            (b"\x80\x01\0\x01", Some(Opening::Other)),
            (b"PRI * HTTP/2.0\r\n", Some(Opening::Http2)),
            (b"GET / HTTP/1.1", None),
            (b"SSH-2.0-OpenSSH_9.2 Debian\r\n", Some(Opening::Other)),
            (b"EHLO cell\r\n", Some(Opening::Other)),
            (b"PING\r\n", Some(Opening::Other)),
            (b"\0\0\0\x08\x04\xd2\x16\x2f", Some(Opening::Other)),
            (b"0032git-upload-pack /project.git\0", Some(Opening::Other)),
        ] {
            let mut classifier = Classifier::default();
            let trickled = (0..=bytes.len()).find_map(|length| classifier.classify(&bytes[..length]));

            assert_eq!(Classifier::default().classify(bytes), expected, "{}", bytes.escape_ascii());
            assert_eq!(trickled, expected, "{}", bytes.escape_ascii());
        }
    }
}
