//! Records that can be written. Each constructor takes what its event needs, and nothing else can make one.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Deref;
use std::time::Duration;

use cellgate_policy_lang::{Caller, Origin, Reason, Sign};

use super::{Decision, Event, MISSED, Record};
use crate::chain::Link;

/// A well-formed record that is not in a log yet. Its fields can be read, and not set.
#[derive(Clone, Debug)]
#[must_use]
pub struct NewRecord<'a>(pub(crate) Record<'a>);

/// How allowed traffic ended.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// The address that was dialled, unless a parent proxy chose it.
    pub address: Option<IpAddr>,
    /// The origin's HTTP status.
    pub status: Option<u16>,
    /// Bytes that left the cell.
    pub bytes_out: u64,
    /// Bytes that entered it.
    pub bytes_in: u64,
    /// From the decision to the end.
    pub duration: Duration,
    /// How many echoes of a secret were masked.
    pub scrubbed: u64,
    /// What a model read and wrote.
    pub tokens: Option<Tokens>,
    /// Whether the stream reached its proper end.
    pub is_complete: bool,
}

/// A model's tokens.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Tokens {
    /// Those that it read, from a cache or not.
    pub input: u64,
    /// Those that it wrote, its reasoning included.
    pub output: u64,
}

/// What is known of a process in a cell.
#[derive(Clone, Debug, Default)]
pub struct Process<'a> {
    /// Its executable.
    pub program: Option<Cow<'a, str>>,
    /// The script that it was started on.
    pub script: Option<Cow<'a, str>>,
    /// What launched it, nearest first.
    pub launchers: Vec<Cow<'a, str>>,
    /// Its id in the cell.
    pub pid: Option<u32>,
    /// Empty unless the policy asks for them.
    pub arguments: Vec<Cow<'a, str>>,
}

/// What became of a program.
#[derive(Clone, Copy, Debug)]
pub enum ExecChange {
    /// It started.
    Started,
    /// `[cell] exec` kept it from starting.
    Refused,
    /// It ended, with this status if that is known.
    Ended(Option<u8>),
}

/// What became of a file.
#[derive(Clone, Copy, Debug)]
pub enum FileChange {
    /// It appeared.
    Created,
    /// It was written to, replaced, or given another mode.
    Changed,
    /// It went.
    Removed,
    /// It was opened for reading.
    Read,
}

impl<'a> NewRecord<'a> {
    /// A run begins: of this command, or on this paired machine.
    pub fn start(program: Option<&'a str>, machine: Option<&'a str>) -> Self {
        let (program, machine) = (program.map(Cow::from), machine.map(Cow::from));
        let version = Some(env!("CARGO_PKG_VERSION").into());
        Self(Record { program, machine, version, ..Record::new(Event::Start) })
    }

    /// One file of a policy comes into force.
    pub fn policy(file: &'a str, text: &str) -> Self {
        let sha256 = Link::after(text.as_bytes()).as_str().to_owned();
        Self(Record { file: Some(file.into()), sha256: Some(sha256.into()), ..Record::new(Event::Policy) })
    }

    /// The traffic that record `decision` allowed has ended.
    pub fn outcome(decision: u64, outcome: Outcome) -> Self {
        Self(Record {
            answers: Some(decision),
            address: outcome.address,
            status: outcome.status,
            bytes_out: Some(outcome.bytes_out),
            bytes_in: Some(outcome.bytes_in),
            duration_ms: outcome.duration.as_millis().try_into().ok(),
            scrubbed: Some(outcome.scrubbed).filter(|&count| count > 0),
            tokens_in: outcome.tokens.map(|tokens| tokens.input),
            tokens_out: outcome.tokens.map(|tokens| tokens.output),
            broken: !outcome.is_complete,
            ..Record::new(Event::Outcome)
        })
    }

    /// The host connected to a published port.
    pub fn inbound(port: u16) -> Self {
        Self(Record { port: Some(port), ..Record::new(Event::Inbound) })
    }

    /// A client of one of the cell's ports on the host was turned away.
    pub fn inbound_refused(port: u16, reason: Reason, detail: String) -> Self {
        let (decision, reason, detail) = (Some(Decision::Deny), Some(reason), Some(detail.into()));
        Self(Record { decision, reason, detail, ..Self::inbound(port).0 })
    }

    /// `secret` signs the git object `object`. `detail` says which that is, and with which key.
    pub fn signature(
        caller: &'a Caller,
        origin: &'a Origin,
        secret: &'a str,
        object: &[u8],
        detail: String,
    ) -> Self {
        let sha256 = Some(Link::after(object).as_str().to_owned().into());
        let record = Record::of_attempt(Event::Signature, caller, origin);
        Self(Record {
            host: None,
            port: None,
            secret: Some(secret.into()),
            sha256,
            detail: Some(detail.into()),
            ..record
        })
    }

    /// A program started, ended or was refused. `detail` says what is uncertain, or why.
    pub fn exec(change: ExecChange, process: Process<'a>, detail: Option<Cow<'a, str>>) -> Self {
        let (change, exit) = match change {
            ExecChange::Started => ("started", None),
            ExecChange::Refused => ("refused", None),
            ExecChange::Ended(exit) => ("ended", exit),
        };
        Self(Record { change: Some(change.into()), exit, detail, ..process.record(Event::Exec) })
    }

    /// A file was touched. `detail` says what is uncertain.
    pub fn file(
        change: FileChange,
        path: Cow<'a, str>,
        by: Process<'a>,
        detail: Option<Cow<'a, str>>,
    ) -> Self {
        let change = match change {
            FileChange::Created => "created",
            FileChange::Changed => "changed",
            FileChange::Removed => "removed",
            FileChange::Read => "read",
        };
        Self(Record { change: Some(change.into()), file: Some(path), detail, ..by.record(Event::File) })
    }

    /// Some programs have no record. `detail` says which, and why.
    pub fn missed_programs(detail: Cow<'a, str>) -> Self {
        Self::missed(Event::Exec, detail)
    }

    /// Some uses of files have no record. `detail` says which, and why.
    pub fn missed_files(detail: Cow<'a, str>) -> Self {
        Self::missed(Event::File, detail)
    }

    /// `count` queries that no connection followed. `detail` is given if they were not all for `name`.
    pub fn lookup(name: Cow<'a, str>, count: u64, detail: Option<&'a str>) -> Self {
        let (host, count, detail) = (Some(name), Some(count), detail.map(Cow::from));
        Self(Record { host, count, detail, ..Record::new(Event::Lookup) })
    }

    /// The cell was cut off. `by` is who did that, or empty for a cell that was so before a restart.
    pub fn revoked(by: &'a str) -> Self {
        let approver = (!by.is_empty()).then(|| by.into());
        Self(Record { answer: Some("revoked".into()), approver, ..Record::new(Event::Approval) })
    }

    /// A run ends, with the status that `run` exits with.
    pub fn stop(exit: Option<u8>) -> Self {
        Self(Record { exit, ..Record::new(Event::Stop) })
    }

    /// Names the cell, in a log that holds several. `None` leaves it the log's own.
    pub fn in_cell(self, cell: Option<&'a str>) -> Self {
        Self(Record { cell: cell.unwrap_or_default().into(), ..self.0 })
    }

    /// Names the guest behind an interface that the traffic came from.
    pub fn by_guest(self, guest: Option<IpAddr>) -> Self {
        Self(Record { guest, ..self.0 })
    }

    /// Gives a `start` the cell's labels.
    pub fn labelled(self, labels: BTreeMap<String, String>) -> Self {
        Self(Record { labels, ..self.0 })
    }

    /// Gives a `start` the project that the `run` works in.
    pub fn in_project(self, project: Option<&'a std::path::Path>) -> Self {
        Self(Record { project: project.map(|path| path.to_string_lossy()), ..self.0 })
    }

    /// Marks it as a sign of attack, if it is one.
    pub fn showing(self, sign: Option<Sign>) -> Self {
        Self(Record { sign, ..self.0 })
    }

    /// Marks it as event `number` of a paired machine's `run`.
    pub fn reported(self, run: &'a str, number: u64) -> Self {
        Self(Record { run: Some(run.into()), run_seq: Some(number), ..self.0 })
    }

    /// What stands in the log for this record and those like it that follow, when there is no room for them.
    pub(crate) fn into_missed(self, detail: String) -> Self {
        Self(Record { cell: self.0.cell, ..Self::missed(self.0.event, detail.into()).0 })
    }

    pub(crate) fn missed_traffic(detail: String) -> Self {
        Self::missed(Event::Connection, detail.into())
    }

    fn missed(event: Event, detail: Cow<'a, str>) -> Self {
        Self(Record { change: Some(MISSED.into()), detail: Some(detail), ..Record::new(event) })
    }
}

impl<'a> Process<'a> {
    fn record(self, event: Event) -> Record<'a> {
        let Self { program, script, launchers, pid, arguments } = self;
        Record { program, script, launchers, pid, arguments, ..Record::new(event) }
    }
}

impl<'a> Deref for NewRecord<'a> {
    type Target = Record<'a>;

    fn deref(&self) -> &Record<'a> {
        &self.0
    }
}

impl<'a> From<Record<'a>> for NewRecord<'a> {
    fn from(record: Record<'a>) -> Self {
        Self(record)
    }
}
