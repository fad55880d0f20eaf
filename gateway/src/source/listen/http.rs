//! Reads where a client of an HTTP proxy wants to go. The request itself is left for the pipeline to judge.

use std::io;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use cellgate_policy_lang::Origin;
use http::Uri;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::{Admission, VisitRefusal};

const MAX_HEAD: usize = 64 * 1024;
const MAX_HEADERS: usize = 100;

pub(super) struct ProxyRequest {
    pub(super) origin: Origin,
    /// What the pipeline must read first: the whole request, or what followed a CONNECT.
    pub(super) unread: Vec<u8>,
    pub(super) is_tunnel: bool,
}

enum Rejection {
    /// A status line, and a sentence.
    Request(&'static str, &'static str),
    Client(VisitRefusal),
}

const NOT_HTTP: Rejection =
    Rejection::Request("400 Bad Request", "This port takes HTTP proxy requests, CONNECT and SOCKS5.");
const TOO_LONG: Rejection = Rejection::Request(
    "431 Request Header Fields Too Large",
    "The limit on a request to this port is 64 KiB and 100 headers.",
);
const NO_TARGET: Rejection = Rejection::Request(
    "400 Bad Request",
    "Use this port as a proxy: send CONNECT HOST:PORT, or a request for an http:// URL.",
);
const ASK_FOR_TOKEN: &str =
    "407 Proxy Authentication Required\r\nproxy-authenticate: Basic realm=\"cellgate\"";

pub(super) async fn greet(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    first: u8,
    admission: &Admission,
) -> io::Result<ProxyRequest> {
    let mut read = vec![first];
    let refusal = loop {
        match parse(&read, admission) {
            Ok(Some(greeting)) => {
                if greeting.is_tunnel {
                    stream.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n").await?;
                }
                return Ok(greeting);
            }
            Ok(None) if read.len() >= MAX_HEAD => break TOO_LONG,
            Ok(None) => read.reserve(1024),
            Err(refusal) => break refusal,
        }
        if stream.read_buf(&mut read).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    };
    let (status, why) = match refusal {
        Rejection::Request(status, why) => (status, io::Error::other(why)),
        Rejection::Client(why @ VisitRefusal::NoToken) => (ASK_FOR_TOKEN, io::Error::other(why)),
        Rejection::Client(why) => ("403 Forbidden", io::Error::other(why)),
    };
    let body = format!("cellgate refused this, not the service. {why}\n");
    let head = format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len());
    // The refusal is to be recorded even if the client has left.
    stream.write_all((head + &body).as_bytes()).await.ok();
    Err(why)
}

/// `None` until the head is whole.
fn parse(read: &[u8], admission: &Admission) -> Result<Option<ProxyRequest>, Rejection> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let length = match request.parse(read) {
        Ok(httparse::Status::Complete(length)) => length,
        Ok(httparse::Status::Partial) => return Ok(None),
        Err(httparse::Error::TooManyHeaders) => return Err(TOO_LONG),
        Err(_) => return Err(NOT_HTTP),
    };
    let login = request.headers.iter().find(|header| header.name.eq_ignore_ascii_case("proxy-authorization"));
    admission.check(login.and_then(|header| password(header.value)).as_deref()).map_err(Rejection::Client)?;
    let is_tunnel = request.method == Some("CONNECT");
    let origin = request.path.and_then(|target| origin(target, is_tunnel)).ok_or(NO_TARGET)?;
    let unread = read.get(if is_tunnel { length } else { 0 }..).unwrap_or_default().to_vec();
    Ok(Some(ProxyRequest { origin, unread, is_tunnel }))
}

fn password(authorization: &[u8]) -> Option<Vec<u8>> {
    let (scheme, value) = str::from_utf8(authorization).ok()?.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") {
        return Some(value.into());
    }
    let login = BASE64_STANDARD.decode(value.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    login.splitn(2, |&byte| byte == b':').nth(1).map(Vec::from)
}

fn origin(target: &str, is_tunnel: bool) -> Option<Origin> {
    let uri: Uri = target.parse().ok()?;
    let port = match (is_tunnel, uri.scheme_str()) {
        (true, None) => uri.port_u16()?,
        (false, Some("http")) => uri.port_u16().unwrap_or(80),
        _ => return None,
    };
    Some(Origin { host: uri.host()?.parse().ok()?, port })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_connect_or_an_http_url_names_an_origin() {
        for (line, expected) in [
            ("CONNECT API.test:443", Some("api.test:443")),
            ("CONNECT [::1]:22", Some("[::1]:22")),
            ("GET http://api.test/a?b", Some("api.test:80")),
            ("GET http://api.test:8080", Some("api.test:8080")),
            ("CONNECT api.test", None),
            ("CONNECT http://api.test:80/", None),
            ("GET https://api.test/", None),
            ("GET /", None),
        ] {
            let greeting = parse(
                format!("{line} HTTP/1.1\r\n\r\n").as_bytes(),
                &Admission { token: None, stranger: None },
            )
            .ok()
            .flatten();
            assert_eq!(greeting.map(|it| it.origin.to_string()).as_deref(), expected, "{line}");
        }
    }
}
