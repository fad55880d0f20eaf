//! Warnings that a rule earns by itself.

use std::path::Path;

use super::open_hosts;
use crate::Selector;
use crate::diagnostic::Mistake;
use crate::rule::{Programs, Rule};
use crate::text::closest;

const INTERPRETERS: [&str; 16] = [
    "bash", "bun", "dash", "deno", "java", "lua", "node", "nodejs", "perl", "php", "pwsh", "pypy", "python",
    "ruby", "sh", "zsh",
];

const METHODS: [&str; 9] = ["CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "TRACE"];

pub(super) fn check(rule: &Rule) -> impl Iterator<Item = Mistake> {
    let checks = [secret_for_any_code, secret_on_port_80, own_loopback, misspelt_method, open_hosts::check];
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
            "name the script's own path instead, or narrow the rule with `methods` and `paths`",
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
