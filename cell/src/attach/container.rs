//! A container, or a pod of them, whose runtime reports to a socket of the cell's own.
//!
//! ```text
//! runc create ─▶ namespaces ─▶ hook ─────────▶ mounts, filter ─▶ listener ─────▶ runc start
//!                              wire the network                  resolve programs
//! ```
//!
//! The container runs nothing before both have happened: a hook that fails stops the runtime, and
//! `execve` fails if nobody holds the filter's listener.

use std::io::{self, BufReader, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;
use std::{fs, thread};

use cellgate_policy_lang::Policy;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::process::Pid;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::error::{AttachError, Problem};
use super::{Namespace, NamespaceId, OtherLinks};
use crate::channel::Descriptors;
use crate::error::{At, During};
use crate::identity::remote::Remote;
use crate::programs::FileId;
use crate::{Identity, Network, Step};

/// A report repeats the container's annotations.
const MAX_REPORT: u64 = 4 << 20;
const PATIENCE: Duration = Duration::from_secs(30);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(20);

/// The socket of the process that watches their programs, beside the runtime's. The number is its protocol's.
const IDENTITY_SOCKET: &str = "ids-1";

/// A cell that awaits its containers. Its wiring is never undone: it ends with their namespace.
pub struct Container {
    listener: Arc<UnixListener>,
    /// Missing once it is another process's.
    socket: Option<PathBuf>,
    namespace: Arc<OnceLock<(NamespaceId, PathBuf)>>,
    /// Ends the thread that takes the runtime's reports.
    stop: Arc<OwnedFd>,
    reception: Option<JoinHandle<()>>,
}

/// Whether a cell has had a gateway before.
pub enum Earlier {
    /// It is new.
    Never,
    /// That one has stopped.
    Stopped,
    /// That one has handed over its [`Container`]'s socket, and then those of any [`Network`].
    HandedOver(Descriptors),
}

impl Container {
    /// Listens at `socket`, which an [`OciConfig`](super::OciConfig) names. `deliver` is given the
    /// network once it is wired: now if it is at `namespace` or was wired before, else when the first container has one.
    pub fn expect(
        socket: &Path,
        policy: &Policy,
        namespace: Option<(&Path, &NamespaceId)>,
        earlier: Earlier,
        deliver: impl FnOnce(Network) + Send + 'static,
    ) -> Result<(Self, Identity), AttachError> {
        let helper = socket.with_file_name(IDENTITY_SOCKET);
        let survivor = Remote::at(&helper);
        let recalled =
            (!matches!(earlier, Earlier::Never)).then(|| survivor.recall::<(NamespaceId, PathBuf)>());
        let (containers, recalled) = match recalled {
            Some(Ok(recalled)) => (survivor, recalled),
            // A pod comes back even so, for the containers that will be started in it.
            Some(Err(cause)) if namespace.is_none() => return Err(Problem::Orphaned(cause).into()),
            _ => (Remote::start(&helper).at(&helper).during(Step::Identity)?, None),
        };
        containers.adopt(policy).during(Step::Identity)?;
        let identity = containers.identity();
        let (listener, inherited) = match earlier {
            Earlier::HandedOver(mut sockets) => {
                let listener = UnixListener::from(sockets.required().during(Step::Sockets)?);
                (listener, Some(sockets.collect::<Vec<_>>()).filter(|rest| !rest.is_empty()))
            }
            Earlier::Never | Earlier::Stopped => {
                // Left by a gateway that died. If it cannot be removed, binding says so.
                let _ = fs::remove_file(socket);
                (UnixListener::bind(socket).at(socket).during(Step::Identity)?, None)
            }
        };
        let mut reception = Reception {
            containers,
            deliver: Some(Box::new(deliver)),
            wired: None,
            namespace: Arc::default(),
        };
        if let Some((path, id)) = namespace.or(recalled.as_ref().map(|(id, path)| (&**path, id))) {
            reception.wire(path, id, inherited)?;
        }

        let stop = Arc::new(eventfd(0, EventfdFlags::CLOEXEC).during(Step::Identity)?);
        let (listener, namespace) = (Arc::new(listener), Arc::clone(&reception.namespace));
        let theirs = (Arc::clone(&listener), Arc::clone(&stop));
        let receive = move || reception.run(&theirs.0, &theirs.1);
        let reception =
            thread::Builder::new().name("container".into()).spawn(receive).during(Step::Identity)?;
        let (socket, reception) = (Some(socket.to_owned()), Some(reception));
        Ok((Self { listener, socket, namespace, stop, reception }, identity))
    }

    /// Finishes the report in hand, and gives the socket, in which later ones wait for the next gateway.
    pub fn hand_over(mut self) -> io::Result<OwnedFd> {
        self.socket = None;
        rustix::io::write(&self.stop, &1_u64.to_ne_bytes())?;
        // If it has panicked, it has stopped too.
        let _ = self.reception.take().map(JoinHandle::join);
        self.listener.as_fd().try_clone_to_owned()
    }

    /// For a cell that has ended. The process that watches its programs then ends with the last of them.
    pub fn dismiss(socket: &Path) {
        // Otherwise it goes with the runtime's folder.
        let _ = fs::remove_file(socket.with_file_name(IDENTITY_SOCKET));
    }

    /// Is filled in with the containers' network namespace and a path to it, once that has been wired.
    pub fn namespace(&self) -> Arc<OnceLock<(NamespaceId, PathBuf)>> {
        Arc::clone(&self.namespace)
    }

    /// For the runtime's `createRuntime` hook: passes on the container's `state`, and waits until it is wired.
    pub fn announce(socket: &Path, state: &[u8]) -> Result<(), AttachError> {
        let exchange = || {
            let State { pid, .. } = serde_json::from_slice(state)?;
            let namespace = FileId::from(&namespace_of(pid).metadata()?);
            let mut stream = UnixStream::connect(socket)?;
            stream.set_read_timeout(Some(PATIENCE))?;
            stream.write_all(&serde_json::to_vec(&Announcement { pid, namespace })?)?;
            io::Result::Ok(serde_json::from_reader::<_, Result<(), String>>(stream)?)
        };
        Ok(exchange().map_err(Problem::NoGateway)?.map_err(Problem::Reported)?)
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        // Neither fails in a way that leaves anything open.
        let _ = rustix::io::write(&self.stop, &1_u64.to_ne_bytes());
        let _ = self.socket.as_ref().map(fs::remove_file);
    }
}

/// What a hook is told about its container, as the OCI runtime specification has it.
#[derive(Deserialize)]
struct State {
    id: String,
    status: String,
    #[serde(default)]
    pid: i32,
}

#[derive(Deserialize, Serialize)]
struct Announcement {
    pid: i32,
    /// In another pid namespace, `pid` would be a stranger's.
    namespace: FileId,
}

/// What comes with a seccomp listener.
#[derive(Deserialize)]
struct ProcessState {
    pid: i32,
    metadata: String,
    state: State,
}

struct Reception {
    containers: Arc<Remote>,
    deliver: Option<Box<dyn FnOnce(Network) + Send>>,
    wired: Option<FileId>,
    namespace: Arc<OnceLock<(NamespaceId, PathBuf)>>,
}

impl Reception {
    fn run(mut self, listener: &UnixListener, stop: &OwnedFd) {
        loop {
            let mut polled = [PollFd::new(stop, PollFlags::IN), PollFd::new(listener, PollFlags::IN)];
            let waited = rustix::io::retry_on_intr(|| poll(&mut polled, None)).map_err(io::Error::from);
            let [stop, _] = polled;
            if !stop.revents().is_empty() {
                return;
            }
            if let Err(error) = waited.and_then(|_| listener.accept()).and_then(|(it, _)| self.receive(&it)) {
                tracing::warn!(%error, "cannot watch a container's programs, so it can start none");
                thread::sleep(PAUSE_AFTER_ERROR);
            }
        }
    }

    fn receive(&mut self, stream: &UnixStream) -> io::Result<()> {
        match read_report(stream)? {
            (report, Some(listener)) => self.watch(&serde_json::from_value(report)?, &listener),
            (report, None) => {
                let Announcement { pid, namespace } = serde_json::from_value(report)?;
                let path = namespace_of(pid);
                let is_same = path.metadata().is_ok_and(|it| FileId::from(&it) == namespace);
                let outcome = if is_same { self.admit(&path) } else { Err(Problem::OutsideItsCell.into()) };
                Ok(serde_json::to_writer(stream, &outcome.map_err(|error| error.to_string()))?)
            }
        }
    }

    /// The later containers of a pod must be in the namespace that its first was.
    fn admit(&mut self, path: &Path) -> Result<(), AttachError> {
        if self.wired.is_some() {
            return if self.is_wired(path) { Ok(()) } else { Err(Problem::OutsideItsCell.into()) };
        }
        self.wire(path, &Namespace::at(path).identify()?, None)
    }

    fn wire(
        &mut self,
        path: &Path,
        id: &NamespaceId,
        inherited: Option<Vec<OwnedFd>>,
    ) -> Result<(), AttachError> {
        let file = path.metadata().map_err(|cause| Problem::NoNamespace { path: path.to_owned(), cause })?;
        let identity = self.containers.identity();
        let network = match inherited {
            Some(sockets) => Network::adopt(sockets.into(), Vec::new(), identity).during(Step::Sockets)?,
            None => Namespace::at(path).wire_with(id, OtherLinks::Cut, identity)?,
        };
        self.containers.remember(&(id, path)).during(Step::Identity)?;
        self.wired = Some(FileId::from(&file));
        self.namespace.get_or_init(|| (id.clone(), path.to_owned()));
        if let Some(deliver) = self.deliver.take() {
            deliver(network);
        }
        Ok(())
    }

    fn is_wired(&self, path: &Path) -> bool {
        let id = path.metadata().ok().map(|it| FileId::from(&it));
        id.is_some() && id == self.wired
    }

    fn watch(&self, process: &ProcessState, listener: &OwnedFd) -> io::Result<()> {
        let ProcessState { pid, metadata, state } = process;
        if state.status != "creating" {
            return self.containers.join(&state.id, listener);
        }
        let first = Pid::from_raw((*pid).max(0)).filter(|_| self.is_wired(&namespace_of(*pid)));
        let first = first.ok_or_else(|| io::Error::other(Problem::OutsideItsCell))?;
        self.containers.admit(&state.id, first, serde_json::from_str(metadata)?, listener)
    }
}

fn namespace_of(process: i32) -> PathBuf {
    format!("/proc/{process}/ns/net").into()
}

/// One JSON value, and the descriptor that came with its first byte. `runc run` never closes its end.
fn read_report(stream: &UnixStream) -> io::Result<(Value, Option<OwnedFd>)> {
    stream.set_read_timeout(Some(PATIENCE))?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut first = [0];
    rustix::io::retry_on_intr(|| {
        rustix::net::recvmsg(
            stream,
            &mut [IoSliceMut::new(&mut first)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
    })?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    let text = BufReader::new(first.chain(stream.take(MAX_REPORT)));
    Ok((Value::deserialize(&mut serde_json::Deserializer::from_reader(text))?, descriptor))
}
