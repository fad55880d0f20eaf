//! The keys by which a gateway and its paired machines know each other. They are bare public keys (RFC 7250),
//! so no name, date or authority plays any part.

use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use rcgen::{KeyPair, PublicKeyData};
use rustls::client::AlwaysResolvesClientRawPublicKeys;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::verify_tls13_signature_with_raw_key;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, CommonState, DigitallySignedStruct, DistinguishedName, Error,
    PeerIncompatible, ServerConfig, SignatureScheme,
};

use crate::{CertError, PROVIDER, new_key};

/// A key that only signs handshakes. It decrypts nothing.
pub struct PeerKey(KeyPair);

impl PeerKey {
    /// A new one.
    pub fn generate() -> Result<Self, CertError> {
        Ok(Self(new_key()?))
    }

    /// The key that [`Self::save`] gave.
    pub fn restore(saved: &str) -> Result<Self, CertError> {
        Ok(Self(KeyPair::from_pem(saved)?))
    }

    /// The private key, as PEM.
    pub fn save(&self) -> String {
        self.0.serialize_pem()
    }

    /// The SHA-256 of the public half, in hexadecimal.
    pub fn fingerprint(&self) -> String {
        fingerprint(&self.0.subject_public_key_info())
    }

    /// The fingerprint of the key that the other side of a connection proved it holds.
    pub fn fingerprint_of_peer(connection: &CommonState) -> Option<String> {
        Some(fingerprint(connection.peer_certificates()?.first()?))
    }

    /// Takes any client that holds a key. Which key it was is for the caller to judge.
    pub fn server(&self) -> Result<Arc<ServerConfig>, CertError> {
        let mut config = ServerConfig::builder_with_provider(Arc::clone(&PROVIDER))
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(Arc::new(AnyKey))
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(self.certified()?)));
        config.alpn_protocols = vec![b"h2".to_vec()];
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config))
    }

    /// Takes only the server whose key has this fingerprint.
    pub fn client(&self, pinned: &str) -> Result<Arc<ClientConfig>, CertError> {
        let mut config = ClientConfig::builder_with_provider(Arc::clone(&PROVIDER))
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Pinned(pinned.to_owned())))
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(self.certified()?)));
        config.alpn_protocols = vec![b"h2".to_vec()];
        Ok(Arc::new(config))
    }

    fn certified(&self) -> Result<Arc<CertifiedKey>, CertError> {
        let signer = PROVIDER
            .key_provider
            .load_private_key(PrivatePkcs8KeyDer::from(self.0.serialize_der()).into())?;
        Ok(Arc::new(CertifiedKey::new(vec![self.0.subject_public_key_info().into()], signer)))
    }
}

fn fingerprint(public_key: &[u8]) -> String {
    hex::encode(digest(&SHA256, public_key))
}

#[derive(Debug)]
struct Pinned(String);

#[derive(Debug)]
struct AnyKey;

/// The part that both verifiers share: the peer must prove that it holds the key that it showed.
macro_rules! proof_of_possession {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = &PROVIDER.signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(message, &key.as_ref().into(), signature, algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            PROVIDER.signature_verification_algorithms.supported_schemes()
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if fingerprint(key) != self.0 {
            return Err(CertificateError::ApplicationVerificationFailure.into());
        }
        Ok(ServerCertVerified::assertion())
    }

    proof_of_possession!();
}

impl ClientCertVerifier for AnyKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    proof_of_possession!();
}
