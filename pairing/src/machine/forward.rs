//! Carries each of a cell's connections to the gateway. Its DNS is answered here, and forwards nothing.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use cellgate_gateway::{Outlet, VisitReport};
use cellgate_policy_lang::{Caller, Origin};
use http::{Request, StatusCode};
use rustix::net::sockopt::set_socket_linger;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::uplink::Uplink;
use crate::protocol::{self, BoxError, MachineEvent, SentCaller, Stream};

const CHUNK: usize = 32 * 1024;

impl Outlet for Uplink {
    fn ready(&self) -> impl Future<Output = ()> + Send {
        self.outbox.until_there_is_room()
    }

    fn connection(
        self: &Arc<Self>,
        _: Option<IpAddr>,
        caller: Caller,
        dialled: SocketAddr,
        stream: TcpStream,
    ) {
        self.forwarded(caller, self.dns.origin_at(dialled), stream);
    }

    fn forwarded(
        self: &Arc<Self>,
        caller: Caller,
        origin: cellgate_policy_lang::Origin,
        mut stream: TcpStream,
    ) {
        // From here on, any end but a good one is a reset. These fail only if the cell has reset it already.
        stream.set_nodelay(true).and_then(|()| stream.set_zero_linger()).ok();
        let (uplink, naming) = (Arc::clone(self), Arc::clone(&self.naming.lock()));
        let (caller, place) =
            (SentCaller::new(&caller, &naming.names), Arc::clone(&self.room).try_acquire_owned());
        self.flows.spawn(async move {
            let opened = async {
                Ok::<_, BoxError>((place?, uplink.open_flow(&caller, &origin, &naming.edition).await?))
            };
            match opened.await {
                Ok((_place, tunnel)) => {
                    let mut current = uplink.connection.subscribe();
                    tokio::select! {
                        biased;
                        _ = relay(&mut stream, tunnel) => {}
                        _ = current.wait_for(Option::is_none) => {}
                    }
                }
                Err(_) => uplink.outbox.push(MachineEvent::Unsent {
                    caller,
                    host: origin.host.to_string(),
                    port: origin.port,
                }),
            }
        });
    }

    fn dns_connection(self: &Arc<Self>, stream: TcpStream) {
        let (uplink, Ok(place)) = (Arc::clone(self), Arc::clone(&self.room).try_acquire_owned()) else {
            return;
        };
        tokio::spawn(async move { (uplink.dns.serve(stream).await, place).0 });
    }

    fn dns_query(&self, query: &[u8]) -> Option<Vec<u8>> {
        self.dns.answer(query)
    }

    fn refused_datagram(&self, _: Option<IpAddr>, caller: Caller, destination: SocketAddr) {
        // As on any machine, a flood of these loses reports: their sender cannot be made to wait.
        if self.outbox.has_room() {
            let (caller, origin) =
                (SentCaller::new(&caller, &self.naming.lock().names), self.dns.origin_at(destination));
            self.outbox.push(MachineEvent::Datagram {
                caller,
                host: origin.host.to_string(),
                port: origin.port,
            });
        }
    }

    fn is_cut_off(&self) -> bool {
        *self.is_cut.borrow()
    }

    async fn visit(&self, port: u16, relay: impl Future + Send) {
        let mut is_cut = self.is_cut.subscribe();
        if self.report_visit(VisitReport { port, refused: None, left_out: 0 }) {
            tokio::select! {
                biased;
                _ = is_cut.wait_for(|is_cut| *is_cut) => {}
                _ = relay => {}
            }
        }
    }

    async fn refused_visit(&self, visit: VisitReport) -> bool {
        self.report_visit(visit)
    }
}

impl Uplink {
    /// False while the gateway is away, since the cell is closed both ways.
    fn report_visit(&self, visit: VisitReport) -> bool {
        let is_open = !self.is_cut_off() && self.outbox.has_room();
        is_open.then(|| self.outbox.push(MachineEvent::Inbound(visit))).is_some()
    }

    async fn open_flow(
        &self,
        caller: &SentCaller,
        origin: &Origin,
        edition: &str,
    ) -> Result<Stream, BoxError> {
        let connection = self.connection.borrow().clone().ok_or("the gateway is away")?;
        let request =
            Request::connect(origin.to_string()).header(protocol::CALLER, protocol::to_header(caller)?);
        let (response, send) = connection.begin(request.header(protocol::EDITION, edition), false).await?;
        // Or this would keep a dead connection open.
        drop(connection);
        let response = response.await?;
        if response.status() != StatusCode::OK {
            return Err("the gateway turned it away".into());
        }
        Ok(Stream::new(send, response.into_body()))
    }
}

async fn relay(cell: &mut TcpStream, tunnel: Stream) -> io::Result<()> {
    let ((mut from_cell, mut to_cell), (mut from_gateway, mut to_gateway)) =
        (cell.split(), tokio::io::split(tunnel));
    // If the gateway stops reading, what it has sent is still to be delivered, and shows how the flow ended.
    let outbound = async {
        let mut chunk = Vec::new();
        loop {
            from_cell.readable().await?;
            chunk.reserve(CHUNK);
            if from_cell.read_buf(&mut chunk).await? == 0 {
                return io::Result::Ok(to_gateway.shutdown().await.is_ok());
            }
            if to_gateway.write_all(&std::mem::take(&mut chunk)).await.is_err() {
                return Ok(false);
            }
        }
    };
    let inbound = async {
        if let Err(error) = tokio::io::copy(&mut from_gateway, &mut to_cell).await {
            cellgate_proxy::delivered(to_cell.as_ref()).await;
            return Err(error);
        }
        set_socket_linger(to_cell.as_ref(), None)?;
        to_cell.shutdown().await
    };
    tokio::try_join!(outbound, inbound).map(drop)
}
