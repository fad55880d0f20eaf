//! Turns a dialled stream into a verified HTTP connection.

#![expect(clippy::disallowed_methods, reason = "this is the cell's HTTP client")]

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::TokioIo;

use super::pool::{Lessons, Link, Sender};
use super::pulse::{NEVER, Observed, PingTimer, Pulse};
use super::{Origins, Transport};
use crate::checkpoint::{Clearance, Fault, Width, root_cause};
use crate::net::{self, Dialled, Duplex, Throttled, Watched};
use crate::protocol::http::{MAX_HEAD, executor};

/// Each stream's window is reserved, so responses that their clients are not reading need not stall the others.
const CONNECTION_WINDOW: u32 = 1 << 30;
/// Assumed until the origin says how many it takes. It is about the usual 100, but can be told from that.
const UNTOLD_STREAMS: usize = 97;
/// For each HTTP/1 response.
const MAX_HEADERS: usize = 1024;

impl Origins {
    pub(super) async fn handshake(
        &self,
        dialled: Dialled,
        clearance: &Clearance,
        transport: Transport,
        lessons: Lessons,
    ) -> Result<Link, Fault> {
        let (origin, width) = (clearance.origin(), clearance.width());
        if !dialled.early.is_empty() {
            return Err(Fault::unreachable(origin, "it spoke first, which no HTTP server does"));
        }
        let (socket, pulse) = (dialled.stream, Pulse::new());
        let (stream, is_http2, verified): (Box<dyn Duplex>, _, _) = if transport.is_encrypted() {
            let alpn: &[_] = if transport == Transport::TlsHttp1 || lessons.demands_http1 {
                &["http/1.1"]
            } else {
                &["h2", "http/1.1"]
            };
            let (stream, verified) = net::verify(clearance, socket, alpn).await?;
            let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
            (Box::new(Observed::new(stream, &pulse)), is_http2, Some(verified))
        } else {
            (Box::new(Observed::new(Watched::new(socket), &pulse)), transport == Transport::PlainHttp2, None)
        };
        let sender = if is_http2 {
            self.start_http2(stream, width, &pulse, lessons).await
        } else {
            self.start_http1(stream, width).await
        };
        let sender = sender.map_err(|error| Fault::unreachable(origin, root_cause(&error)))?;
        Ok(Link { sender, pulse, address: dialled.address, verified })
    }

    async fn start_http1(&self, stream: Box<dyn Duplex>, width: Width) -> hyper::Result<Sender> {
        let (sender, connection) = http1::Builder::new()
            .preserve_header_case(true)
            .max_headers(MAX_HEADERS)
            .allow_obsolete_multiline_headers_in_responses(true)
            .allow_spaces_after_header_name_in_responses(true)
            .handshake(TokioIo::new(Throttled::new(stream, move || width == Width::Narrow)))
            .await?;
        self.tasks.spawn(connection.with_upgrades());
        Ok(Sender::Http1(sender))
    }

    async fn start_http2(
        &self,
        stream: Box<dyn Duplex>,
        width: Width,
        pulse: &Arc<Pulse>,
        lessons: Lessons,
    ) -> hyper::Result<Sender> {
        let (executor, streams) = executor::in_this_task();
        let (sender, mut connection) = http2::Builder::new(executor)
            .timer(PingTimer(Arc::clone(pulse)))
            .keep_alive_interval(Duration::ZERO)
            .keep_alive_timeout(NEVER)
            .keep_alive_while_idle(true)
            .initial_max_send_streams(UNTOLD_STREAMS)
            .initial_stream_window_size(width.window())
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_header_list_size(MAX_HEAD)
            .handshake(TokioIo::new(stream))
            .await?;
        let usable = move |told| if told == UNTOLD_STREAMS && lessons.takes_few_streams { 1 } else { told };
        let max_streams = Arc::new(AtomicUsize::new(usable(connection.current_max_send_streams())));
        let published = Arc::clone(&max_streams);
        let requests = poll_fn(move |cx| {
            published.store(usable(connection.current_max_send_streams()), Relaxed);
            Pin::new(&mut connection).poll(cx)
        });
        self.tasks.spawn(join(requests, streams.run()));
        Ok(Sender::Http2 { sender, max_streams, streams: Arc::default() })
    }
}
