//! A cell's own certificate authority. Its key is made in memory, and leaves it only for a cell that
//! must outlive its gateway.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use aws_lc_rs::hmac;
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, SerialNumber,
};
use russh::keys::PrivateKey;
use russh::keys::ssh_key::private::Ed25519Keypair;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::server::{ServerSessionMemoryCache, StoresServerSessions};
use rustls::sign::{CertifiedKey, SigningKey, SingleCertAndKey};

use crate::{CertError, PROVIDER, Problem, names_of, new_key, to_pem};

const DAY: Duration = Duration::from_hours(24);
const AUTHORITY_LIFE: Duration = DAY.saturating_mul(3650);
const LEAF_LIFE: Duration = DAY.saturating_mul(30);
const LEAF_RENEWAL: Duration = DAY.saturating_mul(15);
const MAX_LEAVES: usize = 1024;
const MAX_SESSIONS: usize = 256;
/// RFC 5280's bound on a common name.
const MAX_COMMON_NAME: usize = 64;

/// Signs a certificate for each host whose TLS the proxy ends.
pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: CertificateDer<'static>,
    /// One key serves every leaf: only the proxy ever holds it.
    leaf_key: KeyPair,
    leaf_signer: Arc<dyn SigningKey>,
    sessions: Arc<dyn StoresServerSessions>,
    leaves: Mutex<HashMap<String, Leaf>>,
    ssh_host_key: OnceLock<Box<PrivateKey>>,
}

struct Leaf {
    config: Arc<ServerConfig>,
    renew_at: SystemTime,
}

impl Authority {
    /// Makes a new authority, named after its cell.
    pub fn new(cell: &str) -> Result<Self, CertError> {
        Self::with(cell, new_key()?, None)
    }

    /// The authority that [`Self::save`] gave, for the cell of the same name.
    pub fn restore(cell: &str, saved: &str) -> Result<Self, CertError> {
        let key =
            PrivatePkcs8KeyDer::from_pem_slice(saved.as_bytes()).map_err(|_| Problem::NotAnAuthority)?;
        let certificate =
            CertificateDer::from_pem_slice(saved.as_bytes()).map_err(|_| Problem::NotAnAuthority)?;
        Self::with(cell, KeyPair::try_from(&key)?, Some(certificate))
    }

    /// The certificate and the private key, as PEM. No cell may ever read it.
    pub fn save(&self) -> String {
        self.certificate_pem() + &self.issuer.key().serialize_pem()
    }

    fn with(
        cell: &str,
        key: KeyPair,
        certificate: Option<CertificateDer<'static>>,
    ) -> Result<Self, CertError> {
        let mut params = params(Vec::new(), cell, AUTHORITY_LIFE)?;
        params.distinguished_name.push(DnType::OrganizationalUnitName, "cell authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];

        let leaf_key = new_key()?;
        let leaf_der = PrivatePkcs8KeyDer::from(leaf_key.serialize_der());
        Ok(Self {
            certificate: certificate.map_or_else(|| params.self_signed(&key).map(Into::into), Ok)?,
            issuer: Issuer::new(params, key),
            leaf_signer: PROVIDER.key_provider.load_private_key(leaf_der.into())?,
            leaf_key,
            sessions: ServerSessionMemoryCache::new(MAX_SESSIONS),
            leaves: Mutex::default(),
            ssh_host_key: OnceLock::new(),
        })
    }

    pub(crate) fn certificate(&self) -> &CertificateDer<'static> {
        &self.certificate
    }

    /// The authority's own certificate, which is public.
    pub fn certificate_pem(&self) -> String {
        to_pem([&self.certificate].into_iter())
    }

    /// What the cell's SSH clients are shown for every host. It is derived, so it lasts as long as the authority.
    pub fn ssh_host_key(&self) -> &PrivateKey {
        self.ssh_host_key.get_or_init(|| {
            let own = hmac::Key::new(hmac::HMAC_SHA256, self.issuer.key().serialized_der());
            let (derived, mut seed) = (hmac::sign(&own, b"ssh host key"), [0; 32]);
            seed.copy_from_slice(derived.as_ref());
            Box::new(Ed25519Keypair::from_seed(&seed).into())
        })
    }

    /// Its public half, as `known_hosts` has it.
    pub fn ssh_public_key(&self) -> String {
        self.ssh_host_key().public_key().to_string().trim_end().to_owned()
    }

    /// A TLS server for one name or address, offering HTTP/2 and HTTP/1.
    pub fn server_for(&self, host: &str) -> Result<Arc<ServerConfig>, CertError> {
        let now = SystemTime::now();
        if let Some(leaf) = self.leaves.lock().get(host).filter(|leaf| now < leaf.renew_at) {
            return Ok(Arc::clone(&leaf.config));
        }
        let config = Arc::new(self.mint(host)?);
        let mut leaves = self.leaves.lock();
        // A leaf takes a fraction of a millisecond to make again, so the bound needs no finer eviction.
        if leaves.len() >= MAX_LEAVES {
            leaves.clear();
        }
        leaves.insert(host.to_owned(), Leaf { config: Arc::clone(&config), renew_at: now + LEAF_RENEWAL });
        Ok(config)
    }

    fn mint(&self, host: &str) -> Result<ServerConfig, CertError> {
        let mut params = params(names_of(host).map(str::to_owned).collect(), host, LEAF_LIFE)?;
        // Strict verifiers, such as Python's, ask for each of these.
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let leaf = params.signed_by(&self.leaf_key, &self.issuer)?;

        let certified = CertifiedKey::new(vec![leaf.into()], Arc::clone(&self.leaf_signer));
        let mut config = ServerConfig::builder_with_provider(Arc::clone(&PROVIDER))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(certified)));
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec(), b"http/1.0".to_vec()];
        config.session_storage = Arc::clone(&self.sessions);
        config.send_tls13_tickets = 1;
        Ok(config)
    }
}

fn params(hosts: Vec<String>, common_name: &str, life: Duration) -> Result<CertificateParams, CertError> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, "cellgate");
    if common_name.len() <= MAX_COMMON_NAME {
        params.distinguished_name.push(DnType::CommonName, common_name);
    }
    // rcgen derives the default serial from the key, which all leaves share, and NSS refuses a repeat.
    let mut serial = [0x40; 16];
    PROVIDER.secure_random.fill(serial.split_at_mut(1).1).map_err(rustls::Error::from)?;
    params.serial_number = Some(SerialNumber::from_slice(&serial));
    let now = SystemTime::now();
    params.not_before = (now - DAY).into();
    params.not_after = (now + life).into();
    Ok(params)
}
