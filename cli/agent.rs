//! `cellgate run AGENT`: whether that is what was typed, and the three lines that it starts with.

use std::ffi::OsString;
use std::path::Path;

use cellgate_gateway::Introduction;
use cellgate_policy_lang::agent::Agent;
use cellgate_policy_lang::printable;

use crate::output::say;

const MAX_LISTED: usize = 6;

/// Whether `command`, with which the command line ends, is a known agent that no `--` comes before.
pub(crate) fn is_asked_for(command: &[OsString]) -> bool {
    let is_agent = command.first().is_some_and(|program| Agent::started_by(program.as_ref()).is_some());
    is_agent && std::env::args_os().rev().nth(command.len()).is_none_or(|before| before != "--")
}

/// `masked` lists the project's files whose credentials the cell does not see.
pub(crate) fn introduce(introduction: &Introduction, masked: Option<&str>) {
    let Introduction { agent, hosts, writable, has_own_home, sign_ins, masked_settings, .. } = introduction;
    let writable: Vec<_> = writable.iter().map(|path| from_home(path)).collect();
    let home =
        if *has_own_home { "; it has your settings, in a home that is kept for this project" } else { "" };
    let mut outside: Vec<_> = sign_ins.iter().map(|title| format!("your {title}")).collect();
    outside.extend(masked.map(|files| format!("the credentials in {files}")));
    outside.extend(
        (!masked_settings.is_empty()).then(|| format!("{} of its settings", listed(masked_settings))),
    );
    outside.push("the rest of your files".to_owned());
    for line in [
        format!("{agent} may reach {}; `cellgate allow HOST` adds more", listed(hosts)),
        format!("it may change {}{home}", listed(&writable)),
        format!("these stay outside: {}", outside.join("; ")),
    ] {
        say(printable(&line));
    }
}

fn listed(items: &[String]) -> String {
    match items.split_at_checked(MAX_LISTED) {
        Some((first, rest)) if rest.len() > 1 => format!("{} and {} more", first.join(", "), rest.len()),
        _ if items.is_empty() => "nothing".to_owned(),
        _ => items.join(", "),
    }
}

fn from_home(path: &Path) -> String {
    let inner =
        std::env::home_dir().and_then(|home| Some(Path::new("~").join(path.strip_prefix(home).ok()?)));
    inner.as_deref().unwrap_or(path).display().to_string()
}
