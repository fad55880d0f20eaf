//! `serve --webhook`: each sign, question and revocation as a signed message. A message waits in the state directory
//! until it is delivered, so it outlasts an outage and a restart.

mod message;
mod outbox;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use cellgate_certs::Roots;
use cellgate_vault_adapter::{OwnerClient, OwnerDialler, retry_after};
use http::{StatusCode, Uri};
use tokio::sync::Notify;
use tokio::sync::broadcast::error::RecvError;
use tokio::task::block_in_place;

use self::message::{Key, Message};
use self::outbox::Outbox;
use crate::alert::Alert;
use crate::error::{GatewayError, Problem};
use crate::events::{Event, EventKind, Subscription};
use crate::process::tell_owner;
use crate::status::Question;

const TIME_LIMIT: Duration = Duration::from_secs(15);
/// The first and the longest pause between attempts.
const PAUSES: (Duration, Duration) = (Duration::from_millis(500), Duration::from_mins(1));
const MAX_RETRY_AFTER: Duration = Duration::from_mins(5);
const MAX_AGE: Duration = Duration::from_hours(24);

pub(crate) struct Webhook {
    url: Uri,
    key: Key,
    client: OwnerClient,
    outbox: Outbox,
    added: Notify,
}

enum Failure {
    /// It is about this message, so the next may do better.
    Refused(StatusCode),
    /// With how long the receiver asks to be left alone.
    Unavailable(String, Option<Duration>),
}

impl Webhook {
    /// `given` is a URL, or `file:PATH` for one that is a secret, as Slack's are.
    pub(crate) fn open(given: &str, state: &Path) -> Result<Arc<Self>, GatewayError> {
        let text = match given.strip_prefix("file:") {
            Some(path) => std::fs::read_to_string(path)
                .map_err(|cause| Problem::Webhook(format!("cannot read {path}: {cause}")))?,
            None => given.to_owned(),
        };
        let is_usable = |url: &Uri| {
            matches!(url.scheme_str(), Some("http" | "https"))
                && url.authority().is_some_and(|it| !it.as_str().contains('@'))
        };
        let url =
            text.trim_start_matches('\u{feff}').trim().parse().ok().filter(is_usable).ok_or_else(|| {
                Problem::Webhook(
                    "give an http or https URL with no user name, or file:PATH that holds one".into(),
                )
            })?;
        let roots = Roots::load(&[])?;
        let client = OwnerClient::new(OwnerDialler::of_environment(), Arc::new(move || roots.client()));
        let (key, outbox) = (Key::find(state)?, Outbox::open(state)?);
        Ok(Arc::new(Self { url, key, client, outbox, added: Notify::new() }))
    }

    pub(crate) fn notice(&self) -> String {
        format!("alerts go to {}, signed with the key in {}", self.name(), self.key.place)
    }

    /// How many messages are still to be delivered.
    pub(crate) fn waiting(&self) -> usize {
        self.outbox.len()
    }

    /// Call inside the runtime. It goes on until that stops.
    pub(crate) fn spawn(self: &Arc<Self>, events: Subscription) {
        tokio::spawn(Arc::clone(self).collect(events));
        tokio::spawn(Arc::clone(self).deliver());
    }

    /// Call it when the gateway that this one replaced has ended, perhaps with messages undelivered.
    pub(crate) fn take_up_leftovers(&self) {
        block_in_place(|| self.outbox.take_up()).unwrap_or_else(tell_owner);
        self.added.notify_one();
    }

    /// Without the path or query, which may hold a token.
    fn name(&self) -> &str {
        self.url.authority().map_or("", |authority| authority.as_str())
    }

    async fn collect(self: Arc<Self>, mut events: Subscription) {
        loop {
            let message = match events.recv().await {
                Ok(event) => alert(&event).map(|alert| Message::of(&alert)),
                Err(RecvError::Lagged(count)) => Some(Message::of_loss(count)),
                Err(RecvError::Closed) => return,
            };
            if let Some(message) = message {
                block_in_place(|| self.outbox.add(message)).unwrap_or_else(tell_owner);
                self.added.notify_one();
            }
        }
    }

    /// One at a time, in order. The owner is told once of each outage.
    async fn deliver(self: Arc<Self>) {
        let (mut pause, name) = (Duration::ZERO, self.name());
        loop {
            let Some(message) = self.outbox.first() else {
                self.added.notified().await;
                continue;
            };
            match self.post(&message).await {
                Err(Failure::Unavailable(cause, asked)) if message.age() < MAX_AGE => {
                    if pause.is_zero() {
                        tell_owner(format_args!(
                            "the webhook at {name} is not taking alerts, which wait: {cause}"
                        ));
                    }
                    pause = (pause * 2).clamp(PAUSES.0, PAUSES.1);
                    tokio::time::sleep(asked.unwrap_or_default().min(MAX_RETRY_AFTER).max(pause)).await;
                    continue;
                }
                Err(Failure::Unavailable(..)) => {
                    tell_owner(format_args!("an alert waited a day for {name}, and is dropped"))
                }
                Err(Failure::Refused(status)) => {
                    tell_owner(format_args!("the webhook at {name} refused an alert: {status}"))
                }
                Ok(()) => {}
            }
            pause = Duration::ZERO;
            block_in_place(|| self.outbox.remove(&message)).unwrap_or_else(tell_owner);
        }
    }

    async fn post(&self, message: &Message) -> Result<(), Failure> {
        let unavailable = |cause: String| Failure::Unavailable(cause, None);
        let request =
            message.request(&self.url, &self.key).map_err(|cause| unavailable(cause.to_string()))?;
        let sent = tokio::time::timeout(TIME_LIMIT, self.client.send(request)).await;
        let response =
            sent.unwrap_or_else(|_| Err("it did not answer in time".into())).map_err(unavailable)?;
        match response.status() {
            status if status.is_success() => Ok(()),
            status if matches!(status.as_u16(), 400 | 413 | 422) => Err(Failure::Refused(status)),
            status => {
                Err(Failure::Unavailable(format!("it answered {status}"), retry_after(response.headers())))
            }
        }
    }
}

/// No policy has a say in this, so no tenant can silence it.
fn alert(Event { cell, kind }: &Event) -> Option<Alert> {
    let cell = cell.to_string();
    match kind {
        EventKind::Sign(alarm) => Some(Alert::Sign { cell, alarm: alarm.clone() }),
        EventKind::Revoked(by) if !by.is_empty() => Some(Alert::Revoked { cell, by: by.clone() }),
        EventKind::QuestionAsked(question) => {
            let mut question = question.clone();
            // A request's values stay on this machine, as they stay out of the log.
            if let Question::Traffic { about, .. } = &mut question {
                about.preview.clear();
            }
            Some(Alert::Question(question))
        }
        _ => None,
    }
}
