//! A certificate authority for each cell, and the files that make its programs trust it.

#![forbid(unsafe_code)]

mod authority;
mod java;
mod known_hosts;
mod nss;
mod peer;
mod roots;
mod trust;
mod verified;
mod verifier;

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

pub use authority::Authority;
pub use known_hosts::{HostKeyFlaw, HostKeys, KnownHost, KnownHosts};
pub use peer::PeerKey;
use pem::{EncodeConfig, LineEnding, Pem};
use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256};
pub use roots::Roots;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
pub use trust::Trust;
pub use verified::Verified;
pub use verifier::Flaw;

static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(rustls::crypto::aws_lc_rs::default_provider()));

/// A cell's name for the owner's loopback, and then the names that it has there, and through a forwarded port.
const LOOPBACK_NAMES: [&str; 4] = ["host.cellgate.internal", "localhost", "127.0.0.1", "::1"];

/// `host`, and any other names of the same machine.
fn names_of(host: &str) -> impl Iterator<Item = &str> {
    let [own, others @ ..] = LOOPBACK_NAMES;
    std::iter::once(host).chain(others.into_iter().filter(move |_| host == own).map(|name| -> &str { name }))
}

/// Every client takes P-256, and it signs several times as fast as rcgen's default, P-384.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)
}

fn to_pem<'a>(certificates: impl Iterator<Item = &'a CertificateDer<'a>>) -> String {
    let blocks: Vec<Pem> = certificates.map(|der| Pem::new("CERTIFICATE", der.as_ref())).collect();
    pem::encode_many_config(&blocks, EncodeConfig::new().set_line_ending(LineEnding::LF))
}

/// Why a certificate could not be read or made.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct CertError(Problem);

impl<P: Into<Problem>> From<P> for CertError {
    fn from(problem: P) -> Self {
        Self(problem.into())
    }
}

#[derive(Debug, thiserror::Error)]
enum Problem {
    #[error("cannot read the certificates in {}: {cause}. Correct `ca_files`, or SSL_CERT_FILE", path.display())]
    Unreadable { path: PathBuf, cause: std::io::Error },
    #[error(
        "{} holds no usable PEM certificate. If it is DER, convert it: openssl x509 -inform der -in FILE -out FILE.pem",
        path.display()
    )]
    NotPem { path: PathBuf },
    #[error("cannot read the host keys in {}: {why}", path.display())]
    KnownHosts { path: PathBuf, why: String },
    #[error("the saved authority is not a certificate and its key")]
    NotAnAuthority,
    #[error("cannot make a certificate: {0}")]
    Minting(#[from] rcgen::Error),
    #[error("cannot make a browser's trust store: {0}")]
    Nss(#[from] rusqlite::Error),
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
}
