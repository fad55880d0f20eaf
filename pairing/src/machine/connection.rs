//! One outbound connection to whichever gateway answers, directly or through the proxy that `HTTPS_PROXY` names.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use bytes::Bytes;
use cellgate_certs::PeerKey;
use cellgate_gateway::{CellName, Greeting, MachineKey, Membership};
use cellgate_vault_adapter::OwnerDialler;
use h2::SendStream;
use h2::client::{Builder, ResponseFuture, SendRequest};
use http::{HeaderValue, Method, Request, StatusCode, request};
use rustls::pki_types::ServerName;
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_util::io::InspectReader;
use tokio_util::task::AbortOnDropHandle;

use crate::error::PairingError;
use crate::protocol::{self, BoxError, PairingUrl, read_json};

/// Large, so that responses which their clients are not reading do not stall the others.
const CONNECTION_WINDOW: u32 = 1 << 30;
/// For a first try at a connection and its handshake. Each further round has twice as long.
pub(super) const DIAL_TIME: Duration = Duration::from_secs(3);
/// How long a run that is starting goes on trying a gateway that is busy, and one that says it cannot tell.
const PATIENCE: (Duration, Duration) = (Duration::from_mins(1), Duration::from_secs(3));
const PAUSE: Duration = Duration::from_millis(500);
const LISTENS: u32 = 10;

pub(super) struct Dialler {
    /// They have one key. There is at least one.
    gateways: Vec<PairingUrl>,
    /// Which to try first.
    next: AtomicUsize,
    tls: TlsConnector,
    greeting: HeaderValue,
}

/// It closes, and resets its flows, when it is dropped.
pub(super) struct Connection {
    gateway: PairingUrl,
    greeting: HeaderValue,
    sender: SendRequest<Bytes>,
    has_heard: Arc<AtomicBool>,
    driver: AbortOnDropHandle<Result<(), h2::Error>>,
}

impl Dialler {
    pub(super) fn new(
        gateways: &[PairingUrl],
        own: &MachineKey,
        cell: Option<&CellName>,
    ) -> Result<Self, PairingError> {
        let gateway = first_of(gateways)?;
        let kernel = rustix::system::uname();
        let system = [kernel.sysname(), kernel.release(), kernel.machine()]
            .map(|part| part.to_string_lossy())
            .join(" ");
        let version = env!("CARGO_PKG_VERSION").to_owned();
        let greeting = Greeting { machine: own.name.clone(), cell: cell.cloned(), version, system };
        Ok(Self {
            greeting: protocol::to_header(&greeting).map_err(|cause| out_of_reach(gateway, &*cause))?,
            tls: Arc::clone(&PeerKey::restore(&own.key)?.client(&gateway.pin)?).into(),
            gateways: gateways.to_vec(),
            next: AtomicUsize::new(0),
        })
    }

    /// As [`Self::reach`], again and again while the trouble may pass.
    pub(super) async fn reach_patiently<T: DeserializeOwned>(
        &self,
        path: &str,
        invitation: Option<&str>,
    ) -> Result<(Connection, T), PairingError> {
        let (began, mut time, mut refused) = (Instant::now(), DIAL_TIME, None);
        loop {
            match self.reach(path, invitation, time).await {
                Err(PairingError::Unanswered(..) | PairingError::Refused(Membership::Busy))
                    if began.elapsed() < PATIENCE.0 => {}
                Err(PairingError::Refused(Membership::Unavailable))
                    if refused.get_or_insert_with(Instant::now).elapsed() < PATIENCE.1 => {}
                reached => return reached,
            }
            sleep(PAUSE.mul_f32(0.5 + fastrand::f32())).await;
            time = protocol::SILENCE.min(time * 2);
        }
    }

    /// Tries each gateway once, until one answers a first request or gives an answer that any would.
    pub(super) async fn reach<T: DeserializeOwned>(
        &self,
        path: &str,
        invitation: Option<&str>,
        time: Duration,
    ) -> Result<(Connection, T), PairingError> {
        let mut failures = Vec::new();
        for (place, gateway) in
            self.gateways.iter().enumerate().cycle().skip(self.next.load(Relaxed)).take(self.gateways.len())
        {
            let ask = async {
                let connection = self.dial(gateway, time).await?;
                let shown = invitation.and_then(|text| protocol::to_header(&text).ok());
                let request = shown
                    .into_iter()
                    .fold(connection.request(path), |it, shown| it.header(protocol::INVITATION, shown));
                connection.ask(request, None).await.map(|answer| (connection, answer))
            };
            match ask.await {
                Ok(reached) => {
                    // If this one breaks, it is the least likely to serve.
                    self.next.store(place + 1, Relaxed);
                    return Ok(reached);
                }
                Err(PairingError::Refused(membership)) if !is_its_own(&membership) => {
                    return Err(PairingError::Refused(membership));
                }
                Err(failure) => failures.push(failure),
            }
        }
        let rank = |it: &PairingError| {
            (!matches!(it, PairingError::Refused(_)), !matches!(it, PairingError::Unanswered(..)))
        };
        Err(failures.into_iter().min_by_key(rank).unwrap_or(PairingError::BadUrl))
    }

    async fn dial(&self, gateway: &PairingUrl, time: Duration) -> Result<Connection, PairingError> {
        let dial = async {
            let connect = async {
                OwnerDialler::of_environment().dial(&format!("https://{}", gateway.authority).parse()?).await
            };
            let stream = connect.await.map_err(|cause| out_of_reach(gateway, &*cause))?;
            self.shake_hands(gateway, stream).await.map_err(|cause| unanswered(gateway, &*cause))
        };
        timeout(time, dial).await.map_err(|silence| unanswered(gateway, &silence))?
    }

    async fn shake_hands(&self, gateway: &PairingUrl, stream: TcpStream) -> Result<Connection, BoxError> {
        let (host, has_heard) =
            (gateway.authority.host().trim_matches(['[', ']']).to_owned(), Arc::<AtomicBool>::default());
        let hears = Arc::clone(&has_heard);
        let stream = InspectReader::new(stream, move |_: &[u8]| hears.store(true, Relaxed));
        let stream = self.tls.connect(ServerName::try_from(host)?, stream).await?;
        let (sender, driver) = Builder::new()
            .initial_window_size(protocol::STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .handshake(stream)
            .await?;
        let driver = AbortOnDropHandle::new(tokio::spawn(driver));
        Ok(Connection {
            gateway: gateway.clone(),
            greeting: self.greeting.clone(),
            sender,
            has_heard,
            driver,
        })
    }
}

/// Fails unless all have its key.
pub(super) fn first_of(gateways: &[PairingUrl]) -> Result<&PairingUrl, PairingError> {
    gateways
        .first()
        .filter(|first| gateways.iter().all(|it| it.pin == first.pin))
        .ok_or(PairingError::NotOneFleet)
}

/// Whether another gateway of the fleet might answer otherwise.
fn is_its_own(refusal: &Membership) -> bool {
    matches!(
        refusal,
        Membership::Busy | Membership::Closed | Membership::TooManyRequests | Membership::Unavailable
    )
}

impl Connection {
    /// Resets its flows, whoever still has it.
    pub(super) fn close(&self) {
        self.driver.abort();
    }

    /// Returns when nothing has come for `time`. It listens in steps, so that a pause of this process counts as one.
    pub(super) async fn fall_silent(&self, time: Duration) -> PairingError {
        let mut quiet = 0;
        while quiet < LISTENS {
            sleep(time / LISTENS).await;
            quiet = if self.has_heard.swap(false, Relaxed) { 0 } else { quiet + 1 };
        }
        PairingError::Unanswered(self.gateway.authority.to_string(), "it has fallen silent".to_owned())
    }

    pub(super) fn request(&self, path: &str) -> request::Builder {
        Request::get(format!("https://{}{path}", self.gateway.authority))
    }

    pub(super) async fn begin(
        &self,
        request: request::Builder,
        is_whole: bool,
    ) -> Result<(ResponseFuture, SendStream<Bytes>), BoxError> {
        let request = request.header(protocol::GREETING, &self.greeting).body(())?;
        Ok(self.sender.clone().ready().await?.send_request(request, is_whole)?)
    }

    /// A refusal is an error that holds the machine's membership.
    pub(super) async fn ask<T: DeserializeOwned>(
        &self,
        request: request::Builder,
        body: Option<Bytes>,
    ) -> Result<T, PairingError> {
        let exchange = async {
            let method = if body.is_some() { Method::POST } else { Method::GET };
            let (response, mut send) = self.begin(request.method(method), body.is_none()).await?;
            body.map(|body| send.send_data(body, true)).transpose()?;
            let response = response.await?;
            match response.status() {
                StatusCode::OK => read_json(response.into_body()).await.map(Ok),
                StatusCode::FORBIDDEN => read_json(response.into_body()).await.map(Err),
                status => Err(format!("it answered {status}, and may be an older cellgate").into()),
            }
        };
        let answer = timeout(protocol::SILENCE, exchange).await.unwrap_or_else(|_| Err("no answer".into()));
        answer.map_err(|cause: BoxError| unanswered(&self.gateway, &*cause))?.map_err(PairingError::Refused)
    }
}

fn out_of_reach(gateway: &PairingUrl, cause: &(dyn std::error::Error + 'static)) -> PairingError {
    let innermost = std::iter::successors(Some(cause), |cause| cause.source()).last().unwrap_or(cause);
    let tls = cause.downcast_ref::<std::io::Error>().and_then(|error| error.get_ref()?.downcast_ref());
    let at = gateway.authority.to_string();
    match tls {
        Some(rustls::Error::InvalidCertificate(_)) => PairingError::WrongGateway(at),
        _ => PairingError::Unreachable(at, innermost.to_string()),
    }
}

fn unanswered(gateway: &PairingUrl, cause: &(dyn std::error::Error + 'static)) -> PairingError {
    match out_of_reach(gateway, cause) {
        PairingError::Unreachable(at, why) => PairingError::Unanswered(at, why),
        other => other,
    }
}
