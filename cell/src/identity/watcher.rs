//! The thread that answers a cell's held system calls.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use cellgate_policy_lang::Program;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{SocketType, sockopt};
use rustix::process::Signal;

use super::Shared;
use super::local_dials::LocalDials;
use super::unix::UnixGuard;
use crate::programs::Startable;
use crate::seccomp::{SocketCall, Watched};
use crate::sys::confine::Listener;
use crate::thread::{Held, Thread};
use crate::trajectory::{Activity, ActivityKind, ExecCall, Recorder};
use crate::{addresses, sys};

const NOT_DECLARED: &str = "`[cell] exec` does not list it";
const LOADER_ALONE: &str = "`[cell] exec` does not list it, and it would have started another program";

/// What is done with a cell's calls besides telling who connects.
#[derive(Default)]
pub(crate) struct Oversight {
    pub(crate) recorder: Option<Arc<Mutex<Recorder>>>,
    /// Landlock enforces it. Here refusals get their record, and the loader is kept from running alone.
    pub(crate) startable: Option<Startable>,
    /// The channel to pid 1's broker, where the host's Unix sockets have to be guarded here.
    pub(crate) broker: Option<OwnedFd>,
    /// Ports of the cell's `localhost` on which cellgate listens.
    pub(crate) forward: Vec<u16>,
    pub(crate) local_dials: Option<LocalDials>,
}

pub(super) struct Watcher {
    listener: Arc<Listener>,
    unix_guard: Option<UnixGuard>,
    shared: Arc<Shared>,
    oversight: Oversight,
    endings: Option<OwnedFd>,
}

enum Response {
    GoAhead,
    Refuse,
}

impl Watcher {
    pub(super) fn new(listener: OwnedFd, shared: Arc<Shared>, mut oversight: Oversight) -> io::Result<Self> {
        let endings = oversight.recorder.as_ref().map(|recorder| recorder.lock().endings()).transpose()?;
        let (listener, init) = (Arc::new(Listener::new(listener)), shared.images.lock().first_process);
        let unix_guard =
            oversight.broker.take().map(|broker| UnixGuard::new(Arc::clone(&listener), broker, init));
        Ok(Self { listener, unix_guard, shared, oversight, endings })
    }

    /// If this returns early the listener closes, and every watched call in the cell then fails.
    pub(super) fn run(self) {
        while let Some(has_call) = self.wait() {
            // The caller may have been interrupted or killed in the meantime.
            let call = has_call.then(|| self.listener.receive().ok()).flatten();
            self.record(Recorder::catch_up);
            self.unix_guard.iter().for_each(UnixGuard::catch_up);
            let Some(call) = call else { continue };
            if let Some((guard, kind)) = self.unix_guard.as_ref().zip(SocketCall::from_number(call.data.nr)) {
                if kind == SocketCall::Connect
                    && let Err(error) = self.inspect(&call)
                {
                    tracing::debug!(%error, thread = call.pid, "could not identify a program");
                }
                guard.answer(kind, &call);
                continue;
            }
            let _ = match self.inspect(&call) {
                Ok(Response::GoAhead) => self.listener.resume(&call),
                Ok(Response::Refuse) => self.listener.fail(&call, libc::EACCES),
                Err(error) => {
                    // The call goes ahead, and what it makes is unmarked or tainted.
                    tracing::debug!(%error, thread = call.pid, "could not identify a program");
                    self.listener.resume(&call)
                }
            };
        }
    }

    /// Whether a call waits. `None` once the cell is empty.
    fn wait(&self) -> Option<bool> {
        let sources = [self.listener.as_fd()].into_iter().chain(self.endings.as_ref().map(AsFd::as_fd));
        let mut sources: Vec<_> =
            sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)).collect();
        let patience = self.oversight.recorder.as_ref().and_then(|recorder| recorder.lock().patience());
        let patience =
            patience.into_iter().chain(self.unix_guard.as_ref().and_then(UnixGuard::patience)).min();
        let patience = patience.and_then(|patience| Timespec::try_from(patience).ok());
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut sources, patience.as_ref())).ok()?;
        let listener = sources.first()?.revents();
        (!listener.contains(PollFlags::HUP)).then_some(listener.contains(PollFlags::IN))
    }

    fn inspect(&self, call: &libc::seccomp_notif) -> io::Result<Response> {
        let thread = Thread::new(call.pid)?;
        match Watched::from_number(call.data.nr) {
            Some(Watched::Exec) => return Ok(self.before_exec(thread, call)),
            Some(Watched::Start) => self.at_start(thread, call)?,
            Some(Watched::Connect) => self.before_connect(thread, call)?,
            None => self.before_file_call(thread, call),
        }
        Ok(Response::GoAhead)
    }

    fn before_exec(&self, thread: Thread, call: &libc::seccomp_notif) -> Response {
        let held = Held::read(thread);
        let launcher = self.shared.images.lock().before_exec(&held, &|| self.listener.confirm(call));
        let launcher = launcher.as_deref().ok();
        let Some(recorder) = &self.oversight.recorder else { return Response::GoAhead };
        let (mut recorder, exec) = (recorder.lock(), ExecCall::read(thread, &call.data));
        if let Some(launcher) = launcher {
            recorder.saw(&held, launcher);
        }
        let is_refused =
            |startable: &Startable| thread.open(&exec.path).is_ok_and(|it| !startable.allows(&it));
        if self.oversight.startable.as_ref().is_some_and(is_refused) {
            recorder.refuse_exec(&exec, launcher, NOT_DECLARED);
            return Response::Refuse;
        }
        recorder.before_exec(&held, &exec, launcher);
        Response::GoAhead
    }

    fn at_start(&self, thread: Thread, call: &libc::seccomp_notif) -> io::Result<()> {
        let is_loader =
            |startable: &Startable| thread.executable_id().map_or(true, |it| startable.is_loader(it));
        if self.oversight.startable.as_ref().is_some_and(is_loader) {
            // It has mapped the other program, and run none of it.
            self.listener.confirm(call)?;
            let program =
                Program { path: thread.executable_path().unwrap_or_default(), ..Program::default() };
            self.record(|it| it.send(Activity::by(ActivityKind::Refused, &program).noting(LOADER_ALONE)));
            return Ok(rustix::process::kill_process(thread.0, Signal::KILL)?);
        }
        let held = Held::read(thread);
        let started = self.shared.images.lock().at_start(&held, &|| self.listener.confirm(call))?;
        if let Some((libraries, program)) = self.shared.libraries.as_ref().zip(started.as_ref()) {
            libraries.check_start(thread, program);
        }
        started.inspect(|program| self.record(|recorder| recorder.saw(&held, program)));
        Ok(())
    }

    fn before_connect(&self, thread: Thread, call: &libc::seccomp_notif) -> io::Result<()> {
        let [socket, address, length, ..] = call.data.args;
        let Some(mut destination) = thread.socket_address(address, length)? else { return Ok(()) };
        let (localhost, port) = (addresses::as_localhost(destination.ip()), destination.port());
        if let Some(localhost) = localhost.filter(|_| self.oversight.forward.contains(&port)) {
            destination.set_ip(localhost);
        } else if addresses::stays_in_cell(destination.ip()) {
            if let Some(dials) = localhost.and(self.oversight.local_dials.as_ref()) {
                let kind = || Ok::<_, io::Error>(sockopt::socket_type(thread.descriptor(socket)?)?);
                dials.note(thread.0.as_raw_pid(), port, || {
                    kind().is_ok_and(|kind| kind == SocketType::STREAM)
                });
            }
            // A server in the cell would inherit the mark, so none is made for one.
            return Ok(());
        }
        let held = Held::read(thread);
        let mut program = self.running_in(&held, call)?;
        if let Some(why) = self.shared.libraries.as_ref().and_then(|libraries| libraries.taint_of(&program)) {
            Arc::make_mut(&mut program).tainted = Some(why);
        }
        self.record(|recorder| recorder.saw(&held, &program));
        let socket = thread.descriptor(socket)?;
        self.listener.confirm(call)?;
        let mark = self.shared.marks.lock().issue(program, destination);
        sys::socket::set_option(socket, libc::SOL_SOCKET, libc::SO_MARK, mark)
    }

    fn before_file_call(&self, thread: Thread, call: &libc::seccomp_notif) {
        // The loader opens libraries before a program's start is seen, and judging it then would taint it.
        let program = || self.shared.images.lock().known_in(thread);
        self.record(|recorder| recorder.before_file_call(thread, &call.data, program));
    }

    fn running_in(&self, held: &Held, call: &libc::seccomp_notif) -> io::Result<Arc<Program>> {
        let identified = self.shared.images.lock().running_in(held, &|| self.listener.confirm(call))?;
        Ok(Arc::clone(&identified.program))
    }

    fn record(&self, action: impl FnOnce(&mut Recorder)) {
        if let Some(recorder) = &self.oversight.recorder {
            action(&mut recorder.lock());
        }
    }
}
