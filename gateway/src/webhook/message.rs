//! A webhook's message: JSON with a `text` that Slack shows, signed as Standard Webhooks lays down.

use std::path::Path;
use std::time::Duration;

use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Request, Uri};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::alert::Alert;
use crate::error::{GatewayError, Problem};
use crate::files;
use crate::process::random;

const KEY_VARIABLE: &str = "CELLGATE_WEBHOOK_SECRET";
const KEY_FILE: &str = "webhook-key.json";
const KEY_PREFIX: &str = "whsec_";
const MIN_KEY: usize = 16;
const MAX_TEXT: usize = 1000;

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Message {
    /// The same for each attempt. Ids sort by time.
    pub(super) id: String,
    /// When it was made, in seconds since 1970.
    made: i64,
    /// A question gives way to other messages.
    pub(super) is_question: bool,
    body: String,
}

pub(super) struct Key {
    hmac: hmac::Key,
    /// Where the receiver's operator finds it.
    pub(super) place: String,
}

#[derive(Deserialize, Serialize)]
struct StoredKey {
    key: String,
}

impl Message {
    pub(super) fn of(alert: &Alert) -> Self {
        let kind = match alert {
            Alert::Sign { .. } => "cell.sign",
            Alert::Revoked { .. } => "cell.revoked",
            Alert::Question(_) => "cell.question",
        };
        Self { is_question: alert.question().is_some(), ..Self::new(kind, &alert.to_string(), &json!(alert)) }
    }

    pub(super) fn of_loss(count: u64) -> Self {
        let text = format!("{count} events came too fast to be sent. The logs have them all");
        Self::new("gateway.lost", &text, &json!({ "count": count }))
    }

    fn new(kind: &str, text: &str, data: &Value) -> Self {
        let now = Timestamp::now();
        // Slack reads these three as mentions and links even with `mrkdwn` off.
        let text = text.split_at(text.floor_char_boundary(MAX_TEXT)).0;
        let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        // Nor may a cell's path become a link for an approver to follow.
        let text = text.replace("://", "[:]//");
        let body = json!({
            "type": kind, "timestamp": format!("{now:.3}"), "data": data,
            // If Slack fetched a name that a cell chose, that would carry the cell's data out.
            "text": text, "mrkdwn": false, "parse": "none", "unfurl_links": false, "unfurl_media": false,
        });
        let id = format!("msg_{:016x}{:08x}", now.as_nanosecond(), fastrand::u32(..));
        Self { id, made: now.as_second(), is_question: false, body: body.to_string() }
    }

    pub(super) fn age(&self) -> Duration {
        Duration::from_secs((Timestamp::now().as_second() - self.made).try_into().unwrap_or(0))
    }

    /// Each attempt has a time and a signature of its own.
    pub(super) fn request(&self, url: &Uri, key: &Key) -> http::Result<Request<Bytes>> {
        let now = Timestamp::now().as_second();
        let signature = hmac::sign(&key.hmac, format!("{}.{now}.{}", self.id, self.body).as_bytes());
        Request::post(url)
            .header(CONTENT_TYPE, "application/json")
            .header("webhook-id", &self.id)
            .header("webhook-timestamp", now)
            .header("webhook-signature", format!("v1,{}", STANDARD.encode(signature)))
            .body(self.body.clone().into())
    }
}

impl Key {
    /// The variable's or else the state directory's, which is made on first use.
    pub(super) fn find(state: &Path) -> Result<Self, GatewayError> {
        let (text, place) = match std::env::var(KEY_VARIABLE) {
            Ok(text) => (text, format!("${KEY_VARIABLE}")),
            Err(_) => {
                let path = state.join(KEY_FILE);
                if !path.exists() {
                    let key = format!("{KEY_PREFIX}{}", STANDARD.encode(random::<32>()?));
                    files::write_new(&path, &StoredKey { key })?;
                }
                (files::read::<StoredKey>(&path)?.key, path.display().to_string())
            }
        };
        let bytes = match text.trim().strip_prefix(KEY_PREFIX) {
            Some(encoded) => STANDARD.decode(encoded).unwrap_or_default(),
            None => text.trim().into(),
        };
        if bytes.len() < MIN_KEY {
            let why = format!(
                "{place} must hold {MIN_KEY} bytes or more: as they are, or in Base64 after `{KEY_PREFIX}`"
            );
            return Err(Problem::Webhook(why).into());
        }
        Ok(Self { hmac: hmac::Key::new(hmac::HMAC_SHA256, &bytes), place })
    }
}
