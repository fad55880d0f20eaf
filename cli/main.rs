//! The `cellgate` binary: a file for each subcommand, which parses and prints.

#![forbid(unsafe_code)]

mod accept;
mod agent;
mod allow;
mod approvals;
mod attach;
mod cni;
mod console;
mod demo;
mod doctor;
mod enter;
mod fleet;
mod init;
mod invite;
mod live;
mod log;
mod manual;
mod output;
mod pair;
mod policy;
mod question;
mod run;
mod runtime;
mod secret;
mod serve;
mod token;
mod verdict;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::output::{conclude, conclude_as};

/// Runs an AI agent in a cell whose only way out is an allowlist that adds the API keys for it.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show the main job on a built-in local API: no network, key or root
    Demo(demo::Args),
    /// Try everything that a cell needs from this host, and give the remedy for what fails
    Doctor(doctor::Args),
    /// Run an agent (claude, codex, gemini, opencode), or any command, in a cell
    Run(run::Args),
    /// Let this project's cells reach a host, now and from now on
    Allow(allow::Args),
    /// Open a shell in a running cell, confined and recorded as the rest of it is
    Shell(enter::ShellArgs),
    /// Offer a port of a running cell on your localhost
    Publish(enter::PublishArgs),
    /// Write a policy for this project, from its remotes, dotenv files, MCP servers and lock files
    Init(init::Args),
    /// Check, explain, test and compare policies, and derive them from logs
    Policy(policy::Args),
    /// Watch this machine's cells in a browser: signs of attack, questions, denials and usage
    Console(console::Args),
    /// Read, summarise, verify and export the record of what cells did
    Log(log::Args),
    /// Total the requests, bytes and model tokens that cells have used
    Usage(log::usage::Args),
    /// Manage the secrets in the embedded store
    Secret(secret::Args),
    /// Be the gateway of many cells: containers, virtual machines and paired machines
    Serve(serve::Args),
    /// Replace the running gateway with the binary now on disk, and drop no connection
    Upgrade(serve::UpgradeArgs),
    /// Make, list and revoke the tokens of the API
    Token(token::Args),
    /// Make the gateway the way out of a sandbox that you made
    Attach(attach::Args),
    /// Print the certificate that a cell must trust
    Ca(attach::CaArgs),
    /// Print the variables that an attached cell needs: placeholders, and proxy settings
    Env(attach::EnvArgs),
    /// Undo `attach`
    Detach(attach::DetachArgs),
    /// Be the OCI runtime of Docker, Podman or containerd: runc, with each container in a cell
    Runtime(runtime::Args),
    /// Ask a gateway to take this machine on, so that its cells need no secret here
    Pair(pair::Args),
    /// Make, list and revoke the invitations with which machines enrol themselves
    Invite(invite::Args),
    /// Move this state directory into a fleet's database
    Fleet(fleet::Args),
    /// List the cells that are running
    Status(live::StatusArgs),
    /// Read a running cell's policy again, and cut the connections that it forbids
    Reload(live::ReloadArgs),
    /// Cut a cell or a paired machine off, at once and for good
    Revoke(live::RevokeArgs),
    /// List what awaits your answer
    Pending(approvals::PendingArgs),
    /// Say yes to something that `pending` lists
    Approve(approvals::ApproveArgs),
    /// Say no to something that `pending` lists
    Reject(approvals::AnswerArgs),
    /// Print a shell's completion script
    Completions(manual::CompletionsArgs),
    /// Print the manual page
    Man(manual::ManArgs),
}

fn main() -> ExitCode {
    cellgate_cell::run_helper_if_asked();
    trace_if_asked();
    if cni::is_asked() {
        return cni::run();
    }
    match Cli::try_parse_from(runtime::command_line()) {
        Ok(cli) => match cli.command {
            Command::Demo(args) => demo::run(args),
            Command::Doctor(args) => doctor::run(args),
            Command::Run(args) => run::run(args),
            Command::Allow(args) => conclude_as(args.json, allow::run(args)),
            Command::Shell(args) => enter::shell(args),
            Command::Publish(args) => conclude(enter::publish(args)),
            Command::Init(args) => conclude(init::run(&args)),
            Command::Policy(args) => policy::run(args),
            Command::Console(args) => conclude(console::run(&args)),
            Command::Log(args) => log::run(args),
            Command::Usage(args) => verdict::exit_code(log::usage::run(&args)),
            Command::Secret(args) => secret::run(args),
            Command::Serve(args) => serve::run(args),
            Command::Upgrade(args) => conclude_as(args.json, serve::upgrade(&args)),
            Command::Token(args) => conclude_as(args.json, token::run(&args)),
            Command::Attach(args) => attach::run(args),
            Command::Ca(args) => conclude_as(args.json, attach::ca(&args)),
            Command::Env(args) => conclude_as(args.json, attach::env(&args)),
            Command::Detach(args) => conclude_as(args.json, attach::detach(&args)),
            Command::Runtime(args) => runtime::run(args),
            Command::Pair(args) => conclude(pair::run(args)),
            Command::Invite(args) => conclude_as(args.json, invite::run(args)),
            Command::Fleet(args) => conclude(fleet::run(args)),
            Command::Status(args) => conclude_as(args.json, live::status(&args)),
            Command::Reload(args) => conclude_as(args.json, live::reload(args)),
            Command::Revoke(args) => conclude_as(args.json, live::revoke(&args)),
            Command::Pending(args) => conclude_as(args.json, approvals::pending(&args)),
            Command::Approve(args) => conclude_as(args.answer.json, approvals::approve(args)),
            Command::Reject(args) => conclude_as(args.json, approvals::answer(&args, false)),
            Command::Completions(args) => manual::completions(args, Cli::command()),
            Command::Man(args) => manual::man(args, Cli::command()),
        },
        Err(error) => usage(&error),
    }
}

/// `CELLGATE_TRACE=debug` explains broken connections on standard error.
fn trace_if_asked() {
    let Some(level) =
        std::env::var("CELLGATE_TRACE").ok().and_then(|level| level.parse::<tracing::Level>().ok())
    else {
        return;
    };
    // Only cellgate's own events: its libraries trace headers, which hold secrets.
    let own = Targets::new().with_target("cellgate", level);
    tracing_subscriber::registry()
        .with(tracing_subscriber::fmt::layer().with_writer(std::io::stderr))
        .with(own)
        .init();
}

fn usage(error: &clap::Error) -> ExitCode {
    // Under `run` and `shell`, 2 would pass for the command's own status.
    if error.use_stderr() && std::env::args_os().nth(1).is_some_and(|word| word == "run" || word == "shell") {
        // A closed standard error must not change the status.
        error.print().ok();
        return ExitCode::from(run::EXIT_FAILED);
    }
    if error.use_stderr() {
        error.exit();
    }
    // Help, or the version. clap would take no notice of a failure to print them.
    conclude(output::written(error.print()))
}
