//! A record in a few words, for a listing or a trajectory. The words are not yet escaped.

use serde::Serialize;

use super::Entry;
use crate::record::MISSED;
use crate::text::{clipped, counted, endpoint, size};
use crate::{Decision, Event};

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Tone {
    Life,
    Activity,
    Allowed,
    Failed,
    Denied,
    Attack,
}

#[derive(Clone, Debug, Eq, PartialEq, Serialize)]
pub(crate) struct Step {
    pub(crate) tone: Tone,
    pub(crate) verb: String,
    pub(crate) who: String,
    pub(crate) what: String,
    pub(crate) note: String,
}

impl Step {
    pub(crate) fn of(entry: &Entry<'_>) -> Self {
        let (verb, what, note) = words(entry);
        let (verb, note) = match entry.decision {
            Some(Decision::Deny) => ("deny", joined([reason(entry), note])),
            Some(Decision::Error) => ("error", joined([reason(entry), note])),
            _ => (verb, note),
        };
        let (verb, who) = (verb.to_owned(), entry.who().to_owned());
        Self {
            tone: Tone::of(entry),
            verb,
            who,
            what: what.unwrap_or_default(),
            note: note.unwrap_or_default(),
        }
    }

    /// Adds how it ended.
    pub(crate) fn conclude(&mut self, outcome: Self) {
        self.note += if self.note.is_empty() { "" } else { "; " };
        self.note += &outcome.note;
        self.tone = if outcome.tone == Tone::Attack { Tone::Attack } else { self.tone };
    }
}

impl Tone {
    pub(crate) fn of(entry: &Entry<'_>) -> Self {
        match (entry.decision, entry.event) {
            _ if entry.sign().is_some() => Self::Attack,
            _ if entry.is_refused_program() => Self::Denied,
            (Some(Decision::Deny), _) => Self::Denied,
            (Some(Decision::Error), _) => Self::Failed,
            _ if entry.change.as_deref() == Some(MISSED) => Self::Failed,
            (_, Event::Connection | Event::Request | Event::Outcome) => Self::Allowed,
            (_, Event::Start | Event::Policy | Event::Approval | Event::Review | Event::Stop) => Self::Life,
            _ => Self::Activity,
        }
    }
}

fn words<'a>(entry: &'a Entry<'_>) -> (&'a str, Option<String>, Option<String>) {
    let labelled = |label: &str, text: Option<&str>| text.map(|text| format!("{label} {text}"));
    let file = || entry.file.as_deref().map(str::to_owned);
    let detail = || entry.detail.as_deref().map(str::to_owned);
    let exit = entry.exit.map(|status| format!("exit {status}"));
    match entry.event {
        _ if entry.change.as_deref() == Some(MISSED) => (MISSED, None, detail()),
        Event::Start => {
            ("start", labelled("cell", Some(&entry.cell)), labelled("on", entry.machine.as_deref()))
        }
        Event::Policy => {
            ("policy", file(), entry.sha256.as_deref().map(|hash| format!("sha256 {}", clipped(hash, 12))))
        }
        Event::Connection | Event::Request | Event::Datagram => {
            let note = [labelled("rule", entry.rule.as_deref()), labelled("secret", entry.secret.as_deref())];
            ("allow", target(entry), joined(note))
        }
        Event::Outcome => ("done", entry.answers.map(|seq| format!("record {seq}")), outcome(entry)),
        Event::Lookup => {
            let times = entry.count.filter(|&count| count > 1).map(|count| counted(count, "lookup"));
            ("lookup", target(entry), joined([entry.sign().map(|sign| sign.to_string()), times, detail()]))
        }
        Event::Sign => ("sign", target(entry), joined([entry.sign().map(|sign| sign.to_string()), detail()])),
        Event::Review => (
            entry.answer.as_deref().unwrap_or("review"),
            entry.action.as_deref().map(str::to_owned),
            joined([labelled("by", entry.approver.as_deref()), detail()]),
        ),
        Event::Inbound => ("inbound", entry.port.map(|port| format!("port {port}")), None),
        Event::Signature => ("signed", detail(), labelled("secret", entry.secret.as_deref())),
        Event::Exec => {
            let arguments: Vec<&str> = entry.arguments.iter().map(|argument| &**argument).collect();
            let verb = entry.change.as_deref().filter(|change| *change != "started").unwrap_or("exec");
            (
                verb,
                Some(arguments.join(" ")),
                joined([entry.pid.map(|pid| format!("pid {pid}")), exit, detail()]),
            )
        }
        Event::File => (entry.change.as_deref().unwrap_or("file"), file(), detail()),
        Event::Approval => {
            let verb = entry.answer.as_deref().unwrap_or("approval");
            let once = verb.ends_with("_once").then(|| "once".to_owned());
            let note = joined([
                once,
                labelled("by", entry.approver.as_deref()),
                labelled("question", entry.question.as_deref()),
            ]);
            (verb.trim_end_matches("_once"), target(entry), note)
        }
        Event::Stop => ("stop", labelled("cell", Some(&entry.cell)), exit),
    }
}

fn target(entry: &Entry<'_>) -> Option<String> {
    let endpoint = endpoint(entry.host.as_deref()?, entry.port);
    let action = entry.action.as_deref().map(|action| format!(" [{action}]")).unwrap_or_default();
    Some(match entry.method.as_deref() {
        Some(method) => [method, " ", &endpoint, entry.path.as_deref().unwrap_or_default(), &action].concat(),
        None if entry.event == Event::Datagram => format!("{endpoint} (not TCP)"),
        None => endpoint + &action,
    })
}

fn reason(entry: &Entry<'_>) -> Option<String> {
    let address = entry.address.as_deref().map(|address| format!(" ({address})"));
    Some(format!("{}{}", entry.reason?, address.unwrap_or_default()))
}

fn outcome(entry: &Entry<'_>) -> Option<String> {
    joined([
        entry.tokens_in.zip(entry.tokens_out).map(|(read, wrote)| format!("tokens {read} in, {wrote} out")),
        entry.status.map(|status| status.to_string()),
        entry.bytes_out.map(|bytes| format!("{} out", size(bytes))),
        entry.bytes_in.map(|bytes| format!("{} in", size(bytes))),
        entry.duration_ms.map(|milliseconds| format!("{milliseconds} ms")),
        entry.scrubbed.map(|count| format!("{} scrubbed", counted(count, "secret"))),
        entry.broken.then(|| "broken off".to_owned()),
    ])
}

fn joined(parts: impl IntoIterator<Item = Option<String>>) -> Option<String> {
    parts.into_iter().flatten().reduce(|all, part| all + ", " + &part)
}
