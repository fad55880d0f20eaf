//! The owner's way in. Each `run`, and `serve`, has a Unix socket in the state directory that only they can use.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{UnixListener, UnixStream};
use tokio_util::task::AbortOnDropHandle;

use crate::error::{GatewayError, failed_to};
use crate::files::create_private;
use crate::gate::Pass;
use crate::heritage::inherit_or;
use crate::service::Service;

/// The socket of `serve`. Those of `run` lie beside it.
pub const GATEWAY_SOCKET: &str = "serve.sock";
const LAST_CALLS_TIME: Duration = Duration::from_secs(2);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(50);

/// Speaks the API on one connection to a control socket.
pub type Carrier = fn(Call) -> Pin<Box<dyn Future<Output = ()> + Send>>;

/// A connection to a control socket.
pub struct Call {
    /// What it can act on.
    pub service: Arc<Service>,
    /// Nothing has been read from it.
    pub stream: UnixStream,
    /// Or what to tell a client that is not the owner.
    pub admitted: Result<(), &'static str>,
    /// To be held until the call has been carried out.
    pub pass: Pass,
}

/// The folder of sockets, held open because a socket's path may be only 107 bytes long.
pub struct SocketDir(File);

/// That of a `run` is removed when it is dropped. The gateway's may have become the next one's.
pub(crate) struct ControlSocket {
    folder: SocketDir,
    name: String,
    listener: UnixListener,
}

/// A socket that is taking calls.
pub(crate) struct Serving {
    accepting: AbortOnDropHandle<()>,
    service: Arc<Service>,
}

impl SocketDir {
    /// Where it is.
    pub fn path_in(state: &Path) -> PathBuf {
        state.join("control")
    }

    /// It fails if no cellgate has run yet.
    pub fn open(state: &Path) -> io::Result<Self> {
        File::open(Self::path_in(state)).map(Self)
    }

    /// A short path to the socket of this name.
    pub fn socket(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.0.as_raw_fd()).into()
    }
}

impl Serving {
    /// Lets the calls under way be answered. One of them may be the `revoke` that let this process end.
    pub(crate) async fn stop(self) {
        self.accepting.abort();
        // The error says that it was aborted.
        self.accepting.await.ok();
        let _cut_short = tokio::time::timeout(LAST_CALLS_TIME, self.service.gate().close()).await;
    }
}

impl ControlSocket {
    /// Call inside the runtime. It replaces any socket of that name.
    pub(crate) fn bind(state: &Path, name: String) -> Result<Self, GatewayError> {
        create_private(&SocketDir::path_in(state))?;
        let bind = || {
            let folder = SocketDir::open(state)?;
            let path = folder.socket(&name);
            let open = || {
                // If anything is left there, binding fails.
                fs::remove_file(&path).ok();
                let listener = UnixListener::bind(&path)?.into_std()?;
                fs::set_permissions(&path, Permissions::from_mode(0o600)).map(|()| listener.into())
            };
            let socket = if name == GATEWAY_SOCKET { inherit_or(&name, open) } else { open() };
            let listener = UnixListener::from_std(socket?.into())?;
            io::Result::Ok((folder, listener))
        };
        let (folder, listener) = bind().map_err(failed_to("make the control socket"))?;
        Ok(Self { folder, name, listener })
    }

    /// Call inside the runtime.
    pub(crate) fn serve(self, service: Arc<Service>, carrier: Carrier) -> Serving {
        let accepting = AbortOnDropHandle::new(tokio::spawn(self.accept(Arc::clone(&service), carrier)));
        Serving { accepting, service }
    }

    async fn accept(self, service: Arc<Service>, carrier: Carrier) {
        loop {
            match service.gate().admit(|cx| self.listener.poll_accept(cx)).await {
                (Ok((stream, _)), pass) => {
                    let (admitted, service) = (self.admit(&stream), Arc::clone(&service));
                    Arc::clone(&service).gate().spawn(carrier(Call { service, stream, admitted, pass }));
                }
                (Err(_), _) => tokio::time::sleep(PAUSE_AFTER_ERROR).await,
            }
        }
    }

    /// An attached namespace may share the owner's files and user id. It never shares their network.
    fn admit(&self, stream: &UnixStream) -> Result<(), &'static str> {
        let is_owner = |uid: u32| uid == 0 || uid == rustix::process::geteuid().as_raw();
        if !stream.peer_cred().is_ok_and(|peer| is_owner(peer.uid())) {
            return Err("only the user who started cellgate, or root, can give it orders");
        }
        match cellgate_cell::share_a_network(stream, &self.listener) {
            Ok(true) => Ok(()),
            _ => Err(
                "cellgate takes orders only from its own network namespace, since any other may be a cell",
            ),
        }
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        if self.name != GATEWAY_SOCKET {
            // Clients remove a socket that is left behind.
            fs::remove_file(self.folder.socket(&self.name)).ok();
        }
    }
}
