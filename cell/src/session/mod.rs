//! Follows the running command from outside: its streams, its terminal and the owner's signals.

mod clipboard;
mod display;
mod input;
mod prompt;
mod relay;
mod streams;
mod terminal;

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use cellgate_policy_lang::printable;
use libc::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, SIGWINCH};
use rustix::event::{PollFd, PollFlags, Timespec};
use serde::{Deserialize, Serialize};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;

pub use self::prompt::{Dialog, Notice};
use self::relay::Relays;
pub(crate) use self::streams::{Inside, Streams};
use self::terminal::Terminal;
use crate::channel::{Channel, Report, SignalRequest};
use crate::error::During;
use crate::{CellError, Step, sys};

const HANDLED: [i32; 9] = [SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, SIGWINCH];

const ENDING: [i32; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];
const PATIENCE: Timespec = Timespec { tv_sec: 2, tv_nsec: 0 };

/// As for cellgate's other failures.
const LOST_STREAM: u8 = 125;

/// How a cell's command ended.
#[derive(Clone, Debug)]
pub struct Exit {
    code: u8,
    failure: Option<String>,
}

impl Exit {
    /// As a shell gives it: 128 plus the signal that killed it; 126 or 127 if it could not start.
    pub fn code(&self) -> u8 {
        self.code
    }

    /// Why the command could not start or was killed, or what the owner must know of what it left.
    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    pub(crate) fn was_killed(&self) -> bool {
        self.code == Self::killed().code
    }

    pub(crate) fn remark(&mut self, remark: &str) {
        let remark = printable(remark);
        self.failure =
            Some(self.failure.take().map_or(remark.to_string(), |first| format!("{first}; {remark}")));
    }

    /// The command's own failure stands, unless it is only the broken pipe by which it learnt of the loss.
    fn with_loss(mut self, loss: &str) -> Self {
        if self.code == 0 || i32::from(self.code) == 128 + libc::SIGPIPE {
            self.code = LOST_STREAM;
        }
        self.remark(loss);
        self
    }

    fn killed() -> Self {
        Self { code: 128 + 9, failure: None }
    }
}

/// What `cellgate shell` asks of a cell's pid 1.
#[derive(Deserialize, Serialize)]
pub(crate) struct ShellRequest {
    /// Empty for the cell's own `SHELL`.
    pub(crate) command: Vec<OsString>,
    pub(crate) streams: Streams,
    /// This terminal's `TERM`, which need not be that of the cell's first.
    pub(crate) term: Option<OsString>,
}

/// Runs a further command in the cell that has admitted `connection`, with this process's streams and signals.
pub fn run_shell(connection: UnixStream, command: Vec<OsString>) -> Result<Exit, CellError> {
    let (channel, streams) = (Channel::from(OwnedFd::from(connection)), Streams::of_this_process());
    channel
        .send(&ShellRequest { command, streams, term: std::env::var_os("TERM") }, &[])
        .during(Step::Supervise)?;
    run(&channel, streams, None, || {})
}

/// Starts the command and follows it. `end_cell` returns once the cell is empty.
pub(crate) fn run(
    channel: &Channel,
    streams: Streams,
    dialog: Option<Box<dyn Dialog>>,
    end_cell: impl FnOnce(),
) -> Result<Exit, CellError> {
    let mut session = match Session::start(channel, streams, dialog) {
        Ok(session) => session,
        Err(error) => {
            end_cell();
            return killed_or(error);
        }
    };
    let exit = session.follow().or_else(killed_or);
    end_cell();
    let loss = session.finish();
    exit.map(|exit| loss.iter().fold(exit, |exit, loss| exit.with_loss(loss)))
}

/// The channel closes without a report only if pid 1 was killed.
fn killed_or(error: CellError) -> Result<Exit, CellError> {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    match error {
        CellError::Failed { step: Step::Supervise, cause }
            if matches!(cause.kind(), BrokenPipe | ConnectionReset | UnexpectedEof) =>
        {
            Ok(Exit::killed())
        }
        error => Err(error),
    }
}

struct Session<'a> {
    channel: &'a Channel,
    signals: SignalDelivery<UnixStream, SignalOnly>,
    terminal: Option<Terminal>,
    relays: Relays,
    /// The owner asked for the stop that the command is about to report.
    stop_requested: bool,
    end_requested: bool,
}

impl<'a> Session<'a> {
    fn start(
        channel: &'a Channel,
        streams: Streams,
        dialog: Option<Box<dyn Dialog>>,
    ) -> Result<Self, CellError> {
        let (receiver, sender) = UnixStream::pair().during(Step::Streams)?;
        let signals =
            SignalDelivery::with_pipe(receiver, sender, SignalOnly, HANDLED).during(Step::Streams)?;
        channel.send(&(), &[]).during(Step::Supervise)?;
        let (_, mut ends) = channel.report(Step::Supervise)?;
        let terminal = streams.has_terminal().then(|| Terminal::attach(ends.required()?, streams, dialog));
        let terminal = terminal.transpose().during(Step::Streams)?;
        let relays = Relays::start(streams, ends).during(Step::Streams)?;
        // The command starts only now, so that it finds its terminal's size and modes in place.
        channel.send(&(), &[]).during(Step::Supervise)?;
        Ok(Self { channel, signals, terminal, relays, stop_requested: false, end_requested: false })
    }

    fn follow(&mut self) -> Result<Exit, CellError> {
        loop {
            let ready = self.wait().during(Step::Streams)?;
            for signal in self.signals.pending() {
                self.on_signal(signal);
            }
            if let Some(terminal) = &mut self.terminal {
                terminal.exchange(ready.keys, ready.bell);
            }
            if !ready.report {
                continue;
            }
            match self.channel.report(Step::Supervise)?.0 {
                Report::Exited { code, failure } => return Ok(Exit { code, failure }),
                _stopped => self.on_stop().during(Step::Streams)?,
            }
        }
    }

    fn wait(&self) -> io::Result<Ready> {
        let own = [self.channel.as_fd(), self.signals.get_read().as_fd()];
        let mut sources: Vec<_> = own.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)).into();
        sources.extend(self.terminal.as_ref().map(Terminal::screen));
        let [keys, bell] = [Terminal::keys, Terminal::bell].map(|source| {
            sources.push(source(self.terminal.as_ref()?)?);
            Some(sources.len() - 1)
        });
        let timeout = self.terminal.as_ref().and_then(Terminal::next_look);
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut sources, timeout.as_ref()))?;
        let is_ready =
            |index| sources.get(index).is_some_and(|source: &PollFd<'_>| !source.revents().is_empty());
        Ok(Ready { report: is_ready(0), keys: keys.is_some_and(is_ready), bell: bell.is_some_and(is_ready) })
    }

    fn on_signal(&mut self, signal: i32) {
        self.stop_requested |= signal == SIGTSTP;
        self.end_requested |= ENDING.contains(&signal);
        match signal {
            SIGWINCH | SIGCONT => self.terminal.iter().for_each(Terminal::resize),
            SIGINT | SIGQUIT | SIGTSTP => self.request(&SignalRequest::Job(signal)),
            _ => self.request(&SignalRequest::Command(signal)),
        }
    }

    /// The owner's shell must see its job stop when the command does.
    fn on_stop(&mut self) -> io::Result<()> {
        if !std::mem::take(&mut self.stop_requested) && self.terminal.is_none() {
            return Ok(());
        }
        if let Some(terminal) = &mut self.terminal {
            terminal.release();
        }
        sys::process::suspend_job()?;
        if let Some(terminal) = &mut self.terminal {
            terminal.exchange(false, false);
        }
        self.request(&SignalRequest::Job(SIGCONT));
        Ok(())
    }

    /// If pid 1 has just ended, its last report is read next.
    fn request(&self, request: &SignalRequest) {
        let _ = self.channel.send(request, &[]);
    }

    /// Waits for the last output to be read, but not for long once the owner has asked for an end.
    /// Says what was lost, if anything was.
    fn finish(mut self) -> Option<String> {
        drop(self.terminal);
        let (done, loss) = self.relays.finish();
        loop {
            self.end_requested |= self.signals.pending().any(|signal| ENDING.contains(&signal));
            let mut sources =
                [PollFd::new(&done, PollFlags::IN), PollFd::new(self.signals.get_read(), PollFlags::IN)];
            let patience = self.end_requested.then_some(&PATIENCE);
            let ready = rustix::io::retry_on_intr(|| rustix::event::poll(&mut sources, patience));
            let [done, _] = sources;
            if ready.unwrap_or(0) == 0 || !done.revents().is_empty() {
                return loss.get().cloned();
            }
        }
    }
}

struct Ready {
    report: bool,
    keys: bool,
    bell: bool,
}
