//! `cellgate serve` and `upgrade`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use cellgate_api::{ApiPort, Control};
use cellgate_gateway::{ApprovalOptions, FleetOptions, Gateway, STAND_BY, ServeOptions, TAKE_OVER, Upgraded};
use cellgate_pairing::PairingPort;

use crate::output::{Outcome, conclude, counted, print, print_json, say};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Offer the API here, to those with a token. Any address but loopback needs TLS
    #[arg(long, value_name = "ADDR:PORT")]
    api: Option<SocketAddr>,
    /// The API's certificate chain, in PEM
    #[arg(long, value_name = "FILE", requires_all = ["api", "api_key"])]
    api_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "api_cert")]
    api_key: Option<PathBuf>,
    /// Keep the cells that this file declares attached
    #[arg(long, value_name = "FILE")]
    cells: Option<PathBuf>,
    /// The most that a policy which is sent to the API may have [default: public hosts and supplied secrets]
    #[arg(long, value_name = "FILE")]
    ceiling: Option<PathBuf>,
    /// Take a wider ceiling from a file that a cell could have written. The refusal gives this value
    #[arg(long, value_name = "FINGERPRINT", requires = "ceiling")]
    accept: Option<String>,
    /// Also accept paired machines here; `cellgate status` then shows the URL to pair with
    #[arg(long, value_name = "ADDR:PORT")]
    pairing: Option<SocketAddr>,
    /// Be one of a fleet that shares this PostgreSQL and $CELLGATE_FLEET_KEY. The password can be in $PGPASSWORD
    /// [default: $CELLGATE_DATABASE]
    #[arg(long, value_name = "URL")]
    database: Option<String>,
    /// How long cells go on while the database is out of reach [default: 1m]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    database_grace: Option<Duration>,
    /// How long the database keeps records and usage [default: 7d]
    #[arg(long, value_name = "TIME", value_parser = cellgate_policy_lang::parse_duration)]
    keep_records: Option<Duration>,
    /// Offer Prometheus metrics at http://ADDR:PORT/metrics
    #[arg(long, value_name = "ADDR:PORT")]
    metrics: Option<SocketAddr>,
    /// POST each sign of attack, question and revocation here, signed, in a form that Slack takes too
    #[arg(long, value_name = "URL|file:PATH")]
    webhook: Option<String>,
    /// How long open connections may take to end at shutdown [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    grace: Option<Duration>,
    #[command(flatten)]
    approvals: ApprovalArgs,
    #[arg(long = TAKE_OVER.trim_start_matches('-'), hide = true)]
    takes_over: bool,
    #[arg(long = STAND_BY.trim_start_matches('-'), hide = true)]
    stands_by: bool,
}

#[derive(clap::Args)]
pub(crate) struct UpgradeArgs {
    /// Print one JSON object
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(clap::Args)]
pub(crate) struct ApprovalArgs {
    /// How long to hold what an [[ask]] rule covers for your answer [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    ask_timeout: Option<Duration>,
    /// Run this program for each new question and each sign that [[on]] notifies of, with a sentence as its argument and JSON as its input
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
    if args.stands_by {
        return cellgate_gateway::stand_by().into();
    }
    let mut options = ServeOptions::default();
    options.takes_over = args.takes_over;
    match FleetOptions::new(args.database) {
        Ok(Some(mut fleet)) => {
            fleet.grace = args.database_grace.unwrap_or(fleet.grace);
            fleet.keep = args.keep_records.unwrap_or(fleet.keep);
            options.fleet = Some(fleet);
        }
        Ok(None) if args.database_grace.or(args.keep_records).is_none() => {}
        Ok(None) => return conclude(Err("--database-grace and --keep-records need --database".into())),
        Err(error) => return conclude(Err(error.into())),
    }
    options.approvals = args.approvals.into();
    options.frontends.extend(args.pairing.map(|address| Box::new(PairingPort(address)) as _));
    let tls = args.api_cert.zip(args.api_key);
    options.frontends.extend(args.api.map(|address| Box::new(ApiPort { address, tls }) as _));
    (options.cells, options.ceiling, options.accepted) = (args.cells, args.ceiling, args.accept);
    options.metrics = args.metrics;
    options.webhook = args.webhook;
    options.grace = args.grace.unwrap_or(options.grace);
    let gateway = match Gateway::start(options, cellgate_api::carry) {
        Ok(gateway) => gateway,
        Err(error) => return conclude(Err(error.into())),
    };
    gateway.notices().iter().for_each(say);
    say("serving");
    gateway.run().into()
}

pub(crate) fn upgrade(args: &UpgradeArgs) -> Outcome {
    let upgraded = Control::new()?.upgrade()?;
    if args.json {
        return print_json(&upgraded);
    }
    upgraded.notices.iter().for_each(say);
    let Upgraded { from, to, pid, cells, connections, .. } = upgraded;
    let (cells, connections) = (counted(cells, "cell"), counted(connections, "connection"));
    print(format_args!(
        "cellgate {to} is serving {cells}, as process {pid}; {from} has {connections} left to finish\n"
    ))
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
