//! One question or denial: how it is shown, and the rule that each answer to it stands for.

use std::path::Path;

use cellgate_policy_lang::{Action, Addition, Caller, Decision, Origin, Policy, Program, Reason, Request};
use cellgate_proxy::{Pending, Refused};

use crate::allow::Allow;
use crate::live::LiveCell;

#[derive(Clone)]
pub(super) enum Case {
    Question(Pending),
    /// With its place among the cell's refusals.
    Denial(usize, Refused),
}

#[derive(Eq, Hash, PartialEq)]
pub(super) enum Key {
    Question(String),
    Denial(usize),
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Choice {
    Once,
    Run,
    Always,
    Refuse,
}

impl Choice {
    pub(super) fn key(self) -> char {
        match self {
            Self::Once => 'o',
            Self::Run => 'r',
            Self::Always => 'a',
            Self::Refuse => 'n',
        }
    }

    fn label(self) -> &'static str {
        match self {
            Self::Once => "allow once",
            Self::Run => "allow for this run",
            Self::Always => "allow always, in this project",
            Self::Refuse => "refuse",
        }
    }
}

impl Case {
    /// Those that the owner can lift, and that `policy` has not lifted already.
    pub(super) fn denials(refused: Vec<Refused>, policy: &Policy) -> Vec<Self> {
        let stands = |it: &Refused| {
            let origin = Origin { host: it.host.parse().ok()?, port: it.port };
            let request = it.request.as_ref().map(|(method, path)| Request { method, path, encrypted: true });
            let decision =
                policy.decide(&it.caller, &origin, request.map_or(Action::Connect, Action::Request));
            Some(match it.reason {
                Reason::PrivateAddress => decision
                    .terms()
                    .is_none_or(|terms| it.address.is_some_and(|ip| terms.admit(ip, false).is_err())),
                Reason::CertificateRejected => decision.terms().is_some_and(|terms| !terms.passes_https()),
                reason => {
                    (reason.is_for_want_of_a_rule() || reason == Reason::ProgramTainted)
                        && matches!(decision, Decision::Deny(_))
                }
            })
        };
        let is_liftable = |it: &Refused| {
            !it.is_datagram && !matches!(it.caller, Caller::Unmarked) && stands(it) == Some(true)
        };
        refused
            .into_iter()
            .enumerate()
            .filter(|(_, it)| is_liftable(it))
            .map(|(place, it)| Self::Denial(place, it))
            .collect()
    }

    pub(super) fn key(&self) -> Key {
        match self {
            Self::Question(question) => Key::Question(question.id.clone()),
            Self::Denial(place, _) => Key::Denial(*place),
        }
    }

    pub(super) fn count(&self) -> u64 {
        let (Self::Question(Pending { count, .. }) | Self::Denial(_, Refused { count, .. })) = self;
        *count
    }

    fn origin(&self) -> (&str, u16) {
        let (Self::Question(Pending { host, port, .. }) | Self::Denial(_, Refused { host, port, .. })) = self;
        (host, *port)
    }

    pub(super) fn headline(&self) -> String {
        let (host, port) = self.origin();
        format!(
            "{host}:{port} {}",
            if matches!(self, Self::Question(_)) { "awaits your answer" } else { "was denied" }
        )
    }

    /// What the cell chose comes last, so that it cannot push the destination out of sight.
    pub(super) fn view(&self, live: &LiveCell) -> Vec<String> {
        let mut lines = vec![self.headline(), String::new()];
        let request = |(method, path): (&String, &String)| format!("  request  {method} {path}");
        match self {
            Self::Question(Pending {
                program,
                script,
                tainted,
                method,
                path,
                secret,
                rule,
                action,
                preview,
                ..
            }) => {
                lines.extend(secret.iter().map(|secret| format!("  secret   {secret}")));
                lines.push(format!("  rule     {rule}"));
                lines.extend(tainted.iter().map(|why| format!("  tainted  {why}")));
                lines.push(format!("  program  {program} {}", script.as_deref().unwrap_or_default()));
                lines.extend(method.as_ref().zip(path.as_ref()).map(request));
                lines.extend(action.iter().map(|action| format!("  action   {action}")));
                lines.extend(preview.iter().map(|line| format!("  | {line}")));
            }
            Self::Denial(_, refused) => {
                lines.push(format!("  reason   {}", refused.reason));
                lines.push(format!("  program  {}", refused.program));
                lines.extend(refused.request.as_ref().map(|(method, path)| request((method, path))));
            }
        }
        lines.push(String::new());
        if let Ok(rule) = self.rule(live) {
            let who = if rule.program.is_some() { "this program" } else { "every program in the cell" };
            let what = if rule.request.is_some() { "this request" } else { "this host and port" };
            lines.push(format!("A rule would open {what} to {who}."));
        }
        lines.extend(
            self.choices(live).iter().map(|choice| format!("  {}  {}", choice.key(), choice.label())),
        );
        lines
    }

    pub(super) fn choices(&self, live: &LiveCell) -> Vec<Choice> {
        use Choice::{Always, Once, Refuse, Run};
        match self {
            // An `[[ask]]` beats any rule that could be saved.
            Self::Question(question) if !live.proxy.snapshot().policy.is_for_unmatched(&question.rule) => {
                vec![Once, Run, Refuse]
            }
            Self::Denial(_, Refused { reason: Reason::CertificateRejected, .. }) => vec![Run, Always, Refuse],
            _ => vec![Once, Run, Always, Refuse],
        }
    }

    /// What must be added to the policy for a choice. It blocks.
    pub(super) fn rule_for(&self, choice: Choice, live: &LiveCell) -> Result<Option<Allow>, &'static str> {
        Ok(match (self, choice) {
            (_, Choice::Refuse) => None,
            (Self::Question(question), Choice::Once | Choice::Run) => Allow::before_approving(question),
            _ => {
                let rule = Addition { asks: choice == Choice::Once, ..self.rule(live)? };
                Some(Allow { rule, is_saved: choice == Choice::Always, is_private: false })
            }
        })
    }

    fn rule(&self, live: &LiveCell) -> Result<Addition, &'static str> {
        let (caller, request) = match self {
            Self::Denial(_, it) => {
                (it.caller.clone(), it.request.clone().filter(|_| it.reason == Reason::RequestNotAllowed))
            }
            Self::Question(it) => {
                let (path, script) = (it.program.clone().into(), it.script.clone().map(Into::into));
                let program = Program { path, script, tainted: it.tainted.clone(), ..Program::default() };
                let is_named = it.host.parse().is_ok_and(|host| live.proxy.snapshot().policy.names(&host));
                (Caller::Known(program.into()), it.method.clone().zip(it.path.clone()).filter(|_| is_named))
            }
        };
        let (host, port) = self.origin();
        let mut rule =
            Addition { host: host.to_owned(), ports: vec![port], ..Addition::default() }.for_caller(&caller);
        rule.program
            .take_if(|program| program.starts_with('/') && live.could_have_written(Path::new(program)));
        match &request {
            Some((method, path)) => rule.for_request(Request { method, path, encrypted: true }),
            None => Ok(rule),
        }
    }

    pub(super) fn is_repeated_by(&self, question: &Pending) -> bool {
        let Self::Denial(_, refused) = self else { return false };
        let Pending { program, script, host, port, .. } = question;
        let program = script.as_ref().map_or(program.clone(), |script| format!("{program} {script}"));
        (host.as_str(), *port) == self.origin() && program == refused.program && question.secret.is_none()
    }
}
