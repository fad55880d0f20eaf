//! Java reads no PEM bundle and no variable, so each JDK's `cacerts` is replaced in the cell's view.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::{env, fs};

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY};
use rustls::pki_types::CertificateDer;

const MAGIC: u32 = 0xfeed_feed;
const FORMAT_VERSION: u32 = 2;
const TRUSTED_CERTIFICATE: u32 = 2;
/// The password of every JDK's `cacerts`. It guards nothing, but tools pass it.
const PASSWORD: &str = "changeit";
/// The format fixes this phrase as part of its checksum.
const CHECKSUM_SALT: &[u8] = b"Mighty Aphrodite";

/// The trust stores of the JDKs in the system's folders, on `PATH` and in `JAVA_HOME`.
pub(crate) fn keystore_paths() -> BTreeSet<PathBuf> {
    let installed = ["/usr/lib/jvm", "/usr/lib64/jvm", "/opt/java"]
        .into_iter()
        .filter_map(|folder| fs::read_dir(folder).ok())
        .flat_map(|entries| entries.flatten().map(|entry| entry.path()));
    let path = env::var_os("PATH").unwrap_or_default();
    let on_path = env::split_paths(&path)
        .map(|folder| folder.join("java"))
        .filter(|java| java.exists())
        .filter_map(|java| Some(java.canonicalize().ok()?.ancestors().nth(2)?.to_owned()));
    installed
        .chain(on_path)
        .chain(env::var_os("JAVA_HOME").map(PathBuf::from))
        .flat_map(|home| ["lib/security/cacerts", "jre/lib/security/cacerts"].map(|store| home.join(store)))
        .filter(|store| store.exists())
        .filter_map(|store| store.canonicalize().ok())
        .collect()
}

/// A keystore in the JKS format, which every Java version reads.
pub(crate) fn keystore(certificates: impl Iterator<Item = CertificateDer<'static>>) -> Vec<u8> {
    let mut entries = Vec::new();
    let mut count: u32 = 0;
    for certificate in certificates {
        let Ok(length) = u32::try_from(certificate.len()) else { continue };
        count += 1;
        entries.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        entries.extend(b"\x00\x0d");
        entries.extend(format!("root-{count:08x}").bytes());
        entries.extend(0_u64.to_be_bytes()); // when it was added
        entries.extend(b"\x00\x05X.509");
        entries.extend(length.to_be_bytes());
        entries.extend_from_slice(&certificate);
    }
    let mut store = [MAGIC, FORMAT_VERSION, count].map(u32::to_be_bytes).concat();
    store.append(&mut entries);

    let mut checksum = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    PASSWORD.encode_utf16().for_each(|unit| checksum.update(&unit.to_be_bytes()));
    checksum.update(CHECKSUM_SALT);
    checksum.update(&store);
    store.extend_from_slice(checksum.finish().as_ref());
    store
}
