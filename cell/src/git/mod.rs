//! All that cellgate knows of git. The owner's own git does the reading, so the two never disagree.

mod cell_settings;
mod checkout;
mod config;
mod edit;
mod history;
mod inert;
mod repository;

use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;

use serde::{Deserialize, Serialize};

pub(crate) use self::cell_settings::{CellSettings, MaskedFile, PASSED_VARIABLES};
pub use self::checkout::Checkout;
pub(crate) use self::config::{OwnerSettings, Setting, SettingsFile, to_text};
pub(crate) use self::edit::{Change, changes};
pub(crate) use self::history::History;
pub(crate) use self::inert::{Groundwork, is_inert, redirects};
pub(crate) use self::repository::{Repository, work_tree_link};
use crate::raw_path::RawPath;

/// A git program that no cell can change.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Git(RawPath);

impl Git {
    pub(crate) fn new(program: &Path) -> Self {
        Self(program.into())
    }

    /// A repository may be a stranger's, or a cell's. With these settings, the plumbing commands that
    /// are used here start no program that it names.
    fn command(&self) -> Command {
        let mut command = Command::new(&*self.0);
        command.env_clear().current_dir("/").args(["-c", "core.fsmonitor=false"]);
        command
            .envs(["HOME", "XDG_CONFIG_HOME"].map(|name| (name, std::env::var_os(name).unwrap_or_default())));
        // The commit graph is a cache that a cell can forge.
        command.args(["-c", "core.commitGraph=false"]);
        command.envs([
            ("GIT_ALLOW_PROTOCOL", ""),
            ("GIT_NO_LAZY_FETCH", "1"),
            ("GIT_NO_REPLACE_OBJECTS", "1"),
        ]);
        command
    }

    /// Root does not parse another user's repository as root.
    fn command_as_owner_of(&self, folder: &Path) -> io::Result<Command> {
        let (mut command, owner) = (self.command(), folder.metadata()?);
        if rustix::process::geteuid().is_root() && owner.uid() != 0 {
            command.uid(owner.uid()).gid(owner.gid()).env_remove("HOME").env_remove("XDG_CONFIG_HOME");
        }
        Ok(command)
    }
}

/// What `command` prints for `input`. Status 1 is how git says that it found nothing.
fn output(command: &mut Command, input: &[u8]) -> io::Result<Vec<u8>> {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let (stdin, pid) = (child.stdin.take(), rustix::process::Pid::from_child(&child));
    let handle = rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty())?;
    let output = thread::scope(|scope| {
        // If git stops reading, its status says why.
        scope.spawn(move || stdin.map(|mut stdin| stdin.write_all(input)));
        scope.spawn(|| kill_if_slow(&handle));
        child.wait_with_output()
    })?;
    match output.status.code() {
        Some(0 | 1) => Ok(output.stdout),
        _ => Err(io::Error::other(format!("git failed: {}", String::from_utf8_lossy(&output.stderr).trim()))),
    }
}

/// A cell can leave a pipe where git expects a file.
fn kill_if_slow(process: &std::os::fd::OwnedFd) {
    use rustix::event::{PollFd, PollFlags, Timespec};
    const PATIENCE: Timespec = Timespec { tv_sec: 20, tv_nsec: 0 };
    let mut ended = [PollFd::new(process, PollFlags::IN)];
    if rustix::io::retry_on_intr(|| rustix::event::poll(&mut ended, Some(&PATIENCE))) == Ok(0) {
        // This fails only if it has just ended.
        let _ = rustix::process::pidfd_send_signal(process, rustix::process::Signal::KILL);
    }
}
