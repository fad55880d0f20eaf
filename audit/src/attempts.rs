//! The distinct attempts that a log records, each with what was decided and how often.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cellgate_policy_lang::{
    Attempt, Caller, Operation, Origin, Policy, Program, Reason, Request, Selector, Target,
};

use crate::chain::Link;
use crate::{Decision, Event, Record};

/// Begins the `file` of rules that `cellgate allow` added to a policy.
pub const ADDED: &str = "added:";

/// Gathers a log's decisions, for [`crate::Replay`] and [`crate::Suggestion`].
#[derive(Debug, Default)]
pub struct Attempts {
    counts: BTreeMap<Logged, u64>,
    /// Allowed attempts by `seq`, until a later record gives the address that they went to.
    open: HashMap<u64, Logged>,
    identifies_programs: bool,
    /// The name and hash of each source of the last policy.
    sources: Vec<(String, String)>,
    is_amid_sources: bool,
    /// That of the last run, if it was a `run`.
    project: Option<PathBuf>,
}

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct Logged {
    pub(crate) target: Target,
    /// `None` if it could not be identified.
    pub(crate) program: Option<LoggedProgram>,
    pub(crate) address: Option<IpAddr>,
    /// `None` if it was allowed.
    pub(crate) denied: Option<Reason>,
    pub(crate) secrets: Vec<String>,
    /// It was a connection, relayed without reading the requests in it.
    pub(crate) is_unread: bool,
    /// The owner was asked about it.
    pub(crate) was_asked: bool,
    /// No rule covered it, and it was let through.
    pub(crate) was_observed: bool,
    /// It missed the conditions of a rule that covers its method and path.
    pub(crate) missed_conditions: bool,
}

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct LoggedProgram {
    pub(crate) path: String,
    pub(crate) script: Option<String>,
    pub(crate) launchers: Vec<String>,
    matched: Vec<Selector>,
    descends: Vec<Selector>,
    tainted: Option<String>,
}

impl Attempts {
    /// Takes the next record of a log.
    pub fn add(&mut self, record: &Record<'_>) {
        if record.event == Event::Start {
            (self.project, self.sources) = (record.project.as_deref().map(PathBuf::from), Vec::new());
        }
        let is_source = record.event == Event::Policy;
        if !std::mem::replace(&mut self.is_amid_sources, is_source) && is_source {
            self.sources.clear();
        }
        let source = record.file.as_deref().zip(record.sha256.as_deref());
        let source = source.filter(|(name, _)| is_source && !name.starts_with(ADDED));
        self.sources.extend(source.map(|(name, hash)| (name.to_owned(), hash.to_owned())));
        if let Some(seq) = record.answers.filter(|_| record.event != Event::Sign) {
            if let Some(allowed) = self.open.remove(&seq) {
                // The address is checked after the record that allows a request, and may yet deny it.
                let denied = record
                    .reason
                    .filter(|_| record.decision == Some(Decision::Deny) && record.address.is_some());
                self.count(Logged { address: record.address, denied, ..allowed });
            }
            return;
        }
        let Some(logged) = Logged::of(record) else { return };
        self.identifies_programs |= logged.program.is_some();
        let settled =
            if logged.denied.is_some() { Some(logged) } else { self.open.insert(record.seq, logged) };
        settled.into_iter().for_each(|logged| self.count(logged));
    }

    /// The project of the log's last `run`, and its policy if the files are still as they were then.
    pub fn last_run(&self) -> Option<(&Path, Option<Policy>)> {
        let policy =
            if self.sources.is_empty() { Policy::from_sources(None, &[]).ok() } else { self.policy() };
        Some((self.project.as_deref()?, policy))
    }

    /// The log's last policy, if its files are still as they were then.
    pub(crate) fn policy(&self) -> Option<Policy> {
        let names = self.sources.iter().map(|(name, _)| name);
        let (presets, files): (Vec<_>, Vec<_>) = names.cloned().partition(|name| name.starts_with("preset:"));
        if !files.iter().all(|file| Path::new(file).is_file()) {
            return None;
        }
        let policy = Policy::from_sources(files.first().map(Path::new), &presets).ok()?;
        let now: BTreeSet<_> = policy
            .sources()
            .map(|source| Link::after(source.text().as_bytes()).as_str().to_owned())
            .collect();
        (!now.is_empty() && now == self.sources.iter().map(|(_, hash)| hash.clone()).collect())
            .then_some(policy)
    }

    fn count(&mut self, logged: Logged) {
        *self.counts.entry(logged).or_default() += 1;
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&Logged, u64)> {
        self.counts
            .iter()
            .map(|(logged, count)| (logged, *count))
            .chain(self.open.values().map(|logged| (logged, 1)))
    }

    /// The attempt as it was put to the policy then.
    pub(crate) fn as_made(&self, logged: &Logged) -> Attempt {
        let caller = match &logged.program {
            Some(program) => Caller::Known(Arc::new(program.revived())),
            None if self.identifies_programs && logged.denied == Some(Reason::ProgramUnknown) => {
                Caller::Unmarked
            }
            None => Caller::Unknown,
        };
        Attempt { caller, target: logged.target.clone(), resolves_to: logged.address }
    }
}

impl Logged {
    fn of(record: &Record<'_>) -> Option<Self> {
        let denied = match (record.event, record.decision?) {
            (Event::Connection | Event::Request, Decision::Allow) => None,
            (Event::Connection | Event::Request, Decision::Deny) => Some(record.reason?),
            (Event::Connection, Decision::Error) if record.reason == Some(Reason::CertificateRejected) => {
                record.reason
            }
            _ => return None,
        };
        let origin = Origin { host: record.host.as_deref()?.parse().ok()?, port: record.port? };
        let request = record.method.as_deref().zip(record.path.as_deref());
        let request = request.map(|(method, path)| Request { method, path, encrypted: !record.plaintext });
        let mut secrets: Vec<_> =
            record.secret.iter().flat_map(|names| names.split(',')).map(str::to_owned).collect();
        secrets.sort();
        let operations = record.action.as_deref().and_then(|action| Operation::parse_action(action).ok());
        Some(Self {
            is_unread: request.is_none() && record.rule.is_some(),
            was_asked: record.question.is_some(),
            was_observed: record.observed,
            missed_conditions: denied == Some(Reason::RequestNotAllowed) && record.rule.is_some(),
            target: Target::new(origin, request).doing(operations.unwrap_or_default()),
            program: LoggedProgram::of(record),
            address: record.address,
            denied,
            secrets,
        })
    }
}

impl LoggedProgram {
    fn of(record: &Record<'_>) -> Option<Self> {
        Some(Self {
            path: record.program.as_deref().filter(|program| *program != "unknown")?.to_owned(),
            script: record.script.as_deref().map(str::to_owned),
            launchers: record.launchers.iter().map(ToString::to_string).collect(),
            matched: record.matched.to_vec(),
            descends: record.descends.to_vec(),
            tainted: record.tainted.as_deref().map(str::to_owned),
        })
    }

    pub(crate) fn revived(&self) -> Program {
        Program {
            path: self.path.clone().into(),
            script: self.script.clone().map(PathBuf::from),
            launchers: self.launchers.iter().map(PathBuf::from).collect(),
            matched: self.matched.clone(),
            descends: self.descends.clone(),
            tainted: self.tainted.clone(),
        }
    }
}
