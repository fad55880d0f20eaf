//! Gives each message head one reading, and takes out what concerns only one hop.

use cellgate_policy_lang::{Origin, Reason};
use http::header::{
    ALT_SVC, CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, COOKIE, HOST, PROXY_AUTHORIZATION, TE,
    TRANSFER_ENCODING, UPGRADE,
};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri, Version, request, response};

use crate::checkpoint::{Fault, HostHeader, PASS_THROUGH};

const HOP_BY_HOP: [HeaderName; 8] = [
    CONNECTION,
    HeaderName::from_static("http2-settings"),
    HeaderName::from_static("keep-alive"),
    PROXY_AUTHORIZATION,
    HeaderName::from_static("proxy-connection"),
    TE,
    TRANSFER_ENCODING,
    UPGRADE,
];

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Upgrade {
    None,
    WebSocket,
}

/// Leaves an origin-form target and exactly one `Host`, which names `origin`, whatever version came in.
pub(super) fn normalize(head: &mut request::Parts, origin: &Origin) -> Result<(HostHeader, Upgrade), Fault> {
    if head.method == Method::CONNECT {
        let why = "CONNECT would open a tunnel that no rule sees into. Unset the program's proxy, and dial the host itself.";
        return Err(Fault::new(Reason::ProtocolNotAllowed, why));
    }
    let (named, host) = sole_host(head, origin)?;
    head.uri = origin_form(head)?;
    if head.headers.contains_key(TRANSFER_ENCODING) && !is_only_chunked(&head.headers) {
        return Err(ambiguous("Its Transfer-Encoding is something other than `chunked`"));
    }
    let upgrade = requested_upgrade(head)?;
    let accepts_trailers = tokens(&head.headers, &TE).any(|token| token.eq_ignore_ascii_case(b"trailers"));

    // Before any secret goes in, so that `Connection` cannot nominate its header.
    remove_hop_by_hop(&mut head.headers);
    head.headers.insert(HOST, host);
    if accepts_trailers {
        head.headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    if upgrade == Upgrade::WebSocket {
        head.headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        head.headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
    }
    if head.version == Version::HTTP_2 {
        join_cookies(&mut head.headers);
    }
    Ok((named, upgrade))
}

/// Whether only the close ends an HTTP/1 origin's body.
pub(super) fn is_unframed(headers: &HeaderMap, origin: &Origin) -> Result<bool, Fault> {
    let is_all =
        |name: &[u8]| tokens(headers, &TRANSFER_ENCODING).all(|coding| coding.eq_ignore_ascii_case(name));
    if is_all(b"identity") {
        Ok(!headers.contains_key(CONTENT_LENGTH))
    } else if is_all(b"chunked") {
        Ok(false)
    } else {
        Err(Fault::unreachable(
            origin,
            "its Transfer-Encoding is not `chunked`, and clients differ on how to read that",
        ))
    }
}

pub(super) fn prepare_response(head: &mut response::Parts, ends_by_close: bool) {
    remove_hop_by_hop(&mut head.headers);
    // It would only invite the client to try HTTP/3, which cannot leave a cell.
    head.headers.remove(ALT_SVC);
    one_length(head);
    // hyper frames every body of HTTP/1.1, and none of HTTP/1.0.
    head.version = if ends_by_close { Version::HTTP_10 } else { Version::HTTP_11 };
    if ends_by_close {
        head.headers.insert(CONNECTION, HeaderValue::from_static("close"));
    }
}

/// HTTP/2 clients refuse a length that is repeated, or that a 204 has. Lengths that differ never frame a body.
fn one_length(head: &mut response::Parts) {
    let mut lengths = tokens(&head.headers, &CONTENT_LENGTH);
    let Some(first) = lengths.next() else { return };
    let mut others = lengths.peekable();
    if head.status == StatusCode::NO_CONTENT || others.peek().is_some() {
        let is_sound = head.status != StatusCode::NO_CONTENT && others.all(|other| other == first);
        let length = HeaderValue::from_bytes(first).ok().filter(|_| is_sound);
        drop(others);
        head.headers.remove(CONTENT_LENGTH);
        head.headers.extend(length.map(|length| (CONTENT_LENGTH, length)));
    }
}

pub(super) fn is_event_stream(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
}

pub(super) fn is_grpc(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}

fn sole_host(head: &request::Parts, origin: &Origin) -> Result<(HostHeader, HeaderValue), Fault> {
    let mut hosts = head.headers.get_all(HOST).iter();
    let (header, None) = (hosts.next(), hosts.next()) else {
        return Err(ambiguous("It has more than one Host header"));
    };
    let in_target = head.uri.authority().map(|authority| authority.as_str().as_bytes());
    let named = HostHeader::check(in_target.into_iter().chain(header.map(HeaderValue::as_bytes)), origin)?;
    let made = match (header, in_target) {
        (Some(header), _) => Ok(header.clone()),
        (None, Some(authority)) => HeaderValue::from_bytes(authority),
        (None, None) if head.version == Version::HTTP_10 => HeaderValue::try_from(origin.to_string()),
        (None, None) => return Err(ambiguous("It has no Host header")),
    };
    Ok((named, made.map_err(|_| ambiguous("Its authority cannot be a Host header"))?))
}

fn origin_form(head: &request::Parts) -> Result<Uri, Fault> {
    let target = head.uri.path_and_query().map(PathAndQuery::as_str);
    match (head.uri.path_and_query(), target) {
        // `https://host#part` reads as this too, but its target alone would have an empty path.
        (_, Some("/")) => Ok(Uri::from_static("/")),
        (Some(target), Some("*")) if head.method == Method::OPTIONS => Ok(target.clone().into()),
        (Some(target), Some(text)) if text.starts_with('/') => Ok(target.clone().into()),
        _ => Err(ambiguous("Its target does not begin with `/`")),
    }
}

fn requested_upgrade(head: &request::Parts) -> Result<Upgrade, Fault> {
    let mut upgrade = Upgrade::None;
    for protocol in tokens(&head.headers, &UPGRADE).map(<[u8]>::to_ascii_lowercase) {
        if protocol == b"websocket" && head.method == Method::GET && head.version == Version::HTTP_11 {
            upgrade = Upgrade::WebSocket;
        } else if protocol != b"h2c" && !protocol.starts_with(b"tls/") {
            // Those two are offers that a server may ignore, and this one does.
            let why = format!("The request would switch to a protocol other than WebSocket. {PASS_THROUGH}");
            return Err(Fault::new(Reason::ProtocolNotAllowed, why));
        }
    }
    Ok(upgrade)
}

fn remove_hop_by_hop(headers: &mut HeaderMap) {
    if !headers.keys().any(|name| HOP_BY_HOP.contains(name)) {
        return;
    }
    // The parser went by the chunks, so a length beside them is false.
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    let nominated: Vec<HeaderName> = tokens(headers, &CONNECTION)
        .filter(|token| !token.eq_ignore_ascii_case(b"keep-alive"))
        .filter_map(|token| HeaderName::from_bytes(token).ok())
        .filter(|name| name != CONTENT_LENGTH)
        .collect();
    for name in nominated.iter().chain(&HOP_BY_HOP) {
        headers.remove(name);
    }
}

/// HTTP/2 may split `Cookie` into several fields, which an HTTP/1 origin would not put together.
fn join_cookies(headers: &mut HeaderMap) {
    let crumbs: Vec<&[u8]> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if crumbs.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&crumbs.join(b"; ".as_slice()))
    {
        headers.insert(COOKIE, joined);
    }
}

fn is_only_chunked(headers: &HeaderMap) -> bool {
    let mut codings = tokens(headers, &TRANSFER_ENCODING);
    codings.next().is_some_and(|coding| coding.eq_ignore_ascii_case(b"chunked")) && codings.next().is_none()
}

pub(super) fn size_of_fields(fields: &HeaderMap) -> usize {
    fields.iter().map(|(name, value)| name.as_str().len() + value.len()).sum()
}

/// The items of a comma-separated header, over all of its lines.
pub(super) fn tokens<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    let items =
        headers.get_all(name).into_iter().flat_map(|value| value.as_bytes().split(|&byte| byte == b','));
    items.map(<[u8]>::trim_ascii).filter(|item| !item.is_empty())
}

fn ambiguous(flaw: &str) -> Fault {
    Fault::new(
        Reason::AmbiguousRequest,
        format!("{flaw}, so the origin might read the request otherwise than cellgate does."),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_absolute_target_with_no_path_is_judged_and_sent_as_the_root() {
        let origin = Origin { host: "api.test".parse().unwrap(), port: 443 };
        for target in ["https://api.test", "https://api.test/", "https://api.test#part"] {
            let mut head = http::Request::get(target).body(()).unwrap().into_parts().0;
            assert!(normalize(&mut head, &origin).is_ok());
            assert_eq!((head.uri.path(), &*head.uri.to_string()), ("/", "/"), "{target}");
        }
    }
}
