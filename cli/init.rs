//! `cellgate init`: a starter policy for the project in the working directory.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use cellgate_policy_lang::Preset;

use crate::verdict::{Verdict, exit_code, print};

const TEMPLATE: &str = include_str!("starter.toml");

/// Each preset, and the files that show that a project needs it.
const SIGNS: [(&str, &[&str]); 6] = [
    ("claude-code", &["CLAUDE.md", ".claude"]),
    ("codex", &[".codex"]),
    ("crates-io", &["Cargo.toml"]),
    ("go", &["go.mod"]),
    ("npm", &["package.json"]),
    ("pypi", &["pyproject.toml", "requirements.txt", "setup.py", "Pipfile"]),
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where to write the policy; - for standard output
    #[arg(default_value = "cellgate.toml")]
    file: PathBuf,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
}

pub(crate) fn run(args: Args) -> ExitCode {
    exit_code(write(&args))
}

fn write(Args { file, force }: &Args) -> Verdict {
    let text = TEMPLATE.replace("    # PRESETS\n", &includes());
    if file == Path::new("-") {
        return print(text).map(|()| true);
    }
    let name = file.display();
    let created = if *force { File::create(file) } else { File::create_new(file) };
    created.and_then(|mut file| file.write_all(text.as_bytes())).map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => {
            format!("error: {name} exists; name another file, or replace it with --force")
        }
        _ => format!("error: cannot write {name}: {error}"),
    })?;
    print(format_args!("Wrote {name}. Read it, then:\n  cellgate run --policy {name} -- COMMAND\n"))?;
    Ok(true)
}

/// A line for every preset: those that the project shows a need for, then the rest, commented out.
fn includes() -> String {
    let mut lines: Vec<_> =
        Preset::all().iter().map(|preset| (sign_of(preset.name()), preset.name())).collect();
    lines.sort_by_key(|(sign, _)| sign.is_none());
    let line = |(sign, name)| match sign {
        Some(sign) => format!("    {:<26}# for {sign}\n", format!("\"preset:{name}\",")),
        None => format!("    # \"preset:{name}\",\n"),
    };
    lines.into_iter().map(line).collect()
}

fn sign_of(preset: &str) -> Option<&'static str> {
    if preset == "github-read" {
        let config = std::fs::read_to_string(".git/config");
        return config.is_ok_and(|config| config.contains("github.com")).then_some("the GitHub remote");
    }
    let (_, files) = SIGNS.iter().find(|(name, _)| *name == preset)?;
    files.iter().copied().find(|file| Path::new(file).exists())
}
