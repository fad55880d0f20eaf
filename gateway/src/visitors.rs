//! Who may use a port that a cell has on the host, and the record of who did or tried.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cellgate_policy_lang::Reason;
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio::sync::Mutex;

use crate::process::blocking;

/// Any user can connect, and must not be able to fill the cell's log.
const MAX_REFUSALS: u32 = 20;
const WINDOW: Duration = Duration::from_mins(1);

/// Why a client of such a port was turned away.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum VisitRefusal {
    /// It is neither the owner nor root.
    #[error(
        "This port serves only the cell's owner and root, and the client is user {0}. Others need \
         `attach --listen --token`, or for a published port `[cell] publish_to_all_users = true`."
    )]
    OtherUser(u32),
    /// Its user could not be found.
    #[error(
        "This port serves only the cell's owner and root, and the kernel could not say who the client is."
    )]
    UnknownUser,
    /// It did not show the token.
    #[error("This cell's token is the proxy password. `cellgate env CELL` prints it.")]
    NoToken,
    /// The cell is revoked.
    #[error("The owner has cut this cell off. Nothing more will pass.")]
    Revoked,
}

/// A connection from the host.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct VisitReport {
    /// The port that it came to.
    pub port: u16,
    /// Why it was turned away, if it was.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refused: Option<VisitRefusal>,
    /// How many refusals before this one were too many to record.
    #[serde(default)]
    pub left_out: u64,
}

/// Limits how many of one cell's refusals are recorded.
#[derive(Clone, Default)]
pub(crate) struct RefusalLimit(Arc<Mutex<Window>>);

#[derive(Default)]
struct Window {
    start: Option<Instant>,
    recorded: u32,
    left_out: u64,
}

/// Admits a client on this machine that is the owner, or root.
pub async fn require_owner(stream: &TcpStream) -> Result<(), VisitRefusal> {
    let ends = stream.peer_addr().ok().zip(stream.local_addr().ok());
    let user =
        blocking(move || Ok(ends.and_then(|(client, own)| cellgate_cell::local_user(client, own).ok())));
    match user.await.ok().flatten().ok_or(VisitRefusal::UnknownUser)? {
        user if user == 0 || user == rustix::process::geteuid().as_raw() => Ok(()),
        user => Err(VisitRefusal::OtherUser(user)),
    }
}

impl VisitReport {
    /// The reason and the detail for its record, if it was turned away.
    pub fn refusal(self) -> Option<(Reason, String)> {
        let why = self.refused?;
        let reason =
            if matches!(why, VisitRefusal::Revoked) { Reason::Revoked } else { Reason::UserNotAllowed };
        let detail = match self.left_out {
            0 => why.to_string(),
            count => format!("{why} {count} refusals before this one were too many to record."),
        };
        Some((reason, detail))
    }
}

impl RefusalLimit {
    /// Calls `record`, which says whether it could, unless too many have been recorded lately.
    pub(crate) async fn record<F: Future<Output = bool>>(
        &self,
        port: u16,
        why: VisitRefusal,
        record: impl FnOnce(VisitReport) -> F,
    ) {
        let mut window = self.0.lock().await;
        if window.start.is_none_or(|start| start.elapsed() >= WINDOW) {
            (window.start, window.recorded) = (Some(Instant::now()), 0);
        }
        if window.recorded < MAX_REFUSALS
            && record(VisitReport { port, refused: Some(why), left_out: window.left_out }).await
        {
            (window.recorded, window.left_out) = (window.recorded + 1, 0);
        } else {
            window.left_out += 1;
        }
    }
}
