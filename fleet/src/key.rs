//! The fleet key. What is sealed under it can be neither read nor forged by whoever has the database.

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use aws_lc_rs::hkdf::{HKDF_SHA256, Salt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{DatabaseError, Result};

const MIN_LENGTH: usize = 32;
/// The first byte of what is sealed. A nonce follows, and then JSON under AES-256-GCM.
const FORMAT: u8 = 1;

/// The text that a fleet's gateways share.
pub struct FleetKey(String);

/// What is derived from it for one database.
pub(crate) struct Keys {
    rows: RandomizedNonceKey,
    pub(crate) secrets: [u8; 32],
}

impl FleetKey {
    /// White space around it, and a byte order mark, do not count.
    pub fn new(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').trim();
        if text.chars().count() < MIN_LENGTH { Err(DatabaseError::NoKey) } else { Ok(Self(text.to_owned())) }
    }

    pub(crate) fn derive(&self, salt: &[u8]) -> Result<Keys> {
        let root = Salt::new(HKDF_SHA256, salt).extract(self.0.as_bytes());
        let expand = |purpose: &str| {
            let mut key = [0; 32];
            root.expand(&[purpose.as_bytes()], HKDF_SHA256).and_then(|it| it.fill(&mut key)).map(|()| key)
        };
        let rows = expand("rows").and_then(|key| RandomizedNonceKey::new(&AES_256_GCM, &key));
        Ok(Keys { rows: rows.map_err(failed)?, secrets: expand("secrets").map_err(failed)? })
    }
}

impl Keys {
    /// It opens only as `what`, so that no row can stand in for another.
    pub(crate) fn seal(&self, what: &str, value: &impl Serialize) -> Result<Vec<u8>> {
        let mut text = serde_json::to_vec(value)?;
        let nonce = self.rows.seal_in_place_append_tag(Aad::from(what), &mut text).map_err(failed)?;
        Ok([&[FORMAT], nonce.as_ref().as_slice(), &text].concat())
    }

    pub(crate) fn open<T: DeserializeOwned>(&self, what: &str, mut sealed: Vec<u8>) -> Result<T> {
        let mut open = || {
            let rest = sealed.split_first_mut().filter(|(format, _)| **format == FORMAT)?.1;
            let (nonce, text) = rest.split_first_chunk_mut::<NONCE_LEN>()?;
            let text = self.rows.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(what), text);
            serde_json::from_slice(text.ok()?).ok()
        };
        open().ok_or_else(|| DatabaseError::Damaged(what.to_owned()))
    }
}

pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).map(|()| bytes).map_err(failed)
}

fn failed(_: aws_lc_rs::error::Unspecified) -> DatabaseError {
    DatabaseError::Failed("nothing can be encrypted for it".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_opens_only_under_its_key_and_as_what_it_is() {
        let keys = |text: &str, salt: &[u8]| FleetKey::new(text).unwrap().derive(salt).unwrap();
        let (text, other) = ("k".repeat(32), "k".repeat(33));
        let sealed = keys(&text, b"salt").seal("token a", &"value").unwrap();
        let opens = |keys: Keys, what| keys.open::<String>(what, sealed.clone()).is_ok();

        assert!(opens(keys(&format!("\u{feff}{text}\r\n"), b"salt"), "token a"));
        assert!(!opens(keys(&text, b"salt"), "token b"));
        assert!(!opens(keys(&text, b"other"), "token a") && !opens(keys(&other, b"salt"), "token a"));
        assert!(FleetKey::new(&"k".repeat(31)).is_err());
    }
}
