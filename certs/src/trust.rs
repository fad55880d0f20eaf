//! The files and variables that make a cell's programs trust its authority, beside the owner's roots.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::roots::SYSTEM_BUNDLES;
use crate::{Authority, CertError, Roots, java, nss, to_pem};

/// Every root, for clients that replace their own list with it.
const BUNDLE: &str = "/run/cellgate/ca-bundle.pem";
/// Only what the system lacks, for clients that add it to their own list.
const ADDITIONS: &str = "/run/cellgate/ca.pem";
/// OpenSSL's default on Debian and its kin. Older releases have the folder but not the file.
const OPENSSL_DEFAULT: &str = "/usr/lib/ssl/cert.pem";

const VARIABLES: [(&str, &str); 16] = [
    ("SSL_CERT_FILE", BUNDLE), // OpenSSL, Go, Ruby, httpx, uv, rustls-native-certs
    ("AWS_CA_BUNDLE", BUNDLE),
    ("CARGO_HTTP_CAINFO", BUNDLE),
    ("CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE", BUNDLE),
    ("CONDA_SSL_VERIFY", BUNDLE),
    ("CURL_CA_BUNDLE", BUNDLE),
    ("GIT_SSL_CAINFO", BUNDLE),
    ("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", BUNDLE),
    ("HEX_CACERTS_PATH", BUNDLE),
    ("HTTPLIB2_CA_CERTS", BUNDLE),
    ("NIX_SSL_CERT_FILE", BUNDLE),
    ("PERL_LWP_SSL_CA_FILE", BUNDLE),
    ("PIP_CERT", BUNDLE),
    ("REQUESTS_CA_BUNDLE", BUNDLE),
    ("DENO_CERT", ADDITIONS),
    ("NODE_EXTRA_CA_CERTS", ADDITIONS), // Node and Bun
];

/// What to put in a cell. It holds certificates only, never a key.
#[non_exhaustive]
pub struct Trust {
    /// Files to show in the cell, most of them in place of the system's.
    pub files: Vec<(PathBuf, Vec<u8>)>,
    /// Files for the cell's home, by relative path.
    pub home_files: Vec<(PathBuf, Vec<u8>)>,
    /// Variables for the cell's environment.
    pub variables: Vec<(String, String)>,
}

impl Trust {
    /// Every root that a cell should trust, as one PEM file.
    pub fn bundle(authority: &Authority, roots: &Roots) -> String {
        // The system's are not decoded, which would be most of the work of attaching a cell.
        let added = to_pem(roots.private.iter().chain([authority.certificate()]));
        format!("{}\n{added}", String::from_utf8_lossy(&roots.system))
    }

    /// The variables that make clients read such a bundle.
    pub fn variable_names() -> impl Iterator<Item = &'static str> {
        VARIABLES.iter().map(|(name, _)| *name)
    }

    /// Extends each trust store on this machine with the owner's roots and the cell's authority.
    /// The store for browsers lies in the cell's home, which is otherwise left empty.
    pub fn new(authority: &Authority, roots: &Roots, for_browsers: bool) -> Result<Self, CertError> {
        Self::adding(&Self::additions(authority, roots), roots, for_browsers)
    }

    /// What a cell must trust beyond its system's roots, as PEM.
    pub fn additions(authority: &Authority, roots: &Roots) -> String {
        to_pem([authority.certificate()].into_iter().chain(&roots.private))
    }

    /// As [`Self::new`], for a cell whose authority is on another machine.
    pub fn adding(additions: &str, roots: &Roots, for_browsers: bool) -> Result<Self, CertError> {
        let additions = additions.as_bytes().to_vec();
        let added: Vec<CertificateDer<'static>> =
            CertificateDer::pem_slice_iter(&additions).flatten().collect();
        let bundle = [&*roots.system, b"\n".as_slice(), &additions].concat();

        let mut files: Vec<(PathBuf, Vec<u8>)> = vec![(ADDITIONS.into(), additions)];
        files.extend(bundle_paths().into_iter().map(|path| (path, bundle.clone())));

        let keystores = java::keystore_paths();
        if !keystores.is_empty() {
            let keystore = java::keystore(roots.of_the_system().chain(added.iter().cloned()));
            files.extend(keystores.into_iter().map(|path| (path, keystore.clone())));
        }

        let browsers = for_browsers.then(|| nss::database(added.iter())).transpose()?;
        let home_files = browsers.map(|database| (nss::DATABASE.into(), database)).into_iter().collect();
        let variables = VARIABLES.map(|(name, path)| (name.to_owned(), path.to_owned())).into();
        Ok(Self { files, home_files, variables })
    }
}

fn bundle_paths() -> BTreeSet<PathBuf> {
    let mut paths: BTreeSet<PathBuf> =
        SYSTEM_BUNDLES.iter().filter_map(|path| Path::new(path).canonicalize().ok()).collect();
    let openssl = Path::new(OPENSSL_DEFAULT);
    if openssl.parent().is_some_and(Path::is_dir) {
        paths.insert(openssl.canonicalize().unwrap_or_else(|_| openssl.to_owned()));
    }
    paths.insert(BUNDLE.into());
    paths
}
