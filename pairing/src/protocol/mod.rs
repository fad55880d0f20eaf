//! What a gateway and its paired machines say to each other: HTTP/2, in TLS 1.3 with a key on each side.
//!
//! ```text
//! POST /v1/join        Greeting ─▶ Membership   anyone with a key may ask
//! GET  /v1/enrol       ─▶ Membership            or show an invitation
//! GET  /v1/cell        ─▶ CellConfig            all else needs the owner's approval
//! GET  /v1/heartbeat   ─▶ 204, after a while or when the policy's programs change, or on `revoke`
//! POST /v1/events      Batch ─▶ 204, once it is in the log
//! GET  /v1/leave       ─▶ 200, once an ephemeral machine is forgotten
//! CONNECT HOST:PORT    one flow, with its caller in a header
//! ```
//!
//! It runs on h2, hyper's own HTTP/2 layer. hyper's upgrades read a cancelled stream as one that ended well.

mod messages;
mod stream;
mod url;

use std::time::Duration;

use bytes::Bytes;
use h2::RecvStream;
use serde::de::DeserializeOwned;

pub(crate) use self::messages::{Batch, CellConfig, MachineEvent, SentCaller};
pub(crate) use self::stream::Stream;
pub use self::url::PairingUrl;

pub(crate) const JOIN: &str = "/v1/join";
pub(crate) const ENROL: &str = "/v1/enrol";
pub(crate) const LEAVE: &str = "/v1/leave";
pub(crate) const CELL: &str = "/v1/cell";
pub(crate) const HEARTBEAT: &str = "/v1/heartbeat";
pub(crate) const EVENTS: &str = "/v1/events";

/// On every request: a `Greeting`. HPACK sends it whole only once.
pub(crate) const GREETING: &str = "cellgate-greeting";
/// On a request to enrol: an invitation, or an OIDC token.
pub(crate) const INVITATION: &str = "cellgate-invitation";
/// On a flow: a [`SentCaller`].
pub(crate) const CALLER: &str = "cellgate-caller";
/// On a flow or a heartbeat: which [`CellConfig`] the machine identifies programs by.
pub(crate) const EDITION: &str = "cellgate-edition";
/// In a heartbeat, in place of an edition: the machine is to close the ports that it publishes.
pub(crate) const REVOKED: &str = "revoked";

/// The gateway holds each heartbeat for this long. Either side gives the other up after `SILENCE`.
pub(crate) const BEAT: Duration = Duration::from_secs(5);
pub(crate) const SILENCE: Duration = Duration::from_secs(20);
/// The same in a fleet, where a machine has other gateways to go to. Any byte counts as a sign of life.
pub(crate) const FLEET_BEAT: Duration = Duration::from_secs(2);
pub(crate) const FLEET_SILENCE: Duration = Duration::from_secs(5);

pub(crate) const STREAM_WINDOW: u32 = 1 << 20;
pub(crate) const MAX_HEAD: u32 = 256 * 1024;
const MAX_BODY: usize = 16 << 20;

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

pub(crate) async fn read_json<T: DeserializeOwned>(mut body: RecvStream) -> Result<T, BoxError> {
    let mut whole = Vec::new();
    while let Some(chunk) = body.data().await.transpose()? {
        body.flow_control().release_capacity(chunk.len())?;
        whole.extend_from_slice(&chunk);
        if whole.len() > MAX_BODY {
            return Err("a message is over the limit of 16 MiB".into());
        }
    }
    Ok(serde_json::from_slice(&whole)?)
}

pub(crate) fn to_json(message: &impl serde::Serialize) -> Result<Bytes, BoxError> {
    Ok(serde_json::to_vec(message)?.into())
}

/// JSON in base64, since a header holds only some bytes.
pub(crate) fn to_header(message: &impl serde::Serialize) -> Result<http::HeaderValue, BoxError> {
    use base64::prelude::{BASE64_STANDARD, Engine};
    Ok(BASE64_STANDARD.encode(to_json(message)?).try_into()?)
}

pub(crate) fn from_header<T: DeserializeOwned>(headers: &http::HeaderMap, name: &str) -> Option<T> {
    use base64::prelude::{BASE64_STANDARD, Engine};
    serde_json::from_slice(&BASE64_STANDARD.decode(headers.get(name)?).ok()?).ok()
}
