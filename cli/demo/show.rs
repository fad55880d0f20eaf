//! Puts the demo on one screen. Every value shown was observed, and the demo fails if one is not as it should be.

use std::io::{self, Write};
use std::path::Path;

use anstyle::Style;
use cellgate_audit::{Decision, Record};
use cellgate_policy_lang::Reason;

use super::agent::Observation;
use super::{Failure, KEY_VARIABLE, Story};

const BOLD: Style = Style::new().bold();

pub(super) fn tell(story: &Story) -> Result<(), Failure> {
    let [allowed, other_host, other_program] = story.seen_by_agent.as_slice() else {
        return Err("the agent did not report its three requests".into());
    };
    let out = &mut anstream::stdout().lock();
    writeln!(out, "{BOLD}The policy{BOLD:#}, with a local API on port {}", story.port)?;
    story.policy.lines().try_for_each(|line| writeln!(out, "    {line}"))?;

    writeln!(out, "{BOLD}The key{BOLD:#}")?;
    writeln!(out, "    outside the cell       {KEY_VARIABLE}={}", story.key)?;
    writeln!(out, "    inside, a placeholder  {KEY_VARIABLE}={}", allowed.key)?;

    writeln!(out, "{BOLD}The agent calls its API{BOLD:#}: GET {}", allowed.url)?;
    writeln!(out, "    the API receives       Authorization: {}", story.seen_by_api.join(", "))?;
    writeln!(out, "    its echo is masked     {} {}", allowed.status, allowed.body)?;
    refusal(out, "It calls another host", other_host)?;
    refusal(out, "Another program calls the API", other_program)?;

    writeln!(
        out,
        "{BOLD}The log{BOLD:#}: {} chained records, of which these are decisions",
        story.records.len()
    )?;
    story
        .records
        .iter()
        .filter(|record| record.decision.is_some())
        .try_for_each(|record| decision(out, record))?;

    let as_promised = story.seen_by_api == [format!("Bearer {}", story.key)]
        && !serde_json::to_string(&story.seen_by_agent)?.contains(&story.key)
        && allowed.status == 200
        && reason(other_host) == Reason::HostNotAllowed.as_str()
        && reason(other_program) == Reason::ProgramNotAllowed.as_str();
    if as_promised {
        Ok(())
    } else {
        Err("what happened is not what the policy says. Please report this".into())
    }
}

fn refusal(out: &mut impl Write, title: &str, seen: &Observation) -> io::Result<()> {
    writeln!(out, "{BOLD}{title}{BOLD:#}: GET {}", seen.url)?;
    writeln!(out, "    the cell receives      {} {{\"reason\":\"{}\", ...}}", seen.status, reason(seen))
}

fn reason(seen: &Observation) -> &str {
    seen.body.get("reason").and_then(|reason| reason.as_str()).unwrap_or_default()
}

fn decision(out: &mut impl Write, record: &Record<'_>) -> io::Result<()> {
    let verdict = if record.decision == Some(Decision::Allow) { "allow" } else { "deny" };
    let program = Path::new(record.program.as_deref().unwrap_or_default()).file_name().unwrap_or_default();
    let origin =
        format!("{}:{}", record.host.as_deref().unwrap_or_default(), record.port.unwrap_or_default());
    let why = match record.reason {
        Some(reason) => reason.as_str().to_owned(),
        None => format!("secret {}", record.secret.as_deref().unwrap_or("none")),
    };
    writeln!(out, "    {}  {verdict:5}  {:8}  {origin:28}  {why}", record.seq, program.to_string_lossy())
}
