//! Where a gateway is, and which key it has.

use std::fmt;
use std::str::FromStr;

use http::Uri;
use http::uri::Authority;

use crate::error::PairingError;

const SCHEME: &str = "cellgate";

/// `cellgate://HOST:PORT/FINGERPRINT`. It is no secret. The host may be changed to any that leads to the gateway.
#[derive(Clone, Debug)]
pub struct PairingUrl {
    pub(crate) authority: Authority,
    pub(crate) pin: String,
}

impl FromStr for PairingUrl {
    type Err = PairingError;

    fn from_str(text: &str) -> Result<Self, PairingError> {
        let parse = || {
            let url: Uri = text.trim().trim_matches('"').parse().ok()?;
            let (authority, pin) =
                (url.authority()?.clone(), url.path().trim_matches('/').to_ascii_lowercase());
            let is_whole = authority.port().is_some() && pin.len() == 64 && hex::decode(&pin).is_ok();
            (url.scheme_str() == Some(SCHEME) && is_whole).then_some(Self { authority, pin })
        };
        parse().ok_or(PairingError::BadUrl)
    }
}

impl fmt::Display for PairingUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{SCHEME}://{}/{}", self.authority, self.pin)
    }
}
