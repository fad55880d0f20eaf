//! Short ways to write a policy and to put a question to it.

use std::path::Path;

use cellgate_policy_lang::{Attempt, Caller, Policy, Target, Verdict};

const SECRETS: &str = r#"
secret.key = { from = "env:KEY", inject = "bearer" }
secret.other = { from = "env:OTHER", inject = "bearer" }
secret.extra = { from = "env:EXTRA", inject = { header = "x-extra" } }
"#;

pub(crate) fn parse(text: &str) -> Policy {
    Policy::parse(Path::new("p.toml"), text).unwrap()
}

pub(crate) fn errors(text: &str) -> String {
    Policy::parse(Path::new("p.toml"), text).unwrap_err().to_string()
}

/// Each rule is written `allow KEYS`, `ask KEYS` or `deny KEYS`. Secrets `key`, `other` and `extra` exist.
pub(crate) fn text_of(rules: &[impl AsRef<str>]) -> String {
    let mut text = String::new();
    for effect in ["allow", "deny", "ask"] {
        text += &format!("{effect} = [");
        for rule in rules.iter().filter_map(|rule| rule.as_ref().strip_prefix(effect)) {
            text += &format!("{{{rule} }},\n");
        }
        text += "]\n";
    }
    format!("{text}version = 1{SECRETS}")
}

pub(crate) fn rules(rules: &[impl AsRef<str>]) -> Policy {
    parse(&text_of(rules))
}

pub(crate) fn caller(policy: &Policy, program: &str) -> Caller {
    let mut chain = program.split('<').map(str::to_owned);
    policy.imagine_caller(&chain.next().unwrap(), &chain.collect::<Vec<_>>(), &|_| None)
}

/// `PROGRAM[<LAUNCHER] [METHOD] TARGET [@ADDRESS]`.
pub(crate) fn attempt(policy: &Policy, question: &str) -> Attempt {
    let (question, address) = question.split_once(" @").map_or((question, None), |(q, ip)| (q, Some(ip)));
    let (program, rest) = question.split_once(' ').unwrap();
    let (method, target) = rest.split_once(' ').map_or((None, rest), |(method, url)| (Some(method), url));
    Attempt {
        caller: caller(policy, program),
        target: Target::parse(method, target).unwrap(),
        resolves_to: address.map(|ip| ip.parse().unwrap()),
    }
}

/// The reason for a denial, or `allow` followed by `+NAME` for each secret.
pub(crate) fn summary(verdict: &Verdict) -> String {
    match verdict.reason() {
        Some(reason) => reason.to_string(),
        None => verdict.secrets().iter().fold("allow".to_owned(), |text, name| format!("{text}+{name}")),
    }
}

#[track_caller]
pub(crate) fn assert_decides(policy: &Policy, cases: &[(&str, &str)]) {
    for (question, expected) in cases {
        assert_eq!(summary(&policy.judge(&attempt(policy, question))), *expected, "{question}");
    }
}

/// The [`summary`] for `curl`'s request `METHOD /TARGET` to a.test, with this body.
pub(crate) fn with_body(policy: &Policy, line: &str, body: &str) -> String {
    let attempt = attempt(policy, &format!("curl {}", line.replacen(' ', " https://a.test", 1)));
    summary(&policy.judge(&Attempt { target: attempt.target.with_body(Some(body.into())), ..attempt }))
}

/// Each rule is its effect and its conditions, for any program and a.test.
pub(crate) fn on_a_host(written: &[&str]) -> Policy {
    let whole = |rule: &&str| match rule.split_once(' ') {
        Some((effect, keys)) => format!("{effect} programs = '*', hosts = 'a.test', {keys}"),
        None => format!("{rule} programs = '*', hosts = 'a.test'"),
    };
    rules(&written.iter().map(whole).collect::<Vec<_>>())
}
