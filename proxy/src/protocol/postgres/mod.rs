//! PostgreSQL. The client is asked for no password, since one that has none would give up.

mod login;
mod wire;

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use cellgate_policy_lang::{Origin, Reason};
use parking_lot::Mutex;

use self::wire::{Opening, Queries, Startup};
use crate::checkpoint::{Fault, Transfer};
use crate::database::{Account, Login, Peer, Session, Stop, TLS_HANDSHAKE, malformed};
use crate::net::Client;

/// One cell's sessions, by the keys that cancel their queries. A cell can cancel no others.
#[derive(Default)]
pub(crate) struct Postgres(Mutex<HashMap<(Origin, Bytes), Cancellable>>);

#[derive(Clone)]
struct Cancellable {
    database: String,
    transfer: Weak<Transfer>,
}

/// Takes a session's entry out again.
struct Listed<'a>(&'a Postgres, (Origin, Bytes));

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}

impl Postgres {
    pub(crate) async fn serve(&self, session: &Session<'_>, client: &mut Client) {
        let Some(first) = client.first_byte().await else { return };
        let (mut client, mut wants_tls, mut is_secure) = (Peer::new(client), first == TLS_HANDSHAKE, false);
        let served = loop {
            if wants_tls {
                let Ok(secured) = session.secure(client).await else { return };
                (client, is_secure) = (secured, true);
            }
            wants_tls = true;
            match session.in_time(opening(session, &mut client, is_secure)).await {
                Ok(Opening::Tls | Opening::Gss) => {}
                Ok(Opening::Cancel(key)) => break Box::pin(self.cancel(session, &mut client, key)).await,
                Ok(Opening::Startup(startup)) => break self.start(session, &mut client, startup).await,
                Err(stop) => break Err(stop),
            }
        };
        if let Err(stop) = served {
            Box::pin(session.end(client, stop, wire::error, |error| wire::message(b'E', &[error]))).await;
        }
    }

    async fn start(
        &self,
        session: &Session<'_>,
        client: &mut Peer<'_>,
        startup: Startup,
    ) -> Result<(), Stop> {
        let screen = |account: &Account| account.check_user(&startup.user);
        let login = Login { database: Some(&startup.database), after: None, screen };
        let clearance = session.clear(login, Some(client)).await?;
        let (logged_in, key) =
            session.upstream(&clearance, Box::pin(login::log_in(session, &clearance, &startup))).await?;
        let _listed = key.map(|key| {
            let (key, transfer) = ((session.origin().clone(), key), Arc::downgrade(&clearance));
            self.0.lock().insert(key.clone(), Cancellable { database: startup.database, transfer });
            Listed(self, key)
        });
        logged_in.relay(session, clearance, client, Queries, wire::replies()).await
    }

    async fn cancel(&self, session: &Session<'_>, client: &mut Peer<'_>, key: Vec<u8>) -> Result<(), Stop> {
        let request = wire::cancel_request(&key);
        let found = self.0.lock().get(&(session.origin().clone(), key.into())).cloned();
        let Some((running, database)) = found.and_then(|it| Some((it.transfer.upgrade()?, it.database)))
        else {
            let why = "It would cancel the query of a session that this cell does not have open.";
            return Err(session.refuse(Fault::new(Reason::ForeignCredential, why)).into());
        };
        let login = Login { database: Some(&database), after: Some(&running), screen: |_: &Account| Ok(()) };
        let clearance = session.clear(login, None).await?;
        drop(running);
        let sent = async {
            let mut origin = login::connect(session, &clearance).await?.0.origin;
            origin.send(&request).await?;
            // It answers by hanging up, and the client waits for that before its next query.
            origin.read(1).await.unwrap_or_default();
            Ok(())
        };
        session.upstream(&clearance, sent).await?;
        clearance.progress.complete.store(true, Relaxed);
        Ok(client.close().await?)
    }
}

/// Declines GSSAPI encryption, and agrees to TLS, which the caller must then start.
async fn opening(session: &Session<'_>, client: &mut Peer<'_>, is_secure: bool) -> Result<Opening, Stop> {
    let mut has_declined = false;
    loop {
        let length =
            wire::opening_length(client.take_array().await?).map_err(|fault| session.refuse(fault))?;
        match Opening::read(&client.take(length).await?).map_err(|fault| session.refuse(fault))? {
            Opening::Gss if !is_secure && !has_declined => client.send(b"N").await?,
            Opening::Tls if !is_secure => {
                return client.send(b"S").await.map_or(Err(Stop::Gone), |()| Ok(Opening::Tls));
            }
            Opening::Tls | Opening::Gss => {
                return Err(session
                    .refuse(malformed(session.protocol, "a second request for encryption"))
                    .into());
            }
            opening => return Ok(opening),
        }
        has_declined = true;
    }
}
