//! A private key that a store has given.

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{RSA_PKCS1_SHA256, RSA_PKCS1_SHA512, RsaKeyPair};
use cellgate_policy_lang::SecretSource;
use russh::keys::agent::AgentIdentity;
use russh::keys::signature::Signer;
use russh::keys::ssh_encoding::Encode;
use russh::keys::ssh_key::{self, Signature};
use russh::keys::{self, Algorithm, Certificate, HashAlg, PrivateKey, PublicKey};
use secrecy::zeroize::Zeroizing;
use secrecy::{ExposeSecret, SecretString};

use crate::error::SshProblem;

pub(crate) struct HeldKey {
    private: PrivateKey,
    /// A cell can time as many signatures as it likes, so RSA is left to the library that TLS relies on.
    rsa: Option<RsaKeyPair>,
    /// From `FILE-cert.pub`, where ssh looks for it too.
    certificate: Option<Certificate>,
}

impl HeldKey {
    pub(super) fn read(
        saved: &SecretString,
        source: &SecretSource,
        remember: impl Fn(&SecretString),
    ) -> Result<Self, SshProblem> {
        #[expect(clippy::disallowed_methods, reason = "the key is parsed here")]
        let text = Zeroizing::new(saved.expose_secret().replace("\\n", "\n"));
        let lines: Vec<_> = text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty()).collect();
        let private = decode(&Zeroizing::new(lines.join("\n")))?;

        // The key is never sent, but the origin may have a copy of the file, and print it to a pipe or a terminal.
        let body: Vec<_> = lines.into_iter().filter(|line| !line.starts_with("-----")).collect();
        ["\n", "\r\n"].into_iter().for_each(|line_end| remember(&body.join(line_end).into()));

        let rsa = private.algorithm().is_rsa().then(|| {
            let der = Zeroizing::new(keys::pkcs8::encode_pkcs8(&private).ok()?);
            RsaKeyPair::from_pkcs8(&der).ok()
        });
        let rsa = rsa.map(|rsa| rsa.ok_or(SshProblem::RsaSize)).transpose()?;
        let certificate =
            certificate_beside(source).filter(|it| it.public_key() == private.public_key().key_data());
        Ok(Self { private, rsa, certificate })
    }

    pub(super) fn identities(&self) -> Vec<AgentIdentity> {
        let certified = self.certificate.clone().map(AgentIdentity::from);
        [self.private.public_key().clone().into()].into_iter().chain(certified).collect()
    }

    pub(super) fn append_signature(
        &self,
        hash: Option<HashAlg>,
        mut message: Vec<u8>,
    ) -> Result<Vec<u8>, SshProblem> {
        let signature = match &self.rsa {
            None => self.private.try_sign(&message).map_err(ssh_key::Error::from)?,
            Some(rsa) => {
                let padding =
                    if hash == Some(HashAlg::Sha256) { &RSA_PKCS1_SHA256 } else { &RSA_PKCS1_SHA512 };
                let mut bytes = vec![0; rsa.public_modulus_len()];
                rsa.sign(padding, &SystemRandom::new(), &message, &mut bytes)
                    .map_err(|_| ssh_key::Error::Crypto)?;
                Signature::new(Algorithm::Rsa { hash }, bytes)?
            }
        };
        signature.encode_prefixed(&mut message).map_err(ssh_key::Error::from)?;
        Ok(message)
    }
}

fn decode(text: &str) -> Result<PrivateKey, SshProblem> {
    if PublicKey::from_openssh(text).is_ok() {
        return Err(SshProblem::PublicHalf);
    }
    if text.starts_with("PuTTY-User-Key-File") {
        return Err(SshProblem::Putty);
    }
    // OpenSSH's format leaves the public half open.
    if let Some(key) = PrivateKey::from_openssh(text).ok().filter(|key| key.is_encrypted() || !can_sign(key))
    {
        let source = format!("ssh-agent:{}", key.fingerprint(HashAlg::Sha256));
        return Err(if key.is_encrypted() {
            SshProblem::Passphrase(source)
        } else {
            SshProblem::KeyType(source)
        });
    }
    if text.contains("BEGIN ENCRYPTED") || text.contains(",ENCRYPTED") {
        return Err(SshProblem::Passphrase("ssh-agent".into()));
    }
    keys::decode_secret_key(text, None).ok().filter(can_sign).ok_or(SshProblem::NotAKey)
}

fn can_sign(key: &PrivateKey) -> bool {
    matches!(key.algorithm(), Algorithm::Ed25519 | Algorithm::Ecdsa { .. } | Algorithm::Rsa { .. })
}

fn certificate_beside(source: &SecretSource) -> Option<Certificate> {
    let SecretSource::File(path) = source else { return None };
    let path = path.with_file_name(format!("{}-cert.pub", path.file_name()?.to_str()?));
    path.is_file().then(|| Certificate::read_file(&path).ok())?
}
