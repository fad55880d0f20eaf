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
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fs, thread};

use cellgate_policy_lang::Policy;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::process::Pid;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::error::{AttachError, Problem};
use super::{Namespace, NamespaceId, OtherLinks};
use crate::error::{At, During};
use crate::identity::Containers;
use crate::programs::FileId;
use crate::{Identity, Network, Step};

/// A report repeats the container's annotations.
const MAX_REPORT: u64 = 4 << 20;
const PATIENCE: Duration = Duration::from_secs(30);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(20);

/// A cell that awaits its containers. Its wiring is never undone: it ends with their namespace.
pub struct Container {
    listener: Arc<UnixListener>,
    socket: PathBuf,
    namespace: Arc<OnceLock<(NamespaceId, PathBuf)>>,
}

impl Container {
    /// Listens at `socket`, which an [`OciConfig`](super::OciConfig) names. `deliver` is given the
    /// network once it is wired: now if it is at `namespace`, else when the first container has one.
    pub fn expect(
        socket: &Path,
        policy: &Policy,
        namespace: Option<(&Path, &NamespaceId)>,
        deliver: impl FnOnce(Network) + Send + 'static,
    ) -> Result<(Self, Identity), AttachError> {
        let containers = Containers::new(policy);
        let identity = containers.identity();
        let mut reception = Reception {
            containers,
            deliver: Some(Box::new(deliver)),
            wired: None,
            namespace: Arc::default(),
        };
        namespace.map(|(path, id)| reception.wire(path, id)).transpose()?;
        let namespace = Arc::clone(&reception.namespace);

        // Left by a gateway that died. If it cannot be removed, binding says so.
        let _ = fs::remove_file(socket);
        let listener = Arc::new(UnixListener::bind(socket).at(socket).during(Step::Identity)?);
        let theirs = Arc::clone(&listener);
        let receive = move || reception.run(&theirs);
        thread::Builder::new().name("container".into()).spawn(receive).during(Step::Identity)?;
        Ok((Self { listener, socket: socket.to_owned(), namespace }, identity))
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
        // Wakes the thread in `accept`. Neither fails in a way that leaves anything open.
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
        let _ = fs::remove_file(&self.socket);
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
    containers: Arc<Containers>,
    deliver: Option<Box<dyn FnOnce(Network) + Send>>,
    wired: Option<FileId>,
    namespace: Arc<OnceLock<(NamespaceId, PathBuf)>>,
}

impl Reception {
    fn run(mut self, listener: &UnixListener) {
        for stream in listener.incoming() {
            match stream.and_then(|stream| self.receive(&stream)) {
                Err(_) if is_shut(listener) => return,
                Err(error) => {
                    tracing::warn!(%error, "cannot watch a container's programs, so it can start none");
                    thread::sleep(PAUSE_AFTER_ERROR);
                }
                Ok(()) => {}
            }
        }
    }

    fn receive(&mut self, stream: &UnixStream) -> io::Result<()> {
        match read_report(stream)? {
            (report, Some(listener)) => self.watch(&serde_json::from_value(report)?, listener),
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
        self.wire(path, &Namespace::at(path).identify()?)
    }

    fn wire(&mut self, path: &Path, id: &NamespaceId) -> Result<(), AttachError> {
        let file = path.metadata().map_err(|cause| Problem::NoNamespace { path: path.to_owned(), cause })?;
        let network = Namespace::at(path).wire_with(id, OtherLinks::Cut, self.containers.identity())?;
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

    fn watch(&self, process: &ProcessState, listener: OwnedFd) -> io::Result<()> {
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

fn is_shut(listener: &UnixListener) -> bool {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    let mut polled = [PollFd::new(listener, PollFlags::IN)];
    poll(&mut polled, Some(&Timespec::default())).is_ok()
        && polled.iter().any(|it| it.revents().contains(PollFlags::HUP))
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
