//! One cell's proxy: what it is made of, and the first decision on each flow.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use cellgate_audit::{Event, Log, LogError};
use cellgate_certs::Authority;
use cellgate_policy_lang::{Caller, DnsName, Host, Origin, Reason, Route};
use parking_lot::RwLock;
use tokio::net::TcpStream;
use tokio::sync::mpsc;

use crate::approval::{Answer, Approvals, Pending};
use crate::budget::Budgets;
use crate::counts::Counts;
use crate::dns::{Dns, OnFull};
use crate::fault::Fault;
use crate::flow::{Flow, OpenFlows, Subject};
use crate::journal::{Attempt, Journal};
use crate::regime::{InForce, Terms};
use crate::tally::RefusedSummary;
use crate::tasks::Tasks;
use crate::{intercept, pace, pass_through, refusal};

/// What stays the same for a cell's life, whatever its policy becomes.
#[derive(Clone)]
#[non_exhaustive]
pub struct Settings {
    /// The cell's own address, which its DNS gives to no name.
    pub own_address: IpAddr,
    /// What the cell's resolver appends to names. Those that no rule means are answered NXDOMAIN.
    pub search_domains: Vec<DnsName>,
    /// The cell may still hold addresses that an earlier proxy gave to names.
    pub is_resumed: bool,
    /// How many connections it may have open.
    pub most_connections: u32,
    /// How long a connection or request is held for the owner's answer.
    pub patience: Duration,
    /// Is sent each new question.
    pub on_question: Option<mpsc::Sender<Pending>>,
}

impl Settings {
    /// The defaults.
    pub fn new(own_address: IpAddr) -> Self {
        Self {
            own_address,
            search_domains: Vec::new(),
            is_resumed: false,
            most_connections: 16_384,
            patience: Duration::from_secs(30),
            on_question: None,
        }
    }
}

/// One cell's way out. No two cells share any of it.
pub struct Proxy {
    pub(crate) in_force: RwLock<InForce>,
    pub(crate) authority: Authority,
    pub(crate) journal: Arc<Journal>,
    pub(crate) approvals: Arc<Approvals>,
    pub(crate) budgets: Budgets,
    pub(crate) flows: Arc<OpenFlows>,
    pub(crate) tasks: Tasks,
    pub(crate) dns: Dns,
}

impl Proxy {
    /// Must be called inside a tokio runtime, which then runs all of the proxy's work.
    pub fn new(terms: Terms, log: Arc<Log>, authority: Authority, settings: Settings) -> Arc<Self> {
        let tasks = Tasks::default();
        let journal = Journal::new(log, Arc::clone(&terms.vault), &tasks);
        Arc::new(Self {
            dns: Dns::for_cell(Arc::clone(&terms.policy), &settings, record_full_table(&journal, &tasks)),
            in_force: RwLock::new(InForce::new(terms, &tasks)),
            approvals: Approvals::new(Arc::clone(&journal), settings.patience, settings.on_question),
            budgets: Budgets::default(),
            flows: OpenFlows::new(settings.most_connections),
            authority,
            journal,
            tasks,
        })
    }

    /// Signs what the cell is shown.
    pub fn authority(&self) -> &Authority {
        &self.authority
    }

    /// Await this before accepting each connection. It holds back a cell that floods its log with denials.
    pub async fn ready(&self) {
        pace::wait(self.journal.pace.debt(tokio::time::Instant::now())).await;
    }

    /// Whether [`Self::ready`] would return at once.
    pub fn is_ready(&self) -> bool {
        self.journal.pace.debt(tokio::time::Instant::now()).is_zero()
    }

    /// Decides on a flow, and serves or refuses it in the background.
    pub fn accept(self: &Arc<Self>, flow: Flow) {
        if self.is_settled() {
            return;
        }
        let Flow { caller, origin, cell, mut client } = flow;
        let subject = Subject::new(caller, origin, cell, &self.tasks);
        let attempt = Attempt::connection(&subject);
        client.place = self.flows.enter(Some(&subject));
        if client.place.is_none() {
            let limit =
                format!("The cell already has {} connections open, which is the limit.", self.flows.most());
            self.journal.refuse(&attempt, Fault::new(Reason::LimitExceeded, limit));
            return;
        }

        let (proxy, tasks) = (Arc::clone(self), subject.tasks.clone());
        match self.is_inspected(&subject) {
            Ok(true) => tasks.spawn(intercept::serve(proxy, subject, None, client)),
            Ok(false) => tasks.spawn(pass_through::serve(proxy, subject, client)),
            Err(fault) => tasks.spawn(refusal::explain(proxy, client, self.journal.refuse(&attempt, fault))),
        }
    }

    /// Only picks the way. The permit is asked for when it is about to be recorded.
    fn is_inspected(&self, subject: &Subject) -> Result<bool, Fault> {
        match self.in_force.read().regime()?.policy.authorize_connection(&subject.caller, &subject.origin) {
            Ok(route) => Ok(matches!(route, Route::Inspect)),
            Err(denial) if denial.reason() == Reason::AwaitingApproval => Ok(false),
            Err(denial) => Err(denial.into()),
        }
    }

    /// Records a packet that the cell's kernel rules refused.
    pub fn record_refused_datagram(&self, caller: Caller, origin: Origin) {
        let attempt = Attempt::of(Event::Datagram, &Subject::new(caller, origin, None, &self.tasks));
        let why = "Only TCP leaves a cell, and no rule changes that. HTTP/3 clients fall back by themselves.";
        self.journal.refuse(&attempt, Fault::new(Reason::ProtocolNotAllowed, why));
    }

    /// What the cell meant by an address: the name that its DNS gave it to, or else the address itself.
    pub fn origin_at(&self, dialled: SocketAddr) -> Origin {
        self.dns.origin_at(dialled)
    }

    /// Answers a DNS query from the cell. Nothing is ever forwarded.
    pub fn answer_dns(&self, query: &[u8]) -> Option<Vec<u8>> {
        self.dns.answer(query)
    }

    /// Answers DNS queries on a TCP connection, in the background.
    pub fn accept_dns(self: &Arc<Self>, stream: TcpStream) {
        let Some(place) = self.flows.enter(None) else { return };
        let proxy = Arc::clone(self);
        self.tasks.spawn(async move {
            let _place = place;
            if let Err(error) = proxy.dns.serve(stream).await {
                tracing::debug!(%error, "a DNS connection ended");
            }
        });
    }

    /// The questions that await the owner, oldest first.
    pub fn pending(&self) -> Vec<Pending> {
        self.approvals.pending()
    }

    /// Records the owner's answer, and then acts on it. `None` if this cell has no such question.
    pub fn answer(&self, id: &str, answer: Answer) -> Result<Option<Pending>, LogError> {
        self.approvals.answer(id, answer)
    }

    /// `text` with any of the cell's secrets in it masked.
    pub fn loggable(&self, text: &str) -> String {
        self.in_force.read().vault().loggable_path(text).into_owned()
    }

    /// Totals so far.
    pub fn counts(&self) -> Counts {
        self.journal.counts()
    }

    /// How many connections the cell has open.
    pub fn connections(&self) -> usize {
        self.flows.count()
    }

    /// Gives open flows time to finish, then cuts the rest. Afterwards the proxy writes no more records.
    pub async fn settle(&self, grace: Duration) -> RefusedSummary {
        if !self.flows.all_end_within(grace).await {
            tracing::debug!("cutting the flows that are still open");
        }
        self.tasks.cancel().await;
        self.approvals.forget_all();
        let vault = self.in_force.read().vault();
        vault.settle().await;
        self.journal.take_refused()
    }

    /// Returns when [`Self::settle`] cuts what is left. Later flows are dropped.
    pub async fn settled(&self) {
        self.tasks.until_cut().await;
    }

    /// Whether that has happened.
    pub fn is_settled(&self) -> bool {
        self.tasks.is_cut()
    }
}

/// A DNS answer cannot say why it failed, so the log does.
fn record_full_table(journal: &Arc<Journal>, tasks: &Tasks) -> OnFull {
    let (journal, tasks) = (Arc::clone(journal), tasks.clone());
    Box::new(move |name, live| {
        let subject =
            Subject::new(Caller::Unknown, Origin { host: Host::Name(name), port: 53 }, None, &tasks);
        let why = format!(
            "The cell has looked up {live} names in 30 minutes, which is the limit, so new names do not resolve. \
             This is recorded once a minute."
        );
        journal.refuse(&Attempt::of(Event::Datagram, &subject), Fault::new(Reason::LimitExceeded, why));
    })
}
