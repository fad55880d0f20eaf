//! Keeps other sites' pages from a port that a browser can reach. They have no token either, so this is a second wall.

use std::net::IpAddr;

use cellgate_gateway::ErrorKind;
use http::Request;
use http::header::{HOST, ORIGIN};
use http::uri::Authority;

use crate::error::{Failure, Result};

pub(super) fn admit<B>(request: &Request<B>, has_tls: bool) -> Result<()> {
    let header = |name: &str| request.headers().get(name).map(|value| value.to_str().unwrap_or("?"));
    let refuse = |why: &str| Err(Failure::of_kind(ErrorKind::Forbidden, why));
    let host = header(HOST.as_str());
    // Under TLS, the certificate keeps a rebound name out.
    if !has_tls && !host.is_none_or(is_local) {
        return refuse(
            "without TLS, this port answers to its address or to `localhost`, and to no name in the DNS",
        );
    }
    let is_foreign = match (header("sec-fetch-site"), header(ORIGIN.as_str())) {
        (Some(site), _) if site != "same-origin" && site != "none" => true,
        (Some(_), _) | (None, None) => false,
        (None, Some(origin)) => origin.split_once("://").map(|(_, authority)| authority) != host,
    };
    // A link from elsewhere may lead to the page, which holds nothing until it is given a token.
    if is_foreign && request.uri().path() != "/" {
        return refuse("another site's page cannot use this port");
    }
    Ok(())
}

/// Whether no stranger could have pointed this name here.
fn is_local(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.parse::<IpAddr>().is_ok() || !name.contains('.') || name.ends_with(".localhost")
    })
}
