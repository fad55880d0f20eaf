//! The Ed25519 key that signs checkpoints, and the one place that knows what a signature covers.

use std::fmt;
use std::str::FromStr;

use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};

const PREFIX: &str = "ed25519:";
/// Keeps a signature made here from meaning anything elsewhere.
const CONTEXT: &[u8] = b"cellgate log checkpoint\n";
const SIGNATURE_OPENS: &[u8] = b",\"signature\":\"";
const SIGNATURE_CLOSES: &[u8] = b"\"}";

/// Signs checkpoints. [`crate::Archive`] keeps it.
pub struct SigningKey {
    pair: Ed25519KeyPair,
    public: PublicKey,
}

/// Verifies checkpoints. As text, `ed25519:` and 64 hexadecimal digits.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct PublicKey([u8; 32]);

/// The text is not a [`PublicKey`].
#[derive(Debug, thiserror::Error)]
#[error("a key is `{PREFIX}` and 64 hexadecimal digits, as `cellgate log key` prints it")]
#[non_exhaustive]
pub struct InvalidKey;

impl SigningKey {
    pub(crate) fn from_seed(seed: &[u8; 32]) -> Option<Self> {
        let pair = Ed25519KeyPair::from_seed_unchecked(seed).ok()?;
        Some(Self { public: PublicKey(pair.public_key().as_ref().try_into().ok()?), pair })
    }

    /// The half that may be given away.
    pub fn public(&self) -> PublicKey {
        self.public
    }

    /// Ends the unclosed object that begins at `start` with the signer, and a signature over all before it.
    pub(crate) fn close_signed(&self, text: &mut Vec<u8>, start: usize) {
        text.extend(format!(",\"signer\":\"{}\"", self.public).bytes());
        let signature = hex::encode(self.pair.sign(&[CONTEXT, text.split_at(start).1].concat()));
        text.extend([SIGNATURE_OPENS, signature.as_bytes(), SIGNATURE_CLOSES].concat());
    }
}

impl PublicKey {
    pub(crate) fn has_signed(&self, line: &[u8]) -> bool {
        let check = || {
            let (rest, digits) = line.strip_suffix(SIGNATURE_CLOSES)?.split_last_chunk::<128>()?;
            // One spelling only: no later line's hash covers the last signature of a log.
            let signature =
                hex::decode(digits).ok().filter(|_| !digits.iter().any(u8::is_ascii_uppercase))?;
            let message = [CONTEXT, rest.strip_suffix(SIGNATURE_OPENS)?].concat();
            UnparsedPublicKey::new(&ED25519, self.0).verify(&message, &signature).ok()
        };
        check().is_some()
    }
}

impl FromStr for PublicKey {
    type Err = InvalidKey;

    fn from_str(text: &str) -> Result<Self, InvalidKey> {
        let mut key = [0; 32];
        hex::decode_to_slice(text.strip_prefix(PREFIX).ok_or(InvalidKey)?, &mut key).or(Err(InvalidKey))?;
        Ok(Self(key))
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}", hex::encode(self.0))
    }
}
