//! `cellgate demo`: the real `run`, between a built-in agent and a built-in API on the host's loopback.

mod agent;
mod api;
mod show;

use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::{env, fs};

use agent::Observation;
use api::Api;

type Failure = Box<dyn std::error::Error + Send + Sync>;

const HOST: &str = "host.cellgate.internal";
const KEY_VARIABLE: &str = "DEMO_API_KEY";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Be the agent inside the demo's cell, whose API has this port
    #[arg(long, hide = true, value_name = "PORT")]
    agent: Option<u16>,
    /// Be the agent's copy of itself
    #[arg(long, hide = true, requires = "agent")]
    copy: bool,
}

/// All that happened, as each side saw it.
struct Story {
    policy: String,
    key: String,
    port: u16,
    seen_by_api: Vec<String>,
    seen_by_agent: Vec<Observation>,
    records: Vec<cellgate_audit::Record<'static>>,
}

pub(crate) fn run(args: Args) -> ExitCode {
    let done = match args.agent {
        Some(port) => agent::act(port, args.copy),
        None => stage().and_then(|story| show::tell(&story)),
    };
    match done {
        Ok(()) => ExitCode::SUCCESS,
        Err(error)
            if error.downcast_ref().map(std::io::Error::kind) == Some(std::io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("cellgate demo: {error}");
            ExitCode::FAILURE
        }
    }
}

fn stage() -> Result<Story, Failure> {
    let folder = tempfile::Builder::new().prefix("cellgate-demo-").tempdir()?;
    let (work, log) = (folder.path().join("work"), folder.path().join("demo.jsonl"));
    let program = env::current_exe()?;
    let api = Api::start()?;
    let policy = policy(&program, api.port);
    fs::create_dir(&work)?;
    fs::write(work.join("demo.toml"), &policy)?;
    fs::write(work.join("demo-ca.pem"), &api.root)?;

    let output = Command::new(&program)
        .args(["run", "--policy", "demo.toml", "--name", "demo", "--log"])
        .arg(&log)
        .arg("--")
        .arg(&program)
        .args(["demo", "--agent", &api.port.to_string()])
        .current_dir(&work)
        .env(KEY_VARIABLE, &api.key)
        .env("CELLGATE_HOME", folder.path().join("state"))
        .stdin(Stdio::null())
        .output()?;
    if !output.status.success() {
        return Err(format!("the run failed.\n{}", String::from_utf8_lossy(&output.stderr).trim_end()).into());
    }
    Ok(Story {
        policy,
        port: api.port,
        seen_by_api: api.authorizations(),
        key: api.key,
        seen_by_agent: serde_json::Deserializer::from_slice(&output.stdout)
            .into_iter()
            .collect::<Result<_, _>>()?,
        records: cellgate_audit::read(&log)?.collect::<Result<_, _>>()?,
    })
}

fn policy(program: &Path, port: u16) -> String {
    // JSON's strings are also TOML's.
    let program = serde_json::Value::from(program.to_string_lossy());
    format!(
        r#"version = 1
upstream.ca_files = ["demo-ca.pem"]
secret.demo = {{ from = "env:{KEY_VARIABLE}", inject = "bearer", env = "{KEY_VARIABLE}" }}
[[allow]]
name = "api"
programs = [{program}]
hosts = ["{HOST}"]
ports = [{port}]
secret = "demo"
"#
    )
}
