//! Starts the command, passes signals to it, and reaps the cell's orphans until it ends.

use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::event::{PollFd, PollFlags};
use rustix::net::SocketType;
use rustix::process::WaitOptions;

use super::job::Job;
use super::shells::Shells;
use super::{InitConfig, borrowed};
use crate::channel::{Channel, Errand, Report};
use crate::error::During;
use crate::{CellError, Step, limits, network, sys};

pub(super) fn run(config: &InitConfig, channel: &Channel, inbound: &Channel) -> Result<Report, CellError> {
    let (inside, outside) = config.streams.open_in_cell().during(Step::Streams)?;
    inside.terminal.iter().try_for_each(rustix::process::ioctl_tiocsctty).during(Step::Streams)?;
    channel.send(&Report::StreamsOpen, &borrowed(&outside)).during(Step::Streams)?;
    drop(outside);
    let ((), _) = channel.receive().during(Step::Supervise)?;

    let (child_changed, notifier) = UnixStream::pair().during(Step::Supervise)?;
    signal_hook::low_level::pipe::register(libc::SIGCHLD, notifier).during(Step::Supervise)?;

    config.limits.lifetime.map(limits::end_after).transpose().during(Step::Limits)?;

    let foreground = inside.terminal.as_ref().map(OwnedFd::try_clone).transpose().during(Step::Streams)?;
    let in_front = |command: &mut Command| {
        command.process_group(0);
        foreground.into_iter().for_each(|terminal| sys::process::start_in_foreground(command, terminal));
    };
    match Job::start(&config.command, inside, config, in_front) {
        Ok(job) => follow(&job, config, channel, inbound, &child_changed).during(Step::Supervise),
        Err(report) => Ok(report),
    }
}

fn follow(
    job: &Job,
    config: &InitConfig,
    channel: &Channel,
    inbound: &Channel,
    mut child_changed: &UnixStream,
) -> io::Result<Report> {
    let mut shells = Shells::default();
    loop {
        let sources =
            [child_changed.as_fd(), channel.as_fd(), inbound.as_fd()].into_iter().chain(shells.connections());
        let mut sources: Vec<_> =
            sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut sources, None))?;
        let ready: Vec<bool> = sources.iter().map(|source| !source.revents().is_empty()).collect();
        let Some((&[child, request, errand], of_shells)) = ready.split_first_chunk() else { continue };
        shells.serve(of_shells, config);
        if child {
            let _wakeups = child_changed.read(&mut [0; 64])?;
            while let Some((child, status)) =
                rustix::process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED)?
            {
                match job.report(child, status) {
                    Some(Report::Stopped) => channel.send(&Report::Stopped, &[])?,
                    Some(exited) => return Ok(exited),
                    None => shells.report(child, status),
                }
            }
        }
        if request {
            job.deliver(&channel.receive()?.0);
        }
        if errand {
            match inbound.receive()? {
                (Errand::Socket { is_ipv6 }, _) => {
                    let socket = network::new_socket(is_ipv6, SocketType::STREAM);
                    inbound.send(&(), &borrowed(socket.ok().as_slice()))?;
                }
                (Errand::Shell, connection) => connection.for_each(|connection| shells.admit(connection)),
            }
        }
    }
}
