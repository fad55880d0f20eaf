//! What one cell did, in order, cut down to a length that a page can hold. It keeps the first and last steps of each
//! kind, and the steps around each sign, so that no flood hides an attack or what led up to it.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use cellgate_policy_lang::{Reason, Sign};
use serde::Serialize;

use super::Scope;
use crate::bursts::{RecentNames, family_of};
use crate::review::{Entry, Moment, Step, Tone, Unanswered};
use crate::text::clipped;
use crate::{Decision, Event};

const LONGEST_TEXT: usize = 300;
/// How many steps are kept on each side of a sign.
const AROUND: usize = 8;
/// Of a sign that repeats itself, the steps around the first are kept, and those around this many of the last.
const REPEATS: usize = 3;
/// Of each sign: how many programs and hosts count as a first.
const MAX_FIRSTS: usize = 40;

/// What `GET /v1/stories/NAME` gives.
#[derive(Serialize)]
pub struct ShownStory {
    /// How many steps there were, with those that are left out.
    total: u64,
    steps: Vec<Run>,
    /// The name and the hash of each file of the last policy.
    policy: Vec<(String, String)>,
}

#[derive(Default)]
pub(super) struct Story {
    /// By how many steps came before.
    kept: BTreeMap<u64, Run>,
    steps: u64,
    /// Signs of attack, other refusals, the cell's life and approvals, traffic, programs and files.
    lanes: [Lane; 5],
    /// The last steps, and the last that were not names: a burst would fill the first with its own beginning.
    recent: [VecDeque<u64>; 2],
    firsts: HashMap<Sign, HashSet<(String, String)>>,
    repeats: HashMap<Sign, VecDeque<Vec<u64>>>,
    /// How many more steps follow a first, and how many a repeat of which sign.
    after_first: usize,
    after_repeat: Option<(Sign, usize)>,
    denied_names: RecentNames,
    open: Unanswered<u64>,
    policy: Vec<(String, String)>,
    is_amid_policy: bool,
}

#[derive(Default)]
struct Lane {
    first: usize,
    last: VecDeque<u64>,
}

/// A step, and how many times in a row it was taken.
#[derive(Clone, Serialize)]
struct Run {
    /// How many steps came before it. The page counts what was left out from these.
    after: u64,
    times: u64,
    seq: u64,
    time: Moment,
    #[serde(flatten)]
    step: Step,
    #[serde(flatten)]
    subject: Subject,
    /// What came of it, if it was allowed.
    #[serde(skip_serializing_if = "Option::is_none")]
    outcome: Option<Outcome>,
    /// How many lists have it.
    #[serde(skip)]
    holds: u32,
}

/// What filters go by.
#[derive(Clone, Serialize)]
struct Subject {
    #[serde(skip_serializing_if = "String::is_empty")]
    program: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    host: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<Reason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sign: Option<Sign>,
}

#[derive(Clone, Default, Serialize)]
struct Outcome {
    status: Option<u16>,
    bytes_out: u64,
    bytes_in: u64,
}

impl Story {
    /// `room` is for each end of each kind of step.
    pub(super) fn add(&mut self, log: usize, entry: &Entry<'_>, scope: &Scope, room: usize) {
        self.note_policy(entry);
        let denied = entry.host.as_deref().filter(|_| entry.reason == Some(Reason::HostNotAllowed));
        let is_odd = denied.is_some_and(|host| self.denied_names.add(entry.time.millisecond(), host));
        let sign = entry.sign().or(is_odd.then_some(Sign::OddNames));
        let decision = entry.outcome_of().and_then(|seq| self.conclude(log, seq, entry));
        if entry.outcome_of().is_some() && sign.is_none() {
            return;
        }

        let text = |text: Option<&str>| clipped(text.unwrap_or_default(), LONGEST_TEXT).into_owned();
        let (program, host) = (text(entry.program.as_deref()), text(entry.host.as_deref()));
        let (mut step, mut subject) =
            (Step::of(entry), Subject { program, host, reason: entry.reason, sign });
        if let Some(Run { step: Step { who, what, .. }, subject: of, .. }) =
            decision.and_then(|it| self.kept.get(&it))
        {
            (step.who, step.what, subject) = (who.clone(), what.clone(), Subject { sign, ..of.clone() });
        }
        step.tone = if sign.is_some() { Tone::Attack } else { step.tone };
        for text in [&mut step.verb, &mut step.who, &mut step.what, &mut step.note] {
            if text.len() > LONGEST_TEXT {
                *text = clipped(text, LONGEST_TEXT).into_owned();
            }
        }
        if !scope.has_time(entry.time.millisecond())
            || !scope.has([&subject.program, &step.who], [&subject.host, ""], subject.reason, sign)
        {
            return;
        }

        let is_name = entry.event == Event::Lookup || entry.decision == Some(Decision::Deny);
        let run = Run {
            after: self.steps,
            times: 1,
            seq: entry.seq,
            time: entry.time,
            step,
            subject,
            outcome: None,
            holds: 0,
        };
        let key = self.push(run, is_name, room);
        if entry.is_allowed_traffic() {
            self.open.insert(log, entry.seq, key);
        }
    }

    pub(super) fn shown(&self) -> ShownStory {
        ShownStory {
            total: self.steps,
            steps: self.kept.values().cloned().collect(),
            policy: self.policy.clone(),
        }
    }

    pub(super) fn note_policy(&mut self, entry: &Entry<'_>) {
        let is_policy = entry.event == Event::Policy;
        if !std::mem::replace(&mut self.is_amid_policy, is_policy) && is_policy {
            self.policy.clear();
        }
        if let (true, Some(file), Some(hash)) = (is_policy, &entry.file, &entry.sha256) {
            self.policy.push((clipped(file, LONGEST_TEXT).into_owned(), clipped(hash, 64).into_owned()));
        }
    }

    /// Adds an outcome to its decision's step, and gives that.
    fn conclude(&mut self, log: usize, seq: u64, entry: &Entry<'_>) -> Option<u64> {
        let key = self.open.take(log, seq)?;
        let outcome = self.kept.get_mut(&key)?.outcome.get_or_insert_default();
        outcome.status = entry.status;
        outcome.bytes_out = outcome.bytes_out.saturating_add(entry.bytes_out.unwrap_or(0));
        outcome.bytes_in = outcome.bytes_in.saturating_add(entry.bytes_in.unwrap_or(0));
        Some(key)
    }

    /// Gives the run that now has the step.
    fn push(&mut self, run: Run, is_name: bool, room: usize) -> u64 {
        self.steps += 1;
        if let Some(latest) = self.kept.values_mut().next_back().filter(|latest| latest.step == run.step) {
            latest.times += 1;
            return latest.after;
        }
        let (key, tone) = (run.after, run.step.tone);
        let sign = run.subject.sign.map(|sign| (sign, self.is_first(sign, &run)));
        self.kept.insert(key, run);
        self.keep_in_lane(key, tone, room);
        self.keep_after_sign(key);
        if let Some((sign, is_first)) = sign {
            self.keep_around(sign, is_first, key);
        }
        for list in [Some(0), (!is_name).then_some(1)].into_iter().flatten() {
            let Some(recent) = self.recent.get_mut(list) else { continue };
            recent.push_back(key);
            let oldest = (recent.len() > AROUND).then(|| recent.pop_front()).flatten();
            self.hold([key]);
            self.release(oldest);
        }
        key
    }

    fn is_first(&mut self, sign: Sign, run: &Run) -> bool {
        let is_burst = matches!(sign, Sign::OddNames | Sign::OddLookups);
        let host = if is_burst { family_of(&run.subject.host) } else { run.subject.host.clone() };
        let firsts = self.firsts.entry(sign).or_default();
        firsts.len() < MAX_FIRSTS && firsts.insert((run.step.who.clone(), host))
    }

    fn keep_in_lane(&mut self, key: u64, tone: Tone, room: usize) {
        self.hold([key]);
        let [attacks, refusals, life, traffic, activity] = &mut self.lanes;
        let lane = match tone {
            Tone::Attack => attacks,
            Tone::Denied | Tone::Failed => refusals,
            Tone::Life => life,
            Tone::Allowed => traffic,
            Tone::Activity => activity,
        };
        if lane.last.is_empty() && lane.first < room {
            lane.first += 1;
            return;
        }
        lane.last.push_back(key);
        let oldest = (lane.last.len() > room).then(|| lane.last.pop_front()).flatten();
        self.release(oldest);
    }

    fn keep_around(&mut self, sign: Sign, is_first: bool, key: u64) {
        let scene: Vec<_> = self.recent.iter().flatten().copied().chain([key]).collect();
        self.hold(scene.iter().copied());
        if is_first {
            self.after_first = AROUND;
            return;
        }
        self.after_repeat = Some((sign, AROUND));
        let scenes = self.repeats.entry(sign).or_default();
        scenes.push_back(scene);
        let oldest = (scenes.len() > REPEATS).then(|| scenes.pop_front()).flatten();
        self.release(oldest.into_iter().flatten());
    }

    fn keep_after_sign(&mut self, key: u64) {
        if self.after_first > 0 {
            self.after_first -= 1;
            self.hold([key]);
        } else if let Some((sign, left @ 1..)) = &mut self.after_repeat
            && let Some(scene) = self.repeats.get_mut(sign).and_then(VecDeque::back_mut)
        {
            *left -= 1;
            scene.push(key);
            self.hold([key]);
        }
    }

    fn hold(&mut self, keys: impl IntoIterator<Item = u64>) {
        for key in keys {
            self.kept.entry(key).and_modify(|run| run.holds += 1);
        }
    }

    fn release(&mut self, keys: impl IntoIterator<Item = u64>) {
        for key in keys {
            let Some(run) = self.kept.get_mut(&key) else { continue };
            run.holds -= 1;
            if run.holds == 0 {
                self.kept.remove(&key);
            }
        }
    }
}
