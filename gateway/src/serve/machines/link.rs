//! One connection from a machine. Its first request shows whether the machine is approved.

use std::net::IpAddr;
use std::sync::Arc;

use bytes::Bytes;
use cellgate_certs::Trust;
use cellgate_policy_lang::{Origin, Policy};
use cellgate_proxy::{Flow, Snapshot};
use h2::RecvStream;
use h2::server::{Builder, Connection, SendResponse};
use http::{Method, Request, Response, StatusCode};
use jiff::Timestamp;
use serde::Serialize;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_rustls::server::TlsStream;

use super::Admitted;
use crate::gate::Gate;
use crate::pairing::{self, BoxError, Brief, Greeting, SentCaller, Standing, Stream, from_header, read_json};
use crate::policy_source::edition;
use crate::run::may_allow_a_browser;
use crate::serve::cells::Cells;

/// Bounds what one machine can make the gateway hold: uploads in flight, flows, and other requests.
const CONNECTION_WINDOW: u32 = 32 << 20;
const MOST_STREAMS: u32 = 4096;
const MOST_REQUESTS: usize = 4;
const LONGEST_SELF_DESCRIPTION: usize = 200;

type Exchange = (Request<RecvStream>, SendResponse<Bytes>);

pub(super) struct Link {
    connection: Connection<TlsStream<TcpStream>, Bytes>,
    admitted: Arc<Admitted>,
    first: Option<Exchange>,
}

impl Link {
    /// `None` if the machine has had the one answer that a stranger gets.
    pub(super) async fn greet(
        stream: TlsStream<TcpStream>,
        key: &str,
        address: IpAddr,
        cells: &Cells,
    ) -> Result<Option<Self>, BoxError> {
        let mut connection = Builder::new()
            .initial_window_size(pairing::STREAM_WINDOW)
            .max_concurrent_streams(MOST_STREAMS)
            .max_header_list_size(pairing::LARGEST_HEAD)
            .handshake(stream)
            .await?;
        let (request, respond) = connection.accept().await.ok_or("the machine asked for nothing")??;
        let is_short = |it: &Greeting| it.version.len() + it.system.len() <= LONGEST_SELF_DESCRIPTION;
        let greeting =
            from_header(request.headers(), pairing::GREETING).filter(is_short).ok_or("no greeting")?;

        if request.uri().path() == pairing::JOIN {
            answer(respond, StatusCode::OK, &cells.ask_to_join(greeting, key, address))?;
        } else {
            match cells.admit(greeting, key) {
                Ok(admitted) => {
                    connection.set_target_window_size(CONNECTION_WINDOW);
                    return Ok(Some(Self {
                        connection,
                        admitted: admitted.into(),
                        first: Some((request, respond)),
                    }));
                }
                Err(standing) => answer(respond, StatusCode::FORBIDDEN, &standing)?,
            }
        }
        connection.graceful_shutdown();
        while connection.accept().await.transpose()?.is_some() {}
        Ok(None)
    }

    /// Until the machine leaves or falls silent, or its gate closes. That resets every flow that it carries.
    pub(super) async fn serve(mut self) {
        let (gate, mut requests) = (Arc::clone(&self.admitted.gate), JoinSet::new());
        let mut deadline = Instant::now() + pairing::SILENCE;
        loop {
            let next = async {
                match self.first.take() {
                    Some(first) => Some(first),
                    None => self.connection.accept().await?.ok(),
                }
            };
            let (request, respond) = tokio::select! {
                biased;
                () = gate.proxy.settled() => return,
                () = sleep_until(deadline) => return,
                next = next => match next {
                    Some(exchange) => exchange,
                    None => return,
                },
            };
            if request.uri().path() == pairing::HEARTBEAT {
                deadline = Instant::now() + pairing::SILENCE;
                *self.admitted.presence.latest.lock() =
                    Some((Greeting::clone(&self.admitted.greeting), Timestamp::now()));
            }
            while requests.try_join_next().is_some() {}
            if request.method() == Method::CONNECT {
                gate.under_one_policy(|policy| self.admitted.flow(policy, request, respond))
                    .unwrap_or_else(|error| tracing::debug!(%error, "a flow was dropped"));
            } else if requests.len() < MOST_REQUESTS {
                requests.spawn(Arc::clone(&self.admitted).respond(request, respond));
            }
        }
    }
}

impl Admitted {
    fn flow(
        &self,
        policy: &Policy,
        request: Request<RecvStream>,
        mut respond: SendResponse<Bytes>,
    ) -> Result<(), BoxError> {
        // A flood cannot be held back on a connection that other flows share, so it is turned away. The machine
        // reports each as an event, at the pace that events are taken.
        if !Self::is_current(&request, policy) || !self.gate.proxy.is_ready() {
            return answer(respond, StatusCode::CONFLICT, &());
        }
        let (head, body) = request.into_parts();
        let (host, port) = head.uri.host().zip(head.uri.port_u16()).ok_or("no host and port")?;
        let origin = Origin { host: host.parse()?, port };
        let caller: SentCaller = from_header(&head.headers, pairing::CALLER).ok_or("no caller")?;
        let cell = self.gate.cell_on_machine(self.greeting.cell.as_ref().ok_or("no cell")?);
        let stream = Stream::new(respond.send_response(Response::new(()), false)?, body);
        self.gate.proxy.accept(Flow::tunnelled(cell, caller.under(policy), origin, stream));
        Ok(())
    }

    /// Programs that were identified under another policy's names could slip a rule of this one.
    fn is_current(request: &Request<RecvStream>, policy: &Policy) -> bool {
        request.headers().get(pairing::EDITION).is_some_and(|theirs| *theirs == edition(policy))
    }

    async fn respond(
        self: Arc<Self>,
        request: Request<RecvStream>,
        respond: SendResponse<Bytes>,
    ) -> Result<(), BoxError> {
        let changed = self.gate.changed.notified();
        match request.uri().path() {
            pairing::HEARTBEAT => {
                let news = || {
                    if self.gate.proxy.is_revoked() {
                        pairing::REVOKED.to_owned()
                    } else {
                        edition(&self.gate.terms().policy)
                    }
                };
                if request.headers().get(pairing::EDITION).is_some_and(|known| *known == news()) {
                    timeout(pairing::BEAT, changed).await.unwrap_or_default();
                }
                answer(respond, StatusCode::OK, &news())
            }
            _ if self.gate.proxy.is_revoked() => answer(respond, StatusCode::FORBIDDEN, &Standing::Revoked),
            pairing::CELL => answer(respond, StatusCode::OK, &brief(&self.gate)),
            pairing::EVENTS => {
                match self.presence.receipts.record(&self.gate, read_json(request.into_body()).await?).await {
                    Ok(()) => answer(respond, StatusCode::OK, &()),
                    Err(_) => answer(respond, StatusCode::FORBIDDEN, &Standing::Closed),
                }
            }
            _ => answer(respond, StatusCode::NOT_FOUND, &()),
        }
    }
}

fn brief(gate: &Gate) -> Brief {
    let Snapshot { policy, roots, vault, .. } = gate.terms();
    Brief {
        edition: edition(&policy),
        policy: policy.cell_part(),
        trusted: Trust::additions(gate.proxy.authority(), &roots),
        for_browsers: may_allow_a_browser(&policy),
        variables: vault.placeholder_variables(),
        home_files: vault.placeholder_files(),
    }
}

fn answer(
    mut respond: SendResponse<Bytes>,
    status: StatusCode,
    body: &impl Serialize,
) -> Result<(), BoxError> {
    let mut send = respond.send_response(Response::builder().status(status).body(())?, false)?;
    Ok(send.send_data(pairing::to_json(body)?, true)?)
}
