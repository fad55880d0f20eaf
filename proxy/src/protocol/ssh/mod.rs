//! SSH. cellgate is the cell's server and the origin's client, so the key stays outside and each channel is decided.
//!
//! ```text
//!  cell ─▶ server ─▶ start ─▶ channel: clear, then log in ─▶ relay ◀─▶ origin
//!                               └─▶ signing, for cellgate.internal
//! ```
//!
//! Nothing is dialled until a channel has been cleared, and nothing passes but what is named here.

mod channel;
mod command;
mod object;
mod origin;
mod push;
mod relay;
mod server;
mod signing;
mod start;

use std::sync::{Arc, OnceLock};

use cellgate_certs::Authority;
use cellgate_policy_lang::Reason;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use russh::server::Handle;
use tokio::io::BufReader;
use tokio::sync::mpsc;

use self::origin::Logins;
use self::server::{Login, Opened, Server};
use self::start::CellChannel;
use crate::checkpoint::{Checkpoint, Connection, Fault, Kind, Reservation, Width};
use crate::net::{Client, Dialler};

/// Where `cellgate.internal` signs git objects.
pub(crate) const PORT: u16 = 22;
const KIB: u32 = 1024;
/// Two packets, so that one read takes a packet with its length.
const READ_BUFFER: usize = 64 * 1024;
/// That, and the largest packet that the library takes.
const CONNECTION_MEMORY: usize = READ_BUFFER + 256 * 1024;
/// For each channel. The peer's grants of window queue up here while the other side is not reading, and once
/// the queue is full the whole connection waits.
const MAX_QUEUED: usize = 4096;

/// What one connection's channels share.
struct Session<'a> {
    checkpoint: &'a Arc<Checkpoint>,
    dialler: &'a Dialler,
    connection: &'a Arc<Connection>,
    cell: Handle,
    login: Arc<OnceLock<Login>>,
    logins: Logins,
    width: Width,
}

pub(crate) async fn serve(
    checkpoint: &Arc<Checkpoint>,
    dialler: &Dialler,
    authority: &Authority,
    connection: &Arc<Connection>,
    mut client: Client,
) {
    // The cell's connection counts as open until the origin has all that was sent on it.
    let _slot = client.slot.take();
    let _buffers = match checkpoint.reserve_memory(CONNECTION_MEMORY).await {
        Ok(reserved) => reserved,
        Err(fault) => return drop(checkpoint.refuse(connection, Kind::Connect, fault)),
    };
    let mut reserved = checkpoint.spare_memory(channel_memory(Width::Wide));
    let width = if reserved.is_some() { Width::Wide } else { Width::Narrow };
    let (opens, mut opened) = mpsc::unbounded_channel();
    let server = Server::new(checkpoint, connection, opens);
    let login = Arc::clone(&server.login);
    let settings = server::settings(authority, window(width));
    let (cell, running) =
        match russh::server::start_stream(settings, BufReader::with_capacity(READ_BUFFER, client), server)
            .await
        {
            Ok(started) => started,
            Err(error) => return record_failed_handshake(checkpoint, connection, Some(error)),
        };

    let session = Session { checkpoint, dialler, connection, cell, login, logins: Logins::default(), width };
    let mut channels = FuturesUnordered::new();
    let ended = {
        let mut running = Box::pin(running);
        loop {
            tokio::select! {
                ended = &mut running => break ended,
                Some(channel) = opened.recv() => channels.push(session.serve(channel, reserved.take())),
                Some(()) = channels.next() => {}
            }
        }
    };
    if session.login.get().is_none() {
        record_failed_handshake(checkpoint, connection, ended.err());
    }
    while channels.next().await.is_some() {}
    session.logins.end().await;
}

impl Session<'_> {
    async fn serve(&self, Opened { channel, reply, is_gone }: Opened, reserved: Option<Reservation>) {
        let reserving = async {
            match reserved {
                Some(reserved) => Ok(reserved),
                None => self.checkpoint.reserve_memory(channel_memory(self.width)).await,
            }
        };
        let _reserved = match is_gone.run_until_cancelled(reserving).await {
            Some(Ok(reserved)) => reserved,
            Some(Err(fault)) => {
                self.checkpoint.refuse(self.connection, Kind::Connect, fault);
                return reply.reject(russh::ChannelOpenFailure::ResourceShortage).await;
            }
            None => return,
        };
        reply.accept().await;
        let mut cell = CellChannel::new(channel, is_gone);
        let served = match cell.start().await {
            Ok(None) => Ok(()),
            Ok(Some(start)) if self.connection.origin.host.is_cellgate() => {
                signing::serve(self, &mut cell, start).await
            }
            Ok(Some(start)) => channel::serve(self, &mut cell, start).await,
            Err(fault) => Err(self.checkpoint.refuse(self.connection, Kind::Connect, fault)),
        };
        cell.end(served.err()).await;
    }
}

/// What each side may send ahead on one channel.
fn window(width: Width) -> u32 {
    match width {
        Width::Wide => 2048 * KIB,
        Width::Narrow => 128 * KIB,
    }
}

/// In each direction, a window that is being passed on and one that has arrived meanwhile; and the queues.
fn channel_memory(width: Width) -> usize {
    (4 * window(width) + 512 * KIB) as usize
}

fn record_failed_handshake(
    checkpoint: &Checkpoint,
    connection: &Arc<Connection>,
    error: Option<russh::Error>,
) {
    let fault = match error {
        Some(russh::Error::Version) => Fault::new(
            Reason::ProtocolNotAllowed,
            "The rule logs in over SSH, so nothing else passes on this port, and the program did not speak SSH 2.",
        ),
        Some(russh::Error::NoCommonAlgo { ours, .. }) => Fault::new(
            Reason::ProtocolNotAllowed,
            format!("The SSH client offers none of {}. Let it use one of them.", ours.join(", ")),
        ),
        _ => Fault::new(
            Reason::HandshakeAbandoned,
            "The SSH client hung up before it logged in. If it did not know the host key, give it the lines \
             from http://cellgate.internal/known_hosts.",
        ),
    };
    checkpoint.refuse(connection, Kind::Connect, fault);
}
