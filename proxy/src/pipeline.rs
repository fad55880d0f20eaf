//! Classifies each flow once, and dispatches it once. A new protocol is a folder in `protocol/`, and an arm here.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use cellgate_certs::Authority;
use cellgate_policy_lang::{Inspection, LoginProtocol};
use tokio::time::timeout;

use crate::checkpoint::{Checkpoint, Connection, Refusal};
use crate::database::Session;
use crate::net::{Client, Dialler, Flow, Opening, wait_for_first_bytes};
use crate::protocol::http::Http;
use crate::protocol::postgres::Postgres;
use crate::protocol::tcp::{self, Relayed};
use crate::protocol::{about, mysql, redis, ssh};

/// How long a silent client on an HTTPS port is waited for, before its server is taken to speak first.
const WAIT_FOR_HELLO: Duration = Duration::from_secs(1);
const BRIEF_WAIT: Duration = Duration::from_millis(300);
/// How long a database's client that is refused may take to hear why.
const REFUSED_PATIENCE: Duration = Duration::from_secs(10);

pub(crate) struct Pipeline {
    checkpoint: Arc<Checkpoint>,
    dialler: Arc<Dialler>,
    pub(crate) http: Arc<Http>,
    postgres: Postgres,
    about: about::About,
}

enum Protocol {
    Http,
    Tcp,
}

impl Pipeline {
    pub(crate) fn new(checkpoint: Arc<Checkpoint>, authority: Authority) -> Arc<Self> {
        let dialler = Arc::new(Dialler::new());
        let http = Http::new(Arc::clone(&checkpoint), Arc::clone(&dialler), authority);
        Arc::new(Self {
            checkpoint,
            dialler,
            http,
            postgres: Postgres::default(),
            about: about::About::new(),
        })
    }

    /// A denial is recorded before this returns, and the rest happens in the background.
    pub(crate) fn accept(self: &Arc<Self>, Flow { caller, origin, cell, guest, mut client }: Flow) {
        let connection = Connection::of_guest(guest, caller, origin, cell, &self.checkpoint.tasks);
        client.slot = self.checkpoint.enter(&connection);
        if client.slot.is_none() {
            return;
        }
        if connection.origin.host.is_cellgate() && connection.origin.port == about::PORT {
            // No policy bears on it, so a reload has nothing to cut.
            connection.is_refused.store(true, Relaxed);
            let pipeline = Arc::clone(self);
            let about = async move {
                pipeline.about.serve(&pipeline.checkpoint, &pipeline.http.authority, client).await
            };
            connection.tasks.spawn(about);
        } else if connection.origin.host.is_cellgate() && connection.origin.port == ssh::PORT {
            // The same holds for the signer, which looks at the policy in force for each signature.
            connection.is_refused.store(true, Relaxed);
            let signer = Ok(Inspection::Login(LoginProtocol::Ssh));
            connection.tasks.spawn(Arc::clone(self).dispatch(Arc::clone(&connection), client, signer));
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
            Ok(Inspection::Login(protocol)) => {
                return Box::pin(self.log_in(protocol, &connection, client, None)).await;
            }
            Ok(inspection) => match Box::pin(self.classify(&connection, &mut client, inspection)).await {
                Protocol::Http => Ok(Relayed::NeedsRequests(None)),
                Protocol::Tcp => {
                    Box::pin(tcp::serve(&self.checkpoint, &self.dialler, &connection, &mut client)).await
                }
            },
            Err(refusal) => match Box::pin(self.refused_database(&connection, &mut client)).await {
                Some(protocol) => {
                    let telling = Box::pin(self.log_in(protocol, &connection, client, Some(refusal)));
                    return timeout(REFUSED_PATIENCE, telling).await.unwrap_or_default();
                }
                None => Err(refusal),
            },
        };
        match served {
            Ok(Relayed::Ended) => {}
            Ok(Relayed::NeedsRequests(spare)) => {
                Box::pin(Arc::clone(&self.http).serve(connection, spare, client)).await
            }
            Err(refusal) => Box::pin(self.http.explain(&connection, client, refusal)).await,
        }
    }

    /// Each protocol refuses in its own words. With a `refusal`, that is all that it does.
    async fn log_in(
        &self,
        protocol: LoginProtocol,
        connection: &Arc<Connection>,
        mut client: Client,
        refusal: Option<Refusal>,
    ) {
        let (checkpoint, dialler, authority) = (&self.checkpoint, &*self.dialler, &self.http.authority);
        let session = Session { protocol, checkpoint, dialler, authority, connection, refusal };
        match protocol {
            LoginProtocol::Postgres => Box::pin(self.postgres.serve(&session, &mut client)).await,
            LoginProtocol::MySql => Box::pin(mysql::serve(&session, &mut client)).await,
            LoginProtocol::Redis => Box::pin(redis::serve(&session, &mut client)).await,
            LoginProtocol::Ssh => {
                return Box::pin(ssh::serve(checkpoint, &self.dialler, authority, connection, client)).await;
            }
        }
        Box::pin(client.delivered()).await;
    }

    /// The database whose client a refused connection is, going by the rules or the port, and by its first byte.
    async fn refused_database(&self, connection: &Connection, client: &mut Client) -> Option<LoginProtocol> {
        connection.is_refused.store(true, Relaxed);
        let protocol = self.checkpoint.snapshot().policy.likely_login_at(&connection.origin)?;
        let wait = match protocol {
            LoginProtocol::Ssh => return None,
            LoginProtocol::MySql => BRIEF_WAIT,
            LoginProtocol::Postgres | LoginProtocol::Redis => WAIT_FOR_HELLO,
        };
        match (protocol, timeout(wait, client.first_byte()).await) {
            (LoginProtocol::Postgres, Ok(Some(0)))
            | (LoginProtocol::MySql, Err(_))
            | (LoginProtocol::Redis, Ok(Some(b'*'))) => Some(protocol),
            _ => None,
        }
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
