//! An issuer's keys: found by discovery, and kept for a while.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aws_lc_rs::signature::{
    ECDSA_P256_SHA256_FIXED, RSA_PKCS1_2048_8192_SHA256, RsaPublicKeyComponents, UnparsedPublicKey,
};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::Bytes;
use cellgate_certs::Roots;
use cellgate_vault_adapter::{OwnerClient, OwnerDialler};
use http::Request;
use http_body_util::{BodyExt, Limited};
use parking_lot::Mutex;
use serde_json::Value;

use super::{Claims, Unverified, is_https};
use crate::error::GatewayError;
use crate::process::tell_owner;

/// A key that its issuer has withdrawn is trusted for at most this long.
const LIFE: Duration = Duration::from_mins(10);
/// However many tokens name a key that is not known.
const LEAST_PAUSE: Duration = Duration::from_secs(3);
const FETCH_TIME: Duration = Duration::from_secs(8);
const MAX_DOCUMENT: usize = 1 << 20;

/// By invitation, since each has roots of its own to verify the issuer by.
#[derive(Default)]
pub(crate) struct IssuerKeys(Mutex<HashMap<String, Arc<tokio::sync::Mutex<Known>>>>);

#[derive(Default)]
struct Known {
    keys: Option<(Instant, Vec<Value>)>,
    tried: Option<Instant>,
}

/// The issuer's keys are not to be had, and the owner has been told why.
pub(crate) struct Unreachable;

impl IssuerKeys {
    /// `None` unless a key of `issuer` has signed it. `roots` may block.
    pub(crate) async fn verify(
        &self,
        (invitation, issuer): (&str, &str),
        roots: impl FnOnce() -> Result<Roots, GatewayError>,
        token: &Unverified<'_>,
    ) -> Result<Option<Claims>, Unreachable> {
        let known = Arc::clone(self.0.lock().entry(invitation.to_owned()).or_default());
        let Known { keys, tried } = &mut *known.lock().await;
        keys.take_if(|(fetched, _)| fetched.elapsed() >= LIFE);
        let is_signed = |keys: &Vec<Value>| keys.iter().any(|key| token.is_signed_by(key).is_some());
        if !keys.as_ref().is_some_and(|it| is_signed(&it.1))
            && tried.is_none_or(|it| it.elapsed() >= LEAST_PAUSE)
        {
            let fetched = match tokio::task::block_in_place(roots) {
                Ok(roots) => tokio::time::timeout(FETCH_TIME, fetch(issuer, roots)).await,
                Err(cause) => Ok(Err(cause.to_string())),
            };
            *tried = Some(Instant::now());
            match fetched.unwrap_or_else(|_| Err("no answer".to_owned())) {
                Ok(fetched) => *keys = Some((Instant::now(), fetched)),
                Err(cause) => tell_owner(format_args!("cannot fetch the keys of {issuer}: {cause}")),
            }
        }
        Ok(is_signed(&keys.as_ref().ok_or(Unreachable)?.1).then(|| Claims(token.claims.clone())))
    }
}

async fn fetch(issuer: &str, roots: Roots) -> Result<Vec<Value>, String> {
    let client = OwnerClient::new(OwnerDialler::of_environment(), Arc::new(move || roots.client()));
    let about =
        get(&client, &format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/'))).await?;
    let field = |name| about.get(name).and_then(Value::as_str);
    let url = field("jwks_uri").filter(|url| is_https(url) && field("issuer") == Some(issuer));
    let set =
        get(&client, url.ok_or("its configuration names another issuer, or no https:// `jwks_uri`")?).await?;
    Ok(set.get("keys").and_then(Value::as_array).ok_or("its `jwks_uri` has no keys")?.clone())
}

async fn get(client: &OwnerClient, url: &str) -> Result<Value, String> {
    let response = client.send(Request::get(url).body(Bytes::new()).map_err(|it| it.to_string())?).await?;
    if !response.status().is_success() {
        return Err(format!("it answered {}", response.status()));
    }
    let body =
        Limited::new(response.into_body(), MAX_DOCUMENT).collect().await.map_err(|it| it.to_string())?;
    serde_json::from_slice(&body.to_bytes()).map_err(|_| "its answer is not JSON".to_owned())
}

impl Unverified<'_> {
    /// The key's kind decides the algorithm, so a token cannot choose a weaker one.
    fn is_signed_by(&self, key: &Value) -> Option<()> {
        let text = |name| key.get(name).and_then(Value::as_str);
        let bytes = |name| BASE64_URL_SAFE_NO_PAD.decode(text(name)?.trim_end_matches('=')).ok();
        let (algorithm, message) = (self.header.alg.as_str(), self.signed.as_bytes());
        let is_meant = self.header.kid.as_deref().is_none_or(|id| text("kid") == Some(id))
            && text("use").is_none_or(|purpose| purpose == "sig")
            && text("alg").is_none_or(|own| own == algorithm);
        match (is_meant, algorithm, text("kty")?, text("crv")) {
            (true, "RS256", "RSA", _) => {
                let n: Vec<u8> = bytes("n")?.into_iter().skip_while(|byte| *byte == 0).collect();
                RsaPublicKeyComponents { n, e: bytes("e")? }
                    .verify(&RSA_PKCS1_2048_8192_SHA256, message, &self.signature)
                    .ok()
            }
            (true, "ES256", "EC", Some("P-256")) => {
                let point = [vec![4], bytes("x")?, bytes("y")?].concat();
                UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, point).verify(message, &self.signature).ok()
            }
            _ => None,
        }
    }
}
