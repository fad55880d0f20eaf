//! `supplied`: values that were given when the cell was made.

#![expect(clippy::disallowed_methods, reason = "values are checked and encrypted here")]

use std::collections::BTreeMap;

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use base64::prelude::{BASE64_STANDARD, Engine};
use secrecy::zeroize::Zeroizing;
use secrecy::{ExposeSecret, SecretString};

use super::{Store, Stored};
use crate::BoxFuture;
use crate::error::Problem;

/// One cell's supplied values, by name.
#[derive(Clone, Debug, Default)]
pub struct Supplied(BTreeMap<String, SecretString>);

impl Supplied {
    /// Adds a value, or replaces the one of that name. It is checked when a vault reads it.
    pub fn set(&mut self, name: String, value: String) {
        self.0.insert(name, value.into());
    }

    /// The names that have a value.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// These values, and those of `earlier` that they do not replace and that are still wanted.
    #[must_use]
    pub fn over(mut self, earlier: &Self, is_wanted: impl Fn(&str) -> bool) -> Self {
        for (name, value) in earlier.0.iter().filter(|(name, _)| is_wanted(name)) {
            self.0.entry(name.clone()).or_insert_with(|| value.clone());
        }
        self
    }

    /// Encrypts them with AES-256-GCM, so that they open for `cell` alone. `None` without randomness.
    pub fn seal(&self, key: &[u8; 32], cell: &str) -> Option<String> {
        let mut text = Zeroizing::new(serde_json::to_vec(&self.exposed()).ok()?);
        let key = RandomizedNonceKey::new(&AES_256_GCM, key).ok()?;
        let nonce = key.seal_in_place_append_tag(Aad::from(cell), &mut *text).ok()?;
        Some(BASE64_STANDARD.encode([nonce.as_ref().as_slice(), &text].concat()))
    }

    /// `None` unless that is what [`Self::seal`] made of this key and cell.
    pub fn unseal(sealed: &str, key: &[u8; 32], cell: &str) -> Option<Self> {
        let mut bytes = Zeroizing::new(BASE64_STANDARD.decode(sealed).ok()?);
        let (nonce, text) = bytes.split_first_chunk_mut::<NONCE_LEN>()?;
        let key = RandomizedNonceKey::new(&AES_256_GCM, key).ok()?;
        let text = key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(cell), text).ok()?;
        serde_json::from_slice(text).ok().map(Self)
    }

    fn exposed(&self) -> BTreeMap<&str, &str> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.expose_secret())).collect()
    }
}

impl PartialEq for Supplied {
    fn eq(&self, other: &Self) -> bool {
        self.exposed() == other.exposed()
    }
}

impl FromIterator<(String, String)> for Supplied {
    fn from_iter<T: IntoIterator<Item = (String, String)>>(values: T) -> Self {
        Self(values.into_iter().map(|(name, value)| (name, value.into())).collect())
    }
}

pub(super) struct Entry<'a> {
    pub(super) supplied: &'a Supplied,
    pub(super) name: &'a str,
}

impl Store for Entry<'_> {
    fn read(&self) -> BoxFuture<'_, Result<Stored, Problem>> {
        Box::pin(async {
            let value =
                self.supplied.0.get(self.name).ok_or_else(|| Problem::NotSupplied(self.name.into()))?;
            super::line(value.expose_secret().as_bytes()).map(Stored::from)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sealed_values_open_only_with_their_key_and_for_their_cell() {
        let supplied = Supplied::from_iter([("key".to_owned(), "sk-tenant".to_owned())]);
        let sealed = supplied.seal(&[1; 32], "one").unwrap();

        assert_eq!(Supplied::unseal(&sealed, &[1; 32], "one"), Some(supplied));
        assert_eq!(Supplied::unseal(&sealed, &[2; 32], "one"), None);
        assert_eq!(Supplied::unseal(&sealed, &[1; 32], "two"), None);
    }
}
