//! `cellgate policy explain`.

use std::net::IpAddr;
use std::path::PathBuf;

use cellgate_cell::Programs;
use cellgate_policy_lang::{Attempt, Explanation, Target, printable};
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
    /// The HTTP method [default: GET]
    #[arg(long)]
    method: Option<String>,
    /// The address that the name resolves to [default: a public one]
    #[arg(long, value_name = "IP")]
    resolves_to: Option<IpAddr>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(super) fn explain(args: &Args) -> Verdict {
    let policy = load(&args.file)?;
    let target =
        Target::parse(args.method.as_deref(), &args.target).map_err(|error| format!("error: {error}"))?;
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
