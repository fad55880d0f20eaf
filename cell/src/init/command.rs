//! Starts the command, passes signals to it, and reaps the cell's orphans until it ends.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::event::{PollFd, PollFlags};
use rustix::net::SocketType;
use rustix::process::{Pid, Signal, WaitOptions};

use super::{InitConfig, borrowed};
use crate::channel::{Channel, Report, SignalRequest};
use crate::error::During;
use crate::{CellError, Step, limits, network, sys};

pub(super) fn run(config: &InitConfig, channel: &Channel, inbound: &Channel) -> Result<Report, CellError> {
    let (inside, outside) = config.streams.open_in_cell().during(Step::Streams)?;
    channel.send(&Report::StreamsOpen, &borrowed(&outside)).during(Step::Streams)?;
    drop(outside);
    let ((), _) = channel.receive().during(Step::Supervise)?;

    let (child_changed, notifier) = UnixStream::pair().during(Step::Supervise)?;
    signal_hook::low_level::pipe::register(libc::SIGCHLD, notifier).during(Step::Supervise)?;

    config.limits.lifetime.map(limits::end_after).transpose().during(Step::Limits)?;

    let mut words = config.command.iter();
    let program = words.next().map_or(OsStr::new(""), |program| program);
    let mut command = Command::new(program);
    command.args(words).envs(config.environment.iter().cloned()).process_group(0);
    command.stdin(inside.input).stdout(inside.output).stderr(inside.errors);
    if let Some(terminal) = &inside.terminal {
        sys::process::start_in_foreground(&mut command, terminal.try_clone().during(Step::Streams)?);
    }
    let started = command.spawn();
    // The command's streams must close when it closes them.
    drop(command);
    match started {
        Ok(child) => Job { leader: Pid::from_child(&child), terminal: inside.terminal }
            .follow(channel, inbound, &child_changed)
            .during(Step::Supervise),
        Err(cause) => Ok(could_not_start(program, &cause, config)),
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

struct Job {
    leader: Pid,
    terminal: Option<OwnedFd>,
}

impl Job {
    fn follow(
        &self,
        channel: &Channel,
        inbound: &Channel,
        mut child_changed: &UnixStream,
    ) -> io::Result<Report> {
        loop {
            let mut ready = [child_changed.as_fd(), channel.as_fd(), inbound.as_fd()]
                .map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN));
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut ready, None))?;
            let [child, request, socket_wanted] = ready.map(|source| !source.revents().is_empty());
            if child {
                let _wakeups = child_changed.read(&mut [0; 64])?;
                if let Some(code) = self.reap(channel)? {
                    return Ok(Report::Exited { code, failure: None });
                }
            }
            if request {
                self.deliver(&channel.receive()?.0);
            }
            if socket_wanted {
                let socket = network::new_socket(inbound.receive()?.0, SocketType::STREAM);
                inbound.send(&(), &borrowed(socket.ok().as_slice()))?;
            }
        }
    }

    /// Returns the command's exit code once it has one.
    fn reap(&self, channel: &Channel) -> io::Result<Option<u8>> {
        while let Some((child, status)) = rustix::process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED)?
        {
            if child != self.leader {
                continue;
            }
            match status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)) {
                Some(code) => return Ok(Some(u8::try_from(code).unwrap_or(u8::MAX))),
                None => channel.send(&Report::Stopped, &[])?,
            }
        }
        Ok(None)
    }

    /// A target that has just ended is no failure: its end is reported next.
    fn deliver(&self, request: &SignalRequest) {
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
