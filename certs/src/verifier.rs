//! Verifies an origin's certificate, and says in plain words what is wrong with one.

use std::fmt;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use crate::{PROVIDER, names_of};

/// The usual checks, except that a certificate which the owner has listed needs no issuer.
#[derive(Debug)]
pub(crate) struct Verifier {
    pub(crate) roots: Arc<RootCertStore>,
    pub(crate) listed: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let (parsed, algorithms) =
            (ParsedCertificate::try_from(certificate)?, PROVIDER.signature_verification_algorithms.all);
        match verify_server_cert_signed_by_trust_anchor(&parsed, &self.roots, intermediates, now, algorithms)
        {
            // These two are found only after its dates have passed their check.
            Err(Error::InvalidCertificate(error))
                if matches!(Flaw::from(&error), Flaw::IsAuthority | Flaw::UnknownIssuer)
                    && self.listed.contains(certificate) => {}
            chained => chained?,
        }
        let is_named = |other: &str| {
            ServerName::try_from(other).is_ok_and(|it| verify_server_name(&parsed, &it).is_ok())
        };
        verify_server_name(&parsed, name)
            .or_else(|error| if names_of(&name.to_str()).any(is_named) { Ok(()) } else { Err(error) })?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &PROVIDER.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &PROVIDER.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}

/// What is wrong with a certificate. It is displayed with the remedy.
#[derive(Debug)]
pub enum Flaw<'a> {
    /// Nothing that is trusted has signed it.
    UnknownIssuer,
    /// It is marked as a CA's, as `openssl req -x509` marks them.
    IsAuthority,
    /// It has no subjectAltName.
    NoNames,
    /// It is for other hosts.
    OtherNames(&'a CertificateError),
    /// It has expired, or is not valid yet.
    OutOfDate(&'a CertificateError),
    /// Its key or its signature is of a kind that is no longer safe.
    Weak,
    /// Anything else.
    Other(&'a CertificateError),
}

impl<'a> From<&'a CertificateError> for Flaw<'a> {
    fn from(error: &'a CertificateError) -> Self {
        use CertificateError as E;
        match error {
            E::UnknownIssuer => Self::UnknownIssuer,
            E::NotValidForNameContext { presented, .. } if presented.is_empty() => Self::NoNames,
            E::NotValidForNameContext { .. } => Self::OtherNames(error),
            E::ExpiredContext { .. } | E::NotValidYetContext { .. } => Self::OutOfDate(error),
            E::UnsupportedSignatureAlgorithmContext { .. } => Self::Weak,
            E::Other(other) => match other.0.downcast_ref() {
                Some(webpki::Error::CaUsedAsEndEntity) => Self::IsAuthority,
                // Version 1 has no extensions.
                Some(webpki::Error::UnsupportedCertVersion) => Self::NoNames,
                _ => Self::Other(error),
            },
            _ => Self::Other(error),
        }
    }
}

impl fmt::Display for Flaw<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UnknownIssuer => f.write_str(
                "its issuer is unknown. The owner could add its CA, an intermediate that the server leaves out, or \
                 the certificate itself under `[upstream] ca_files`",
            ),
            Self::IsAuthority => f.write_str(
                "it is self-signed, or a CA's own. The owner could add that very certificate under \
                 `[upstream] ca_files`",
            ),
            Self::NoNames => f.write_str(
                "it names its host only in the Common Name (CN), which is not checked. Issue it again with the \
                 host as a subjectAltName",
            ),
            Self::OtherNames(error) => write!(f, "{error}. Dial a name that it has, or issue it again"),
            Self::OutOfDate(error) => write!(f, "{error}. Renew it, or correct this machine's clock"),
            Self::Weak => f.write_str("it is signed with SHA-1 or another old algorithm. Issue it again with SHA-256"),
            Self::Other(CertificateError::BadSignature) => f.write_str(
                "a signature is wrong, or was made with an RSA key of under 2048 bits. Issue it again",
            ),
            Self::Other(error) => write!(f, "{error}. Issue it again"),
        }
    }
}
