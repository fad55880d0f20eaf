//! Ends a cell's TLS, with a certificate from the cell's own authority.

use std::io;

use cellgate_certs::Authority;
use cellgate_policy_lang::Reason;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::checkpoint::{Fault, PASS_THROUGH, causes};
use crate::net::Client;

/// Completes the handshake as `name`, and says whether HTTP/2 was agreed. The stream is boxed, since each future
/// that it passes through would keep room for it.
pub(super) async fn accept(
    authority: &Authority,
    name: String,
    client: Client,
) -> io::Result<(Box<TlsStream<Client>>, bool)> {
    let config = authority.server_for(&name).map_err(io::Error::other)?;
    let stream = TlsAcceptor::from(config).accept(client).await?;
    let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    Ok((Box::new(stream), is_http2))
}

/// Clients show distrust in many ways: an alert, an alert under the wrong keys, or just hanging up.
pub(super) fn failure(error: &io::Error) -> Fault {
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
