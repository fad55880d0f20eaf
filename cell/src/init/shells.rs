//! The commands of `cellgate shell`. Pid 1 starts each as it did the first, so each has all of the cell's confinement.
//!
//! A client speaks as the supervisor does, a message at a time. None can hold pid 1 up for long, or end the cell.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::process::{Pid, WaitStatus};

use super::job::Job;
use super::{InitConfig, borrowed};
use crate::channel::{Channel, Report, SignalRequest};
use crate::session::{Inside, ShellRequest};
use crate::sys;

const MAX_SHELLS: usize = 32;
/// For the rest of a message.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Shells(Vec<(Channel, Stage)>);

enum Stage {
    New,
    Asked(ShellRequest),
    StreamsOpen(ShellRequest, Inside),
    Running(Job),
}

impl Shells {
    pub(super) fn admit(&mut self, connection: OwnedFd) {
        let limit = |direction| set_socket_timeout(&connection, direction, Some(PATIENCE)).is_ok();
        if limit(Timeout::Recv) && limit(Timeout::Send) {
            self.0.push((connection.into(), Stage::New));
        }
    }

    pub(super) fn connections(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.0.iter().map(|(channel, _)| channel.as_fd())
    }

    /// Takes a message from each connection that is `ready`. One that fails is closed.
    pub(super) fn serve(&mut self, ready: &[bool], config: &InitConfig) {
        for ((channel, stage), &is_ready) in std::mem::take(&mut self.0).into_iter().zip(ready) {
            let has_room = self.0.len() < MAX_SHELLS;
            let stage = if is_ready { stage.next(&channel, config, has_room) } else { Ok(Some(stage)) };
            self.0.extend(stage.ok().flatten().map(|stage| (channel, stage)));
        }
    }

    pub(super) fn report(&mut self, child: Pid, status: WaitStatus) {
        self.0.retain(|(channel, stage)| {
            let Stage::Running(job) = stage else { return true };
            let Some(report) = job.report(child, status) else { return true };
            channel.send(&report, &[]).is_ok() && matches!(report, Report::Stopped)
        });
    }
}

impl Stage {
    fn next(self, channel: &Channel, config: &InitConfig, has_room: bool) -> io::Result<Option<Self>> {
        Ok(Some(match self {
            Self::New => Self::Asked(channel.receive()?.0),
            Self::Asked(request) => {
                let ((), _) = channel.receive()?;
                let (inside, outside) = request.streams.open_in_cell()?;
                channel.send(&Report::StreamsOpen, &borrowed(&outside))?;
                Self::StreamsOpen(request, inside)
            }
            Self::StreamsOpen(request, inside) => {
                let ((), _) = channel.receive()?;
                let full = || Report::Exited {
                    code: 125,
                    failure: Some(format!("the cell has {MAX_SHELLS} shells already; end one")),
                };
                match if has_room { start(request, inside, config)? } else { Err(full()) } {
                    Ok(job) => Self::Running(job),
                    Err(report) => return channel.send(&report, &[]).map(|()| None),
                }
            }
            Self::Running(job) => {
                let Ok((request, _)) = channel.receive() else {
                    // As when a terminal closes.
                    [libc::SIGHUP, libc::SIGCONT]
                        .into_iter()
                        .for_each(|signal| job.deliver(&SignalRequest::Job(signal)));
                    return Ok(None);
                };
                job.deliver(&request);
                Self::Running(job)
            }
        }))
    }
}

fn start(request: ShellRequest, inside: Inside, config: &InitConfig) -> io::Result<Result<Job, Report>> {
    let own = config.environment.iter().find(|(name, value)| name == "SHELL" && Path::new(value).is_file());
    let shell = [own.map_or(OsString::from("/bin/sh"), |(_, shell)| shell.clone())];
    let words = if request.command.is_empty() { &shell } else { request.command.as_slice() };
    let terminal = inside.terminal.as_ref().map(OwnedFd::try_clone).transpose()?;
    Ok(Job::start(words, inside, config, |command| {
        command.envs(request.term.iter().map(|term| ("TERM", term)));
        sys::process::start_in_session(command, terminal);
    }))
}
