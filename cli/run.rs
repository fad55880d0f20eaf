//! `cellgate run`.

use std::error::Error;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use cellgate_gateway::{CellName, Labels, PolicySource, Run, RunOptions, RunReport, project_of};
use cellgate_pairing::PairingUrl;
use cellgate_policy_lang::{Publication, printable};

use crate::accept;
use crate::agent;
use crate::output::{self, counted, say};
use crate::serve::ApprovalArgs;

pub(crate) const EXIT_FAILED: u8 = 125;
const MAX_PORTS_SHOWN: usize = 8;
const MAX_REFUSALS_SHOWN: usize = 20;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The policy file [default: the project's cellgate.toml, once you have accepted it]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Leave the project's cellgate.toml out
    #[arg(long, conflicts_with_all = ["policy", "gateway"])]
    no_policy: bool,
    /// Add a built-in policy; `cellgate policy presets` lists them
    #[arg(long, value_name = "NAME")]
    preset: Vec<String>,
    /// Take a policy that is new to the project, or wider than it was. The refusal gives this value
    #[arg(long, value_name = "FINGERPRINT", conflicts_with = "gateway")]
    accept: Option<String>,
    /// Let through what no rule covers and mark it, for `policy suggest`. It adds no secret and lifts no [[deny]]
    #[arg(long, conflicts_with = "gateway")]
    observe: bool,
    /// The cell's name, for the log [default: the command, the time and the process id]
    #[arg(long, value_name = "CELL")]
    name: Option<CellName>,
    /// For finding the cell, and for adding up what it uses
    #[arg(long, value_name = "KEY=VALUE", conflicts_with = "gateway")]
    label: Vec<String>,
    /// Append the records here [default: logs/CELL.jsonl in the state directory]
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// Use a gateway that this machine is paired with. It holds the policy, the secrets and the log. Repeat it for
    /// each of a fleet. With $CELLGATE_INVITE, the machine enrols itself
    #[arg(long, value_name = "URL", conflicts_with_all = ["policy", "preset", "log", "ask_timeout", "notify"])]
    gateway: Vec<PairingUrl>,
    #[command(flatten)]
    approvals: ApprovalArgs,
    /// The command and its arguments. A known agent adds its preset, unless `--` comes before it
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub(crate) fn run(args: Args) -> ExitCode {
    let source = policy_source(&args);
    let has_policy = !source.is_empty() || !args.gateway.is_empty() || args.observe;
    let run = match prepare(args, source) {
        Ok(run) => run,
        Err(error) => {
            output::report(&*error);
            return ExitCode::from(EXIT_FAILED);
        }
    };
    match run.saved_rules() {
        _ if run.introduction().is_some() => {}
        Some(file) => say(format_args!("with the rules that `cellgate allow` saved in {}", printable(&file))),
        None if has_policy => {}
        None => say(
            "no --policy or --preset was given, so the cell can reach nothing. `cellgate init` writes a policy",
        ),
    }
    for warning in run.warnings() {
        say(format_args!("warning: {warning}"));
    }
    match (run.introduction(), run.masked()) {
        (Some(introduction), masked) => agent::introduce(introduction, masked),
        (None, Some(masked)) => say(format_args!("masked credentials in {masked}")),
        (None, None) => {}
    }
    // A long range is announced only where it has moved.
    let published = run.published();
    let news = published.iter().filter(|port| published.len() <= MAX_PORTS_SHOWN || port.host != port.cell);
    news.map(announced).for_each(say);
    let report = run.finish();
    summarize(&report);
    ExitCode::from(report.exit)
}

pub(crate) fn announced(port: &Publication) -> String {
    format!("port {} of the cell is at localhost:{}", port.cell, port.host)
}

fn policy_source(args: &Args) -> PolicySource {
    let here = std::env::current_dir().ok().filter(|_| args.policy.is_none() && !args.no_policy);
    match here {
        Some(here) => PolicySource::around(&here, project_of(&here).as_deref(), args.preset.clone()),
        None => PolicySource::new(args.policy.clone(), args.preset.clone()),
    }
}

fn prepare(args: Args, source: PolicySource) -> Result<Run, Box<dyn Error>> {
    if !args.gateway.is_empty() {
        return Ok(cellgate_pairing::prepare_run(&args.gateway, args.name, args.command)?);
    }
    let mut options = RunOptions::new(source, args.command);
    options.approvals = args.approvals.into();
    options.adds_agents_preset = agent::is_asked_for(&options.command);
    options.name = args.name;
    options.labels = Labels::parse(&args.label)?;
    options.log = args.log;
    options.accepted = args.accept;
    options.observes = args.observe;
    accept::prepare(options)
}

/// Many clients hide a 403's body, so this may be all that tells the owner why a command failed.
fn summarize(report: &RunReport) {
    let (kinds, total) = (&report.refused.kinds, report.refused.total);
    let mut shown = 0;
    for kind in kinds.iter().take(MAX_REFUSALS_SHOWN) {
        let verdict = if kind.reason.is_error() { "failed" } else { "denied" };
        let host = if kind.host.contains(':') { format!("[{}]", kind.host) } else { kind.host.clone() };
        let times = if kind.count > 1 { format!(" ({} times)", kind.count) } else { String::new() };
        let what =
            format!("{verdict} {} -> {host}:{}: {}{times}", kind.program, kind.port, kind.reason.as_str());
        say(format_args!("{}\n    {}", printable(&what), printable(&kind.detail)));
        shown += kind.count;
    }
    if total > shown {
        say(format_args!("and {} more", total - shown));
    }
    if let Some(kind) = kinds
        .iter()
        .find(|kind| kind.reason.is_for_want_of_a_rule() && !kind.is_datagram && !kind.misses_conditions)
    {
        let host = if kind.host.contains(':') { format!("[{}]", kind.host) } else { kind.host.clone() };
        let port = if kind.port == 443 { String::new() } else { format!(":{}", kind.port) };
        say(format_args!("to lift a denial: cellgate allow {}{port}", printable(&host)));
    }
    if let Some(log) = report.log.as_ref().filter(|_| report.refused.observed > 0) {
        let (count, log) = (counted(report.refused.observed, "attempt"), log.to_string_lossy());
        say(format_args!(
            "no rule covered {count}. For the rules: cellgate policy suggest {}",
            printable(&log)
        ));
    }
    if let Some(log) = report.log.as_ref().filter(|_| total > 0) {
        say(format_args!("the log is {}", printable(&log.to_string_lossy())));
    }
    for port in report.meant_for_host.iter().take(MAX_PORTS_SHOWN) {
        say(format_args!(
            "localhost:{port} refused the cell, which has a localhost of its own. This machine listens on that port.\n    \
             To reach it, add `forward = [{port}]` to [cell], and run: cellgate allow host.cellgate.internal:{port}"
        ));
    }
    report.notes.iter().chain(&report.warning).chain(&report.failure).for_each(say);
}
