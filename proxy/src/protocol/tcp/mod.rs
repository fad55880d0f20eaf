//! A connection that its rules allow by host and port alone: relayed untouched, once its first bytes agree.

mod relay;
mod splice;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use self::relay::{Stop, relay};
use crate::checkpoint::{Action, Checkpoint, Connection, Kind, Refusal};
use crate::net::{Client, Dialler, Spare, close_in_order, in_time};

/// What became of a connection that was not refused.
pub(crate) enum Relayed {
    /// It has ended, whole or broken.
    Ended,
    /// Its requests must be read: it has proved to be HTTP, or a policy that has just come into force says so.
    NeedsRequests(Option<Spare>),
}

struct Connect<'a>(&'a mut Client);

impl Action for Connect<'_> {
    fn kind(&self) -> Kind {
        Kind::Connect
    }

    async fn abandoned(&mut self) {
        self.0.hung_up().await;
    }
}

pub(crate) async fn serve(
    checkpoint: &Arc<Checkpoint>,
    dialler: &Dialler,
    connection: &Arc<Connection>,
    client: &mut Client,
) -> Result<Relayed, Refusal> {
    let (cleared, _) = Box::pin(Arc::clone(checkpoint).clear(connection, Connect(client))).await;
    let Some(clearance) = cleared? else { return Ok(Relayed::NeedsRequests(None)) };
    let dialled = Box::pin(in_time(&connection.origin, dialler.dial(&clearance))).await;
    let transfer = clearance.into_transfer();
    let origin = dialled.and_then(|origin| transfer.reaches(origin.address).map(|()| origin));
    let origin = origin.map_err(|fault| transfer.fail(fault))?;

    let relayed = match relay(client, &origin, &transfer, checkpoint).await {
        Ok(()) => Relayed::Ended,
        Err(Stop::Http) => {
            Relayed::NeedsRequests(close_in_order(&origin.stream).ok().map(|()| origin.spare(&transfer)))
        }
        Err(Stop::Broken) => {
            drop(origin);
            Box::pin(client.delivered()).await;
            return Ok(Relayed::Ended);
        }
        Err(Stop::Refused(fault)) => return Err(transfer.fail(fault)),
    };
    transfer.progress.complete.store(true, Relaxed);
    Ok(relayed)
}
