//! A flow whose requests are read: its TLS ends here, and it must speak HTTP.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use cellgate_certs::Authority;
use cellgate_policy_lang::{Host, Origin, Reason};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::client::Client;
use crate::fault::{Fault, causes};
use crate::flow::Subject;
use crate::http::{self, Transport};
use crate::journal::Attempt;
use crate::opening::Opening;
use crate::upstream::Spare;
use crate::{Proxy, refusal};

/// Nothing has been dialled, so a client that waits for the server to speak first would wait for ever.
const FIRST_BYTES: Duration = Duration::from_secs(60);

/// The remedy for whatever cannot work while cellgate reads it.
pub(crate) const PASS_THROUGH: &str = "To pass it through unopened, the owner could add `inspect = false` to its \
    rule, provided that no rule for it has `secret`, `methods`, `paths` or `upload_limit`.";

pub(crate) async fn serve(
    proxy: Arc<Proxy>,
    subject: Arc<Subject>,
    spare: Option<Spare>,
    mut client: Client,
) {
    let origin = &subject.origin;
    let fault = match Box::pin(timeout(FIRST_BYTES, client.opening())).await.unwrap_or(Opening::Other) {
        Opening::Nothing | Opening::Reset => return,
        opening @ (Opening::Http1 | Opening::Http2) => {
            let transport = Transport::plain(opening == Opening::Http2);
            return Box::pin(http::serve_plain(proxy, subject, transport, spare, client)).await;
        }
        Opening::Tls { server_name, offers_http: Some(true) | None } => {
            match server_name.as_ref().map_or(Ok(()), |name| check_server_name(name, origin)) {
                Ok(()) => {
                    return Box::pin(serve_tls(proxy, subject, server_name.is_some(), spare, client)).await;
                }
                Err(mismatch) => mismatch,
            }
        }
        Opening::Tls { offers_http: Some(false), .. } | Opening::Other => not_http(origin),
        Opening::Malformed(flaw) => flaw.into(),
    };
    let refusal = proxy.journal.refuse(&Attempt::connection(&subject), fault);
    Box::pin(refusal::explain(proxy, client, refusal)).await;
}

async fn serve_tls(
    proxy: Arc<Proxy>,
    subject: Arc<Subject>,
    has_server_name: bool,
    spare: Option<Spare>,
    client: Client,
) {
    let host = &subject.origin.host;
    match Box::pin(end_tls(&proxy.authority, &host.to_string(), client)).await {
        Ok((stream, is_http2)) => {
            // TLS has no way to name an address.
            let names_host = has_server_name || matches!(host, Host::Address(_));
            let transport = Transport { encrypted: true, is_http2, names_host, keeps_alive: true };
            http::serve(proxy, subject, transport, spare, stream).await;
        }
        Err(error) => drop(proxy.journal.refuse(&Attempt::connection(&subject), failed_handshake(&error))),
    }
}

/// Completes the handshake as `name`, and says whether HTTP/2 was agreed. The stream is boxed, since each future
/// that it passes through would keep room for it.
pub(crate) async fn end_tls(
    authority: &Authority,
    name: &str,
    client: Client,
) -> io::Result<(Box<TlsStream<Client>>, bool)> {
    let config = authority.server_for(name).map_err(io::Error::other)?;
    let stream = TlsAcceptor::from(config).accept(client).await?;
    let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    Ok((Box::new(stream), is_http2))
}

pub(crate) fn check_server_name(name: &str, origin: &Origin) -> Result<(), Fault> {
    if name.parse::<Host>().is_ok_and(|host| host == origin.host) {
        return Ok(());
    }
    Err(Fault::host_mismatch(origin, &format!("TLS server name, {name},")))
}

pub(crate) fn not_http(origin: &Origin) -> Fault {
    let why = format!(
        "cellgate reads the HTTP that is sent to {origin}, and this is another protocol. {PASS_THROUGH}"
    );
    Fault::new(Reason::ProtocolNotAllowed, why)
}

/// Clients show distrust in many ways: an alert, an alert under the wrong keys, or just hanging up.
fn failed_handshake(error: &io::Error) -> Fault {
    if let Some(rustls::Error::PeerIncompatible(why)) = causes(error).find_map(|cause| cause.downcast_ref()) {
        let why = format!(
            "The program offers no TLS 1.2 or 1.3 with ECDSA that cellgate can agree on ({why:?}). {PASS_THROUGH}"
        );
        return Fault::new(Reason::ProtocolNotAllowed, why);
    }
    let why = format!(
        "The program broke off TLS on seeing the cell's certificate, so it likely has its own list of roots or pins \
         a key. Point it at the bundle in $SSL_CERT_FILE. {PASS_THROUGH}"
    );
    Fault::new(Reason::CertificateRejected, why)
}
