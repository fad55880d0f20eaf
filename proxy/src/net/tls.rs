//! TLS to an origin, and the true cause when it fails.

use std::io;

use cellgate_certs::{Flaw, Verified};
use cellgate_policy_lang::{Host, Origin, Reason};
use rustls::pki_types::ServerName;
use rustls::{AlertDescription as Alert, Error, InvalidMessage};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;

use super::Watched;
use crate::checkpoint::{Bound, Clearance, Fault, PASS_THROUGH, causes, root_cause};

const OLD_CIPHERS: &str = "it offers only old ciphers or TLS before 1.2. cellgate needs TLS 1.3, or TLS 1.2 with \
    ECDHE and AES-GCM or ChaCha20";

const WITHOUT_TLS: &str = "if the way to it is trusted, add plaintext = true to the rule";
const GIVE_ONE: &str = r#"which a secret with inject = "client-certificate" supplies"#;

/// Starts TLS, and fails unless the origin's certificate names the cleared host. It presents the client
/// certificate of the clearance, if that has one.
pub(crate) async fn verify(
    clearance: &Clearance,
    stream: TcpStream,
    alpn: &[&str],
) -> Result<(TlsStream<Watched>, Verified), Fault> {
    let origin = clearance.origin();
    let name = match &origin.host {
        Host::Address(address) => ServerName::from(address.ip()),
        Host::Name(name) => ServerName::try_from(name.as_str().to_owned())
            .map_err(|cause| Fault::unreachable(origin, cause))?,
    };
    let identity = Bound::client_certificate(clearance).await?;
    clearance.snapshot().roots.connect(Watched::new(stream), name, alpn, identity).await.map_err(|error| {
        if clearance.terms().login().is_some() {
            return login_fault(origin, &error);
        }
        tls_fault(origin, &error).unwrap_or_else(|| match error.kind() {
            io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => {
                no_agreement(origin, &format!("it hung up during the handshake. Perhaps {OLD_CIPHERS}"))
            }
            _ => Fault::unreachable(origin, format_args!("TLS failed: {}", root_cause(&error))),
        })
    })
}

/// `None` unless `error` is a failure of TLS that has a remedy.
pub(crate) fn tls_fault(origin: &Origin, error: &(dyn std::error::Error + 'static)) -> Option<Fault> {
    Some(match causes(error).find_map(|cause| cause.downcast_ref())? {
        Error::InvalidCertificate(error) => {
            let flaw = Flaw::from(error);
            let why = format!(
                "The certificate of {origin} could not be verified, so nothing was sent: {flaw}. \
                 Or the owner could leave the check to the program with `inspect = false`."
            );
            Fault::new(Reason::UpstreamUntrusted, why)
        }
        Error::PeerIncompatible(_)
        | Error::AlertReceived(Alert::ProtocolVersion | Alert::InsufficientSecurity) => {
            no_agreement(origin, OLD_CIPHERS)
        }
        Error::AlertReceived(Alert::HandshakeFailure) => no_agreement(
            origin,
            &format!("either it wants a client certificate, {GIVE_ONE}, or {OLD_CIPHERS}"),
        ),
        Error::AlertReceived(Alert::CertificateRequired) => {
            no_agreement(origin, &format!("it wants a client certificate, {GIVE_ONE}"))
        }
        Error::AlertReceived(
            alert @ (Alert::BadCertificate
            | Alert::CertificateExpired
            | Alert::CertificateRevoked
            | Alert::CertificateUnknown
            | Alert::UnknownCA
            | Alert::UnsupportedCertificate),
        ) => Fault::unreachable(
            origin,
            format_args!("it wants a client certificate that it trusts ({alert:?}), {GIVE_ONE}"),
        ),
        Error::InvalidMessage(InvalidMessage::InvalidContentType) => {
            Fault::unreachable(origin, "it does not speak TLS on that port. Try `http://`")
        }
        _ => return None,
    })
}

/// A login cannot be passed through, so its remedies are others.
fn login_fault(origin: &Origin, error: &io::Error) -> Fault {
    let Some(Error::InvalidCertificate(error)) = causes(error).find_map(|cause| cause.downcast_ref()) else {
        return no_tls_for_login(origin, &format!("failed at TLS ({})", root_cause(error)));
    };
    let why = format!(
        "The certificate of {origin} could not be verified, so no login was sent: {}. Or, {WITHOUT_TLS}.",
        Flaw::from(error)
    );
    Fault::new(Reason::UpstreamUntrusted, why)
}

pub(crate) fn no_tls_for_login(origin: &Origin, trouble: &str) -> Fault {
    let why = format!(
        "{origin} {trouble}, so no login was sent. The owner could turn TLS on there or, {WITHOUT_TLS}."
    );
    Fault::new(Reason::UpstreamUntrusted, why)
}

fn no_agreement(origin: &Origin, cause: &str) -> Fault {
    Fault::new(
        Reason::UpstreamUnreachable,
        format!("{origin} is allowed, but TLS failed: {cause}. {PASS_THROUGH}"),
    )
}
