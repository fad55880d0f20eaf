//! One cell's proxy: what it is made of, and the first decision on each flow.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use cellgate_audit::{Event, Log};
use cellgate_certs::{Authority, Roots};
use cellgate_policy_lang::{Caller, Host, Origin, Policy, Reason, Route};
use cellgate_vault_adapter::Vault;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

use crate::budget::Budgets;
use crate::client::Client;
use crate::dns::Dns;
use crate::fault::Fault;
use crate::journal::{Attempt, Journal, Subject};
use crate::tally::RefusedSummary;
use crate::tasks::Tasks;
use crate::upstream::Upstreams;
use crate::{intercept, pass_through, refusal};

const MOST_CONNECTIONS: usize = 16_384;

/// One TCP connection from a cell, wherever it was captured.
pub struct Flow {
    subject: Arc<Subject>,
    stream: TcpStream,
}

impl Flow {
    /// `origin` is what the caller dialled.
    pub fn new(caller: Caller, origin: Origin, stream: TcpStream) -> Self {
        Self { subject: Arc::new(Subject { caller, origin }), stream }
    }
}

/// What a proxy is made of. No two cells share any of it.
pub struct Parts {
    /// Decides.
    pub policy: Arc<Policy>,
    /// Records.
    pub log: Arc<Log>,
    /// Signs what the cell is shown.
    pub authority: Authority,
    /// Verifies origins.
    pub roots: Arc<Roots>,
    /// Holds the secrets.
    pub vault: Vault,
    /// The cell's own address, which its DNS gives to no name.
    pub own_address: IpAddr,
}

/// One cell's way out.
pub struct Proxy {
    pub(crate) policy: Arc<Policy>,
    pub(crate) authority: Authority,
    pub(crate) vault: Arc<Vault>,
    pub(crate) journal: Arc<Journal>,
    pub(crate) upstreams: Upstreams,
    pub(crate) budgets: Budgets,
    pub(crate) tasks: Tasks,
    dns: Dns,
    room: Arc<Semaphore>,
}

impl Proxy {
    /// Must be called inside a tokio runtime, which then runs all of the proxy's work.
    pub fn new(parts: Parts) -> Arc<Self> {
        let Parts { policy, log, authority, roots, vault, own_address } = parts;
        let (tasks, vault) = (Tasks::default(), Arc::new(vault));
        Arc::new(Self {
            journal: Journal::new(log, Arc::clone(&vault), &tasks),
            upstreams: Upstreams::new(Arc::clone(&policy), roots, Arc::clone(&vault), &tasks),
            dns: Dns::new(policy.cell().address_pool(), own_address),
            budgets: Budgets::default(),
            room: Arc::new(Semaphore::new(MOST_CONNECTIONS)),
            policy,
            authority,
            vault,
            tasks,
        })
    }

    /// Decides on a flow, and serves or refuses it in the background.
    pub fn accept(self: &Arc<Self>, flow: Flow) {
        let Flow { subject, stream } = flow;
        let attempt = Attempt::connection(&subject);
        let client = Client::new(stream);
        let Ok(place) = Arc::clone(&self.room).try_acquire_owned() else {
            let limit =
                format!("The cell already has {MOST_CONNECTIONS} connections open, which is the limit.");
            self.journal.refuse(&attempt, Fault::new(Reason::LimitExceeded, limit));
            return;
        };
        let client = client.holding(place);

        let proxy = Arc::clone(self);
        match self.policy.authorize_connection(&subject.caller, &subject.origin) {
            Ok(Route::PassThrough(permit)) => {
                self.tasks.spawn(pass_through::serve(proxy, subject, permit, client))
            }
            Ok(Route::Inspect) => self.tasks.spawn(intercept::serve(proxy, subject, client)),
            Err(denial) => {
                let refusal = self.journal.refuse(&attempt, denial.into());
                self.tasks.spawn(refusal::explain(proxy, client, refusal));
            }
        }
    }

    /// Records a packet that the cell's kernel rules refused.
    pub fn record_refused_datagram(&self, caller: Caller, origin: Origin) {
        let attempt = Attempt::of(Event::Datagram, &Arc::new(Subject { caller, origin }));
        let why = "Only TCP leaves a cell, and no rule changes that. HTTP/3 clients fall back by themselves.";
        self.journal.refuse(&attempt, Fault::new(Reason::ProtocolNotAllowed, why));
    }

    /// What the cell meant by an address: the name that its DNS gave it to, or else the address itself.
    pub fn origin_at(&self, dialled: SocketAddr) -> Origin {
        let host = self.dns.name_at(dialled.ip()).map_or_else(|| Host::from(dialled.ip()), Host::Name);
        Origin { host, port: dialled.port() }
    }

    /// Answers a DNS query from the cell. Nothing is ever forwarded.
    pub fn answer_dns(&self, query: &[u8]) -> Option<Vec<u8>> {
        self.dns.answer(query)
    }

    /// Answers DNS queries on a TCP connection, in the background.
    pub fn accept_dns(self: &Arc<Self>, stream: TcpStream) {
        let Ok(place) = Arc::clone(&self.room).try_acquire_owned() else { return };
        let proxy = Arc::clone(self);
        self.tasks.spawn(async move {
            let _place = place;
            if let Err(error) = proxy.dns.serve(stream).await {
                tracing::debug!(%error, "a DNS connection ended");
            }
        });
    }

    /// Gives open flows time to finish, then cuts the rest. Afterwards the proxy writes no more records.
    pub async fn settle(&self, grace: Duration) -> RefusedSummary {
        let all = u32::try_from(MOST_CONNECTIONS).unwrap_or(u32::MAX);
        if tokio::time::timeout(grace, self.room.acquire_many(all)).await.is_err() {
            tracing::debug!("cutting the flows that are still open");
        }
        self.tasks.cancel().await;
        self.vault.settle().await;
        self.journal.take_refused()
    }
}
