//! Ends a cell's TLS, with a certificate from the cell's own authority.

mod stream;

use std::io;

use cellgate_certs::Authority;
use cellgate_policy_lang::{Caller, Reason};
use rustls::{AlertDescription as Alert, Error};

pub(super) use self::stream::TlsStream;
use crate::checkpoint::{Fault, PASS_THROUGH, causes};
use crate::net::Client;

/// These check a certificate only after the handshake, and hang up with no alert if they distrust it.
const SILENT_DOUBTERS: [&str; 3] = ["bun", "node", "nodejs"];

/// A handshake that failed.
pub(super) struct Failure {
    error: io::Error,
    /// The client had gone before it could read the certificate.
    left_first: bool,
}

/// Completes the handshake as `name`, and says whether HTTP/2 was agreed. The stream is boxed, since each future
/// that it passes through would keep room for it.
pub(super) async fn accept(
    authority: &Authority,
    name: String,
    client: Client,
) -> Result<(Box<TlsStream<Client>>, bool), Failure> {
    let unready = |error| Failure { error, left_first: false };
    let config = authority.server_for(&name).map_err(io::Error::other).map_err(unready)?;
    let mut stream = Box::new(TlsStream::new(config, client).map_err(io::Error::other).map_err(unready)?);
    if let Err(error) = stream.handshake().await {
        let left_first = error.kind() != io::ErrorKind::UnexpectedEof || stream.socket.has_reset();
        return Err(Failure { error, left_first });
    }
    let is_http2 = stream.alpn_protocol() == Some(b"h2");
    Ok((stream, is_http2))
}

impl Failure {
    /// `None` for a client that only went away. OpenSSL sends its alert under the wrong keys.
    pub(super) fn fault(&self, caller: &Caller) -> Option<Fault> {
        let remedy = format!(
            "it likely has its own list of roots or pins a key. Point it at the bundle in $SSL_CERT_FILE. {PASS_THROUGH}"
        );
        let rejected = || {
            let why = format!("The program broke off TLS on seeing the cell's certificate, so {remedy}");
            Fault::new(Reason::CertificateRejected, why)
        };
        let doubts_silently = matches!(caller, Caller::Known(program)
            if SILENT_DOUBTERS.iter().any(|name| program.path.ends_with(name)));
        Some(match causes(&self.error).find_map(|cause| cause.downcast_ref()) {
            Some(Error::PeerIncompatible(why)) => {
                let why = format!(
                    "The program offers no TLS 1.2 or 1.3 with ECDSA that cellgate can agree on ({why:?}). {PASS_THROUGH}"
                );
                Fault::new(Reason::ProtocolNotAllowed, why)
            }
            Some(Error::AlertReceived(Alert::CloseNotify | Alert::UserCanceled)) => return None,
            Some(Error::AlertReceived(_) | Error::DecryptError) => rejected(),
            Some(error) => {
                let why = format!("The program's TLS handshake is not valid: {error}. {PASS_THROUGH}");
                Fault::new(Reason::ProtocolNotAllowed, why)
            }
            None if self.left_first => return None,
            None if doubts_silently => rejected(),
            None => {
                let why = format!(
                    "The program gave up its TLS handshake without saying why. If it reported a certificate error, {remedy}"
                );
                Fault::new(Reason::HandshakeAbandoned, why)
            }
        })
    }
}
