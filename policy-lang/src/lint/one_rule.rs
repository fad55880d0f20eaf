//! Warnings that a rule earns by itself.

use std::path::Path;

use super::open_hosts;
use crate::condition::Protocol;
use crate::diagnostic::Mistake;
use crate::pattern::HostPattern;
use crate::rule::{Programs, Rule};
use crate::text::closest;
use crate::{LoginProtocol, Selector, special_addresses};

const INTERPRETERS: [&str; 16] = [
    "bash", "bun", "dash", "deno", "java", "lua", "node", "nodejs", "perl", "php", "pwsh", "pypy", "python",
    "ruby", "sh", "zsh",
];

const METHODS: [&str; 9] = ["CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "TRACE"];

pub(super) fn check(rule: &Rule) -> impl Iterator<Item = Mistake> {
    let checks = [
        secret_for_any_code,
        secret_on_port_80,
        login_in_the_open,
        own_loopback,
        misspelt_method,
        unbounded_reading,
        open_hosts::check,
    ];
    checks.into_iter().filter_map(|check| check(rule))
}

fn secret_for_any_code(rule: &Rule) -> Option<Mistake> {
    let secret = rule.treatment.grant.as_ref()?.secret().name();
    Some(match &rule.covers.programs {
        Programs::Any => Mistake::new(
            format!("any program in the cell can use secret `{secret}`"),
            "replace \"*\" with the programs that need it",
        ),
        Programs::Named { selectors, .. } => Mistake::new(
            format!(
                "`{}` is an interpreter, so any script can use secret `{secret}`",
                selectors.iter().find(|one| is_interpreter(one))?
            ),
            match rule.login_protocol() {
                Some(_) => {
                    "name the script's own path instead, or give its user no more rights than it needs"
                }
                None => "name the script's own path instead, or narrow the rule with `methods` and `paths`",
            },
        ),
    })
}

fn is_interpreter(selector: &Selector) -> bool {
    let name = Path::new(selector.as_str()).file_name().unwrap_or_default().to_string_lossy();
    INTERPRETERS
        .contains(&name.trim_end_matches(|last: char| last.is_ascii_digit() || matches!(last, '.' | '*')))
}

fn secret_on_port_80(rule: &Rule) -> Option<Mistake> {
    let secret = rule.treatment.grant.as_ref().filter(|_| !rule.treatment.plaintext)?.secret().name();
    rule.covers.ports.iter().any(|range| (range.first, range.last) == (80, 80)).then(|| {
        Mistake::new(
            format!("this rule allows no plain HTTP on port 80, because it adds secret `{secret}`"),
            "use https, or add plaintext = true to send the secret unencrypted",
        )
    })
}

/// A rule that lists private addresses, or the owner's loopback, stays on a network that its owner knows.
fn login_in_the_open(rule: &Rule) -> Option<Mistake> {
    let protocol = rule.login_protocol().filter(|protocol| *protocol != LoginProtocol::Ssh)?;
    let is_far = |host: &&HostPattern| match host {
        HostPattern::Network(network) => !special_addresses::is_deliberate(network),
        name => rule.treatment.addresses.is_empty() && name.to_string() != "host.cellgate.internal",
    };
    let host = rule.covers.hosts.iter().find(is_far).filter(|_| rule.treatment.plaintext)?;
    Some(Mistake::new(
        format!(
            "this logs in to {} at {host} without TLS, so anyone on the way can take the session",
            protocol.name()
        ),
        "remove `plaintext`; if the server has a private CA, add that under [upstream] ca_files",
    ))
}

fn own_loopback(rule: &Rule) -> Option<Mistake> {
    let mut hosts = rule.covers.hosts.iter().map(ToString::to_string);
    let host = hosts
        .find(|host| matches!(host.as_str(), "localhost" | "127.0.0.1" | "::1"))
        .filter(|_| !rule.is_deny())?;
    Some(Mistake::new(
        format!("in a cell, {host} is the cell itself, which no rule governs"),
        "write host.cellgate.internal for a service on your own machine",
    ))
}

fn unbounded_reading(rule: &Rule) -> Option<Mistake> {
    let conditions =
        rule.covers.conditions.as_ref().filter(|it| it.is_loose && rule.covers.paths.is_empty())?;
    matches!(conditions.protocol, Some(Protocol::GraphQl(_))).then(|| {
        Mistake::new(
            "this rule must read every request to its hosts as GraphQL, and refuses those that are not",
            "add paths = [\"/graphql\"], or wherever the host serves it",
        )
    })
}

fn misspelt_method(rule: &Rule) -> Option<Mistake> {
    rule.covers.methods.iter().filter(|method| !METHODS.contains(&method.as_str())).find_map(|method| {
        let known = METHODS
            .into_iter()
            .find(|known| closest(method, [*known]).is_some() && known.len().abs_diff(method.len()) <= 1)?;
        Some(Mistake::new(
            format!("`{method}` is not a usual HTTP method"),
            format!("did you mean `{known}`?"),
        ))
    })
}
