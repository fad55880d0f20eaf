//! The store's key file, with or without a passphrase.

use std::env;
use std::io::{self, IsTerminal};
use std::path::Path;

use age::pq::Identity;
use age::{DecryptError, scrypt};
use secrecy::zeroize::Zeroizing;
use secrecy::{ExposeSecret, SecretString};

use super::{Problem, files};

pub(crate) const PASSPHRASE_VARIABLE: &str = "CELLGATE_STORE_PASSPHRASE";

const AGE_HEADER: &[u8] = b"age-encryption.org/";

/// Fixed, where age would time this machine, so that a slower one can open the same key.
const SCRYPT_LOG_N: u8 = 18;

pub(super) fn read(path: &Path) -> Result<Option<Identity>, Problem> {
    let Some(mut text) = files::read(path)? else { return Ok(None) };
    if text.starts_with(AGE_HEADER) {
        let mut unlocker = scrypt::Identity::new(passphrase()?);
        unlocker.set_max_work_factor(SCRYPT_LOG_N);
        text = Zeroizing::new(age::decrypt(&unlocker, &text).map_err(|error| match error {
            DecryptError::DecryptionFailed => Problem::WrongPassphrase,
            _ => Problem::Damaged(path.into()),
        })?);
    }
    let key = str::from_utf8(&text).ok().and_then(|text| text.trim().parse().ok());
    key.map(Some).ok_or_else(|| Problem::Damaged(path.into()))
}

pub(super) fn write(path: &Path, key: &Identity, passphrase: Option<SecretString>) -> Result<(), Problem> {
    let text = Zeroizing::new([key.to_string().expose_secret(), "\n"].concat());
    let Some(passphrase) = passphrase else { return files::replace(path, text.as_bytes()) };
    let mut locker = scrypt::Recipient::new(passphrase);
    locker.set_work_factor(SCRYPT_LOG_N);
    let encrypted = age::encrypt(&locker, text.as_bytes()).map_err(io::Error::other);
    files::replace(path, &encrypted.map_err(files::fault(path))?)
}

pub(super) fn passphrase_in_environment() -> Option<SecretString> {
    env::var(PASSPHRASE_VARIABLE).ok().filter(|passphrase| !passphrase.is_empty()).map(Into::into)
}

fn passphrase() -> Result<SecretString, Problem> {
    let prompt = || {
        let typed = io::stderr().is_terminal().then(|| rpassword::prompt_password("Store passphrase: "))?;
        typed.ok().map(Into::into)
    };
    passphrase_in_environment().or_else(prompt).ok_or(Problem::Locked)
}
