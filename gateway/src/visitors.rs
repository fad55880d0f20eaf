//! Who may use a port that a cell has on the host, and the record of who did or tried.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cellgate_audit::{Log, NewRecord};
use cellgate_policy_lang::Reason;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;

/// Any user can knock, and must not be able to fill the cell's log.
const MAX_REFUSALS: u32 = 20;
const WINDOW: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, Debug, Deserialize, Serialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Refused {
    #[error(
        "This port serves only the cell's owner and root, and the client is user {0}. Others need \
         `attach --listen --token`, or for a published port `[cell] publish_to_all_users = true`."
    )]
    OtherUser(u32),
    #[error(
        "This port serves only the cell's owner and root, and the kernel could not say who the client is."
    )]
    UnknownUser,
    #[error("This cell's token is the proxy password. `cellgate env CELL` prints it.")]
    NoToken,
    #[error("The owner has cut this cell off. Nothing more will pass.")]
    Revoked,
}

/// A connection from the host.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) struct Visit {
    pub(crate) port: u16,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) refused: Option<Refused>,
    /// How many refusals before this one were too many to record.
    #[serde(default)]
    pub(crate) left_out: u64,
}

/// Records one cell's visits.
#[derive(Clone)]
pub(crate) struct Visitors {
    record: Arc<dyn Fn(Visit) -> bool + Send + Sync>,
    refusals: Arc<Mutex<Refusals>>,
}

struct Refusals {
    since: Instant,
    recorded: u32,
    left_out: u64,
}

pub(crate) fn require_owner(stream: &TcpStream) -> Result<(), Refused> {
    let user = stream.peer_addr().and_then(|client| cellgate_cell::local_user(client, stream.local_addr()?));
    match user.map_err(|_| Refused::UnknownUser)? {
        user if user == 0 || user == rustix::process::geteuid().as_raw() => Ok(()),
        user => Err(Refused::OtherUser(user)),
    }
}

impl Visit {
    pub(crate) fn record(self) -> NewRecord<'static> {
        let Some(why) = self.refused else { return NewRecord::inbound(self.port) };
        let reason = if matches!(why, Refused::Revoked) { Reason::Revoked } else { Reason::UserNotAllowed };
        let detail = match self.left_out {
            0 => why.to_string(),
            count => format!("{why} {count} refusals before this one were too many to record."),
        };
        NewRecord::inbound_refused(self.port, reason, detail)
    }
}

impl Visitors {
    pub(crate) fn in_log(log: &Arc<Log>) -> Self {
        let log = Arc::clone(log);
        Self::new(move |visit| log.write(visit.record()).is_ok())
    }

    /// `record` says whether it could.
    pub(crate) fn new(record: impl Fn(Visit) -> bool + Send + Sync + 'static) -> Self {
        let refusals = Refusals { since: Instant::now(), recorded: 0, left_out: 0 };
        Self { record: Arc::new(record), refusals: Arc::new(refusals.into()) }
    }

    /// False if the visit could not be recorded, and so must not be served.
    pub(crate) fn admit(&self, port: u16) -> bool {
        (self.record)(Visit { port, refused: None, left_out: 0 })
    }

    pub(crate) fn refuse(&self, port: u16, why: Refused) {
        let mut refusals = self.refusals.lock();
        if refusals.since.elapsed() >= WINDOW {
            (refusals.since, refusals.recorded) = (Instant::now(), 0);
        }
        if refusals.recorded < MAX_REFUSALS
            && (self.record)(Visit { port, refused: Some(why), left_out: refusals.left_out })
        {
            (refusals.recorded, refusals.left_out) = (refusals.recorded + 1, 0);
        } else {
            refusals.left_out += 1;
        }
    }
}
