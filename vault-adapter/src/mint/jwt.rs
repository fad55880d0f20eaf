//! JSON Web Tokens signed with RS256.

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use secrecy::zeroize::Zeroizing;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};

use crate::error::Problem;

pub(super) fn sign(pem: &SecretString, key_id: Option<&str>, claims: &Value) -> Result<String, Problem> {
    let key = rsa_key(pem).ok_or(Problem::NotRsaKey)?;
    let header = match key_id {
        Some(key_id) => json!({ "alg": "RS256", "typ": "JWT", "kid": key_id }),
        None => json!({ "alg": "RS256", "typ": "JWT" }),
    };
    let signed = [&header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    let mut signature = vec![0; key.public_modulus_len()];
    key.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), signed.as_bytes(), &mut signature)
        .map_err(|_| Problem::NotRsaKey)?;
    Ok(format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature)))
}

/// `None` if `token` is not a JWT.
pub(super) fn unverified_claims(token: &SecretString) -> Option<Value> {
    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(token.expose_secret().split('.').nth(1)?).ok()?).ok()
}

/// GitHub issues PKCS#1, and Google PKCS#8.
fn rsa_key(pem: &SecretString) -> Option<RsaKeyPair> {
    match &*Zeroizing::new(PrivateKeyDer::from_pem_slice(pem.expose_secret().as_bytes()).ok()?) {
        PrivateKeyDer::Pkcs1(key) => RsaKeyPair::from_der(key.secret_pkcs1_der()).ok(),
        PrivateKeyDer::Pkcs8(key) => RsaKeyPair::from_pkcs8(key.secret_pkcs8_der()).ok(),
        _ => None,
    }
}
