//! The one spelling of a request that signer and service both hash.

use http::HeaderMap;
use http::request::Parts;
use percent_encoding::{percent_decode_str, percent_encode};

use super::Scope;
use crate::slot::RESERVED;

/// These may change between here and the service, which would break a signature over them.
const NEVER_SIGNED: [&str; 8] = [
    "accept-encoding",
    "authorization",
    "connection",
    "expect",
    "keep-alive",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// Sorted.
pub(super) fn signed_headers(headers: &HeaderMap, also_signed: &[String]) -> Vec<String> {
    let is_required = |name: &str| matches!(name, "host" | "content-type") || name.starts_with("x-amz-");
    let is_wanted = |name: &str| also_signed.iter().any(|also| also == name) && !NEVER_SIGNED.contains(&name);
    let names = headers.keys().map(|name| name.as_str()).filter(|name| is_required(name) || is_wanted(name));
    let mut names: Vec<_> = names.map(str::to_owned).collect();
    names.sort_unstable();
    names
}

pub(super) fn request(head: &Parts, scope: &Scope, signed_headers: &[String], payload_hash: &str) -> Vec<u8> {
    let path = if scope.is_s3() { object_path(head.uri.path()) } else { normalised_path(head.uri.path()) };
    let query = query(head.uri.query().unwrap_or_default());
    let headers: Vec<u8> = signed_headers.iter().flat_map(|name| header_line(&head.headers, name)).collect();
    let names = signed_headers.join(";");
    let method = head.method.as_str();
    [
        method.as_bytes(),
        path.as_bytes(),
        query.as_bytes(),
        &headers,
        names.as_bytes(),
        payload_hash.as_bytes(),
    ]
    .join(&b'\n')
}

/// To S3 every segment is part of an object's key, even an empty one or `..`.
fn object_path(path: &str) -> String {
    path.split('/').map(encoded_once).collect::<Vec<_>>().join("/")
}

/// Other services resolve dot segments, then encode the path a second time.
fn normalised_path(path: &str) -> String {
    let mut segments = Vec::new();
    for segment in path.split('/') {
        match segment {
            "" | "." => {}
            ".." => drop(segments.pop()),
            _ => segments.push(percent_encode(segment.as_bytes(), RESERVED).to_string()),
        }
    }
    let end = if path.ends_with('/') && !segments.is_empty() { "/" } else { "" };
    format!("/{}{end}", segments.join("/"))
}

fn query(query: &str) -> String {
    let query = query.replace('+', "%20");
    let pairs = query.split('&').filter(|pair| !pair.is_empty());
    let mut pairs: Vec<_> = pairs
        .map(|pair| pair.split_once('=').unwrap_or((pair, "")))
        .map(|(name, value)| [encoded_once(name), encoded_once(value)])
        .collect();
    pairs.sort_unstable();
    pairs.iter().map(|pair| pair.join("=")).collect::<Vec<_>>().join("&")
}

fn header_line(headers: &HeaderMap, name: &str) -> Vec<u8> {
    let single_spaced = |value: &http::HeaderValue| {
        let words = value.as_bytes().split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        words.collect::<Vec<_>>().join(&b' ')
    };
    let values = headers.get_all(name).iter().map(single_spaced).collect::<Vec<_>>().join(&b',');
    [name.as_bytes(), b":", &values, b"\n"].concat()
}

fn encoded_once(text: &str) -> String {
    percent_encode(&percent_decode_str(text).collect::<Vec<_>>(), RESERVED).to_string()
}
