//! A proxy port, for a sandbox that is confined by other means: HTTP, CONNECT and SOCKS5 on one socket.

mod http;
mod socks;

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use aws_lc_rs::constant_time::verify_slices_are_equal;
use cellgate_cell::Descriptors;
use cellgate_policy_lang::Caller;
use cellgate_proxy::{Flow, Proxy};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::error::GatewayError;
use crate::name::CellName;
use crate::outlet::Outlet;
use crate::port;
use crate::process::random;
use crate::visitors::{RefusalLimit, VisitRefusal, require_owner};

/// Connections that have not yet said where they are going, and how long each may take.
const MAX_GREETINGS: usize = 512;
const GREETING_TIME: Duration = Duration::from_secs(10);

/// Where to listen, and what clients must show.
#[derive(Clone, Deserialize, Serialize)]
pub struct Listen {
    address: SocketAddr,
    token: Option<String>,
}

impl Listen {
    /// Port 0 picks a free one. Any address but loopback gets a token, whether or not one is asked for.
    /// A port without one serves only the gateway's own user, and root.
    pub fn new(address: SocketAddr, with_token: bool) -> Self {
        Self { address, token: with_token.then(String::new) }
    }

    /// With a token that its owner chose.
    pub(crate) fn with_token(address: SocketAddr, token: String) -> Self {
        Self { address, token: Some(token) }
    }

    fn needs_token(&self) -> bool {
        self.token.is_some() || !self.address.ip().to_canonical().is_loopback()
    }

    pub(super) fn is_as_asked(&self, asked: &Self) -> bool {
        (self.address.ip(), self.needs_token()) == (asked.address.ip(), asked.needs_token())
            && [0, self.address.port()].contains(&asked.address.port())
            && (asked.token.as_ref().is_none_or(String::is_empty) || asked.token == self.token)
    }

    pub(super) fn bind(&mut self, inherited: Option<Descriptors>) -> Result<Bound, GatewayError> {
        if self.needs_token() && self.token.as_ref().is_none_or(String::is_empty) {
            self.token = Some(hex::encode(random::<16>()?));
        }
        let open = |mut sockets: Descriptors| TcpListener::from_std(sockets.required()?.into());
        let listener;
        (listener, self.address) =
            port::located(self.address, inherited.map_or_else(|| port::bind(self.address), open))?;
        Ok(Bound {
            listener: Arc::new(listener),
            port: self.address.port(),
            token: self.token.as_deref().map(Arc::from),
        })
    }

    pub(super) fn variables(&self, cell: &CellName) -> Vec<(String, String)> {
        let login = self.token.as_ref().map(|token| format!("{cell}:{token}@")).unwrap_or_default();
        let url = format!("http://{login}{}", port::as_dialled(self.address));
        let names = ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"];
        let mut variables = Vec::from(names.map(|name| (name.to_owned(), url.clone())));
        // Node's own `fetch` ignores the above without this.
        variables.push(("NODE_USE_ENV_PROXY".to_owned(), "1".to_owned()));
        variables
    }
}

/// Both leave the token out.
impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}

impl fmt::Debug for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// What one client must show.
struct Admission {
    token: Option<Arc<str>>,
    /// Why it is refused, if the port has no token to go by.
    stranger: Option<VisitRefusal>,
}

impl Admission {
    fn check(&self, password: Option<&[u8]>) -> Result<(), VisitRefusal> {
        let Some(token) = &self.token else { return self.stranger.map_or(Ok(()), Err) };
        let is_right = password.is_some_and(|it| verify_slices_are_equal(it, token.as_bytes()).is_ok());
        if is_right { Ok(()) } else { Err(VisitRefusal::NoToken) }
    }
}

pub(crate) struct Bound {
    listener: Arc<TcpListener>,
    port: u16,
    token: Option<Arc<str>>,
}

pub(crate) struct Accepting {
    task: AbortOnDropHandle<()>,
    listener: Arc<TcpListener>,
    retired: CancellationToken,
}

impl Bound {
    pub(super) fn start(self, proxy: &Arc<Proxy>) -> Accepting {
        let (listener, retired) = (Arc::clone(&self.listener), CancellationToken::new());
        let task = AbortOnDropHandle::new(tokio::spawn(self.accept(Arc::clone(proxy), retired.clone())));
        Accepting { task, listener, retired }
    }

    /// Flows are handed on from this task alone, so none reaches the proxy after it has stopped.
    async fn accept(self, proxy: Arc<Proxy>, retired: CancellationToken) {
        let Self { listener, port, token } = self;
        let (mut listener, mut greetings, refusals) =
            (Some(listener), JoinSet::new(), RefusalLimit::default());
        loop {
            let next = async {
                proxy.ready().await;
                Some(port::accept(listener.as_ref()?).await.0)
            };
            tokio::select! {
                () = retired.cancelled(), if listener.is_some() => listener = None,
                Some(stream) = next, if listener.is_some() && greetings.len() < MAX_GREETINGS => {
                    greetings.spawn(tokio::time::timeout(GREETING_TIME, greet(stream, token.clone())));
                }
                Some(greeted) = greetings.join_next() => match greeted {
                    Ok(Ok(Ok(flow))) => proxy.accept(flow),
                    Ok(Ok(Err(error))) => match error.downcast::<VisitRefusal>() {
                        Ok(why) => refusals.record(port, why, |it| proxy.refused_visit(it)).await,
                        Err(error) => tracing::debug!(%error, "a client of the proxy port was turned away"),
                    },
                    _ => {}
                },
                else => return,
            }
        }
    }
}

impl Accepting {
    pub(super) async fn stop(self) {
        self.task.abort();
        // The error says that it was aborted.
        self.task.await.ok();
    }

    /// The task ends when each client that it has accepted has become a flow.
    pub(super) fn hand_over(self) -> io::Result<(OwnedFd, AbortOnDropHandle<()>)> {
        self.retired.cancel();
        Ok((self.listener.as_fd().try_clone_to_owned()?, self.task))
    }
}

/// Success is reported before the decision, so that a refusal can explain itself inside the tunnel.
async fn greet(mut stream: TcpStream, token: Option<Arc<str>>) -> io::Result<Flow> {
    let stranger = if token.is_none() { require_owner(&stream).await.err() } else { None };
    let admission = Admission { token, stranger };
    let first = stream.read_u8().await?;
    if first == socks::VERSION {
        let origin = socks::greet(&mut stream, &admission).await?;
        return Ok(Flow::new(Caller::Unknown, origin, stream));
    }
    let http::ProxyRequest { origin, unread, is_tunnel } =
        http::greet(&mut stream, first, &admission).await?;
    let flow = Flow::new(Caller::Unknown, origin, stream).starting_with(&unread);
    Ok(if is_tunnel { flow } else { flow.for_one_request() })
}
