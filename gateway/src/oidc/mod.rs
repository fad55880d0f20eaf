//! A CI system's OIDC token, in place of an invitation. Only an issuer that the owner has named is ever contacted.

mod keys;

use std::collections::BTreeMap;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::Uri;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub(crate) use self::keys::IssuerKeys;
use crate::error::Problem;

/// How far the issuer's clock may be from this machine's, in seconds.
const LEEWAY: f64 = 60.0;

/// The claims in which CI systems say whose job it is.
const OWNER_CLAIMS: [&str; 13] = [
    "sub",
    "repository",
    "repository_id",
    "repository_owner",
    "repository_owner_id",
    "enterprise_id",
    "project_path",
    "project_id",
    "namespace_path",
    "namespace_id",
    "organization_slug",
    "organization_id",
    "email",
];

/// Which tokens stand in for an invitation.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct OidcTrust {
    /// What `iss` must be. Its keys are found from here.
    pub issuer: String,
    /// What `aud` must be, or include.
    pub audience: String,
    /// What each of these must be. A final `*` stands for any rest.
    pub claims: BTreeMap<String, String>,
}

/// A token that anyone could have written.
pub(crate) struct Unverified<'a> {
    header: Header,
    claims: Map<String, Value>,
    signed: &'a str,
    signature: Vec<u8>,
}

#[derive(Deserialize)]
struct Header {
    alg: String,
    kid: Option<String>,
    /// Extensions that must be understood. None is.
    crit: Option<Value>,
}

/// What the issuer has signed. Only [`IssuerKeys::verify`] makes one.
pub(crate) struct Claims(Map<String, Value>);

impl<'a> Unverified<'a> {
    pub(crate) fn parse(text: &'a str) -> Option<Self> {
        fn json<T: DeserializeOwned>(part: &str) -> Option<T> {
            serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(part).ok()?).ok()
        }
        let (signed, signature) = text.rsplit_once('.')?;
        let (header, claims) = signed.split_once('.')?;
        let header = json(header).filter(|header: &Header| header.crit.is_none())?;
        Some(Self {
            header,
            claims: json(claims)?,
            signed,
            signature: BASE64_URL_SAFE_NO_PAD.decode(signature).ok()?,
        })
    }

    pub(crate) fn issuer(&self) -> Option<&str> {
        self.claims.get("iss")?.as_str().filter(|issuer| is_https(issuer))
    }
}

impl Claims {
    pub(crate) fn subject(&self) -> Option<&str> {
        self.0.get("sub")?.as_str()
    }
}

impl OidcTrust {
    /// A public issuer gives any of its customers a token for any audience, so only a claim keeps them out.
    pub(crate) fn check(&self) -> Result<(), Problem> {
        let narrows = |(name, value): (&String, &String)| {
            // An owner's name must have ended, as in `repo:acme/` or `system:serviceaccount:ci:`.
            let has_owner = |start: &str| start.find('/') > Some(0) || start.matches(':').count() >= 3;
            OWNER_CLAIMS.contains(&name.as_str())
                && value.strip_suffix('*').map_or(!value.is_empty(), has_owner)
        };
        let why = if !is_https(&self.issuer) {
            "an issuer is an https:// URL, exactly as its tokens have it in `iss`"
        } else if self.audience.is_empty() {
            "an issuer needs an audience. Add --audience, with what the job asks its token for"
        } else if !self.claims.iter().any(narrows) {
            "this could admit every user of that issuer. Add a claim that names you whole, as in --claim repository=acme/app or --claim 'sub=repo:acme/*'"
        } else {
            return Ok(());
        };
        Err(Problem::BadInvitation(why.to_owned()))
    }

    /// The error names the claim, and not what is wanted of it.
    pub(crate) fn admits(&self, Claims(claims): &Claims) -> Result<(), String> {
        let now = Timestamp::now().as_duration().as_secs_f64();
        if claims.get("exp").and_then(Value::as_f64).is_none_or(|end| end + LEEWAY <= now) {
            return Err("it has expired".to_owned());
        }
        if claims.get("nbf").is_some_and(|start| start.as_f64().is_none_or(|start| start - LEEWAY > now)) {
            return Err("it is not valid yet".to_owned());
        }
        let exact = [("iss", &self.issuer), ("aud", &self.audience)]
            .map(|(name, wanted)| (name, wanted.as_str(), false));
        let others = self.claims.iter().map(|(name, wanted)| match wanted.strip_suffix('*') {
            Some(start) => (name.as_str(), start, true),
            None => (name.as_str(), wanted.as_str(), false),
        });
        for (name, wanted, is_start) in exact.into_iter().chain(others) {
            let fits = |text: &str| if is_start { text.starts_with(wanted) } else { text == wanted };
            if !claims.get(name).is_some_and(|value| has(value, &fits)) {
                return Err(format!("its `{name}` is not one that is invited"));
            }
        }
        Ok(())
    }
}

fn has(value: &Value, fits: &impl Fn(&str) -> bool) -> bool {
    match value {
        Value::String(text) => fits(text),
        Value::Bool(_) | Value::Number(_) => fits(&value.to_string()),
        Value::Array(values) => values.iter().any(|value| has(value, fits)),
        Value::Null | Value::Object(_) => false,
    }
}

fn is_https(url: &str) -> bool {
    url.parse::<Uri>().is_ok_and(|url| url.scheme_str() == Some("https") && url.host().is_some())
}
