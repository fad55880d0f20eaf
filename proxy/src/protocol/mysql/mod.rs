//! MySQL and MariaDB. The server speaks first, and a client needs its true version and connection number. So there
//! are two decisions: one to fetch that greeting, and one for the login, once the client has named its database.

mod link;
mod login;
mod wire;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use cellgate_vault_adapter::Password;

use self::link::Link;
use self::wire::{Greeting, NATIVE, Packets, Response, SHA2};
use crate::checkpoint::Transfer;
use crate::database::{Account, Login, Peer, Session, Stop};
use crate::net::{Client, Dialled};

/// A client that has been greeted.
struct Greeted {
    transfer: Arc<Transfer>,
    origin: (Dialled, Greeting),
    offered: Greeting,
    first_packet: Bytes,
}

pub(crate) async fn serve(session: &Session<'_>, client: &mut Client) {
    let mut client = Link { peer: Peer::new(client), sequence: 0 };
    let served = match Box::pin(greet(session, &mut client)).await {
        Ok(greeted) => {
            if wire::asks_for_tls(&greeted.first_packet) {
                let Ok(secured) = session.secure(client.peer).await else { return };
                client.peer = secured;
            }
            start(session, &mut client, greeted).await
        }
        Err(stop) => Err(stop),
    };
    if let Err(stop) = served {
        let sequence = client.sequence;
        let spell = |reason, text: &str| wire::packet(sequence, &wire::error(reason, text, sequence == 0));
        Box::pin(session.end(client.peer, stop, spell, |error| wire::packet(sequence, error))).await;
    }
}

async fn greet(session: &Session<'_>, client: &mut Link<'_>) -> Result<Greeted, Stop> {
    let login = Login { database: None, after: None, screen: |_: &Account| Ok(()) };
    let clearance = session.clear(login, Some(&mut client.peer)).await?;
    let origin = session.upstream(&clearance, login::greet(session, &clearance)).await?;
    let offered = origin.1.for_client(std::array::from_fn(|_| fastrand::u8(b'A'..=b'Z')));
    client.send(&offered.to_bytes()).await?;
    clearance.progress.complete.store(true, Relaxed);
    let first_packet = receive(session, client).await?;
    Ok(Greeted { transfer: clearance.into_transfer(), origin, offered, first_packet })
}

async fn start(session: &Session<'_>, client: &mut Link<'_>, greeted: Greeted) -> Result<(), Stop> {
    let Greeted { transfer, origin, offered, mut first_packet } = greeted;
    if wire::asks_for_tls(&first_packet) {
        first_packet = receive(session, client).await?;
    }
    let response = Response::read(&first_packet, &offered).map_err(|fault| session.refuse(fault))?;
    let (plugin, proof) = proof(session, client, &offered, &response).await?;
    let gives_none = matches!(*proof, [] | [0]);
    let screen = |account: &Account| {
        let placeholder = Password::of_placeholder(&account.placeholder);
        let scramble = if plugin == SHA2 { Password::mysql_sha2 } else { Password::mysql_native };
        account.check_user(&response.user)?;
        account.check_password(gives_none || proof == scramble(&placeholder, &offered.nonce))
    };
    let login = Login { database: Some(&response.database), after: Some(&transfer), screen };
    let clearance = session.clear(login, Some(&mut client.peer)).await?;
    drop((transfer, first_packet));

    let logging_in = Box::pin(login::log_in(session, &clearance, origin, &response));
    let (mut logged_in, accepted) = session.upstream(&clearance, logging_in).await?;
    if plugin == SHA2 && !gives_none {
        client.send(&[1, 3]).await?;
    }
    logged_in.origin.input = client.packet(&accepted).as_slice().into();
    // From here on, a refusal answers a command.
    client.sequence = 1;
    logged_in
        .relay(session, clearance, &mut client.peer, Packets::new(response.database), wire::replies())
        .await
}

/// A client that prefers another plugin than the greeting's may have sent no proof yet.
async fn proof(
    session: &Session<'_>,
    client: &mut Link<'_>,
    offered: &Greeting,
    response: &Response,
) -> Result<(&'static [u8], Bytes), Stop> {
    let sent = Bytes::copy_from_slice(&response.proof);
    match response.plugin.as_deref() {
        None => Ok((NATIVE, sent)),
        Some(plugin) if plugin == offered.plugin => Ok((offered.plugin, sent)),
        Some(other) => {
            let plugin = wire::known_plugin(other).unwrap_or(offered.plugin);
            client.send(&wire::switch_to(plugin, &offered.nonce)).await?;
            Ok((plugin, receive(session, client).await?))
        }
    }
}

async fn receive(session: &Session<'_>, client: &mut Link<'_>) -> Result<Bytes, Stop> {
    let payload = session.in_time(async { Ok(client.receive().await?) }).await?;
    payload.ok_or_else(|| session.refuse(wire::bad("something else")).into())
}
