//! `cellgate serve`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use cellgate_gateway::{ApprovalOptions, Gateway, ServeOptions};
use cellgate_pairing::PairingPort;

use crate::output::{UNUSABLE, say};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Also accept paired machines here; `cellgate status` then shows the URL to pair with
    #[arg(long, value_name = "ADDR:PORT")]
    pairing: Option<SocketAddr>,
    /// Offer Prometheus metrics at http://ADDR:PORT/metrics
    #[arg(long, value_name = "ADDR:PORT")]
    metrics: Option<SocketAddr>,
    /// How long open connections may take to end at shutdown [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    grace: Option<Duration>,
    #[command(flatten)]
    approvals: ApprovalArgs,
}

#[derive(clap::Args)]
pub(crate) struct ApprovalArgs {
    /// How long to hold what an [[ask]] rule covers for your answer [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    ask_timeout: Option<Duration>,
    /// Run this program for each new question, with a sentence as its argument and JSON as its input
    #[arg(long, value_name = "PROGRAM")]
    notify: Option<PathBuf>,
}

impl From<ApprovalArgs> for ApprovalOptions {
    fn from(args: ApprovalArgs) -> Self {
        let mut options = Self::default();
        options.patience = args.ask_timeout;
        options.notify = args.notify;
        options
    }
}

pub(crate) fn run(args: Args) -> ExitCode {
    let mut options = ServeOptions::default();
    options.approvals = args.approvals.into();
    options.frontends.extend(args.pairing.map(|address| Box::new(PairingPort(address)) as _));
    options.metrics = args.metrics;
    options.grace = args.grace.unwrap_or(options.grace);
    let gateway = match Gateway::start(options) {
        Ok(gateway) => gateway,
        Err(error) => {
            say(error);
            return ExitCode::from(UNUSABLE);
        }
    };
    gateway.notices().iter().for_each(say);
    say("serving");
    let failures = gateway.run();
    failures.iter().for_each(say);
    if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// A bare number is seconds.
fn duration(text: &str) -> Result<Duration, &'static str> {
    const MAX_DURATION: Duration = Duration::from_hours(24 * 7);
    let with_unit = || text.parse::<jiff::SignedDuration>().ok()?.try_into().ok();
    let duration = text.parse().ok().map(Duration::from_secs).or_else(with_unit);
    duration
        .filter(|duration| *duration <= MAX_DURATION)
        .ok_or("write a time of up to a week, such as 500ms, 30s or 5m")
}
