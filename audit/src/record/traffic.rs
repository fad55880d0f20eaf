//! The records of decisions: who tried to reach what, and then what became of it.

use std::borrow::Cow;
use std::net::IpAddr;

use cellgate_policy_lang::{Caller, Origin, Reason, Sign};

use super::{Decision, Event, NewRecord, Record};

/// A connection or a request, with all that is needed to decide it again. Only a decision makes it a record.
#[derive(Clone, Debug)]
#[must_use]
pub struct Traffic<'a>(Record<'a>);

/// Why traffic was denied, or how it failed.
#[derive(Clone, Debug)]
pub struct Refused<'a> {
    /// It also tells a denial from a failure.
    pub reason: Reason,
    /// A sentence for the owner: the cause, and what would change it.
    pub detail: Cow<'a, str>,
    /// The rule that decided.
    pub rule: Option<&'a str>,
    /// The resolved address that was refused or failed.
    pub address: Option<IpAddr>,
    /// The id of the question that was put to the owner.
    pub question: Option<&'a str>,
    /// The `seq` of the record that had allowed it.
    pub answers: Option<u64>,
}

/// What the owner said to a question.
#[derive(Clone, Copy, Debug)]
pub enum Reply {
    /// Yes, from now on.
    Approved,
    /// Yes, this time.
    ApprovedOnce,
    /// No, from now on.
    Rejected,
    /// No, this time.
    RejectedOnce,
}

impl<'a> Traffic<'a> {
    /// A TCP connection.
    pub fn connection(caller: &'a Caller, origin: &'a Origin) -> Self {
        Self(Record::of_attempt(Event::Connection, caller, origin))
    }

    /// An HTTP request whose first line could not be read.
    pub fn unparsed_request(caller: &'a Caller, origin: &'a Origin) -> Self {
        Self(Record::of_attempt(Event::Request, caller, origin))
    }

    /// An HTTP request. `path` must hold no query and no secret.
    pub fn request(
        caller: &'a Caller,
        origin: &'a Origin,
        method: &'a str,
        path: Cow<'a, str>,
        is_encrypted: bool,
    ) -> Self {
        let record = Record::of_attempt(Event::Request, caller, origin);
        Self(Record { method: Some(method.into()), path: Some(path), plaintext: !is_encrypted, ..record })
    }

    /// `rule` allows it, and adds `secrets`, whose names are joined by commas. The owner may have been asked.
    pub fn allowed(
        self,
        rule: &'a str,
        secrets: Option<Cow<'a, str>>,
        question: Option<&'a str>,
    ) -> NewRecord<'a> {
        let (decision, rule, question) = (Some(Decision::Allow), Some(rule.into()), question.map(Cow::from));
        NewRecord(Record { decision, rule, secret: secrets, question, ..self.0 })
    }

    /// With the names of what it does.
    pub fn doing(self, action: Option<String>) -> Self {
        Self(Record { action: action.map(Cow::from), ..self.0 })
    }

    /// Names the guest behind an interface that it came from.
    pub fn by_guest(self, guest: Option<IpAddr>) -> Self {
        Self(Record { guest, ..self.0 })
    }

    /// Marks it if no rule covers it.
    pub fn observed_if(self, observed: bool) -> Self {
        Self(Record { observed, ..self.0 })
    }

    /// It was denied, or it failed.
    pub fn refused(self, refused: Refused<'a>) -> NewRecord<'a> {
        let Refused { reason, detail, rule, address, question, answers } = refused;
        NewRecord(Record {
            decision: Some(if reason.is_error() { Decision::Error } else { Decision::Deny }),
            reason: Some(reason),
            detail: Some(detail),
            rule: rule.map(Cow::from),
            question: question.map(Cow::from),
            address,
            answers,
            ..self.0
        })
    }

    /// The traffic that record `decision` allowed has shown `sign`.
    pub fn suspect(self, decision: u64, sign: Sign, detail: String) -> NewRecord<'a> {
        let (answers, sign, detail) = (Some(decision), Some(sign), Some(detail.into()));
        NewRecord(Record { event: Event::Sign, answers, sign, detail, ..self.0 })
    }

    /// `rule` puts it to the owner, under the id `question`.
    pub fn asked(
        self,
        question: Cow<'a, str>,
        rule: &'a str,
        secrets: Option<Cow<'a, str>>,
    ) -> NewRecord<'a> {
        NewRecord(Record { secret: secrets, ..self.approval(question, rule, super::ASKED) })
    }

    /// `approver` answered. `detail` says for how long, if the answer ends before the cell does.
    pub fn answered(
        self,
        question: &'a str,
        rule: &'a str,
        reply: Reply,
        approver: &'a str,
        detail: Option<String>,
    ) -> NewRecord<'a> {
        let answer = match reply {
            Reply::Approved => "approved",
            Reply::ApprovedOnce => "approved_once",
            Reply::Rejected => "rejected",
            Reply::RejectedOnce => "rejected_once",
        };
        let (approver, detail) = ((!approver.is_empty()).then(|| approver.into()), detail.map(Cow::from));
        NewRecord(Record { approver, detail, ..self.approval(question.into(), rule, answer) })
    }

    fn approval(self, question: Cow<'a, str>, rule: &'a str, answer: &'static str) -> Record<'a> {
        let (question, rule, answer) = (Some(question), Some(rule.into()), Some(answer.into()));
        Record { event: Event::Approval, question, rule, answer, ..self.0 }
    }
}

impl<'a> Refused<'a> {
    /// With no rule, address, question or earlier record.
    pub fn new(reason: Reason, detail: impl Into<Cow<'a, str>>) -> Self {
        Self { reason, detail: detail.into(), rule: None, address: None, question: None, answers: None }
    }
}

impl<'a> NewRecord<'a> {
    /// A packet that is neither TCP nor DNS, which can only be refused.
    pub fn datagram(caller: &'a Caller, origin: &'a Origin, refused: Refused<'a>) -> Self {
        Traffic(Record::of_attempt(Event::Datagram, caller, origin)).refused(refused)
    }
}
