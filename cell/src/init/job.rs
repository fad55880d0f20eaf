//! A command that pid 1 has started, and that someone outside follows.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::process::Command;

use rustix::process::{Pid, Signal, WaitStatus};

use super::InitConfig;
use crate::channel::{Report, SignalRequest};
use crate::session::Inside;

pub(super) struct Job {
    leader: Pid,
    terminal: Option<OwnedFd>,
}

impl Job {
    /// `place` must give it a process group of its own. The error says why it could not start.
    pub(super) fn start(
        words: &[OsString],
        streams: Inside,
        config: &InitConfig,
        place: impl FnOnce(&mut Command),
    ) -> Result<Self, Report> {
        let mut words = words.iter();
        let program = words.next().map_or(OsStr::new(""), |program| program);
        let mut command = Command::new(program);
        command.args(words).envs(config.environment.iter().cloned());
        command.stdin(streams.input).stdout(streams.output).stderr(streams.errors);
        place(&mut command);
        let child = command.spawn().map_err(|cause| could_not_start(program, &cause, config))?;
        Ok(Self { leader: Pid::from_child(&child), terminal: streams.terminal })
    }

    /// `None` unless `child` is the command itself.
    pub(super) fn report(&self, child: Pid, status: WaitStatus) -> Option<Report> {
        let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
        let exited = |code| Report::Exited { code: u8::try_from(code).unwrap_or(u8::MAX), failure: None };
        (child == self.leader).then(|| code.map_or(Report::Stopped, exited))
    }

    /// A target that has just ended is no failure: its end is reported next.
    pub(super) fn deliver(&self, request: &SignalRequest) {
        let (SignalRequest::Command(number) | SignalRequest::Job(number)) = *request;
        let Some(signal) = Signal::from_named_raw(number) else { return };
        let _ = match request {
            SignalRequest::Command(_) => rustix::process::kill_process(self.leader, signal),
            SignalRequest::Job(_) => rustix::process::kill_process_group(self.foreground(), signal),
        };
    }

    fn foreground(&self) -> Pid {
        self.terminal
            .as_ref()
            .and_then(|terminal| rustix::termios::tcgetpgrp(terminal).ok())
            .unwrap_or(self.leader)
    }
}

fn could_not_start(program: &OsStr, cause: &io::Error, config: &InitConfig) -> Report {
    let program = program.display();
    let (code, failure) = match cause.kind() {
        io::ErrorKind::NotFound => (
            127,
            format!(
                "{program}: not found in the cell; if it is installed, add its directory to `[cell] read`"
            ),
        ),
        io::ErrorKind::PermissionDenied if config.startable.is_some() => {
            (126, format!("{program} could not start: {cause}; is it listed in `[cell] exec`?"))
        }
        _ => (126, format!("{program} could not start: {cause}")),
    };
    Report::Exited { code, failure: Some(failure) }
}
