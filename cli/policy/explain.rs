//! `cellgate policy explain`.

use std::error::Error;
use std::fs;
use std::net::IpAddr;
use std::path::PathBuf;

use cellgate_cell::Programs;
use cellgate_policy_lang::{Attempt, Explanation, Operation, Target, printable};
use serde_json::{Value, json};

use super::{Verdict, load, print};

#[derive(clap::Args)]
pub(super) struct Args {
    /// A policy file, or preset:NAME
    file: PathBuf,
    /// The request or connection to ask about
    #[arg(value_name = "URL|HOST:PORT")]
    target: String,
    /// The program that makes it, by name or path
    #[arg(long)]
    program: String,
    /// A program that led to it, for rules with `children = true`
    #[arg(long, value_name = "PROGRAM")]
    launched_by: Vec<String>,
    /// The HTTP method [default: GET, or POST with --body or --action]
    #[arg(long)]
    method: Option<String>,
    /// The request's body, or @FILE
    #[arg(long, value_name = "TEXT")]
    body: Option<String>,
    /// What it does, as the log names it, such as "push refs/heads/main" or "tool get_issue"
    #[arg(long, conflicts_with = "body")]
    action: Option<String>,
    /// The address that the name resolves to [default: a public one]
    #[arg(long, value_name = "IP")]
    resolves_to: Option<IpAddr>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(super) fn explain(args: &Args) -> Verdict {
    let policy = load(&args.file)?;
    let target = target(args).map_err(|error| format!("error: {error}"))?;
    let programs = Programs::resolve(&policy);
    if args.program != "*" && programs.identify(&args.program).is_none() {
        eprintln!("note: `{}` is not installed here; answering as if it were", printable(&args.program));
    }
    let caller = policy.imagine_caller(&args.program, &args.launched_by, &|name| programs.identify(name));
    let attempt = Attempt { caller, target, resolves_to: args.resolves_to };
    let explanation = policy.explain(&attempt);
    let text = if args.json { as_json(&explanation).to_string() } else { explanation.to_string() };
    print(format_args!("{text}\n"))?;
    Ok(explanation.verdict().is_allowed())
}

fn target(args: &Args) -> Result<Target, Box<dyn Error>> {
    let posts = args.body.is_some() || (args.action.is_some() && args.target.contains("://"));
    let body = match args.body.as_deref().and_then(|body| body.strip_prefix('@')) {
        Some(file) => Some(fs::read_to_string(file).map_err(|cause| format!("cannot read {file}: {cause}"))?),
        None => args.body.clone(),
    };
    let operations = args.action.as_deref().map(Operation::parse_action).transpose()?.unwrap_or_default();
    Ok(Target::parse(args.method.as_deref().or(posts.then_some("POST")), &args.target)?
        .with_body(body)
        .doing(operations))
}

fn as_json(explanation: &Explanation<'_>) -> Value {
    let verdict = explanation.verdict();
    json!({
        "decision": verdict.decision(),
        "reason": verdict.reason(),
        "rule": verdict.rule(),
        "secret": Some(verdict.secrets().join(",")).filter(|names| !names.is_empty()),
        "inspected": verdict.is_inspected(),
        "nearest_rule": explanation.nearest_rule(),
        "change": explanation.change(),
    })
}
