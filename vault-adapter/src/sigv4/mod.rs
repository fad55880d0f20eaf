//! AWS Signature Version 4.

mod canonical;
mod chunks;
mod outgoing;
mod presented;
mod resign;
mod sessions;
#[cfg(test)]
mod tests;
mod version2;

use aws_lc_rs::{digest, hmac};
use http::header::AUTHORIZATION;
use http::request::Parts;
use jiff::Timestamp;
use secrecy::zeroize::Zeroizing;
use secrecy::{ExposeSecret, SecretString};

use self::chunks::ChunkSigner;
pub use self::outgoing::Outgoing;
pub(crate) use self::resign::Resigning;
pub use self::sessions::KeyIssue;
pub(crate) use self::sessions::Sessions;
use crate::error::Problem;
use crate::slot::header::{self, AWS_ALGORITHM as ALGORITHM};

pub(crate) struct AwsKeys {
    pub(crate) access_key_id: SecretString,
    pub(crate) secret_access_key: SecretString,
    pub(crate) session_token: Option<(TokenHeader, SecretString)>,
}

/// Where the token of temporary keys goes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum TokenHeader {
    Security,
    /// For a session with a directory bucket.
    S3Session,
}

impl AwsKeys {
    #[expect(clippy::disallowed_methods, reason = "the token is sent with each request")]
    fn add_token(&self, head: &mut Parts) -> Result<(), Problem> {
        let Some((place, token)) = &self.session_token else { return Ok(()) };
        let name = match place {
            TokenHeader::Security => "x-amz-security-token",
            TokenHeader::S3Session => "x-amz-s3session-token",
        };
        head.headers.insert(name, header::prefixed("", token.expose_secret())?);
        Ok(())
    }
}

/// What a signature is good for.
#[derive(Clone, Debug)]
pub(crate) struct Scope {
    pub(crate) region: String,
    pub(crate) service: String,
}

impl Scope {
    /// S3 treats paths and payloads unlike every other service.
    fn is_s3(&self) -> bool {
        matches!(self.service.as_str(), "s3" | "s3express" | "s3-outposts" | "s3-object-lambda")
    }
}

/// Signs one request, and then the chunks of its body if it has any.
pub(crate) struct Signer {
    key: hmac::Key,
    time: String,
    scope: String,
    /// The latest signature. Each chunk's covers the one before.
    signature: String,
}

/// Sets `Authorization`, `X-Amz-Date` and the session token. `also_signed` names
/// headers to cover beyond those that AWS requires.
#[expect(clippy::disallowed_methods, reason = "signing needs the keys")]
pub(crate) fn sign(
    head: &mut Parts,
    keys: &AwsKeys,
    scope: &Scope,
    payload_hash: &str,
    also_signed: &[String],
    now: Timestamp,
) -> Result<Signer, Problem> {
    let mut signer = Signer::new(keys.secret_access_key.expose_secret(), scope, now);
    head.headers.insert("x-amz-date", header::prefixed("", &signer.time)?);
    keys.add_token(head)?;

    let signed_headers = canonical::signed_headers(&head.headers, also_signed);
    let request = canonical::request(head, scope, &signed_headers, payload_hash);
    signer.sign(ALGORITHM, &sha256_hex(&request));
    let fields = format!(
        " Credential={}/{}, SignedHeaders={}, Signature={}",
        keys.access_key_id.expose_secret(),
        signer.scope,
        signed_headers.join(";"),
        signer.signature,
    );
    head.headers.insert(AUTHORIZATION, header::prefixed(ALGORITHM, &fields)?);
    Ok(signer)
}

impl Signer {
    fn new(secret_access_key: &str, scope: &Scope, now: Timestamp) -> Self {
        let date = now.strftime("%Y%m%d").to_string();
        let steps = [date.as_str(), &scope.region, &scope.service, "aws4_request"];
        let root = Zeroizing::new(["AWS4", secret_access_key].concat());
        let key = steps.iter().fold(hmac::Key::new(hmac::HMAC_SHA256, root.as_bytes()), |key, step| {
            hmac::Key::new(hmac::HMAC_SHA256, hmac::sign(&key, step.as_bytes()).as_ref())
        });
        let time = now.strftime("%Y%m%dT%H%M%SZ").to_string();
        Self { key, time, scope: steps.join("/"), signature: String::new() }
    }

    fn sign_chunk(&mut self, data: &[u8]) -> &str {
        let subject = [self.signature.clone(), sha256_hex(b""), sha256_hex(data)].join("\n");
        self.sign("AWS4-HMAC-SHA256-PAYLOAD", &subject)
    }

    fn sign_trailers(&mut self, lines: &[u8]) -> &str {
        let subject = [self.signature.clone(), sha256_hex(lines)].join("\n");
        self.sign("AWS4-HMAC-SHA256-TRAILER", &subject)
    }

    fn sign(&mut self, algorithm: &str, subject: &str) -> &str {
        let text = [algorithm, &self.time, &self.scope, subject].join("\n");
        self.signature = hex::encode(hmac::sign(&self.key, text.as_bytes()));
        &self.signature
    }
}

pub(crate) fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(digest::digest(&digest::SHA256, bytes))
}
