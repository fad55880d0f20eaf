//! One outbound connection to the gateway, directly or through the proxy that `HTTPS_PROXY` names.

use std::sync::Arc;

use bytes::Bytes;
use cellgate_certs::PeerKey;
use cellgate_gateway::{CellName, Greeting, MachineKey};
use cellgate_vault_adapter::OwnerDialler;
use h2::SendStream;
use h2::client::{Builder, ResponseFuture, SendRequest};
use http::{HeaderValue, Method, Request, StatusCode, Uri, request};
use rustls::pki_types::ServerName;
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

use crate::error::PairingError;
use crate::protocol::{self, BoxError, PairingUrl, read_json};

/// Large, so that responses which their clients are not reading do not stall the others.
const CONNECTION_WINDOW: u32 = 1 << 30;

pub(super) struct Dialler {
    gateway: PairingUrl,
    tls: TlsConnector,
    greeting: HeaderValue,
}

/// It closes, and resets its flows, when it is dropped.
pub(super) struct Connection {
    gateway: PairingUrl,
    greeting: HeaderValue,
    sender: SendRequest<Bytes>,
    _driver: AbortOnDropHandle<Result<(), h2::Error>>,
}

impl Dialler {
    pub(super) fn new(
        gateway: &PairingUrl,
        own: &MachineKey,
        cell: Option<&CellName>,
    ) -> Result<Self, PairingError> {
        let kernel = rustix::system::uname();
        let system = [kernel.sysname(), kernel.release(), kernel.machine()]
            .map(|part| part.to_string_lossy())
            .join(" ");
        let version = env!("CARGO_PKG_VERSION").to_owned();
        let greeting = Greeting { machine: own.name.clone(), cell: cell.cloned(), version, system };
        Ok(Self {
            greeting: protocol::to_header(&greeting).map_err(|cause| out_of_reach(gateway, &*cause))?,
            tls: Arc::clone(&PeerKey::restore(&own.key)?.client(&gateway.pin)?).into(),
            gateway: gateway.clone(),
        })
    }

    pub(super) async fn dial(&self) -> Result<Connection, PairingError> {
        let dialled =
            timeout(protocol::SILENCE, self.try_to_dial()).await.unwrap_or_else(|_| Err("no answer".into()));
        dialled.map_err(|cause| out_of_reach(&self.gateway, &*cause))
    }

    async fn try_to_dial(&self) -> Result<Connection, BoxError> {
        let host = self.gateway.authority.host().trim_matches(['[', ']']).to_owned();
        let url: Uri = format!("https://{}", self.gateway.authority).parse()?;
        let stream = OwnerDialler::of_environment().dial(&url).await?;
        let stream = self.tls.connect(ServerName::try_from(host)?, stream).await?;
        let (sender, driver) = Builder::new()
            .initial_window_size(protocol::STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .handshake(stream)
            .await?;
        let _driver = AbortOnDropHandle::new(tokio::spawn(driver));
        Ok(Connection { gateway: self.gateway.clone(), greeting: self.greeting.clone(), sender, _driver })
    }
}

impl Connection {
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
        answer.map_err(|cause: BoxError| out_of_reach(&self.gateway, &*cause))?.map_err(PairingError::Refused)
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
