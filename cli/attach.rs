//! `cellgate attach`, and the commands that go with it: `ca`, `env` and `detach`.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use cellgate_api::Control;
use cellgate_gateway::{
    Attachment, CellName, Expiry, Labels, Listen, Netns, PolicySource, Source, read_secret,
};
use cellgate_policy_lang::shell_string;
use serde_json::json;

use crate::accept::accepting_command;
use crate::output::{Outcome, conclude_as, print, print_json, say};
use crate::run::EXIT_FAILED;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The cell's name
    cell: CellName,
    /// The policy file, or - for standard input
    #[arg(long, value_name = "FILE", required_unless_present = "preset")]
    policy: Option<PathBuf>,
    /// Add a built-in policy
    #[arg(long, value_name = "NAME")]
    preset: Vec<String>,
    /// Take a wider policy from a file that a cell could have written. The refusal gives this value
    #[arg(long, value_name = "FINGERPRINT")]
    accept: Option<String>,
    /// Append the records here [default: logs/CELL.jsonl in the state directory]
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    #[command(flatten)]
    source: SourceArgs,
    /// With --listen: serve whoever has the cell's token, in place of this user and root
    #[arg(long, requires = "listen")]
    token: bool,
    /// The value of a secret that has from = "supplied", in a file or - for standard input
    #[arg(long, value_name = "NAME=FILE", value_parser = named_file)]
    secret: Vec<(String, PathBuf)>,
    /// End the cell after this long, as in 90, 15m or 7d
    #[arg(long, value_name = "TIME", value_parser = Expiry::after)]
    ttl: Option<Expiry>,
    /// For finding the cell, and for adding up what it uses
    #[arg(long, value_name = "KEY=VALUE")]
    label: Vec<String>,
    /// A domain that the cell's resolver appends to names
    #[arg(long, value_name = "DOMAIN")]
    search_domain: Vec<String>,
    /// How many connections the cell may have open [default: 4096, or less if descriptors are short]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    max_connections: Option<u32>,
    /// Print one JSON object
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct SourceArgs {
    /// Be the only way out of this network namespace, such as /run/netns/NAME or /proc/PID/ns/net
    #[arg(long, value_name = "PATH")]
    netns: Option<PathBuf>,
    /// Be the default gateway and resolver of the guests behind this tap, veth or bridge
    #[arg(long, value_name = "IF")]
    interface: Option<String>,
    /// Be an HTTP and SOCKS5 proxy here, for a sandbox that is confined by other means
    #[arg(long, value_name = "ADDR:PORT")]
    listen: Option<SocketAddr>,
}

#[derive(clap::Args)]
pub(crate) struct CaArgs {
    /// The cell's name
    cell: String,
    /// Add every root that the gateway trusts, for clients that replace their own list with the file
    #[arg(long)]
    bundle: bool,
    /// Print the lines for the cell's known_hosts instead, so that ssh takes cellgate for the policy's hosts
    #[arg(long, conflicts_with = "bundle")]
    ssh: bool,
    /// Print one JSON object
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(clap::Args)]
pub(crate) struct EnvArgs {
    /// The cell's name
    cell: String,
    /// Also point clients at this file, where the cell has the output of `ca --bundle`
    #[arg(long, value_name = "PATH")]
    bundle: Option<String>,
    /// Print `export` commands for a shell, not NAME=VALUE lines
    #[arg(long, conflicts_with = "json")]
    export: bool,
    /// Print one JSON object
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(clap::Args)]
pub(crate) struct DetachArgs {
    /// The cell's name
    cell: String,
    /// Print one JSON object
    #[arg(long)]
    pub(crate) json: bool,
}

/// A policy that a cell may have widened is refused with the status that `run` has for it.
pub(crate) fn run(args: Args) -> ExitCode {
    let (json, outcome) = (args.json, attach(args));
    let is_unaccepted = outcome.as_ref().is_err_and(|error| accepting_command(&**error).is_some());
    let status = conclude_as(json, outcome);
    if is_unaccepted { ExitCode::from(EXIT_FAILED) } else { status }
}

fn attach(args: Args) -> Outcome {
    let secrets = read_secrets(args.secret, args.policy.as_deref())?;
    let SourceArgs { netns, interface, listen } = args.source;
    let source = listen.map(|address| Source::Listen(Listen::new(address, args.token)));
    let source =
        source.or(netns.map(|path| Source::Netns(Netns::at(&path)))).or(interface.map(Source::Interface));
    let (name, policy) = (args.cell, PolicySource::new(args.policy, args.preset));
    let mut attachment = Attachment::new(name.clone(), policy, source.ok_or("name the cell's source")?);
    attachment.log = args.log;
    attachment.expires = args.ttl;
    attachment.labels = Labels::parse(&args.label)?;
    attachment.accepted = args.accept;
    attachment.search_domains = args.search_domain;
    attachment.max_connections = args.max_connections;

    let attached = Control::new()?.attach(attachment, secrets)?;
    attached.warnings.iter().for_each(|warning| say(format_args!("warning: {warning}")));
    if args.json {
        let env: BTreeMap<_, _> = attached.guest.variables.into_iter().collect();
        return print_json(&json!({
            "name": name, "source": attached.source, "log": attached.log,
            "ca_pem": attached.guest.ca, "env": env, "warnings": attached.warnings,
        }));
    }
    print(format_args!(
        "{name} is attached ({}), and logs to {}\n\
         Give it the certificate from `cellgate ca {name}`, and the variables from `cellgate env {name}`.\n",
        attached.source,
        attached.log.display()
    ))
}

/// The values of `--secret`, beside a policy that may be piped too.
pub(crate) fn read_secrets(
    files: Vec<(String, PathBuf)>,
    policy: Option<&std::path::Path>,
) -> Result<BTreeMap<String, String>, Box<dyn std::error::Error>> {
    let inputs = policy.into_iter().chain(files.iter().map(|(_, file)| &**file));
    if inputs.filter(|file| *file == "-").count() > 1 {
        return Err(
            "standard input can hold only one thing. Give the others as files, or as <(COMMAND)".into()
        );
    }
    let mut secrets = BTreeMap::new();
    for (name, file) in files {
        if secrets.insert(name.clone(), read_secret(&file)?).is_some() {
            return Err(format!("--secret {name} is given twice").into());
        }
    }
    Ok(secrets)
}

pub(crate) fn named_file(text: &str) -> Result<(String, PathBuf), &'static str> {
    let (name, file) =
        text.split_once('=').ok_or("write the secret's name, `=`, and the file that holds it")?;
    Ok((name.to_owned(), file.into()))
}

pub(crate) fn ca(args: &CaArgs) -> Outcome {
    let guest = Control::new()?.guest(&args.cell)?;
    let (key, text) = match (args.ssh, args.bundle) {
        (true, _) => ("known_hosts", guest.known_hosts),
        (_, true) => ("ca_pem", guest.bundle_pem),
        _ => ("ca_pem", guest.ca_pem),
    };
    if args.json { print_json(&json!({key: text})) } else { print(text) }
}

pub(crate) fn env(args: &EnvArgs) -> Outcome {
    let guest = Control::new()?.guest(&args.cell)?;
    let trust =
        args.bundle.iter().flat_map(|path| guest.bundle_variables.iter().map(move |name| (name, path)));
    let variables = guest.env.iter().chain(trust);
    if args.json {
        return print_json(&variables.collect::<BTreeMap<_, _>>());
    }
    for (name, value) in variables {
        if args.export {
            print(format_args!("export {name}={}\n", shell_string(value)))?;
        } else {
            print(format_args!("{name}={value}\n"))?;
        }
    }
    Ok(())
}

pub(crate) fn detach(args: &DetachArgs) -> Outcome {
    Control::new()?.detach(&args.cell)?;
    if args.json {
        return print_json(&json!({"name": args.cell}));
    }
    print(format_args!("{} is detached\n", args.cell))
}
