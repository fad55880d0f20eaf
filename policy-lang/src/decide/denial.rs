//! A refusal, and the sentence that explains it.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use crate::condition::Conditions;
use crate::{Caller, Flaw, Operation, Origin, Reason, Request, printable, toml_string};

/// The policy's refusal of a connection, a request or an address.
#[derive(Debug)]
pub struct Denial {
    cause: Cause,
    caller: Caller,
    origin: Origin,
}

/// Paths are left out, since one may hold a secret and an explanation may be logged.
#[derive(Debug)]
pub(crate) enum Cause {
    HostNotAllowed,
    PortNotAllowed,
    ProgramNotAllowed,
    ProgramUnknown,
    Unmarked,
    ProgramTainted,
    RequestNotAllowed { method: Box<str> },
    ContentNotAllowed { nearest: Option<Arc<str>>, culprits: Vec<Operation>, allowed: Vec<Arc<Conditions>> },
    Denied { rule: Arc<str> },
    DeniedContent { rule: Arc<str>, culprits: Vec<Operation>, keys: Vec<String>, is_presets: bool },
    Unreadable { rule: Arc<str>, flaw: Flaw },
    DeniedAddress { rule: Arc<str>, ip: IpAddr },
    PrivateAddress { rule: Arc<str>, ip: IpAddr, purpose: &'static str },
    AmbiguousPath { rule: Option<Arc<str>> },
    RivalSecrets { rule: Arc<str>, rival: Arc<str> },
    SecretInPlaintext { rule: Arc<str> },
}

impl Cause {
    pub(crate) fn is_for_want_of_a_rule(&self) -> bool {
        matches!(self, Self::RequestNotAllowed { .. })
    }

    pub(super) fn request_not_allowed(request: &Request<'_>) -> Self {
        Self::RequestNotAllowed { method: request.method.into() }
    }
}

impl Denial {
    pub(super) fn new(cause: Cause, caller: &Caller, origin: &Origin) -> Self {
        Self { cause, caller: caller.clone(), origin: origin.clone() }
    }

    /// The reason to log.
    pub fn reason(&self) -> Reason {
        match &self.cause {
            Cause::HostNotAllowed => Reason::HostNotAllowed,
            Cause::PortNotAllowed => Reason::PortNotAllowed,
            Cause::ProgramNotAllowed => Reason::ProgramNotAllowed,
            Cause::ProgramUnknown | Cause::Unmarked => Reason::ProgramUnknown,
            Cause::ProgramTainted => Reason::ProgramTainted,
            Cause::RequestNotAllowed { .. } | Cause::ContentNotAllowed { .. } => Reason::RequestNotAllowed,
            Cause::Denied { .. } | Cause::DeniedContent { .. } | Cause::DeniedAddress { .. } => {
                Reason::DeniedByRule
            }
            Cause::Unreadable { flaw, .. } => flaw.reason,
            Cause::PrivateAddress { .. } => Reason::PrivateAddress,
            Cause::AmbiguousPath { .. } | Cause::RivalSecrets { .. } => Reason::AmbiguousRequest,
            Cause::SecretInPlaintext { .. } => Reason::ProtocolNotAllowed,
        }
    }

    /// The rule that caused the refusal. If none matched, it is the one whose conditions came nearest, if any.
    pub fn rule(&self) -> Option<&str> {
        match &self.cause {
            Cause::Denied { rule }
            | Cause::DeniedContent { rule, .. }
            | Cause::Unreadable { rule, .. }
            | Cause::DeniedAddress { rule, .. }
            | Cause::PrivateAddress { rule, .. }
            | Cause::AmbiguousPath { rule: Some(rule) }
            | Cause::RivalSecrets { rule, .. }
            | Cause::SecretInPlaintext { rule } => Some(rule),
            Cause::ContentNotAllowed { nearest, .. } => nearest.as_deref(),
            _ => None,
        }
    }

    /// If a rule's conditions caused it, the operations that were refused for their own sake. The others only went
    /// with them.
    pub fn culprits(&self) -> Option<&[Operation]> {
        match &self.cause {
            Cause::ContentNotAllowed { culprits, .. } | Cause::DeniedContent { culprits, .. } => {
                Some(culprits)
            }
            _ => None,
        }
    }

    /// One sentence, fit to show the agent: why, and what the owner could change. `Display` is for the
    /// owner, and differs in giving resolved addresses, with which a cell could map a private network.
    pub fn explanation(&self) -> String {
        let (why, remedy) = match &self.cause {
            Cause::PrivateAddress { rule, purpose, .. } => {
                (format!("a {purpose} address"), format!("list it in the `addresses` of rule `{rule}`"))
            }
            Cause::DeniedAddress { rule, .. } => {
                (format!("an address that rule `{rule}` denies"), self.remedy())
            }
            _ => return self.to_string(),
        };
        format!("{} leads to {why}; the owner could {remedy}.", self.origin.host)
    }

    pub(crate) fn why(&self) -> String {
        let Self { caller, origin, .. } = self;
        let host = &origin.host;
        match &self.cause {
            Cause::HostNotAllowed => format!("No rule allows {host}"),
            Cause::PortNotAllowed => {
                format!("No rule allows {caller} to reach {host} on port {}", origin.port)
            }
            Cause::ProgramNotAllowed => format!("No rule for {origin} names {caller}"),
            Cause::ProgramUnknown => {
                format!("The rules for {origin} name programs, which this cell cannot identify")
            }
            Cause::Unmarked => format!("No program was seen opening this connection to {origin}"),
            Cause::ProgramTainted => {
                format!("A rule for {origin} names {caller}, but its identity is not trusted")
            }
            Cause::RequestNotAllowed { method } => {
                format!("No rule allows {caller} to send {} to this path on {origin}", printable(method))
            }
            Cause::ContentNotAllowed { culprits, allowed, .. } => {
                let what = Operation::action(culprits).map_or("this".to_owned(), |it| format!("`{it}`"));
                let allowed: Vec<_> = allowed.iter().map(ToString::to_string).collect();
                let only = if allowed.is_empty() { "" } else { ", only " };
                format!("No rule allows {what} from {caller} at {origin}{only}{}", allowed.join(" or "))
            }
            Cause::Denied { rule } => format!("Rule `{rule}` denies this"),
            Cause::DeniedContent { rule, culprits, keys, .. } => match Operation::action(culprits) {
                Some(what) => format!("Rule `{rule}` denies `{what}`"),
                None => format!("Rule `{rule}` denies what this request has at `{}`", keys.join("`, `")),
            },
            Cause::Unreadable { rule, flaw } => format!("Rule `{rule}` must examine this request. {flaw}"),
            Cause::DeniedAddress { rule, ip } => {
                format!("{host} resolves to {ip}, which rule `{rule}` denies")
            }
            Cause::PrivateAddress { ip, purpose, .. } => format!("{host} leads to {ip}, a {purpose} address"),
            Cause::AmbiguousPath { rule: Some(rule) } => {
                format!("{host} could read this path as one that rule `{rule}` denies")
            }
            Cause::AmbiguousPath { rule: None } => {
                format!("{host} could read this path in several ways, which the policy treats differently")
            }
            Cause::RivalSecrets { rule, rival } => {
                format!("Rules `{rule}` and `{rival}` both match, and put different secrets in one place")
            }
            Cause::SecretInPlaintext { rule } => {
                format!("Rule `{rule}` adds a secret, and this request is not encrypted")
            }
        }
    }

    /// What the owner could do, as an instruction.
    pub(crate) fn remedy(&self) -> String {
        let remedy = match &self.cause {
            Cause::HostNotAllowed => "add it to the `hosts` of an [[allow]] rule",
            Cause::PortNotAllowed => "add the port to a rule's `ports`",
            Cause::ProgramNotAllowed => "add it to a rule's `programs`",
            Cause::ProgramUnknown => "write programs = [\"*\"]",
            Cause::Unmarked => "have the program make an ordinary connect call",
            Cause::ProgramTainted => return self.taint().unwrap_or_default(),
            Cause::RequestNotAllowed { .. } => "extend a rule's `methods` or `paths`",
            Cause::ContentNotAllowed { .. } => "extend that, or add a rule",
            Cause::DeniedContent { rule, is_presets: true, .. } => {
                return format!("add without = [{}] to the top of the policy", toml_string(rule));
            }
            Cause::Denied { .. } | Cause::DeniedContent { .. } | Cause::DeniedAddress { .. } => {
                "narrow or remove that rule"
            }
            Cause::Unreadable { .. } => "keep that rule from such requests with `paths`",
            Cause::PrivateAddress { ip: IpAddr::V4(ip), .. } if ip.is_link_local() => {
                "open it with `addresses`, but a cloud's metadata service hands out credentials there"
            }
            Cause::PrivateAddress { rule, ip, .. } => {
                return format!("add addresses = [\"{ip}\"] to rule `{rule}`");
            }
            Cause::AmbiguousPath { rule: Some(_) } => "narrow that rule",
            Cause::AmbiguousPath { rule: None } => {
                "allow every reading of it, or have it sent without dot segments and escapes"
            }
            Cause::RivalSecrets { .. } => "narrow one of them",
            Cause::SecretInPlaintext { .. } => "have it sent over https, or add plaintext = true",
        };
        remedy.to_owned()
    }

    /// The cell's own account of a taint, which includes its remedy.
    fn taint(&self) -> Option<String> {
        let (Cause::ProgramTainted, Caller::Known(program)) = (&self.cause, &self.caller) else {
            return None;
        };
        Some(printable(program.tainted.as_deref()?.trim_end_matches('.')).into())
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.taint() {
            Some(taint) => write!(f, "{}: {taint}.", self.why()),
            None => write!(f, "{}; the owner could {}.", self.why(), self.remedy()),
        }
    }
}

impl std::error::Error for Denial {}
