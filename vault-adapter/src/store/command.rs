//! `command:PROGRAM ARGUMENTS`
//!
//! The command runs with the owner's rights, so nothing that the cell can write may decide what it does.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use secrecy::SecretString;

use super::{Reach, Store, Stored};
use crate::BoxFuture;
use crate::error::Problem;

/// Long enough for the owner to answer a password manager's prompt.
const TIME_LIMIT: Duration = Duration::from_secs(30);

pub(super) struct Command<'a> {
    pub(super) program: &'a Path,
    pub(super) arguments: &'a [String],
    pub(super) reach: &'a Reach,
}

impl Store for Command<'_> {
    fn read(&self) -> BoxFuture<'_, Result<Stored, Problem>> {
        // Tools read configuration from the working directory, which is usually the cell's.
        Box::pin(async { self.run_in("/").await.map(Stored::from) })
    }
}

impl Command<'_> {
    pub(super) async fn run_in(&self, folder: &str) -> Result<SecretString, Problem> {
        tokio::time::timeout(TIME_LIMIT, self.run(folder)).await.unwrap_or(Err(Problem::CommandTimedOut))
    }

    async fn run(&self, folder: &str) -> Result<SecretString, Problem> {
        let search_path = self.safe_search_path();
        let program = self.locate(&search_path)?;
        let mut child = tokio::process::Command::new(program)
            .args(self.arguments)
            .env("PATH", search_path)
            .current_dir(folder)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            // It could hold the secret, and a full-screen agent may have the terminal.
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .map_err(Problem::CommandUnstartable)?;
        let stdout = child.stdout.take().ok_or(Problem::Interrupted)?;
        let value = super::line(&super::read_bounded(stdout).await.map_err(Problem::CommandUnstartable)?);
        let status = child.wait().await.map_err(Problem::CommandUnstartable)?;
        match value {
            Err(Problem::TooLarge) => value,
            _ if !status.success() => Err(Problem::CommandFailed(status)),
            _ => value,
        }
    }

    fn safe_search_path(&self) -> OsString {
        let inherited = std::env::var_os("PATH").unwrap_or_default();
        let is_safe = |directory: &PathBuf| directory.is_absolute() && !self.reach.covers(directory);
        std::env::join_paths(std::env::split_paths(&inherited).filter(is_safe)).unwrap_or_default()
    }

    fn locate(&self, search_path: &OsStr) -> Result<PathBuf, Problem> {
        let program = if self.program.is_absolute() {
            self.program.to_owned()
        } else {
            let mut candidates =
                std::env::split_paths(search_path).map(|directory| directory.join(self.program));
            candidates
                .find(|path| path.is_absolute() && is_executable(path))
                .ok_or(Problem::CommandNotFound)?
        };

        // An argument may name a script or a configuration file, alone or as `--option=PATH`.
        let arguments = self.arguments.iter().flat_map(|argument| argument.splitn(2, '=')).map(PathBuf::from);
        let mut involved = [program.clone()].into_iter().chain(interpreter(&program)).chain(arguments);
        match involved.find(|path| path.is_absolute() && self.reach.covers(path)) {
            Some(path) => Err(Problem::CommandWritable(path)),
            None => Ok(program),
        }
    }
}

fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

/// The program on a script's `#!` line.
fn interpreter(script: &Path) -> Option<PathBuf> {
    let mut start = Vec::new();
    fs::File::open(script).ok()?.take(256).read_to_end(&mut start).ok()?;
    String::from_utf8_lossy(start.strip_prefix(b"#!")?).split_whitespace().next().map(Into::into)
}
