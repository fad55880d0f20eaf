//! The one pipeline that a cell's traffic passes through, and the cell's DNS.
//!
//! | Module | Job | Uses |
//! |---|---|---|
//! | `pipeline` | Classifies a flow, and hands it to a protocol | all below |
//! | `protocol` | Speaks to the cell and to the origin | `database`, `net`, `checkpoint`, `read` |
//! | `database` | The steps of a login, and the relay after it, that three protocols share | `net`, `checkpoint` |
//! | `net` | From a `Clearance` to a verified stream | `checkpoint` |
//! | `checkpoint` | Decides, asks, charges and records | `read`, `dns` |
//! | `read` | Finds the names and numbers in what passes. It is pure | |
//! | `dns` | Gives each name an address, and forwards nothing | |
//!
//! Only the checkpoint makes a `Clearance`, by writing a record. Only a `Clearance` opens a connection, and only
//! a `Clearance` with a `Verified` stream gets a secret.

#![forbid(unsafe_code)]

mod checkpoint;
mod database;
mod dns;
mod net;
mod pipeline;
mod protocol;
mod read;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use cellgate_audit::{Log, LogError};
use cellgate_certs::Authority;
use cellgate_policy_lang::{Caller, DnsName, Host, Origin, Reason, Sign};
use tokio::net::TcpStream;
use tokio::sync::mpsc;

pub use self::checkpoint::reserve;
pub use self::checkpoint::{
    Alarm, Answer, CountChange, CountPlaces, CountScope, Counts, Lasts, Lease, Ledger, OnSign, Pending,
    Refused, RefusedSummary, Report, Reported, SharedCounts, Snapshot, Spending, SpendingRelay, Spent,
    StandingAnswers, UploadCounts, Visit,
};
use self::checkpoint::{Checkpoint, Fault};
pub use self::dns::{Dns, GivenNames, Lookup};
use self::dns::{OnFull, Search};
pub use self::net::{Flow, Tunnel, delivered};
use self::pipeline::Pipeline;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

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
    pub max_connections: u32,
    /// How long a connection or request is held for the owner's answer.
    pub patience: Duration,
    /// Is sent each new question.
    pub on_question: Option<mpsc::Sender<Pending>>,
    /// Is told of signs of attack.
    pub on_sign: Option<OnSign>,
    /// What it has spent of its upload limits.
    pub ledger: Arc<Ledger>,
    /// Where the counts of its `[[limit]]` tables are kept.
    pub counts: CountPlaces,
    /// Those of them that other gateways change too.
    pub shared_counts: Option<Arc<dyn SharedCounts>>,
    /// While it has run out, nothing passes.
    pub lease: Option<Arc<Lease>>,
    /// Its log may be on a slower disk than those of the other cells in this process.
    pub log_may_stall: bool,
    /// Hands the allocator's free memory back to the system. It is called off the workers, after a burst.
    pub release_free_memory: fn(),
}

impl Settings {
    /// The defaults.
    pub fn new(own_address: IpAddr) -> Self {
        Self {
            own_address,
            search_domains: Vec::new(),
            is_resumed: false,
            max_connections: 16_384,
            patience: Duration::from_secs(30),
            on_question: None,
            on_sign: None,
            ledger: Arc::default(),
            counts: CountPlaces::default(),
            shared_counts: None,
            lease: None,
            log_may_stall: false,
            release_free_memory: || (),
        }
    }
}

/// One cell's way out. No two cells share any of it.
pub struct Proxy {
    checkpoint: Arc<Checkpoint>,
    pipeline: Arc<Pipeline>,
    dns: Arc<Dns>,
}

impl Proxy {
    /// Must be called inside a tokio runtime, which then runs all of the proxy's work.
    pub fn new(snapshot: Snapshot, log: Arc<Log>, authority: Authority, settings: Settings) -> Arc<Self> {
        let pool = snapshot.policy.cell().address_pool();
        let checkpoint = Checkpoint::new(snapshot, log, &settings);
        let in_force = Arc::clone(&checkpoint);
        let is_meant = Box::new(move |host: &Host| in_force.snapshot().policy.names(host));
        let search = Search { domains: settings.search_domains.clone(), is_meant };
        let dns =
            Arc::new(Dns::for_cell(pool, &settings, search, record_full_table(Arc::clone(&checkpoint))));
        let (resolver, recorder) = (Arc::clone(&dns), Arc::clone(&checkpoint));
        checkpoint.tasks.spawn(async move { resolver.report_lookups(|it| recorder.record_lookup(it)).await });
        Arc::new(Self { pipeline: Pipeline::new(Arc::clone(&checkpoint), authority), checkpoint, dns })
    }

    /// Signs what the cell is shown.
    pub fn authority(&self) -> &Authority {
        &self.pipeline.http.authority
    }

    /// Await this before accepting each connection. It holds back a cell that floods its log with denials.
    pub async fn ready(&self) {
        let delay = self.checkpoint.delay();
        if !delay.is_zero() {
            Box::pin(tokio::time::sleep(delay)).await;
        }
    }

    /// Whether [`Self::ready`] would return at once.
    pub fn is_ready(&self) -> bool {
        self.checkpoint.delay().is_zero()
    }

    /// Decides on a flow, and serves or refuses it in the background.
    pub fn accept(&self, flow: Flow) {
        if !self.is_settled() {
            self.pipeline.accept(flow);
        }
    }

    /// Records a connection to a published port. `None` if it must be turned away: the cell is revoked or
    /// settled, or its log cannot be written.
    pub async fn clear_visit(&self, port: u16) -> Option<Visit> {
        self.checkpoint.clear_visit(port).await
    }

    /// Records a client that was turned away from one of the cell's ports on the host.
    pub async fn refuse_visit(&self, port: u16, reason: Reason, detail: String) -> Result<(), LogError> {
        self.checkpoint.refuse_visit(port, reason, detail).await
    }

    /// Records a packet that the cell's kernel rules refused.
    pub fn record_refused_datagram(&self, guest: Option<IpAddr>, caller: Caller, origin: Origin) {
        self.checkpoint.refuse_datagram(guest, caller, origin, None);
    }

    /// Records and counts what a paired machine reports. It returns once the record is written.
    pub async fn record_report(&self, report: Report) -> Result<(), LogError> {
        self.checkpoint.record_report(report).await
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
        let Some(slot) = self.checkpoint.enter_dns() else { return };
        let proxy = Arc::clone(self);
        self.checkpoint.tasks.spawn(async move {
            let _slot = slot;
            let served = async {
                net::keep_alive(&stream)?;
                proxy.dns.serve(stream).await
            };
            if let Some(Err(error)) = proxy.checkpoint.retired.run_until_cancelled(served).await {
                tracing::debug!(%error, "a DNS connection ended");
            }
        });
    }

    /// The terms in force.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.checkpoint.snapshot()
    }

    /// Puts a new snapshot in force, and cuts the connections that it forbids. Returns how many.
    pub fn reload(&self, snapshot: Snapshot) -> usize {
        let cut = self.checkpoint.reload(snapshot);
        self.pipeline.http.forget_origins();
        cut
    }

    /// Cuts every connection and visit, and refuses all later ones. Returns how many were open.
    pub fn revoke(&self) -> usize {
        self.checkpoint.revoke()
    }

    /// Whether the owner has cut the cell off.
    pub fn is_revoked(&self) -> bool {
        self.checkpoint.is_revoked()
    }

    /// The sign for which `[[on]]` has closed the cell to new traffic. [`Self::revoke`] is still to cut the rest.
    pub fn tripped_by(&self) -> Option<Sign> {
        self.checkpoint.tripped_by()
    }

    /// How much of each of its limits is spent. It may block.
    pub fn spent(&self) -> Vec<Spent> {
        self.checkpoint.spent()
    }

    /// Whether it is closed because its lease has run out.
    pub fn has_lapsed(&self) -> bool {
        self.checkpoint.has_lapsed()
    }

    /// Cuts every connection, for that reason.
    pub fn cut_for_lapse(&self) {
        self.checkpoint.cut_all(&Fault::lapsed());
    }

    /// Takes back what the answer to this question still stands for. False if there is nothing.
    pub fn withdraw_answer(&self, id: &str) -> bool {
        self.checkpoint.withdraw_answer(id)
    }

    /// The questions that await the owner, oldest first.
    pub fn pending(&self) -> Vec<Pending> {
        self.checkpoint.pending()
    }

    /// Records the owner's answer, and then acts on it. `None` if this cell has no such question.
    pub async fn answer(&self, id: &str, answer: Answer) -> Result<Option<Pending>, LogError> {
        self.checkpoint.answer(id, answer).await
    }

    /// `text` with any of the cell's secrets in it masked.
    pub fn loggable(&self, text: &str) -> String {
        self.snapshot().vault.loggable_path(text).into_owned()
    }

    /// Each kind of refusal so far. A kind keeps its place in the list.
    pub fn refused(&self) -> Vec<Refused> {
        self.checkpoint.refused()
    }

    /// Returns if there has been a refusal since it last did. It is for one caller.
    pub async fn next_refusal(&self) {
        self.checkpoint.next_refusal().await;
    }

    /// Totals so far.
    pub fn counts(&self) -> Counts {
        self.checkpoint.counts()
    }

    /// How many connections the cell has open.
    pub fn connections(&self) -> usize {
        self.checkpoint.open_connections()
    }

    /// Another process is to serve the cell's new connections. Each one here ends when that loses nothing.
    pub fn retire(&self) -> (GivenNames, StandingAnswers) {
        self.checkpoint.retired.cancel();
        (self.dns.hand_over(), self.checkpoint.hand_over_answers())
    }

    /// For a proxy that has retired: ends each HTTP connection as soon as it has no request under way.
    pub fn close_idle(&self) {
        self.checkpoint.outdated.cancel();
    }

    /// Keeps the addresses that a retired proxy gave out, and its owner's answers. Call it before any traffic.
    pub fn take_over(&self, names: GivenNames, answers: StandingAnswers) {
        self.dns.take_over(names);
        self.checkpoint.take_over_answers(answers);
    }

    /// Gives open flows time to finish, then cuts the rest. Afterwards the proxy writes no more records.
    pub async fn settle(&self, grace: Duration) -> RefusedSummary {
        if !self.is_settled() {
            self.dns.last_lookups().into_iter().for_each(|lookup| self.checkpoint.record_lookup(lookup));
        }
        self.checkpoint.settle(grace).await
    }

    /// Returns when [`Self::settle`] cuts what is left. Later flows are dropped.
    pub async fn settled(&self) {
        self.checkpoint.tasks.until_cut().await;
    }

    /// Whether that has happened.
    pub fn is_settled(&self) -> bool {
        self.checkpoint.tasks.is_cut()
    }
}

/// A DNS answer cannot say why it failed, so the log does.
fn record_full_table(checkpoint: Arc<Checkpoint>) -> OnFull {
    Box::new(move |name, live| {
        let why = format!(
            "The cell has looked up {live} names in 30 minutes, which is the limit, so new names do not resolve. \
             This is recorded once a minute."
        );
        let origin = Origin { host: Host::Name(name), port: 53 };
        checkpoint.refuse_datagram(
            None,
            Caller::Unknown,
            origin,
            Some(Fault::new(Reason::LimitExceeded, why)),
        );
    })
}
