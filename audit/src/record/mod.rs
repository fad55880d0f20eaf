//! One line of the log.

mod new;
mod review;
mod traffic;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use cellgate_policy_lang::{Caller, Host, Origin, Reason, Selector, Sign};
use serde::{Deserialize, Serialize};

pub use self::new::{ExecChange, FileChange, NewRecord, Outcome, Process, Tokens};
pub use self::review::{Review, Ruling};
pub use self::traffic::{Refused, Reply, Traffic};

/// The `change` of a record that stands for others that were never written.
pub(crate) const MISSED: &str = "missed";
/// The `answer` of a question that has none yet.
pub(crate) const ASKED: &str = "asked";

/// The name of the log that a record's `cell` is in: a paired machine's for `MACHINE/CELL`, and otherwise the cell's own.
pub fn log_name(cell: &str) -> &str {
    cell.split_once('/').map_or(cell, |(machine, _)| machine)
}

/// What a record is about.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// A cell began.
    #[default]
    Start,
    /// A policy file came into force.
    Policy,
    /// A decision on a TCP connection.
    Connection,
    /// A decision on an HTTP request.
    Request,
    /// How an allowed connection or request ended.
    Outcome,
    /// A packet other than TCP or DNS, which is always refused.
    Datagram,
    /// A name was looked up, and not dialled.
    Lookup,
    /// Allowed traffic showed a sign of attack while it was under way.
    Sign,
    /// Someone dealt with a group of denials.
    Review,
    /// A connection from the host to a port that the policy publishes.
    Inbound,
    /// A git commit or tag was signed for the cell.
    Signature,
    /// A program ran in the cell.
    Exec,
    /// The cell created, changed, removed or read a file.
    File,
    /// A question to the owner, what became of it, or the owner's order to cut the cell off.
    Approval,
    /// A cell ended.
    Stop,
}

/// What cellgate did.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Decision {
    /// The policy allowed it.
    Allow,
    /// The policy, or a check that no policy can lift, refused it.
    Deny,
    /// It was allowed, and failed.
    Error,
}

/// One line of the log, as it is read. Fields that do not apply are left out. [`NewRecord`] makes one.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[non_exhaustive]
#[serde(expecting = "a whole JSON object on each line")]
pub struct Record<'a> {
    /// The format's version.
    pub v: u32,
    /// The record's number in its file, from 1, without gaps.
    pub seq: u64,
    /// RFC 3339, in UTC, to the millisecond.
    pub time: Cow<'a, str>,
    /// The cell's name, or `MACHINE/CELL`. Left empty, it becomes the log's own.
    pub cell: Cow<'a, str>,
    /// What the record is about.
    pub event: Event,
    /// The `seq` of the decision that this outcome or failure follows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answers: Option<u64>,
    /// What cellgate did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decision: Option<Decision>,
    /// Why it was denied, or how it failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    /// The sign of attack that it shows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sign: Option<Sign>,
    /// The executable that called `connect`, or `unknown`. In `start`, the command without its arguments.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub program: Option<Cow<'a, str>>,
    /// The script that the program was started on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub script: Option<Cow<'a, str>>,
    /// The programs that launched it, nearest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub launchers: Vec<Cow<'a, str>>,
    /// The entries of `programs` that it is.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub matched: Cow<'a, [Selector]>,
    /// The entries of `programs` that one of its launchers is.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub descends: Cow<'a, [Selector]>,
    /// Why its identity could not be trusted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tainted: Option<Cow<'a, str>>,
    /// The name or address that it dialled.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<Cow<'a, str>>,
    /// The port that it dialled.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    /// The request's method.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<Cow<'a, str>>,
    /// The request's path, without its query.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<Cow<'a, str>>,
    /// The names of what it does, where a rule looked: refs, GraphQL fields, an MCP tool, a database. Never a value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub action: Option<Cow<'a, str>>,
    /// The request was not under TLS.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub plaintext: bool,
    /// No rule covers it, and it was let through by `--observe`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub observed: bool,
    /// The rule that decided.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<Cow<'a, str>>,
    /// The name of the secret that the rule adds; several are joined by commas.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<Cow<'a, str>>,
    /// The address of the guest that it came from, if the cell is an interface.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guest: Option<IpAddr>,
    /// The resolved address that was dialled or refused, unless a parent proxy chose it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    /// The origin's HTTP status.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// Bytes of body, or of a relayed stream, that left the cell.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes_out: Option<u64>,
    /// Bytes of body, or of a relayed stream, that entered the cell.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes_in: Option<u64>,
    /// From the decision to the end.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<u64>,
    /// How many echoes of a secret were masked in the response.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scrubbed: Option<u64>,
    /// The tokens that a model read, as its answer counts them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_in: Option<u64>,
    /// The tokens that a model wrote, its reasoning included.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_out: Option<u64>,
    /// The stream did not reach its proper end.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub broken: bool,
    /// A sentence for the owner: the cause, and what would change it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<Cow<'a, str>>,
    /// In `start`, cellgate's version.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<Cow<'a, str>>,
    /// In `start`, the paired machine that the cell is on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine: Option<Cow<'a, str>>,
    /// In `start`, the project that a `run` works in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub project: Option<Cow<'a, str>>,
    /// In `start`, the cell's labels.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// In an event that a paired machine reported, a random id of the `run` that it belongs to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<Cow<'a, str>>,
    /// The number that the machine gave the event, from 1 in each run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run_seq: Option<u64>,
    /// The id of the question that was put to the owner about this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub question: Option<Cow<'a, str>>,
    /// In `approval`: `asked`, `approved_once`, `approved`, `rejected_once`, `rejected` or `revoked`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answer: Option<Cow<'a, str>>,
    /// In `approval` and `review`, whose doing it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approver: Option<Cow<'a, str>>,
    /// In `review`, the name that the person gave.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reviewer: Option<Cow<'a, str>>,
    /// In `review`, the id of the group.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<Cow<'a, str>>,
    /// In `review`, the time of the group's last record that it covers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Cow<'a, str>>,
    /// In `lookup`, how many queries it stands for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
    /// In `exec`, the process's id in the cell.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    /// In `exec`, the arguments, if the policy asks for them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub arguments: Vec<Cow<'a, str>>,
    /// In `file`: `created`, `changed`, `removed` or `read`. In `exec`: `started`, `ended` or `refused`.
    /// In any event, `missed`: something was not recorded, and `detail` says what.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub change: Option<Cow<'a, str>>,
    /// In `policy`, the file or preset. In `file`, its path.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<Cow<'a, str>>,
    /// In `policy`, the SHA-256 of its text. In `signature`, that of what was signed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sha256: Option<Cow<'a, str>>,
    /// In `stop`, the status that `run` exited with. In `exec`, the program's, or 128 + its signal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit: Option<u8>,
    /// The SHA-256 of the line before, without its newline; zeros in a file's first line.
    pub prev: Cow<'a, str>,
}

impl<'a> Record<'a> {
    /// A record with nothing but its event.
    pub fn new(event: Event) -> Self {
        Self { event, ..Self::default() }
    }

    /// A record of who tried to reach what, with all that is needed to decide it again.
    pub fn of_attempt(event: Event, caller: &'a Caller, origin: &'a Origin) -> Self {
        let host = match &origin.host {
            Host::Name(name) => name.as_str().into(),
            address => address.to_string().into(),
        };
        let record = Self { host: Some(host), port: Some(origin.port), ..Self::new(event) };
        let Caller::Known(program) = caller else {
            return Self { program: Some("unknown".into()), ..record };
        };
        Self {
            program: Some(program.path.to_string_lossy()),
            script: program.script.as_deref().map(Path::to_string_lossy),
            launchers: program.launchers.iter().map(PathBuf::as_path).map(Path::to_string_lossy).collect(),
            matched: program.matched.as_slice().into(),
            descends: program.descends.as_slice().into(),
            tainted: program.tainted.as_deref().map(Cow::from),
            ..record
        }
    }
}
