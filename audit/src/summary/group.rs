//! Decisions that share a program, a host, a port and a reason, in a table of bounded size.

use std::collections::HashMap;
use std::sync::Arc;

use cellgate_policy_lang::{Reason, Sign};
use serde::Serialize;

use crate::Decision;
use crate::bursts::{Bursts, family_of};
use crate::review::{Entry, Moment};
use crate::text::clipped;

/// Each shelf holds this many groups. Beyond that, counts stay exact and names are given up.
const SHELF: usize = 8000;
/// What each log can add to a table that others have filled, so that one cell's flood blinds nobody to the rest.
const SHARE: usize = 100;
const SHELF_OF_MERGED: usize = 1000;
const LONGEST_NAME: usize = 300;
const LONGEST_DETAIL: usize = 400;
const MAX_CELLS: usize = 64;
const MAX_REQUESTS: usize = 24;
const MAX_REQUESTS_IN_ALL: usize = 20_000;
pub(crate) const OTHERS: &str = "(others)";

/// In the order that a reviewer should read them.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Class {
    Attack,
    MissingRule,
    ByDesign,
    Failed,
    Allowed,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Group {
    pub(crate) program: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) script: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) host: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) reason: Option<Reason>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) secret: String,
    pub(crate) count: u64,
    pub(crate) first: Moment,
    pub(crate) last: Moment,
    pub(crate) class: Class,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) sign: Option<Sign>,
    pub(crate) cells: Vec<Arc<str>>,
    #[serde(flatten)]
    pub(crate) traffic: Option<Traffic>,
    /// Of the first decision.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) rule: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) detail: String,
    #[serde(rename = "new", skip_serializing_if = "Option::is_none")]
    pub(crate) is_new: Option<bool>,
    #[serde(skip)]
    pub(crate) attempts: Attempted,
}

/// What came of allowed decisions.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct Traffic {
    pub(crate) bytes_out: u64,
    pub(crate) bytes_in: u64,
    /// How many were then refused, or failed.
    pub(crate) failed: u64,
}

/// What a rule for a denied group would have to cover.
#[derive(Clone, Debug, Default)]
pub(crate) struct Attempted {
    /// Methods and paths, each with the first time that it was tried.
    pub(crate) requests: Vec<(String, String, Moment)>,
    /// A rule covers its method and path, and not its values.
    pub(crate) missed_conditions: bool,
    pub(crate) has_connections: bool,
    /// When it last tried a request that there was no room for.
    pub(crate) last_unkept: Option<Moment>,
    pub(crate) is_tainted: bool,
    /// A name was clipped or given up, so no rule can be written from it.
    pub(crate) is_inexact: bool,
}

#[derive(Clone, Copy)]
struct Key<'a> {
    program: &'a str,
    script: &'a str,
    host: &'a str,
    port: Option<u16>,
    reason: Option<Reason>,
    secret: &'a str,
    sign: Option<Sign>,
}

#[derive(Default)]
pub(crate) struct Groups {
    pub(crate) all: Vec<Group>,
    index: HashMap<Box<[u8]>, usize>,
    /// A flood on one shelf cannot crowd a sign of attack, or a use of a secret, off another.
    shelves: HashMap<(Class, Option<Sign>, bool), Room>,
    /// By the group of their requests.
    echoes: HashMap<Option<usize>, usize>,
    bursts: Bursts,
    requests: Room,
    scratch: Vec<u8>,
    pub(crate) has_merged: bool,
}

/// How much of a bounded table is taken, and by which logs.
#[derive(Default)]
struct Room {
    taken: usize,
    by_log: HashMap<usize, usize>,
    merged: usize,
}

impl Room {
    /// As much again as `size` is kept for logs that have not had their share.
    fn has_more_for(&self, log: usize, size: usize) -> bool {
        self.taken < size || (self.taken < 2 * size && self.by_log.get(&log).is_none_or(|&own| own < SHARE))
    }

    fn take(&mut self, log: usize) {
        self.taken += 1;
        *self.by_log.entry(log).or_default() += 1;
    }
}

impl Groups {
    /// Counts a decision or a sign, and gives its group's index. `route` is the group of the decision that it follows.
    pub(crate) fn count(
        &mut self,
        log: usize,
        entry: &Entry<'_>,
        cell: &Arc<str>,
        route: Option<usize>,
    ) -> Option<usize> {
        if let (Some(Reason::HostNotAllowed), Some(host)) = (entry.reason, &entry.host) {
            self.bursts.add(log, entry.time.millisecond(), host);
        }
        let index = if entry.scrubbed.is_some_and(|count| count > 0) {
            self.echoes_of(route, entry)
        } else if entry.decision.is_some() || entry.recorded_sign.is_some() || entry.is_refused_program() {
            self.find_or_add(log, entry)
        } else {
            return None;
        };
        if let Some(group) = self.all.get_mut(index) {
            group.add(entry, cell);
            if group.class == Class::MissingRule
                && group.attempts.add(entry, self.requests.has_more_for(log, MAX_REQUESTS_IN_ALL))
            {
                self.requests.take(log);
            }
        }
        Some(index)
    }

    /// A copy of each group. Those that began a burst are signs too, which only its later names could show.
    pub(crate) fn settled(&self) -> impl Iterator<Item = Group> {
        self.all.iter().cloned().map(|mut group| {
            let is_unexplained = group.sign.is_none() && group.reason == Some(Reason::HostNotAllowed);
            if is_unexplained && self.bursts.family(&group.host).is_some() {
                (group.class, group.sign) = (Class::Attack, Some(Sign::OddNames));
            }
            group
        })
    }

    /// The group of the responses to `route` in which a secret was masked.
    fn echoes_of(&mut self, route: Option<usize>, entry: &Entry<'_>) -> usize {
        *self.echoes.entry(route).or_insert_with(|| {
            let unknown = (OTHERS, "", OTHERS, None, None, "");
            let (program, script, host, port, reason, secret) =
                route.and_then(|index| self.all.get(index)).map_or(unknown, Group::identity);
            let key = Key { program, script, host, port, reason, secret, sign: Some(Sign::ScrubbedEcho) };
            self.all.push(Group::new(key, entry, Class::Attack, key.sign));
            self.all.len() - 1
        })
    }

    fn find_or_add(&mut self, log: usize, entry: &Entry<'_>) -> usize {
        let is_allowed = entry.decision == Some(Decision::Allow);
        let names = [&entry.program, &entry.script, &entry.host, &entry.secret];
        let [program, script, host, secret] =
            names.map(|name| clipped(name.as_deref().unwrap_or_default(), LONGEST_NAME));
        let secret = if is_allowed { &secret } else { "" };
        let exact = Key {
            program: &program,
            script: &script,
            host: &host,
            port: entry.port,
            reason: entry.reason,
            secret,
            sign: entry.sign(),
        };
        if let Some(index) = self.find(exact) {
            return index;
        }
        let (class, sign) = (Class::of(entry), exact.sign);
        let shelf = (class, sign, secret.is_empty());
        let room = self.shelves.entry(shelf).or_default();
        let (is_exact, merged) = (room.has_more_for(log, SHELF), room.merged);
        let family = match sign {
            _ if is_exact => None,
            Some(Sign::OddNames | Sign::OddLookups) => Some(family_of(&host)),
            _ => self.bursts.family(&host).filter(|_| class == Class::MissingRule),
        };
        let by_program = Key { host: family.as_deref().unwrap_or(OTHERS), port: None, ..exact };
        let key = if is_exact {
            exact
        } else if merged < SHELF_OF_MERGED || self.find(by_program).is_some() {
            by_program
        } else {
            Key { program: OTHERS, script: "", host: OTHERS, ..by_program }
        };
        self.has_merged |= !is_exact;
        self.find(key).unwrap_or_else(|| {
            let mut group = Group::new(key, entry, class, sign);
            group.attempts.is_inexact |= !is_exact;
            if family.as_deref() == Some(key.host) && sign.is_none() {
                (group.class, group.sign) = (Class::Attack, Some(Sign::OddNames));
            }
            match self.shelves.entry(shelf).or_default() {
                room if is_exact => room.take(log),
                room => room.merged += 1,
            }
            self.index.insert(self.scratch.as_slice().into(), self.all.len());
            self.all.push(group);
            self.all.len() - 1
        })
    }

    /// Leaves the key in `scratch`. No text holds the byte that parts its fields.
    fn find(&mut self, Key { program, script, host, port, reason, secret, sign }: Key<'_>) -> Option<usize> {
        self.scratch.clear();
        for text in [program, script, host, reason.map_or("", Reason::as_str), secret] {
            self.scratch.extend_from_slice(text.as_bytes());
            self.scratch.push(0xff);
        }
        self.scratch.push(sign.map_or(u8::MAX, |sign| sign as u8));
        self.scratch.extend(port.iter().flat_map(|port| port.to_be_bytes()));
        self.index.get(self.scratch.as_slice()).copied()
    }
}

impl Class {
    fn of(entry: &Entry<'_>) -> Self {
        match (entry.decision, entry.reason) {
            (Some(Decision::Allow), _) => Self::Allowed,
            (Some(Decision::Error), _) => Self::Failed,
            _ if entry.sign().is_some() => Self::Attack,
            (_, Some(reason)) if entry.is_traffic() && reason.is_for_want_of_a_rule() => Self::MissingRule,
            _ => Self::ByDesign,
        }
    }
}

impl Group {
    fn new(key: Key<'_>, entry: &Entry<'_>, class: Class, sign: Option<Sign>) -> Self {
        let is_inexact = [key.program, key.script, key.host].iter().any(|name| name.len() > LONGEST_NAME);
        Self {
            program: key.program.to_owned(),
            script: key.script.to_owned(),
            host: key.host.to_owned(),
            port: key.port,
            reason: key.reason,
            secret: key.secret.to_owned(),
            count: 0,
            first: entry.time,
            last: entry.time,
            class,
            sign,
            cells: Vec::new(),
            traffic: (class == Class::Allowed).then(Traffic::default),
            rule: clipped(entry.rule.as_deref().unwrap_or_default(), LONGEST_NAME).into_owned(),
            detail: clipped(entry.detail.as_deref().unwrap_or_default(), LONGEST_DETAIL).into_owned(),
            is_new: None,
            attempts: Attempted { is_inexact, ..Attempted::default() },
        }
    }

    fn add(&mut self, entry: &Entry<'_>, cell: &Arc<str>) {
        self.count += 1;
        (self.first, self.last) = (self.first.min(entry.time), self.last.max(entry.time));
        self.add_cell(cell);
    }

    /// What a rule's `programs` would name.
    pub(crate) fn who(&self) -> &str {
        if self.script.is_empty() { &self.program } else { &self.script }
    }

    pub(crate) fn identity(&self) -> (&str, &str, &str, Option<u16>, Option<Reason>, &str) {
        (&self.program, &self.script, &self.host, self.port, self.reason, &self.secret)
    }

    pub(super) fn absorb(&mut self, other: &Self) {
        self.count += other.count;
        (self.first, self.last) = (self.first.min(other.first), self.last.max(other.last));
        self.is_new = self.is_new.max(other.is_new);
        self.port = self.port.filter(|_| self.port == other.port);
        other.cells.iter().for_each(|cell| self.add_cell(cell));
    }

    fn add_cell(&mut self, cell: &Arc<str>) {
        if let (Err(place), ..MAX_CELLS) = (self.cells.binary_search(cell), self.cells.len()) {
            self.cells.insert(place, Arc::clone(cell));
        }
    }
}

impl Attempted {
    /// Whether a request was stored.
    fn add(&mut self, entry: &Entry<'_>, has_room: bool) -> bool {
        self.is_tainted |= entry.tainted.is_some();
        let Some((method, path)) = entry.method.as_deref().zip(entry.path.as_deref()) else {
            self.has_connections = true;
            return false;
        };
        self.missed_conditions |= entry.reason == Some(Reason::RequestNotAllowed) && entry.rule.is_some();
        if let Some(known) = self.requests.iter_mut().find(|known| (&*known.0, &*known.1) == (method, path)) {
            known.2 = known.2.min(entry.time);
            return false;
        }
        let fits =
            has_room && self.requests.len() < MAX_REQUESTS && method.len() + path.len() <= LONGEST_NAME;
        self.requests.extend(fits.then(|| (method.to_owned(), path.to_owned(), entry.time)));
        self.last_unkept = self.last_unkept.max((!fits).then_some(entry.time));
        fits
    }
}
