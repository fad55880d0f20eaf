//! A PEM key and its chain, as a TLS client presents them.

use std::sync::Arc;

use rustls::crypto::aws_lc_rs::sign::any_supported_type;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use secrecy::zeroize::Zeroizing;

/// Why a value is no client certificate. No message holds any of it.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
pub(crate) enum Unusable {
    #[error(
        "the value is not PEM; supply the key and the certificate in one text. From PKCS #12: \
         openssl pkcs12 -nodes -in FILE. From a kubeconfig, decode their base64 first"
    )]
    NotPem,
    #[error("a PEM block is damaged or cut short; copy it again, with its line breaks")]
    Damaged,
    #[error(
        "the key has a passphrase; decrypt it with `openssl pkey`, and keep it with `cellgate secret set`"
    )]
    Encrypted,
    #[error("the value has no private key; join the key and the certificate: cat client.key client.crt")]
    NoKey,
    #[error("the value has several private keys; keep only the certificate's")]
    SeveralKeys,
    #[error("the value has no certificate; join the key and the certificate: cat client.key client.crt")]
    NoCertificate,
    #[error("the key cannot sign for TLS; use RSA of 2048 bits or more, P-256, P-384, P-521 or Ed25519")]
    UnsupportedKey,
    #[error("no certificate in the value belongs to its key; supply the pair that was issued together")]
    Mismatch,
}

/// The blocks may come in any order, with any text between them.
pub(crate) fn read(text: &str) -> Result<Arc<CertifiedKey>, Unusable> {
    if !text.contains("-----BEGIN") {
        return Err(Unusable::NotPem);
    }
    if text.contains("BEGIN ENCRYPTED PRIVATE KEY") || text.contains("Proc-Type: 4,ENCRYPTED") {
        return Err(Unusable::Encrypted);
    }
    // `cat` joins two blocks in one line if the first file has no last newline, and keeps a byte-order mark.
    let apart = Zeroizing::new(text.replace("-----BEGIN", "\n-----BEGIN"));
    let lines = Zeroizing::new(apart.split(['\r', '\n']).map(trimmed).collect::<Vec<_>>().join("\n") + "\n");
    let pem = lines.as_bytes();

    let keys: Vec<_> =
        PrivateKeyDer::pem_slice_iter(pem).collect::<Result<_, _>>().map_err(|_| Unusable::Damaged)?;
    let mut chain: Vec<_> =
        CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>().map_err(|_| Unusable::Damaged)?;
    let key = match &*keys {
        [] => return Err(Unusable::NoKey),
        [_] if chain.is_empty() => return Err(Unusable::NoCertificate),
        [key] => any_supported_type(key).map_err(|_| Unusable::UnsupportedKey)?,
        _ => return Err(Unusable::SeveralKeys),
    };
    // Not by parsing: rustls reads no certificate of version 1, which `openssl x509 -req` long made.
    let public = key.public_key().ok_or(Unusable::UnsupportedKey)?;
    let own = chain.iter().position(|certificate| memchr::memmem::find(certificate, &public).is_some());
    let own = chain.remove(own.ok_or(Unusable::Mismatch)?);
    chain.insert(0, own);
    Ok(Arc::new(CertifiedKey::new(chain, key)))
}

fn trimmed(line: &str) -> &str {
    line.trim_matches(|character: char| character.is_whitespace() || character == '\u{feff}')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> (String, String) {
        let made = rcgen::generate_simple_self_signed(["client".to_owned()]).unwrap();
        (made.signing_key.serialize_pem(), made.cert.pem())
    }

    #[test]
    fn a_key_and_its_chain_are_read_however_they_were_joined() {
        let ((key, own), (_, issuer)) = (pair(), pair());
        let chain = |text: &str| read(text).unwrap().cert.clone();
        let expected = [&own, &issuer].map(|pem| CertificateDer::from_pem_slice(pem.as_bytes()).unwrap());
        for text in [
            format!("{key}{own}{issuer}"),
            format!("{issuer}{own}{key}"),
            format!("{}{}{issuer}", key.trim(), own.trim()),
            format!("{key}\u{feff}{own}\n\n{issuer}").replace('\n', " \r\n"),
            format!("Bag Attributes\n  name: a\n{own}subject=CN = b\n{issuer}{key}").replace('\n', "\n    "),
        ] {
            assert_eq!(chain(&text), expected, "{text}");
        }
    }

    #[test]
    fn each_mistake_is_named() {
        let ((key, own), (other_key, other)) = (pair(), pair());
        for (text, flaw) in [
            ("LS0tLS1CRUdJTiBD".to_owned(), Unusable::NotPem),
            (own.clone(), Unusable::NoKey),
            (key.clone(), Unusable::NoCertificate),
            (format!("{key}{other}"), Unusable::Mismatch),
            (format!("{key}{other_key}{own}"), Unusable::SeveralKeys),
            (format!("{key}{own}").replace("PRIVATE KEY", "ENCRYPTED PRIVATE KEY"), Unusable::Encrypted),
            (format!("{key}{own}").replace('\n', "\\n"), Unusable::Damaged),
            (format!("{key}{}", own.split_at(100).0), Unusable::Damaged),
        ] {
            assert_eq!(read(&text).err(), Some(flaw), "{text}");
        }
    }
}
