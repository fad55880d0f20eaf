//! Has the owner's npm or uv fetch a package, with the owner's mirrors and logins, and run none of its code.

use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, io};

use cellgate_policy_lang::{Package, Registry};

use crate::programs::lookup::Lookup;
use crate::view::{IsPlanted, Layout};

/// `--ignore-scripts` is not enough: npm runs the `prepare` script of a dependency from git all the same.
const START_NOTHING: &str = "--import=data:text/javascript,import{ChildProcess}from'node:child_process';\
    ChildProcess.prototype.spawn=()=>{throw(Error('it%20needs%20to%20run%20a%20program'))}";

/// The installer's first lines are enough to say why it failed.
const LINES_SHOWN: usize = 4;

/// Leaves the package's commands in `folder/bin`.
pub(super) fn run(
    package: Package<'_>,
    folder: &Path,
    lookup: &Lookup,
    layout: &Layout,
    is_planted: IsPlanted<'_>,
) -> io::Result<()> {
    let (name, separator) = match package.registry {
        Registry::Npm => ("npm", "@"),
        Registry::Pypi => ("uv", "=="),
    };
    let installer = lookup.every(name).find(|found| layout.is_owners_program(&found.path, is_planted));
    let missing = || {
        io::Error::other(format!(
            "{name} is not on PATH, outside projects, their environments and what cells wrote"
        ))
    };
    let installer = installer.ok_or_else(missing)?;
    let directories = lookup.paths.directories.iter().filter(|it| layout.is_outside_projects(it));

    // A cell can write the project's settings and environments, so none of them may be consulted.
    let mut command = Command::new(installer.path);
    command.current_dir(folder).stdin(Stdio::null()).env("PWD", folder);
    command.env("PATH", env::join_paths(directories).map_err(io::Error::other)?);
    for variable in ["VIRTUAL_ENV", "CONDA_PREFIX", "UV_PYTHON", "UV_PROJECT", "PYTHONPATH", "NODE_PATH"] {
        command.env_remove(variable);
    }
    match package.registry {
        Registry::Npm => command
            .args(["install", "--global", "--ignore-scripts", "--no-audit", "--no-fund", "--fetch-retries=1"])
            .args(["--loglevel=error", "--no-update-notifier", "--prefix"])
            .arg(folder)
            .env("NODE_OPTIONS", START_NOTHING),
        // A hard link would let a cell that shares uv's cache change the files.
        Registry::Pypi => command
            .args(["tool", "install", "--quiet", "--no-build", "--no-compile-bytecode", "--link-mode=copy"])
            .env("UV_TOOL_DIR", folder.join("lib"))
            .env("UV_TOOL_BIN_DIR", folder.join("bin")),
    };
    // Nor may such a cell's entries be installed.
    let cache = tempfile::tempdir_in(folder)?;
    command.arg(match package.registry {
        Registry::Npm => "--cache",
        Registry::Pypi => "--cache-dir",
    });
    let version = package.version.map(|version| format!("{separator}{version}")).unwrap_or_default();
    let output = command.arg(cache.path()).arg(format!("{}{version}", package.name)).output()?;
    if output.status.success() {
        return Ok(());
    }
    let said = String::from_utf8_lossy(&output.stderr);
    let said: Vec<&str> =
        said.lines().map(str::trim).filter(|line| !line.is_empty()).take(LINES_SHOWN).collect();
    Err(io::Error::other(format!("{name} said \"{}\"", said.join("; "))))
}
