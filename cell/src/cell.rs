//! The supervisor's side of a cell: the steps that make one, and the handle to it.

use std::io;
use std::net::{IpAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cellgate_policy_lang::printable;
use parking_lot::Mutex;
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, WaitIdStatus};
use rustix::thread::UnshareFlags;

use crate::account::Account;
use crate::channel::{Channel, Descriptors, Errand};
use crate::error::During;
use crate::identity::{LocalDials, Oversight};
use crate::init::{self, InitConfig};
use crate::limits::Cgroup;
use crate::neighbours::View;
use crate::plan::Plan;
use crate::project::{Keeper, Project, Ties};
use crate::session::{self, Dialog, Streams};
use crate::trajectory::{Changes, Recorder, Sink};
use crate::view::IsPlanted;
use crate::{Activity, ActivityKind, CellError, Declaration, Exit, Identity, Network, Step, remedy, sys};

const NAMESPACES: UnshareFlags = UnshareFlags::NEWUSER
    .union(UnshareFlags::NEWNET)
    .union(UnshareFlags::NEWNS)
    .union(UnshareFlags::NEWPID)
    .union(UnshareFlags::NEWIPC)
    .union(UnshareFlags::NEWUTS)
    .union(UnshareFlags::NEWCGROUP);

const UNWATCHED: &str = "programs have no records, because the one seccomp listener is taken";

/// How a cell ended.
pub struct Ending {
    /// What became of its command.
    pub exit: Result<Exit, CellError>,
    /// What it left that was moved aside, a line each.
    pub notes: Vec<String>,
}

/// A confined sandbox. Dropping it kills everything inside.
pub struct Cell {
    init: Init,
    /// After `init`, so that it is empty when it is dropped.
    cgroup: Option<Cgroup>,
    /// After `init` too, since it sweeps when it is dropped.
    project: Mutex<Project>,
    sink: Sink,
    identity: Identity,
    /// Missing if the cell's programs cannot be watched.
    recorder: Option<Arc<Mutex<Recorder>>>,
    inbound: Inbound,
    local_dials: LocalDials,
    streams: Streams,
    lifetime: Option<Duration>,
    masked: Option<String>,
    view: View,
    warnings: Vec<String>,
    pub(crate) shares_root_id: bool,
}

impl Cell {
    /// Makes the cell, without starting its command.
    ///
    /// The cell dies with the calling thread, so call this from one that lasts.
    pub fn create(declaration: Declaration, is_planted: IsPlanted<'_>) -> Result<(Self, Network), CellError> {
        let forward = declaration.policy.cell().forward().to_vec();
        let mut limits = declaration.policy.cell().limits();
        let cgroup = Cgroup::for_limits(&mut limits).during(Step::Limits)?;
        // Pid 1 wires the network while the view is planned here.
        let init = Init::start()?;
        let Plan { config, account, programs, startable, project, masked, mut warnings } =
            Plan::draw(declaration, limits, is_planted)?;

        let sockets = init.expect_report()?;
        cgroup.iter().try_for_each(|cgroup| cgroup.admit(init.pid)).during(Step::Limits)?;
        account.map_into(init.pid).during(Step::MapIds)?;
        init.send(&config, &account).during(Step::StartInit)?;
        init.channel.send(&forward, &[]).during(Step::StartInit)?;
        let keeper = Keeper::start(&project).during(Step::Files)?;
        let forwarded = if forward.is_empty() { Vec::new() } else { init.expect_report()?.collect() };
        let mut handles = init.expect_report()?;

        let InitConfig { layout, guards, recording, streams, .. } = config;
        let local_dials = LocalDials::default();
        let view = View(Arc::new(layout.clone()));
        let proc = handles.required().during(Step::Identity)?;
        let inbound = Inbound(Arc::new(Mutex::new(handles.required().during(Step::Sockets)?.into())));
        let (sink, mounter) = (Sink::default(), handles.required().during(Step::Mounts)?.into());
        let changes = (recording.changes && !recording.writers).then(|| Changes::new(sink.clone()));
        let ties = Ties { layout: &layout, guards: &guards, mounter, init: init.handle.as_fd(), changes };
        let project = Project::start(project, keeper, ties).during(Step::Files)?;
        let (identity, recorder) = match handles.next() {
            Some(listener) => {
                let recorder = Recorder::new(recording, layout.clone(), sink.clone(), project.observer())
                    .during(Step::Identity)?;
                let recorder = Some(Arc::new(Mutex::new(recorder)));
                let oversight = Oversight {
                    recorder: recorder.clone(),
                    startable,
                    broker: handles.next(),
                    forward,
                    local_dials: Some(local_dials.clone()),
                };
                let identity = Identity::watch(listener, init.pid, proc, programs, layout, oversight);
                (identity.during(Step::Identity)?, recorder)
            }
            None if startable.is_some() => {
                let why = "the one seccomp listener is taken; see `cellgate doctor`";
                return Err(CellError::Unenforceable { key: "exec", why });
            }
            None => {
                warnings.push(remedy::LISTENER_TAKEN.to_owned());
                (Identity::unavailable(), None)
            }
        };
        let network = Network::adopt(sockets, forwarded, identity.clone()).during(Step::Sockets)?;
        let (lifetime, shares_root_id) = (limits.lifetime, account.shares_root_id());
        let cell = Self {
            init,
            cgroup,
            project: Mutex::new(project),
            sink,
            identity,
            recorder,
            inbound,
            local_dials,
            streams,
            lifetime,
            masked,
            view,
            warnings,
            shares_root_id,
        };
        Ok((cell, network))
    }

    /// What it sees of the host's files.
    pub fn view(&self) -> View {
        self.view.clone()
    }

    /// Hands `sink` the things that the cell does, in order, from now until [`Self::run`] returns.
    ///
    /// A program that starts or connects waits while `sink` runs.
    pub fn record(&self, sink: impl FnMut(Vec<Activity>) + Send + 'static) {
        self.sink.connect(Some(Box::new(sink)));
        if self.recorder.is_none() {
            self.sink.send(Activity::new(ActivityKind::MissedPrograms).noting(UNWATCHED));
        }
    }

    /// The files and variables in which the cell sees no credential, as a list in words.
    pub fn masked(&self) -> Option<&str> {
        self.masked.as_deref()
    }

    /// What the owner should know before the command starts.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Tells which program made a connection.
    pub fn identity(&self) -> Identity {
        self.identity.clone()
    }

    /// The way to the cell's own loopback.
    pub fn inbound(&self) -> Inbound {
        self.inbound.clone()
    }

    /// The ports of its own `localhost` that refused it, and on which the host listens now.
    pub fn ports_meant_for_host(&self) -> Vec<u16> {
        self.local_dials.meant_for_host()
    }

    /// Whether the command draws on the owner's terminal. If so, print nothing until [`Self::run`] returns.
    pub fn has_terminal(&self) -> bool {
        self.streams.has_terminal()
    }

    /// Starts the command, and blocks until it and all else in the cell are gone.
    ///
    /// Meanwhile this process's signals, standard streams and terminal belong to the command. On that terminal, one key
    /// opens `dialog`.
    pub fn run(&self, dialog: Option<Box<dyn Dialog>>) -> Ending {
        let started = Instant::now();
        let exit = session::run(&self.init.channel, self.streams, dialog, || self.init.end());
        self.recorder.iter().for_each(|recorder| recorder.lock().finish());
        let swept = self.project.lock().finish();
        self.sink.connect(None);

        let notes = swept.iter().map(|line| printable(line).into_owned()).collect();
        Ending { exit: exit.map(|exit| self.explained(exit, started)), notes }
    }

    fn explained(&self, mut exit: Exit, started: Instant) -> Exit {
        if let Some(lifetime) = self.lifetime.filter(|&it| exit.was_killed() && started.elapsed() >= it) {
            exit.remark(&format!("the cell was killed at the end of its `[cell] lifetime` of {lifetime:?}"));
        }
        if self.cgroup.as_ref().is_some_and(Cgroup::ran_out_of_memory) {
            exit.remark("a program was killed because the cell reached its `[cell] memory`");
        }
        exit
    }

    /// Kills everything in the cell.
    pub fn kill(&self) {
        self.init.kill();
    }
}

/// The owner's ways into a running cell: to a server in it, and for a shell.
#[derive(Clone)]
pub struct Inbound(Arc<Mutex<Channel>>);

impl Inbound {
    /// A non-blocking TCP socket of `address`'s family, not yet connected. Blocks until the command runs.
    pub fn socket_for(&self, address: IpAddr) -> io::Result<TcpStream> {
        let channel = self.0.lock();
        channel.send(&Errand::Socket { is_ipv6: address.is_ipv6() }, &[])?;
        Ok(channel.receive::<()>()?.1.required()?.into())
    }

    /// Has pid 1 start whatever [`run_shell`](crate::run_shell) asks for at the other end of this blocking connection.
    pub fn admit_shell(&self, connection: &UnixStream) -> io::Result<()> {
        self.0.lock().send(&Errand::Shell, &[connection.as_fd()])
    }
}

/// The cell's pid 1. When it dies, the kernel kills all else in the cell.
struct Init {
    pid: Pid,
    handle: OwnedFd,
    channel: Channel,
}

impl Init {
    fn start() -> Result<Self, CellError> {
        let (channel, theirs) = Channel::pair().during(Step::StartInit)?;
        let pid = sys::process::start_self_in(NAMESPACES, init::CAPABILITIES, init::NAME, theirs.as_fd())
            .during(Step::Namespaces)?;
        let handle = rustix::process::pidfd_open(pid, PidfdFlags::empty()).during(Step::StartInit)?;
        Ok(Self { pid, handle, channel })
    }

    fn expect_report(&self) -> Result<Descriptors, CellError> {
        match self.channel.report(Step::StartInit) {
            Ok((_, descriptors)) => Ok(descriptors),
            Err(CellError::Failed { step, cause }) if cause.kind() == io::ErrorKind::UnexpectedEof => {
                // Before it can report, pid 1 gives the error number as its exit status.
                let errno = self.wait().and_then(|status| status.exit_status());
                Err(CellError::Failed { step, cause: errno.map_or(cause, io::Error::from_raw_os_error) })
            }
            Err(error) => Err(error),
        }
    }

    fn send(&self, config: &InitConfig, account: &Account) -> io::Result<()> {
        self.channel.send(config, &[])?;
        account.prepared.iter().try_for_each(|(_, tree)| self.channel.send_frame(&[], &[tree.as_fd()]))?;
        config.files.iter().try_for_each(|file| self.channel.send_frame(&file.content, &[]))
    }

    fn kill(&self) {
        // This fails only if it is dead already.
        let _ = rustix::process::pidfd_send_signal(&self.handle, Signal::KILL);
    }

    /// Pid 1 can be reaped only once the cell is empty.
    fn wait(&self) -> Option<WaitIdStatus> {
        let wait = || rustix::process::waitid(WaitId::PidFd(self.handle.as_fd()), WaitIdOptions::EXITED);
        rustix::io::retry_on_intr(wait).ok().flatten()
    }

    fn end(&self) {
        self.kill();
        self.wait();
    }
}

impl Drop for Init {
    fn drop(&mut self) {
        self.end();
    }
}
