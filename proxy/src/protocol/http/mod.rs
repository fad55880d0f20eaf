//! Serves HTTP to a cell, ending its TLS if it has any, and puts each request to the checkpoint.

mod asked;
mod buffer;
mod download;
mod ending;
mod exchange;
mod executor;
mod gathered;
mod head;
mod held;
mod idle;
mod issued_keys;
mod mcp;
mod origin;
mod overrides;
mod paced;
mod refusal;
mod scrub;
mod server;
mod telling;
mod tls;
mod tokens;
mod unread;
mod upload;
mod websocket;

use std::sync::Arc;
use std::time::{Duration, Instant};

use cellgate_certs::Authority;
use cellgate_policy_lang::{Origin, Reason};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use self::origin::Origins;
use self::tls::TlsStream;
use crate::checkpoint::{Checkpoint, Connection, Fault, Kind, PASS_THROUGH, Sni};
use crate::net::{Client, Dialler, Opening, Spare, Stream};

/// Nothing has been dialled, so a client that waits for the server to speak first would wait for ever.
const FIRST_BYTES: Duration = Duration::from_secs(60);
/// The limit on a request's headers, and on an HTTP/2 response's.
const MAX_HEAD: u32 = 256 * 1024;
/// What an HTTP/2 client may send ahead on one stream: on this machine, and from a paired one.
const NEAR_WINDOW: u32 = 256 << 10;
const FAR_WINDOW: u32 = 1 << 20;

/// One cell's HTTP.
pub(crate) struct Http {
    checkpoint: Arc<Checkpoint>,
    origins: Origins,
    mcp: Arc<mcp::Streams>,
    pub(crate) authority: Authority,
}

/// One connection from the cell.
struct Session {
    http: Arc<Http>,
    connection: Arc<Connection>,
    channel: Channel,
    /// `None` for HTTP/1.
    window: Option<u32>,
    spare: Mutex<Option<Spare>>,
    opened: Instant,
    /// Drops an HTTP/2 connection, with no last word on any stream.
    hang_up: Notify,
}

enum Channel {
    Plain,
    /// Without SNI, no secret may ride on it.
    Tls(Option<Sni>),
}

impl Http {
    pub(crate) fn new(checkpoint: Arc<Checkpoint>, dialler: Arc<Dialler>, authority: Authority) -> Arc<Self> {
        Arc::new(Self {
            origins: Origins::new(dialler, &checkpoint.tasks),
            mcp: Arc::default(),
            checkpoint,
            authority,
        })
    }

    /// Closes the idle connections of a policy that has been replaced. No later request could use them.
    pub(crate) fn forget_origins(&self) {
        self.origins.forget();
    }

    /// The session goes on in a task of its own, so that an idle connection keeps none of the state of its opening.
    pub(crate) async fn serve(
        self: Arc<Self>,
        connection: Arc<Connection>,
        spare: Option<Spare>,
        mut client: Client,
    ) {
        let (origin, keeps_alive) = (&connection.origin, !client.is_for_one_request);
        let window = if matches!(client.stream, Stream::Socket(_)) { NEAR_WINDOW } else { FAR_WINDOW };
        let opened = Instant::now();
        let session = |channel, is_http2: bool| Session {
            http: Arc::clone(&self),
            connection: Arc::clone(&connection),
            channel,
            window: is_http2.then_some(window),
            spare: Mutex::new(spare),
            opened,
            hang_up: Notify::new(),
        };
        let fault = match Box::pin(timeout(FIRST_BYTES, client.opening())).await.unwrap_or(Opening::Other) {
            Opening::Nothing | Opening::Reset => return,
            opening @ (Opening::Http1 | Opening::Http2) => {
                let session = Arc::new(session(Channel::Plain, opening == Opening::Http2));
                return connection.tasks.spawn(session.serve(client, keeps_alive));
            }
            Opening::Tls { server_name, offers_http: Some(true) | None } => {
                match Sni::check(server_name.as_deref(), origin) {
                    Err(mismatch) => mismatch,
                    Ok(sni) => {
                        return match Box::pin(tls::accept(&self.authority, origin.host.to_string(), client))
                            .await
                        {
                            Ok((stream, is_http2)) => {
                                let session = Arc::new(session(Channel::Tls(sni), is_http2));
                                connection.tasks.spawn(session.serve_tls(stream));
                            }
                            Err(failure) => {
                                if let Some(fault) = failure.fault(&connection.caller) {
                                    self.checkpoint.refuse(&connection, Kind::Connect, fault);
                                }
                            }
                        };
                    }
                }
            }
            Opening::Tls { offers_http: Some(false), .. } | Opening::Other => not_http(origin),
            Opening::Malformed(flaw) => flaw.into(),
        };
        let refusal = self.checkpoint.refuse(&connection, Kind::Connect, fault);
        Box::pin(self.explain(&connection, client, refusal)).await;
    }
}

impl Session {
    async fn serve_tls(self: Arc<Self>, mut stream: Box<TlsStream<Client>>) {
        if self.window.is_none() && stream.peek().await.is_ok_and(Opening::is_other_protocol) {
            self.http.checkpoint.refuse(&self.connection, Kind::Unparsed, not_http(&self.connection.origin));
            return;
        }
        self.serve(stream, true).await;
    }

    fn is_encrypted(&self) -> bool {
        matches!(self.channel, Channel::Tls(_))
    }
}

fn not_http(origin: &Origin) -> Fault {
    let why = format!(
        "cellgate reads the HTTP that is sent to {origin}, and this is another protocol. {PASS_THROUGH}"
    );
    Fault::new(Reason::ProtocolNotAllowed, why)
}
