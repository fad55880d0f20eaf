//! cellgate's own store: one age-encrypted file in the state directory.
//!
//! | File in `secrets/` | Holds |
//! |---|---|
//! | `store.age` | JSON with a format version, encrypted to the key |
//! | `key` | an age identity, itself encrypted if a passphrase is set |
//! | `*.lock` | nothing; writers lock them |

#![expect(clippy::disallowed_methods, reason = "values are encrypted and decrypted here")]

mod files;
mod key;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use age::pq::Identity;
use parking_lot::Mutex;
use secrecy::zeroize::{Zeroize, Zeroizing};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};

pub(crate) use self::key::PASSPHRASE_VARIABLE;

const FORMAT_VERSION: u32 = 1;

/// The store behind `cellgate secret` and `store:NAME`. Its methods block.
pub struct EmbeddedStore {
    directory: PathBuf,
    /// Kept once read, so that a passphrase is asked for only once.
    key: Mutex<Option<Identity>>,
}

/// The embedded store could not be read or changed. It is left as it was.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct StoreError(#[from] Problem);

#[derive(Debug, thiserror::Error)]
enum Problem {
    #[error("{}: {cause}; let cellgate's user read and write there, or set CELLGATE_HOME", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("{} is damaged or belongs to another key; restore it, or move its folder away to start afresh", .0.display())]
    Damaged(PathBuf),
    #[error("{} is missing, so the store cannot be decrypted; restore it, or move its folder away to start afresh", .0.display())]
    KeyLost(PathBuf),
    #[error("the store has format {0}, and this cellgate reads format {FORMAT_VERSION}; upgrade cellgate")]
    OtherFormat(u32),
    #[error("the store has a passphrase; set ${PASSPHRASE_VARIABLE}, or run cellgate on a terminal")]
    Locked,
    #[error("that is not the store's passphrase")]
    WrongPassphrase,
}

#[derive(Default, Deserialize, Serialize)]
struct Contents {
    version: u32,
    secrets: BTreeMap<String, String>,
    /// The latest successor of each OAuth refresh token that an owner supplied, by a digest of that one.
    refresh_tokens: BTreeMap<String, String>,
}

impl Drop for Contents {
    fn drop(&mut self) {
        self.secrets.values_mut().chain(self.refresh_tokens.values_mut()).for_each(Zeroize::zeroize);
    }
}

impl EmbeddedStore {
    /// Touches nothing until it is used.
    pub fn new(state_dir: &Path) -> Self {
        Self { directory: state_dir.join("secrets"), key: Mutex::default() }
    }

    /// The names of the secrets, sorted.
    pub fn names(&self) -> Result<Vec<String>, StoreError> {
        Ok(self.read()?.secrets.keys().cloned().collect())
    }

    /// Adds or replaces a secret.
    pub fn set(&self, name: &str, value: &SecretString) -> Result<(), StoreError> {
        self.update(|contents| drop(contents.secrets.insert(name.into(), value.expose_secret().into())))
    }

    /// Removes a secret, and says whether it was there.
    pub fn remove(&self, name: &str) -> Result<bool, StoreError> {
        if self.get(name)?.is_none() {
            return Ok(false);
        }
        self.update(|contents| contents.secrets.remove(name).map(Zeroizing::new).is_some())
    }

    /// Protects the key with a passphrase from now on, or with none.
    pub fn set_passphrase(&self, passphrase: Option<SecretString>) -> Result<(), StoreError> {
        let _lock = files::lock(&self.directory, "store")?;
        Ok(key::write(&self.key_path(), &self.key_for_writing()?, passphrase)?)
    }

    pub(crate) fn directory(&self) -> &Path {
        &self.directory
    }

    pub(crate) fn get(&self, name: &str) -> Result<Option<SecretString>, StoreError> {
        Ok(self.read()?.secrets.get(name).map(|value| value.as_str().into()))
    }

    /// Keeps every other cellgate from using this refresh token until the returned file is dropped.
    pub(crate) fn claim_refresh_token(&self, id: &str) -> Result<(File, Option<SecretString>), StoreError> {
        let lock = files::lock(&self.directory, id)?;
        // Whatever could keep the successor from being saved should fail before the token is spent.
        let latest =
            self.update(|contents| contents.refresh_tokens.get(id).map(|token| token.as_str().into()))?;
        Ok((lock, latest))
    }

    pub(crate) fn keep_refresh_token(&self, id: &str, token: &SecretString) -> Result<(), StoreError> {
        self.update(|contents| drop(contents.refresh_tokens.insert(id.into(), token.expose_secret().into())))
    }

    fn read(&self) -> Result<Contents, Problem> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }

        let Some(encrypted) = files::read(&self.store_path())? else { return Ok(Contents::default()) };
        let key = self.key()?.ok_or_else(|| Problem::KeyLost(self.key_path()))?;
        let damaged = || Problem::Damaged(self.store_path());
        let json = Zeroizing::new(age::decrypt(&key, &encrypted).map_err(|_| damaged())?);
        match serde_json::from_slice(&json).map_err(|_| damaged())? {
            Header { version: FORMAT_VERSION } => serde_json::from_slice(&json).map_err(|_| damaged()),
            Header { version } => Err(Problem::OtherFormat(version)),
        }
    }

    fn update<T>(&self, change: impl FnOnce(&mut Contents) -> T) -> Result<T, StoreError> {
        let _lock = files::lock(&self.directory, "store")?;
        let mut contents = self.read()?;
        let key = self.key_for_writing()?;
        let result = change(&mut contents);
        contents.version = FORMAT_VERSION;

        let path = self.store_path();
        let json = Zeroizing::new(serde_json::to_vec(&contents).map_err(files::fault(&path))?);
        let encrypted = age::encrypt(&key.to_public(), &json).map_err(io::Error::other);
        files::replace(&path, &encrypted.map_err(files::fault(&path))?)?;
        Ok(result)
    }

    fn key(&self) -> Result<Option<Identity>, Problem> {
        let mut cached = self.key.lock();
        if cached.is_none() {
            *cached = key::read(&self.key_path())?;
        }
        Ok(cached.clone())
    }

    /// Makes the key on first use. The caller holds the store's lock.
    fn key_for_writing(&self) -> Result<Identity, Problem> {
        if let Some(key) = self.key()? {
            return Ok(key);
        }
        if self.store_path().exists() {
            return Err(Problem::KeyLost(self.key_path()));
        }
        let key = Identity::generate();
        key::write(&self.key_path(), &key, key::passphrase_in_environment())?;
        Ok(self.key.lock().insert(key).clone())
    }

    fn store_path(&self) -> PathBuf {
        self.directory.join("store.age")
    }

    fn key_path(&self) -> PathBuf {
        self.directory.join("key")
    }
}

impl fmt::Debug for EmbeddedStore {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("EmbeddedStore").field("directory", &self.directory).finish_non_exhaustive()
    }
}
