//! The SSH host keys that the owner knows, read as OpenSSH reads `known_hosts`.

use std::io::Read;
use std::path::{Path, PathBuf};

use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use russh::keys::{Algorithm, Certificate, HashAlg, PublicKey, PublicKeyOrCertificate};

use crate::{CertError, Problem};

const MAX_FILE: u64 = 64 << 20;
const USUAL_PORT: u16 = 22;

/// The owner's files, as they were when the policy came into force.
#[derive(Default, Eq, PartialEq)]
pub struct KnownHosts(Vec<(PathBuf, String)>);

/// What those files say of one host and port.
pub struct HostKeys {
    host: String,
    /// What the files may call it.
    names: Vec<String>,
    entries: Vec<Entry>,
    /// The place of a line for this host that holds no key.
    damaged: Option<String>,
}

/// Proof that an SSH server showed a key that the owner knows for one host. Only [`HostKeys::verify`] makes one.
#[derive(Clone, Debug)]
pub struct KnownHost(String);

/// Why an SSH server is not taken for the host. The message is for the owner.
#[derive(Debug, thiserror::Error)]
pub enum HostKeyFlaw {
    /// No line names the host.
    #[error(
        "no known_hosts file has a key for it. Connect once with ssh outside the cell and check the fingerprint, \
         or add its key to a file in `[upstream] known_hosts`; then run `cellgate reload`"
    )]
    Unknown,
    /// The only line that does cannot be read, or a `@revoked` line cannot.
    #[error("its line at {0} holds no key that can be read. Correct that line; then run `cellgate reload`")]
    Damaged(String),
    /// It showed another key.
    #[error(
        "it showed the key {shown}, which is not the one at {known}. It may be an impostor. \
         If its key has really changed, update that file; then run `cellgate reload`"
    )]
    Changed {
        /// The fingerprint.
        shown: String,
        /// `FILE:LINE`.
        known: String,
    },
    /// A `@revoked` line, at this place, names its key or its authority.
    #[error("its key is revoked at {0}")]
    Revoked(String),
    /// A known authority signed its certificate, which has this flaw.
    #[error("its host certificate {0}")]
    Certificate(&'static str),
}

struct Entry {
    role: Role,
    key: PublicKey,
    place: String,
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum Role {
    Host,
    Authority,
    Revoked,
}

impl KnownHosts {
    /// Reads each of `files`.
    pub fn load(files: &[PathBuf]) -> Result<Self, CertError> {
        files.iter().map(|path| Ok((path.clone(), read(path)?))).collect::<Result<_, _>>().map(Self)
    }

    /// Each file, with its text.
    pub fn files(&self) -> impl Iterator<Item = (&Path, &str)> {
        self.0.iter().map(|(path, text)| (path.as_path(), text.as_str()))
    }

    /// The keys for `host`, which the files may also call by any of `aliases`.
    pub fn keys_of(&self, host: &str, aliases: &[&str], port: u16) -> Result<HostKeys, HostKeyFlaw> {
        let names = [host].iter().chain(aliases).map(|name| name.to_ascii_lowercase()).collect();
        let mut keys = HostKeys { host: host.to_owned(), names, entries: Vec::new(), damaged: None };
        if port != USUAL_PORT {
            self.find(
                &keys.names.iter().map(|name| format!("[{name}]:{port}")).collect::<Vec<_>>(),
                &mut keys,
            )?;
        }
        // Like ssh, this takes a host's keys for any port that has none of its own.
        if keys.trusted().next().is_none() && keys.damaged.is_none() {
            self.find(&keys.names.clone(), &mut keys)?;
        }
        if keys.trusted().next().is_none() {
            return Err(keys.damaged.map_or(HostKeyFlaw::Unknown, HostKeyFlaw::Damaged));
        }
        Ok(keys)
    }

    fn find(&self, names: &[String], found: &mut HostKeys) -> Result<(), HostKeyFlaw> {
        for (path, text) in self.files() {
            for (number, line) in (1..).zip(text.lines()) {
                let mut words = line.trim_start_matches('\u{feff}').split_ascii_whitespace();
                let (role, patterns) = match words.next() {
                    Some("@cert-authority") => (Role::Authority, words.next()),
                    Some("@revoked") => (Role::Revoked, words.next()),
                    first => (Role::Host, first.filter(|word| !word.starts_with(['#', '@']))),
                };
                if !patterns.is_some_and(|patterns| names.iter().any(|name| is_named(name, patterns))) {
                    continue;
                }
                let place = format!("{}:{number}", path.display());
                let text = words.take(2).collect::<Vec<_>>().join(" ");
                let certified =
                    || Certificate::from_openssh(&text).ok().map(|it| it.public_key().clone().into());
                let key = if role == Role::Revoked { certified() } else { None };
                match key.or_else(|| PublicKey::from_openssh(&text).ok()) {
                    Some(key) => found.entries.push(Entry { role, key, place }),
                    // It may be about the very key that will be shown.
                    None if role == Role::Revoked => return Err(HostKeyFlaw::Damaged(place)),
                    None => _ = found.damaged.get_or_insert(place),
                }
            }
        }
        Ok(())
    }
}

impl HostKeys {
    /// Whether a key of this kind is known, so that the server should be asked for that one.
    pub fn has(&self, kind: &Algorithm) -> bool {
        let is_alike = |known: Algorithm| known == *kind || (known.is_rsa() && kind.clone().is_rsa());
        self.with(Role::Host).any(|entry| is_alike(entry.key.algorithm()))
    }

    /// Whether the server should be asked for a certificate.
    pub fn has_authority(&self) -> bool {
        self.with(Role::Authority).next().is_some()
    }

    /// `shown` is what the server has proved to hold the private half of.
    pub fn verify(&self, shown: &PublicKeyOrCertificate) -> Result<KnownHost, HostKeyFlaw> {
        let (key, certificate) = (shown.public_key(), shown.certificate());
        let is_key = |entry: &&Entry| entry.key.key_data() == key.key_data();
        let is_signer =
            |entry: &&Entry| certificate.is_some_and(|it| it.signature_key() == entry.key.key_data());
        if let Some(entry) = self.with(Role::Revoked).find(|entry| is_key(entry) || is_signer(entry)) {
            return Err(HostKeyFlaw::Revoked(entry.place.clone()));
        }
        if self.with(Role::Host).find(is_key).is_none() {
            let Some((certificate, authority)) = certificate.zip(self.with(Role::Authority).find(is_signer))
            else {
                let known = self.trusted().next().map(|entry| entry.place.clone()).unwrap_or_default();
                return Err(HostKeyFlaw::Changed {
                    shown: key.fingerprint(HashAlg::Sha256).to_string(),
                    known,
                });
            };
            self.check(certificate, &authority.key).map_err(HostKeyFlaw::Certificate)?;
        }
        Ok(KnownHost(self.host.clone()))
    }

    fn check(&self, certificate: &Certificate, authority: &PublicKey) -> Result<(), &'static str> {
        let principals = certificate.valid_principals();
        let is_for_host = |pattern: &String| self.names.iter().any(|name| matches(name, pattern));
        if !certificate.cert_type().is_host() || !certificate.critical_options().is_empty() {
            Err("is not a plain host certificate")
        } else if certificate.signature().algorithm() == (Algorithm::Rsa { hash: None }) {
            Err("is signed with SHA-1")
        } else if certificate.validate([&authority.fingerprint(HashAlg::Sha256)]).is_err() {
            Err("has expired, is not valid yet, or is forged")
        } else if !principals.is_empty() && !principals.iter().any(is_for_host) {
            Err("is for another host")
        } else {
            Ok(())
        }
    }

    fn with(&self, role: Role) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(move |entry| entry.role == role)
    }

    fn trusted(&self) -> impl Iterator<Item = &Entry> {
        self.with(Role::Host).chain(self.with(Role::Authority))
    }
}

impl KnownHost {
    /// The name or address that the key is known for.
    pub fn host(&self) -> &str {
        &self.0
    }
}

fn read(path: &Path) -> Result<String, Problem> {
    let unusable = |why: String| Problem::KnownHosts { path: path.to_owned(), why };
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| unusable(format!("{cause}. Correct `[upstream] known_hosts`")))? as u64 > MAX_FILE
    {
        return Err(unusable(
            "it is larger than 64 MiB. Name a file with only the hosts that you need".into(),
        ));
    }
    if bytes.contains(&0) {
        return Err(unusable("it is not text. Save it as UTF-8, not UTF-16".into()));
    }
    // Only comments can hold anything but ASCII.
    Ok(String::from_utf8_lossy(&bytes).replace("\r\n", "\n").replace('\r', "\n"))
}

/// `patterns` is one hashed name, or a list in which an entry with `!` overrules the rest.
fn is_named(name: &str, patterns: &str) -> bool {
    if let Some(hashed) = patterns.strip_prefix("|1|") {
        let parts = hashed.split_once('|').map(|(salt, hash)| (STANDARD.decode(salt), STANDARD.decode(hash)));
        let Some((Ok(salt), Ok(hash))) = parts else { return false };
        return hmac::verify(
            &hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, &salt),
            name.as_bytes(),
            &hash,
        )
        .is_ok();
    }
    let is_excluded = |pattern: &str| pattern.strip_prefix('!').is_some_and(|pattern| matches(name, pattern));
    patterns.split(',').any(|pattern| matches(name, pattern)) && !patterns.split(',').any(is_excluded)
}

/// With `*` and `?`, and nothing else: brackets are literal here.
fn matches(name: &str, pattern: &str) -> bool {
    let (mut name, mut pattern) = (name.as_bytes(), pattern.as_bytes());
    // Where the last `*` stopped, so that it can take one more byte.
    let mut retry: Option<(&[u8], &[u8])> = None;
    loop {
        (name, pattern) = match (name, pattern, retry) {
            ([], [], _) => return true,
            (_, [b'*', rest @ ..], _) => *retry.insert((name, rest)),
            ([letter, more @ ..], [wanted, rest @ ..], _)
                if *wanted == b'?' || wanted.eq_ignore_ascii_case(letter) =>
            {
                (more, rest)
            }
            (_, _, Some(([_, later @ ..], rest))) => *retry.insert((later, rest)),
            _ => return false,
        };
    }
}

#[cfg(test)]
mod tests {
    use russh::keys::PrivateKey;
    use russh::keys::ssh_key::certificate::{Builder, CertType};
    use russh::keys::ssh_key::private::Ed25519Keypair;

    use super::*;

    fn key(seed: u8) -> PrivateKey {
        Ed25519Keypair::from_seed(&[seed; 32]).into()
    }

    /// `KEY` stands for key 1, and `OTHER` for key 2.
    fn verdict(file: &str, port: u16, shown: &PublicKeyOrCertificate) -> String {
        let [one, other] = [1, 2].map(|seed| key(seed).public_key().to_openssh().unwrap());
        let known = KnownHosts(vec![("f".into(), file.replace("KEY", &one).replace("OTHER", &other))]);
        match known.keys_of("git.forge.test", &[], port).and_then(|keys| keys.verify(shown)) {
            Ok(_) => "ok".to_owned(),
            Err(flaw) => format!("{flaw:?}"),
        }
    }

    #[test]
    fn a_key_counts_for_the_hosts_and_ports_that_ssh_takes_it_for() {
        let salt = [7; 20];
        let hash =
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, &salt), b"[git.forge.test]:2222");
        let hashed = format!("|1|{}|{} KEY", STANDARD.encode(salt), STANDARD.encode(hash));
        for (file, port, expected) in [
            ("git.forge.test KEY", 22, "ok"),
            ("\u{feff}  10.0.0.1,GIT.Forge.test\tKEY  a comment", 22, "ok"),
            ("git.forge.test OTHER\nrubbish\n*.forge.t?st KEY", 22, "ok"),
            ("git.forge.test KEY", 2222, "ok"),
            (&hashed, 2222, "ok"),
            (&hashed, 22, "Unknown"),
            ("[git.forge.test]:2222 OTHER\ngit.forge.test KEY", 2222, "Changed"),
            ("[git.forge.test]:2222 KEY", 2223, "Unknown"),
            ("*.forge.test,!git.* KEY", 22, "Unknown"),
            ("forge.test,git.forge.tes,*.git.forge.test KEY", 22, "Unknown"),
            ("#git.forge.test,* KEY\n@other * KEY", 22, "Unknown"),
            ("git.forge.test ssh-ed25519 AAAAC3Nz", 22, "Damaged(\"f:1\")"),
            ("@cert-authority * KEY", 22, "Changed"),
            ("git.forge.test KEY\n@revoked * KEY", 22, "Revoked(\"f:2\")"),
            ("git.forge.test KEY\n@revoked * ssh-ed25519 AAAAC3Nz", 22, "Damaged(\"f:2\")"),
        ] {
            let verdict = verdict(file, port, &key(1).public_key().clone().into());
            assert!(verdict.starts_with(expected), "{file}: {verdict}");
        }
    }

    #[test]
    fn a_certificate_counts_if_a_known_authority_made_it_for_this_host_and_time() {
        const FAR: u64 = 1 << 33;
        let trusting = "@cert-authority *.forge.test OTHER";
        for (file, kind, principal, until, expected) in [
            (trusting, CertType::Host, "git.forge.test", FAR, "ok"),
            (trusting, CertType::Host, "*.forge.test", FAR, "ok"),
            (trusting, CertType::Host, "www.forge.test", FAR, "another host"),
            (trusting, CertType::Host, "git.forge.test", 1, "expired"),
            (trusting, CertType::User, "git.forge.test", FAR, "not a plain"),
            ("git.forge.test OTHER", CertType::Host, "git.forge.test", FAR, "Changed"),
            ("git.forge.test KEY", CertType::Host, "www.forge.test", 1, "ok"),
            ("@cert-authority * OTHER\n@revoked * OTHER", CertType::Host, "git.forge.test", FAR, "Revoked"),
            ("@cert-authority * OTHER\n@revoked * CERT", CertType::Host, "git.forge.test", FAR, "Revoked"),
        ] {
            let mut builder =
                Builder::new([0; 16], key(1).public_key().key_data().clone(), 0, until).unwrap();
            builder.cert_type(kind).unwrap().valid_principal(principal).unwrap();
            let certificate = builder.sign(&key(2)).unwrap();
            let file = file.replace("CERT", &certificate.to_openssh().unwrap());
            let verdict = verdict(&file, 22, &certificate.into());
            assert!(verdict.contains(expected), "{file}, {principal}: {verdict}");
        }
    }
}
