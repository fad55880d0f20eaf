//! The process that watches the programs of one container or pod, and the gateway's way of asking it.
//!
//! A seccomp listener cannot be had twice, and what is known of each program cannot be learnt again. So both are
//! kept out of the gateway, which can then crash or be replaced. This process holds no secret and opens no way out.

use std::fs;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use cellgate_policy_lang::{Policy, Program, Selector};
use parking_lot::Mutex;
use rustix::process::Pid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Identity;
use super::containers::Containers;
use super::images::Adopted;
use crate::channel::{Channel, Descriptors};
use crate::programs::{FileId, ToolPaths};
use crate::raw_path::RawPath;
use crate::{share_a_network, sys};

/// The name under which the binary becomes this helper.
pub(crate) const NAME: &str = "cellgate-identity";
/// For a mark, which is only looked up, and for what reads a container's files.
const QUICK: Duration = Duration::from_secs(5);
const SLOW: Duration = Duration::from_secs(30);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Later gateways send these to a helper that an earlier one started, so their form must not change.
#[derive(Deserialize, Serialize)]
enum Request {
    Adopt(Vec<Selector>),
    /// With the seccomp listener, as is the next.
    Admit {
        id: String,
        first: i32,
        paths: ToolPaths,
    },
    Join {
        id: String,
    },
    Redeem(u32, SocketAddr),
    Peek(u32),
    /// Something for the next gateway to recall.
    Remember(Value),
    Recall,
}

/// A [`Program`], whatever bytes its paths have.
#[derive(Deserialize, Serialize)]
struct SentProgram {
    path: RawPath,
    script: Option<RawPath>,
    launchers: Vec<RawPath>,
    matched: Vec<Selector>,
    descends: Vec<Selector>,
    tainted: Option<String>,
}

/// The gateway's end.
pub(crate) struct Remote {
    socket: PathBuf,
    /// Kept open for marks. One that has failed is dropped, or a late answer would pass for the next.
    quick: Mutex<Option<Channel>>,
}

impl Remote {
    /// Starts a helper at `socket`. It ends when that file has gone, and so have its containers.
    pub(crate) fn start(socket: &Path) -> io::Result<Arc<Self>> {
        // If it cannot be removed, binding says so.
        let _ = fs::remove_file(socket);
        let mut command = Command::new("/proc/self/exe");
        command.arg0(NAME).arg(socket).env_clear().current_dir("/");
        command.stdin(OwnedFd::from(UnixListener::bind(socket)?)).stdout(Stdio::null()).stderr(Stdio::null());
        // Out of reach of the Ctrl-C that stops a gateway.
        sys::process::start_in_session(&mut command, None);
        let mut helper = command.spawn()?;
        thread::Builder::new().name("reaper".into()).spawn(move || helper.wait())?;
        Ok(Self::at(socket))
    }

    /// For a helper that an earlier gateway started. If there is none, every call fails.
    pub(crate) fn at(socket: &Path) -> Arc<Self> {
        Arc::new(Self { socket: socket.to_owned(), quick: Mutex::default() })
    }

    pub(crate) fn identity(self: &Arc<Self>) -> Identity {
        Identity { containers: Some(Arc::clone(self)), ..Identity::unavailable() }
    }

    pub(crate) fn adopt(&self, policy: &Policy) -> io::Result<Vec<String>> {
        let each: Vec<Adopted> = self.call(&Request::Adopt(policy.selectors().to_vec()), &[])?;
        Ok(each.into_iter().flat_map(|adopted| adopted.warnings(policy)).collect())
    }

    pub(crate) fn admit(&self, id: &str, first: Pid, paths: ToolPaths, listener: &OwnedFd) -> io::Result<()> {
        self.call(
            &Request::Admit { id: id.to_owned(), first: first.as_raw_pid(), paths },
            &[listener.as_fd()],
        )
    }

    pub(crate) fn join(&self, id: &str, listener: &OwnedFd) -> io::Result<()> {
        self.call(&Request::Join { id: id.to_owned() }, &[listener.as_fd()])
    }

    pub(crate) fn remember(&self, note: &impl Serialize) -> io::Result<()> {
        self.call(&Request::Remember(serde_json::to_value(note)?), &[])
    }

    pub(crate) fn recall<T: DeserializeOwned>(&self) -> io::Result<Option<T>> {
        self.call(&Request::Recall, &[])
    }

    pub(super) fn redeem(&self, mark: u32, dialled: SocketAddr) -> Option<Arc<Program>> {
        self.program(&Request::Redeem(mark, dialled))
    }

    pub(super) fn peek(&self, mark: u32) -> Option<Arc<Program>> {
        self.program(&Request::Peek(mark))
    }

    fn program(&self, request: &Request) -> Option<Arc<Program>> {
        let mut kept = self.quick.lock();
        let answered = kept.take().map_or_else(|| self.connect(QUICK), Ok).and_then(|channel| {
            exchange::<Option<SentProgram>>(&channel, request, &[]).inspect(|_| *kept = Some(channel))
        });
        let program =
            answered.inspect_err(|error| tracing::warn!(%error, "cannot ask who made a connection"));
        Some(Arc::new(program.ok()??.into()))
    }

    fn call<T: DeserializeOwned>(&self, request: &Request, descriptors: &[BorrowedFd<'_>]) -> io::Result<T> {
        exchange(&self.connect(SLOW)?, request, descriptors)
    }

    fn connect(&self, patience: Duration) -> io::Result<Channel> {
        let channel = Channel::from(OwnedFd::from(UnixStream::connect(&self.socket)?));
        channel.set_patience(Some(patience)).map(|()| channel)
    }
}

fn exchange<T: DeserializeOwned>(
    channel: &Channel,
    request: &Request,
    with: &[BorrowedFd<'_>],
) -> io::Result<T> {
    channel.send(request, with)?;
    channel.receive::<Result<T, String>>()?.0.map_err(io::Error::other)
}

#[derive(Default)]
struct Helper {
    containers: Containers,
    note: Mutex<Value>,
}

pub(crate) fn main(socket: PathBuf) -> ! {
    // For `ps`, which would otherwise call it `exe`.
    let _ = rustix::thread::set_name(c"cellgate");
    let helper = Arc::new(Helper::default());
    let file = || socket.metadata().ok().map(|it| FileId::from(&it));
    let (own, serving) = (file(), Arc::clone(&helper));
    let accepting = thread::Builder::new().spawn(move || serving.accept());
    while accepting.is_ok() && (own.is_some() && file() == own || !helper.containers.is_empty()) {
        thread::sleep(CHECK_INTERVAL);
    }
    std::process::exit(0)
}

impl Helper {
    fn accept(self: Arc<Self>) -> io::Result<()> {
        let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
        for stream in listener.incoming() {
            // As on the control socket: any other network namespace may be a cell.
            let Some(stream) = stream.ok().filter(|it| share_a_network(it, &listener).unwrap_or(false))
            else {
                thread::sleep(Duration::from_millis(20));
                continue;
            };
            let helper = Arc::clone(&self);
            // If there is no thread, the gateway's call fails.
            let _ = thread::Builder::new().spawn(move || helper.serve(&OwnedFd::from(stream).into()));
        }
        Ok(())
    }

    fn serve(&self, channel: &Channel) -> io::Result<()> {
        loop {
            let (request, descriptors) = channel.receive()?;
            channel.send(&self.answer(request, descriptors).map_err(|error| error.to_string()), &[])?;
        }
    }

    fn answer(&self, request: Request, mut descriptors: Descriptors) -> io::Result<Value> {
        let Self { containers, note } = self;
        let sent =
            |program: Option<Arc<Program>>| serde_json::to_value(program.as_deref().map(SentProgram::from));
        match request {
            Request::Adopt(selectors) => return Ok(serde_json::to_value(containers.adopt(&selectors))?),
            Request::Redeem(mark, to) => return Ok(sent(containers.marks.lock().redeem(mark, to))?),
            Request::Peek(mark) => return Ok(sent(containers.marks.lock().peek(mark))?),
            Request::Recall => return Ok(note.lock().clone()),
            Request::Remember(value) => *note.lock() = value,
            Request::Join { id } => containers.join(&id, descriptors.required()?)?,
            Request::Admit { id, first, paths } => {
                let first = Pid::from_raw(first.max(0)).ok_or(io::ErrorKind::InvalidInput)?;
                containers.admit(&id, first, paths, descriptors.required()?)?;
            }
        }
        Ok(Value::Null)
    }
}

impl From<&Program> for SentProgram {
    fn from(program: &Program) -> Self {
        let Program { path, script, launchers, matched, descends, tainted } = program.clone();
        let (script, launchers) =
            (script.map(RawPath::from), launchers.into_iter().map(RawPath::from).collect());
        Self { path: path.into(), script, launchers, matched, descends, tainted }
    }
}

impl From<SentProgram> for Program {
    fn from(SentProgram { path, script, launchers, matched, descends, tainted }: SentProgram) -> Self {
        let plain = |path: RawPath| path.to_path_buf();
        let (script, launchers) = (script.map(plain), launchers.into_iter().map(plain).collect());
        Self { path: plain(path), script, launchers, matched, descends, tainted }
    }
}
