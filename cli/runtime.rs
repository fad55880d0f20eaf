//! `cellgate runtime`: the OCI runtime that wraps runc.

use std::ffi::OsString;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use cellgate_engines::{EngineError, OciRuntime, RuntimeOptions};

/// Engines take a runtime's path and no more, so a link of this name stands for `cellgate runtime --`.
const LINK: &str = "cellgate-runtime";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The directory in which a policy's name is looked up, as NAME.toml
    #[arg(long, value_name = "DIR", default_value = "/etc/cellgate/policies")]
    policies: PathBuf,
    /// Give every container this policy, whatever it names
    #[arg(long, value_name = "FILE", conflicts_with = "kubernetes")]
    policy: Option<PathBuf>,
    /// Act as a RuntimeClass under containerd: each pod is one cell
    #[arg(long)]
    kubernetes: bool,
    /// The runc to wrap [default: the one on PATH]
    #[arg(long, value_name = "PATH")]
    runc: Option<PathBuf>,
    #[arg(long, hide = true)]
    announce: Option<PathBuf>,
    #[arg(long, hide = true)]
    release: Option<String>,
    /// runc's own arguments
    #[arg(value_name = "RUNC_ARGUMENT", trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<OsString>,
}

/// This process's arguments, with the link's name spelled out.
pub(crate) fn command_line() -> Vec<OsString> {
    let mut words: Vec<OsString> = std::env::args_os().collect();
    if words.first().is_some_and(|name| Path::new(name).ends_with(LINK)) {
        words.splice(1..1, ["runtime".into(), "--".into()]);
    }
    words
}

pub(crate) fn run(args: Args) -> ExitCode {
    execute(args).map_or_else(
        |error| {
            crate::output::say(error);
            ExitCode::FAILURE
        },
        ExitCode::from,
    )
}

fn execute(args: Args) -> Result<u8, EngineError> {
    if let Some(socket) = args.announce {
        let mut state = Vec::new();
        // A state that is cut short is not valid JSON, and is refused as such.
        io::stdin().read_to_end(&mut state).ok();
        return OciRuntime::announce(&socket, &state).map(|()| 0);
    }
    let mut options = RuntimeOptions::new(args.policies);
    (options.policy, options.kubernetes, options.runc) = (args.policy, args.kubernetes, args.runc);
    let runtime = OciRuntime::new(options)?;
    match args.release {
        Some(id) => runtime.release(&id).map(|()| 0),
        None => runtime.run(&args.words),
    }
}
