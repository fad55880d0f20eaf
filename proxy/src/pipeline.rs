//! Classifies each flow once, and dispatches it once. A new protocol is a folder in `protocol/`, and an arm here.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use cellgate_certs::Authority;
use cellgate_policy_lang::{Inspection, LoginProtocol, Reason};
use tokio::time::timeout;

use crate::checkpoint::{Checkpoint, Connection, Fault, Kind, Refusal};
use crate::net::{Client, Dialler, Flow, Opening, wait_for_first_bytes};
use crate::protocol::about;
use crate::protocol::http::Http;
use crate::protocol::tcp::{self, Relayed};

/// How long a silent client on an HTTPS port is waited for, before its server is taken to speak first.
const WAIT_FOR_HELLO: Duration = Duration::from_secs(1);
const BRIEF_WAIT: Duration = Duration::from_millis(300);

pub(crate) struct Pipeline {
    checkpoint: Arc<Checkpoint>,
    dialler: Arc<Dialler>,
    pub(crate) http: Arc<Http>,
}

enum Protocol {
    Http,
    Tcp,
}

impl Pipeline {
    pub(crate) fn new(checkpoint: Arc<Checkpoint>, authority: Authority) -> Arc<Self> {
        let dialler = Arc::new(Dialler::new());
        let http = Http::new(Arc::clone(&checkpoint), Arc::clone(&dialler), authority);
        Arc::new(Self { checkpoint, dialler, http })
    }

    /// A denial is recorded before this returns, and the rest happens in the background.
    pub(crate) fn accept(self: &Arc<Self>, Flow { caller, origin, cell, mut client }: Flow) {
        let connection = Connection::new(caller, origin, cell, &self.checkpoint.tasks);
        client.slot = self.checkpoint.enter(&connection);
        if client.slot.is_none() {
            return;
        }
        if connection.origin.host.is_cellgate() && connection.origin.port == about::PORT {
            // No policy bears on it, so a reload has nothing to cut.
            connection.is_refused.store(true, Relaxed);
            let pipeline = Arc::clone(self);
            let about =
                async move { about::serve(&pipeline.checkpoint, &pipeline.http.authority, client).await };
            connection.tasks.spawn(about);
        } else {
            let inspection = self.checkpoint.inspection(&connection);
            connection.tasks.spawn(Arc::clone(self).dispatch(Arc::clone(&connection), client, inspection));
        }
    }

    /// Each arm is boxed, so that an open connection holds the state of its own protocol only.
    async fn dispatch(
        self: Arc<Self>,
        connection: Arc<Connection>,
        mut client: Client,
        inspection: Result<Inspection, Refusal>,
    ) {
        let served = match inspection {
            Ok(Inspection::Login(protocol)) => return self.log_in(protocol, &connection, client).await,
            Ok(inspection) => match Box::pin(self.classify(&connection, &mut client, inspection)).await {
                Protocol::Http => Ok(Relayed::NeedsRequests(None)),
                Protocol::Tcp => {
                    Box::pin(tcp::serve(&self.checkpoint, &self.dialler, &connection, &mut client)).await
                }
            },
            Err(refusal) => Err(refusal),
        };
        match served {
            Ok(Relayed::Ended) => {}
            Ok(Relayed::NeedsRequests(spare)) => {
                Box::pin(Arc::clone(&self.http).serve(connection, spare, client)).await
            }
            Err(refusal) => Box::pin(self.http.explain(&connection, client, refusal)).await,
        }
    }

    /// Each protocol refuses in its own words.
    async fn log_in(&self, protocol: LoginProtocol, connection: &Arc<Connection>, _client: Client) {
        match protocol {
            LoginProtocol::Postgres | LoginProtocol::MySql | LoginProtocol::Redis => {
                self.lacks(protocol, connection)
            }

            LoginProtocol::Ssh => self.lacks(protocol, connection),
        }
    }

    fn lacks(&self, protocol: LoginProtocol, connection: &Arc<Connection>) {
        let why = format!("This version of cellgate cannot log in to {}.", protocol.name());
        self.checkpoint.refuse(connection, Kind::Connect, Fault::new(Reason::ProtocolNotAllowed, why));
    }

    /// A client that is silent may be waiting for its server, so it is relayed. If it then speaks HTTP after
    /// all, the relay hands it back before any of that has left.
    async fn classify(
        &self,
        connection: &Connection,
        client: &mut Client,
        inspection: Inspection,
    ) -> Protocol {
        if inspection == Inspection::Required {
            return Protocol::Http;
        }
        let opens_https = inspection == Inspection::Https;
        let Some(wait) = self.wait_for_http(connection, client, opens_https) else { return Protocol::Tcp };
        match timeout(wait, client.opening()).await {
            Ok(Opening::Http1) => Protocol::Http,
            Ok(opening) if opens_https && opening.is_https(&connection.origin) => Protocol::Http,
            _ => Protocol::Tcp,
        }
    }

    /// How long to look out for HTTP before the decision, where that matters. An HTTPS port is spared a dial that
    /// the pool may make needless. Parent proxies commonly refuse CONNECT to any port but 443, and an owner who is
    /// asked should see the request.
    fn wait_for_http(
        &self,
        Connection { origin, .. }: &Connection,
        client: &Client,
        opens_https: bool,
    ) -> Option<Duration> {
        if opens_https && origin.has_https_port() {
            return Some(WAIT_FOR_HELLO);
        }
        let snapshot = self.checkpoint.snapshot();
        let matters = client.is_for_one_request
            || snapshot.parent_for(origin).is_some()
            || snapshot.policy.may_ask_about(origin);
        let longest = if origin.port == 80 { Duration::MAX } else { BRIEF_WAIT };
        matters.then(|| wait_for_first_bytes(origin.port).min(longest))
    }
}
