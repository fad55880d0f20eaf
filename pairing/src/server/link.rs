//! One connection from a machine. Its first request shows whether the machine is approved.

use std::net::IpAddr;
use std::sync::Arc;

use bytes::Bytes;
use cellgate_certs::Trust;
use cellgate_gateway::{
    EventKind, Greeting, LiveCell, MachineConnection, Membership, Service, Subscription, may_allow_a_browser,
    programs_digest,
};
use cellgate_policy_lang::{Origin, Policy};
use cellgate_proxy::{Flow, Snapshot};
use h2::RecvStream;
use h2::server::{Builder, Connection, SendResponse};
use http::{Method, Request, Response, StatusCode};
use serde::Serialize;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_rustls::server::TlsStream;

use super::receipts::{MachineReceipts, Receipts, qualified};
use crate::protocol::{self, BoxError, CellConfig, SentCaller, Stream, from_header, read_json};

/// Bounds what one machine can make the gateway hold: uploads in flight, flows, and other requests.
const CONNECTION_WINDOW: u32 = 32 << 20;
const MAX_STREAMS: u32 = 4096;
const MAX_REQUESTS: usize = 4;
const MAX_SELF_DESCRIPTION: usize = 200;

type Exchange = (Request<RecvStream>, SendResponse<Bytes>);

pub(super) struct Link {
    connection: Connection<TlsStream<TcpStream>, Bytes>,
    handler: Arc<Handler>,
    first: Option<Exchange>,
}

/// Answers the requests of an approved machine.
struct Handler {
    machine: MachineConnection,
    service: Arc<Service>,
    receipts: Arc<MachineReceipts>,
}

impl Link {
    /// `None` if the machine has had the one answer that a stranger gets.
    pub(super) async fn greet(
        stream: TlsStream<TcpStream>,
        key: &str,
        address: IpAddr,
        service: Arc<Service>,
        receipts: &Receipts,
    ) -> Result<Option<Self>, BoxError> {
        let mut connection = Builder::new()
            .initial_window_size(protocol::STREAM_WINDOW)
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(protocol::MAX_HEAD)
            .handshake(stream)
            .await?;
        let (request, respond) = connection.accept().await.ok_or("the machine asked for nothing")??;
        let is_short = |it: &Greeting| it.version.len() + it.system.len() <= MAX_SELF_DESCRIPTION;
        let greeting =
            from_header(request.headers(), protocol::GREETING).filter(is_short).ok_or("no greeting")?;

        // Each is a task of its own, so that a stranger's time running out leaves nothing half done.
        let (gateway, own_key) = (Arc::clone(&service), key.to_owned());
        if request.uri().path() == protocol::JOIN {
            let asking = tokio::spawn(async move { gateway.ask_to_join(greeting, &own_key, address).await });
            answer(respond, StatusCode::OK, &asking.await?)?;
        } else if request.uri().path() == protocol::ENROL {
            let shown: String =
                from_header(request.headers(), protocol::INVITATION).ok_or("no invitation")?;
            let membership =
                tokio::spawn(async move { gateway.enrol(greeting, &own_key, &shown).await }).await?;
            let is_enrolled = matches!(membership, Membership::Enrolled { .. });
            answer(respond, if is_enrolled { StatusCode::OK } else { StatusCode::FORBIDDEN }, &membership)?;
        } else {
            match tokio::spawn(async move { gateway.connect_machine(greeting, &own_key).await }).await? {
                Ok(machine) => {
                    connection.set_target_window_size(CONNECTION_WINDOW);
                    return Ok(Some(Self {
                        connection,
                        handler: Arc::new(Handler { machine, service, receipts: receipts.of(key) }),
                        first: Some((request, respond)),
                    }));
                }
                Err(membership) => answer(respond, StatusCode::FORBIDDEN, &membership)?,
            }
        }
        connection.graceful_shutdown();
        while connection.accept().await.transpose()?.is_some() {}
        Ok(None)
    }

    /// Until the machine leaves or falls silent, or its proxy closes. That resets every flow that it carries.
    pub(super) async fn serve(mut self) {
        let (live, mut requests) = (Arc::clone(self.handler.machine.live()), JoinSet::new());
        let mut deadline = Instant::now() + protocol::SILENCE;
        loop {
            let next = async {
                match self.first.take() {
                    Some(first) => Some(first),
                    None => self.connection.accept().await?.ok(),
                }
            };
            let (request, respond) = tokio::select! {
                biased;
                () = live.proxy().settled() => return,
                () = sleep_until(deadline) => return,
                next = next => match next {
                    Some(exchange) => exchange,
                    None => return,
                },
            };
            if request.uri().path() == protocol::LEAVE {
                return self
                    .leave(respond)
                    .await
                    .unwrap_or_else(|error| tracing::debug!(%error, "a machine left unheard"));
            }
            if request.uri().path() == protocol::HEARTBEAT {
                deadline = Instant::now() + protocol::SILENCE;
                self.handler.machine.note_heartbeat();
            }
            while requests.try_join_next().is_some() {}
            if request.method() == Method::CONNECT {
                live.under_one_policy(|policy| self.handler.flow(policy, request, respond))
                    .unwrap_or_else(|error| tracing::debug!(%error, "a flow was dropped"));
            } else if requests.len() < MAX_REQUESTS {
                requests.spawn(Arc::clone(&self.handler).respond(request, respond));
            }
        }
    }

    async fn leave(mut self, respond: SendResponse<Bytes>) -> Result<(), BoxError> {
        self.handler.service.machine_has_left(&self.handler.machine).await?;
        answer(respond, StatusCode::OK, &())?;
        Ok(timeout(protocol::BEAT, async { while let Some(Ok(_)) = self.connection.accept().await {} })
            .await?)
    }
}

impl Handler {
    fn flow(
        &self,
        policy: &Policy,
        request: Request<RecvStream>,
        mut respond: SendResponse<Bytes>,
    ) -> Result<(), BoxError> {
        // A flood cannot be held back on a connection that other flows share, so it is turned away. The machine
        // reports each as an event, at the pace that events are taken.
        if !Self::is_current(&request, policy) || !self.machine.live().proxy().is_ready() {
            return answer(respond, StatusCode::CONFLICT, &());
        }
        let (head, body) = request.into_parts();
        let (host, port) = head.uri.host().zip(head.uri.port_u16()).ok_or("no host and port")?;
        let origin = Origin { host: host.parse()?, port };
        let caller: SentCaller = from_header(&head.headers, protocol::CALLER).ok_or("no caller")?;
        let cell = qualified(self.machine.live(), self.machine.greeting().cell.as_ref().ok_or("no cell")?);
        let stream = Stream::new(respond.send_response(Response::new(()), false)?, body);
        self.machine.live().proxy().accept(Flow::tunnelled(cell, caller.under(policy), origin, stream));
        Ok(())
    }

    /// Programs that were identified under another policy's names could slip a rule of this one.
    fn is_current(request: &Request<RecvStream>, policy: &Policy) -> bool {
        request.headers().get(protocol::EDITION).is_some_and(|theirs| *theirs == programs_digest(policy))
    }

    async fn respond(
        self: Arc<Self>,
        request: Request<RecvStream>,
        respond: SendResponse<Bytes>,
    ) -> Result<(), BoxError> {
        let live = self.machine.live();
        match request.uri().path() {
            protocol::HEARTBEAT => {
                let events = self.service.subscribe();
                let news = || {
                    if live.proxy().is_revoked() {
                        protocol::REVOKED.to_owned()
                    } else {
                        programs_digest(&live.proxy().snapshot().policy)
                    }
                };
                if request.headers().get(protocol::EDITION).is_some_and(|known| *known == news()) {
                    let beat = if self.service.is_in_fleet() { protocol::FLEET_BEAT } else { protocol::BEAT };
                    let _unchanged = timeout(beat, until_changed(events, live)).await;
                }
                answer(respond, StatusCode::OK, &news())
            }
            _ if live.proxy().is_revoked() => answer(respond, StatusCode::FORBIDDEN, &Membership::Revoked),
            protocol::CELL => answer(respond, StatusCode::OK, &cell_config(live, self.service.is_in_fleet())),
            protocol::EVENTS => {
                let batch = read_json(request.into_body()).await?;
                // A task of its own, so that a broken connection does not stop it halfway.
                match tokio::spawn(Arc::clone(&self.receipts).record(Arc::clone(live), batch)).await? {
                    Ok(()) => answer(respond, StatusCode::OK, &()),
                    Err(_) => answer(respond, StatusCode::FORBIDDEN, &Membership::Closed),
                }
            }
            _ => answer(respond, StatusCode::NOT_FOUND, &()),
        }
    }
}

/// Also returns if events were missed, since one of them may have been such a change.
async fn until_changed(mut events: Subscription, live: &LiveCell) {
    while let Ok(event) = events.recv().await {
        if event.cell == *live.name() && matches!(event.kind, EventKind::Reloaded | EventKind::Revoked(_)) {
            return;
        }
    }
}

fn cell_config(live: &LiveCell, is_fleet: bool) -> CellConfig {
    let Snapshot { policy, roots, vault, .. } = &*live.proxy().snapshot();
    CellConfig {
        edition: programs_digest(policy),
        policy: policy.cell_part(),
        trusted: Trust::additions(live.proxy().authority(), roots),
        for_browsers: may_allow_a_browser(policy),
        variables: vault.placeholder_variables(),
        home_files: vault.placeholder_files(),
        ssh: policy.ssh_setup(|| live.proxy().authority().ssh_public_key()),
        is_fleet,
    }
}

fn answer(
    mut respond: SendResponse<Bytes>,
    status: StatusCode,
    body: &impl Serialize,
) -> Result<(), BoxError> {
    let mut send = respond.send_response(Response::builder().status(status).body(())?, false)?;
    Ok(send.send_data(protocol::to_json(body)?, true)?)
}
