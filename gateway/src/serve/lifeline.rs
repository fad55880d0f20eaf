//! Keeps the process that was started as the gateway, so that a service manager, a container or a shell sees no
//! upgrade. A socket ties it to whichever process serves: a signal to stop goes one way, the exit status comes back,
//! and if either is killed the other ends.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, io};

use nix::sys::signal::{SigSet, Signal as Number};
use rustix::process::{WaitOptions, wait};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::runtime::Builder;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// The flag with which the first process becomes [`stand_by`].
pub const STAND_BY: &str = "--stand-by";
const FAILURE: u8 = 1;
const STOP_SIGNALS: [Number; 2] = [Number::SIGTERM, Number::SIGINT];

pub(super) struct StopSignals([Signal; 2]);

/// Either end.
pub(super) struct Lifeline(UnixStream);

impl StopSignals {
    /// Call inside the runtime.
    pub(super) fn watch() -> io::Result<Self> {
        let [terminate, interrupt] = STOP_SIGNALS.map(|number| signal(SignalKind::from_raw(number as i32)));
        Ok(Self([terminate?, interrupt?]))
    }

    pub(super) async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

impl Lifeline {
    /// The gateway's end, and the first process's. Call this and [`Self::adopt`] inside the runtime.
    pub(super) fn pair() -> io::Result<(Self, Self)> {
        let (own, first) = UnixStream::pair().map(|(own, first)| (Self(own), Self(first)))?;
        first.pass_on_stop_signals().map(|()| (own, first))
    }

    pub(super) fn adopt(socket: OwnedFd) -> io::Result<Self> {
        UnixStream::from_std(socket.into()).map(Self)
    }

    pub(super) fn copy(&self) -> io::Result<OwnedFd> {
        self.0.as_fd().try_clone_to_owned()
    }

    /// The handler itself sends the byte, so that no signal is lost while this process has no runtime.
    fn pass_on_stop_signals(&self) -> io::Result<()> {
        for signal in STOP_SIGNALS {
            signal_hook::low_level::pipe::register(signal as i32, self.copy()?)?;
        }
        Ok(SigSet::from_iter(STOP_SIGNALS).thread_unblock()?)
    }

    /// To the gateway, any byte means stop. To the first process, it is the exit status.
    pub(super) fn send(&self, byte: u8) {
        // It fails only if the other end has gone.
        rustix::net::send(&self.0, &[byte], rustix::net::SendFlags::NOSIGNAL).ok();
    }

    /// `None` if the other end was killed.
    pub(super) async fn receive(&mut self) -> Option<u8> {
        self.0.read_u8().await.ok()
    }
}

/// For each thread that lasts until [`become_stand_by`]. One that `exec` ended in a handler would lose the signal.
pub(super) fn block_stop_signals() -> io::Result<()> {
    Ok(SigSet::from_iter(STOP_SIGNALS).thread_block()?)
}

/// Runs the binary afresh, so that no secret or socket of the old gateway stays. It returns only if that fails.
pub(super) fn become_stand_by(lifeline: OwnedFd) -> u8 {
    let mut words = env::args_os();
    let mut command = Command::new("/proc/self/exe");
    command.arg0(words.next().unwrap_or_default()).args(words).arg(STAND_BY).env_clear();
    // `exec` removes the handlers. A blocked signal waits for the new ones, where it would have killed the process.
    if block_stop_signals().is_ok() {
        let _failure = lifeline.try_clone().map(|lifeline| command.stdin(lifeline).exec());
    }
    wait_for_gateway(lifeline).unwrap_or(FAILURE)
}

/// Waits for the gateway that is at the other end of standard input, and gives its exit status.
pub fn stand_by() -> u8 {
    // For `ps`, which would otherwise call it `exe`.
    rustix::thread::set_name(c"cellgate").ok();
    io::stdin().as_fd().try_clone_to_owned().and_then(wait_for_gateway).unwrap_or(FAILURE)
}

fn wait_for_gateway(lifeline: OwnedFd) -> io::Result<u8> {
    Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut lifeline = Lifeline::adopt(lifeline)?;
        lifeline.pass_on_stop_signals()?;
        let mut children = signal(SignalKind::child())?;
        loop {
            // As a container's pid 1, it inherits every later gateway.
            while wait(WaitOptions::NOHANG).is_ok_and(|child| child.is_some()) {}
            tokio::select! {
                status = lifeline.receive() => return Ok(status.unwrap_or(FAILURE)),
                _ = children.recv() => {}
            }
        }
    })
}
