//! The dynamic secrets that a session has taken out. Every field of one path comes from one lease.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::api::Api;
use super::login;
use super::read::{Fields, read};
use crate::error::Problem;

/// How long Vault's word on a lease is taken without asking again, or a quarter of the lease if that is less.
const TRUSTED_FOR: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Leases {
    /// By path. Each is locked for the length of a read.
    current: Mutex<HashMap<String, Arc<tokio::sync::Mutex<Option<Lease>>>>>,
    /// When each ends, by its ID. One that was replaced stays, since a request may still be using it.
    outstanding: Mutex<HashMap<String, Instant>>,
}

struct Lease {
    id: String,
    fields: Fields,
    is_renewable: bool,
    is_shared: bool,
    /// As first granted.
    length: Duration,
    confirmed: Instant,
    /// From `confirmed`.
    life: Duration,
}

impl Leases {
    /// The fields at `path`, and how much longer they are good.
    pub(super) async fn read(&self, api: &Api, path: &str) -> Result<(Fields, Option<Duration>), Problem> {
        let slot = Arc::clone(self.current.lock().entry(path.to_owned()).or_default());
        let mut slot = slot.lock().await;
        if let Some(lease) = slot.as_mut()
            && (lease.confirmed.elapsed() < TRUSTED_FOR.min(lease.life / 4) || self.extend(api, lease).await)
        {
            return Ok((lease.fields.clone(), Some(left_of(lease.life, lease.confirmed)?)));
        }
        *slot = None;

        let asked = Instant::now();
        let answer = read(api, path).await?;
        let Some(length) = answer.life.filter(|_| !answer.lease_id.is_empty()) else {
            return Ok((answer.data, answer.life.map(|life| left_of(life, asked)).transpose()?));
        };
        let lease = slot.insert(Lease {
            id: answer.lease_id,
            fields: answer.data,
            is_renewable: answer.renewable,
            is_shared: answer.is_shared,
            length,
            confirmed: asked,
            life: length,
        });
        self.confirm(api, lease, asked, length).await;
        // A proxy's cache repeats the duration that the lease had at first.
        if lease.is_shared {
            self.extend(api, lease).await;
        }
        Ok((lease.fields.clone(), Some(left_of(lease.life, lease.confirmed)?)))
    }

    /// The IDs of the leases that have not run out.
    pub(super) fn outstanding(&self) -> Vec<String> {
        let outstanding = self.outstanding.lock();
        outstanding.iter().filter(|(_, ends)| **ends > Instant::now()).map(|(id, _)| id.clone()).collect()
    }

    /// Renews it, or asks how long it has left. False if it is gone or near its end.
    async fn extend(&self, api: &Api, lease: &mut Lease) -> bool {
        let (action, field) =
            if lease.is_renewable { ("renew", "/lease_duration") } else { ("lookup", "/data/ttl") };
        let asked = Instant::now();
        let reply = api.call(&format!("sys/leases/{action}"), Some(json!({ "lease_id": lease.id }))).await;
        let answer = reply.and_then(|reply| reply.json::<Value>()).unwrap_or_default();
        let seconds = answer.pointer(field).and_then(Value::as_u64).and_then(|it| u32::try_from(it).ok());
        let Some(granted) = seconds.map(|seconds| Duration::from_secs(seconds.into())) else { return false };
        self.confirm(api, lease, asked, granted).await;
        granted > lease.length / 3
    }

    async fn confirm(&self, api: &Api, lease: &mut Lease, asked: Instant, granted: Duration) {
        if !lease.is_shared {
            let mut outstanding = self.outstanding.lock();
            outstanding.retain(|_, ends| *ends > asked);
            outstanding.insert(lease.id.clone(), Instant::now() + granted);
        }
        // A lease ends with the token that took it out.
        let life = login::time_left(api).await.map_or(granted, |token| token.min(granted));
        (lease.confirmed, lease.life) = (asked, life);
    }
}

/// Revoking is not in Vault's default policy. Renewing is, and can cut a lease down to a second.
pub(super) async fn give_back(api: &Api, id: &str) {
    let revoked = api.call("sys/leases/revoke", Some(json!({ "lease_id": id }))).await;
    if !revoked.is_ok_and(|reply| reply.status.is_success()) {
        drop(api.call("sys/leases/renew", Some(json!({ "lease_id": id, "increment": 1 }))).await);
    }
}

fn left_of(life: Duration, since: Instant) -> Result<Duration, Problem> {
    life.checked_sub(since.elapsed()).filter(|left| !left.is_zero()).ok_or(Problem::LeaseOver)
}
