//! The roots that the owner trusts: the system's, and those that they named.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use rustls::client::{Resumption, WantsClientCert};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ConfigBuilder, RootCertStore, WantsVerifier};

use crate::verifier::Verifier;
use crate::{CertError, KnownHosts, PROVIDER, Problem};

/// Where distributions keep their bundle of roots. The first that exists is the system's.
pub(crate) const SYSTEM_BUNDLES: [&str; 6] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/pki/tls/cacert.pem",
    "/etc/ssl/cert.pem",
];

/// What origins are verified against.
pub struct Roots {
    /// The system's bundle as text. Most runs start before they need it parsed.
    pub(crate) system: Arc<[u8]>,
    pub(crate) private: Vec<CertificateDer<'static>>,
    files: Vec<PathBuf>,
    known_hosts: KnownHosts,
    builder: ConfigBuilder<ClientConfig, WantsVerifier>,
    client: OnceLock<Arc<ClientConfig>>,
}

impl Roots {
    /// Where distributions keep their bundle of roots.
    pub fn usual_bundles() -> impl Iterator<Item = &'static Path> {
        SYSTEM_BUNDLES.iter().map(Path::new)
    }

    /// Reads the system's bundle, the owner's `SSL_CERT_FILE` and the given PEM files.
    pub fn load(ca_files: &[PathBuf]) -> Result<Self, CertError> {
        let bundle = SYSTEM_BUNDLES.iter().map(Path::new).find(|path| path.exists());
        let owners_bundle = std::env::var_os("SSL_CERT_FILE")
            .map(PathBuf::from)
            .filter(|path| path.is_file() && Some(path.as_path()) != bundle);
        let files: Vec<PathBuf> = ca_files.iter().cloned().chain(owners_bundle).collect();
        let mut private = Vec::new();
        for path in &files {
            private.extend(certificates_in(path)?);
        }
        let builder = ClientConfig::builder_with_provider(Arc::clone(&PROVIDER))
            .with_safe_default_protocol_versions()?;
        let system = shared(bundle.map(read).transpose()?.unwrap_or_default());
        Ok(Self {
            system,
            private,
            files,
            known_hosts: KnownHosts::default(),
            builder,
            client: OnceLock::new(),
        })
    }

    /// Trusts the certificates in one PEM file, and no others.
    pub fn only(file: &Path) -> Result<Self, CertError> {
        let (private, files) = (certificates_in(file)?, vec![file.to_owned()]);
        Ok(Self { system: Arc::default(), private, files, ..Self::load(&[])? })
    }

    /// With the SSH host keys in these files.
    pub fn with_known_hosts(self, files: &[PathBuf]) -> Result<Self, CertError> {
        Ok(Self { known_hosts: KnownHosts::load(files)?, ..self })
    }

    /// What SSH origins are verified against.
    pub fn known_hosts(&self) -> &KnownHosts {
        &self.known_hosts
    }

    /// The owner's files that were read. A cell that could change one could impersonate any origin.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// The certificates in those files, as DER.
    pub fn private(&self) -> impl Iterator<Item = &[u8]> {
        self.private.iter().map(AsRef::as_ref)
    }

    /// A TLS client that verifies against these roots, and offers no ALPN.
    pub fn client(&self) -> Arc<ClientConfig> {
        Arc::clone(self.client.get_or_init(|| Arc::new(self.verifier().with_no_client_auth())))
    }

    /// The same, presenting `identity`. It shares no session with any other, since a resumed one keeps its identity.
    pub(crate) fn client_as(&self, identity: Arc<CertifiedKey>) -> Arc<ClientConfig> {
        let mut config = ClientConfig::clone(&self.client());
        config.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
        config.resumption = Resumption::disabled();
        Arc::new(config)
    }

    fn verifier(&self) -> ConfigBuilder<ClientConfig, WantsClientCert> {
        let verifier = Verifier { roots: self.store(), listed: self.private.clone() };
        self.builder.clone().dangerous().with_custom_certificate_verifier(Arc::new(verifier))
    }

    /// Cells that trust exactly the same roots share them. Their TLS sessions stay apart.
    fn store(&self) -> Arc<RootCertStore> {
        type Sources = (Arc<[u8]>, Vec<CertificateDer<'static>>);
        static IN_USE: Mutex<Vec<(Sources, Weak<RootCertStore>)>> = Mutex::new(Vec::new());

        let (sources, mut in_use) = ((Arc::clone(&self.system), self.private.clone()), IN_USE.lock());
        in_use.retain(|(_, store)| store.strong_count() > 0);
        let is_same = |(system, private): &Sources| Arc::ptr_eq(system, &sources.0) && *private == sources.1;
        if let Some(store) =
            in_use.iter().find(|(theirs, _)| is_same(theirs)).and_then(|(_, it)| it.upgrade())
        {
            return store;
        }
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(self.all());
        let store = Arc::new(store);
        in_use.push((sources, Arc::downgrade(&store)));
        store
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = CertificateDer<'static>> {
        self.of_the_system().chain(self.private.iter().cloned())
    }

    pub(crate) fn of_the_system(&self) -> impl Iterator<Item = CertificateDer<'static>> {
        CertificateDer::pem_slice_iter(&self.system).flatten()
    }
}

/// The system's bundle is as large as all the rest of an idle cell, so cells share it until it changes.
fn shared(bundle: Vec<u8>) -> Arc<[u8]> {
    static LATEST: Mutex<Option<Arc<[u8]>>> = Mutex::new(None);
    let mut latest = LATEST.lock();
    latest.take_if(|latest| **latest != *bundle);
    Arc::clone(latest.get_or_insert_with(|| bundle.into()))
}

fn certificates_in(path: &Path) -> Result<Vec<CertificateDer<'static>>, CertError> {
    let text = read(path)?;
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
    let not_pem = || Problem::NotPem { path: path.to_owned() };
    let certificates: Vec<_> =
        CertificateDer::pem_slice_iter(text).collect::<Result<_, _>>().map_err(|_| not_pem())?;
    let (usable, _) = RootCertStore::empty().add_parsable_certificates(certificates.iter().cloned());
    if usable == 0 {
        return Err(not_pem().into());
    }
    Ok(certificates)
}

fn read(path: &Path) -> Result<Vec<u8>, CertError> {
    Ok(fs::read(path).map_err(|cause| Problem::Unreadable { path: path.to_owned(), cause })?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Authority;

    #[test]
    fn only_cells_with_the_same_roots_share_a_store() {
        let trusting = |authority: &Authority| {
            let roots = Roots::load(&[]).unwrap();
            Roots { private: vec![authority.certificate().clone()], ..roots }.store()
        };
        let [one, other] = ["one", "other"].map(|name| Authority::new(name).unwrap());
        let [first, second, third] = [&one, &other, &one].map(trusting);

        assert!(Arc::ptr_eq(&first, &third));
        assert_ne!(first.roots, second.roots);
    }
}
