//! A database's password, and each proof of it that a server may ask for.

#![expect(clippy::disallowed_methods, reason = "this is the injection")]

use std::io;

use aws_lc_rs::digest::{Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use aws_lc_rs::rsa::{OAEP_SHA1_MGF1SHA1, OaepPublicEncryptingKey, PublicEncryptingKey};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, ScramSha256};
use rustls::pki_types::SubjectPublicKeyInfoDer;
use rustls::pki_types::pem::PemObject;
use secrecy::zeroize::Zeroizing;
use secrecy::{ExposeSecret, SecretString};

/// What is known of the way to a server, which decides what it may be told.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Channel {
    /// TLS, with a certificate that has been verified.
    Verified,
    /// No TLS, to this machine itself, where nobody on a network can stand in.
    Loopback,
    /// No TLS.
    Open,
}

/// A password for one connection. It is empty for an optional secret that is absent.
pub struct Password {
    value: SecretString,
    channel: Channel,
}

/// One SCRAM-SHA-256 exchange.
pub struct Scram(ScramSha256);

impl Password {
    pub(crate) fn new(value: SecretString, channel: Channel) -> Self {
        Self { value, channel }
    }

    /// Whether there is none.
    pub fn is_empty(&self) -> bool {
        self.bytes().is_empty()
    }

    /// The password itself, for a server that asks for it so. `None` without TLS.
    pub fn on_request(&self) -> Option<&[u8]> {
        (self.channel == Channel::Verified).then(|| self.bytes())
    }

    /// The password itself, which is all that Redis takes. So a rule's `plaintext` can mean nothing else there.
    pub fn for_redis(&self) -> &[u8] {
        self.bytes()
    }

    /// PostgreSQL's `scram-sha-256`. A verified certificate already does the work of channel binding.
    pub fn scram(&self) -> Scram {
        Scram(ScramSha256::new(self.bytes(), ChannelBinding::unsupported()))
    }

    /// PostgreSQL's `md5`.
    pub fn postgres_md5(&self, user: &str, salt: [u8; 4]) -> String {
        md5_hash(user.as_bytes(), self.bytes(), salt)
    }

    /// MySQL's `mysql_native_password`.
    pub fn mysql_native(&self, nonce: &[u8]) -> Vec<u8> {
        self.scrambled(&SHA1_FOR_LEGACY_USE_ONLY, |twice| [nonce, twice].concat())
    }

    /// The first step of MySQL's `caching_sha2_password`.
    pub fn mysql_sha2(&self, nonce: &[u8]) -> Vec<u8> {
        self.scrambled(&SHA256, |twice| [twice, nonce].concat())
    }

    /// Whether [`Self::mysql_rsa`] would answer. Whoever supplies the key can read the password.
    pub fn may_use_servers_key(&self) -> bool {
        self.channel != Channel::Open
    }

    /// The password under the RSA key that a MySQL server has sent, in PEM.
    pub fn mysql_rsa(&self, nonce: &[u8], key: &[u8]) -> Option<Vec<u8>> {
        let key = SubjectPublicKeyInfoDer::from_pem_slice(key).ok().filter(|_| self.may_use_servers_key())?;
        let key = OaepPublicEncryptingKey::new(PublicEncryptingKey::from_der(&key).ok()?).ok()?;
        let mixed = Zeroizing::new(xor(self.bytes().iter().chain(&[0]), nonce));
        let mut sealed = vec![0; key.ciphertext_size()];
        Some(key.encrypt(&OAEP_SHA1_MGF1SHA1, &mixed, &mut sealed, None).ok()?.to_vec())
    }

    /// What a client that holds `placeholder` would answer, for comparison. It holds no secret.
    pub fn of_placeholder(placeholder: &str) -> Self {
        Self::new(placeholder.into(), Channel::Open)
    }

    fn scrambled(&self, hash: &'static Algorithm, salted: impl Fn(&[u8]) -> Vec<u8>) -> Vec<u8> {
        if self.is_empty() {
            return Vec::new();
        }
        let once = digest(hash, self.bytes());
        xor(once.as_ref(), digest(hash, &salted(digest(hash, once.as_ref()).as_ref())).as_ref())
    }

    fn bytes(&self) -> &[u8] {
        self.value.expose_secret().as_bytes()
    }
}

fn xor<'a>(bytes: impl IntoIterator<Item = &'a u8>, pad: &[u8]) -> Vec<u8> {
    bytes.into_iter().zip(pad.iter().cycle()).map(|(byte, pad)| byte ^ pad).collect()
}

impl Scram {
    /// The client's first message.
    pub fn opening(&self) -> &[u8] {
        self.0.message()
    }

    /// The answer to the server's first message.
    pub fn answer(&mut self, challenge: &[u8]) -> io::Result<&[u8]> {
        self.0.update(challenge)?;
        Ok(self.0.message())
    }

    /// Fails unless the server's last message proves that it knows the password too.
    pub fn finish(mut self, signature: &[u8]) -> io::Result<()> {
        self.0.finish(signature)
    }
}
