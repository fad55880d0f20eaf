//! Takes orders on a socket that only the owner can use.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::{Folder, Order, Reply};
use crate::error::{GatewayError, Relayed, failed_to};
use crate::state::create_private;

/// An order can carry a whole policy.
const LONGEST_ORDER: u64 = 64 << 20;
const LAST_ORDERS_TIME: Duration = Duration::from_secs(2);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(50);

/// Whatever holds the cells that orders are about.
pub(crate) trait Desk: Send + Sync + 'static {
    fn obey(self: Arc<Self>, order: Order) -> impl Future<Output = Reply> + Send;
}

/// Its file is removed when it is dropped.
pub(crate) struct ControlSocket {
    folder: Folder,
    name: String,
    listener: UnixListener,
}

/// A socket that is taking orders.
pub(crate) struct Serving {
    accepting: AbortOnDropHandle<()>,
    orders: TaskTracker,
}

impl Serving {
    /// Lets the orders under way be answered. One of them may be the `revoke` that let this process end.
    pub(crate) async fn stop(self) {
        self.accepting.abort();
        self.accepting.await.unwrap_or_default();
        self.orders.close();
        tokio::time::timeout(LAST_ORDERS_TIME, self.orders.wait()).await.unwrap_or_default();
    }
}

impl ControlSocket {
    /// Call inside the runtime. It replaces any socket of that name.
    pub(crate) fn bind(state: &Path, name: String) -> Result<Self, GatewayError> {
        create_private(&Folder::path_in(state))?;
        let bind = || {
            let folder = Folder::open(state)?;
            let path = folder.socket(&name);
            fs::remove_file(&path).unwrap_or_default();
            let listener = UnixListener::bind(&path)?;
            fs::set_permissions(&path, Permissions::from_mode(0o600))?;
            io::Result::Ok((folder, listener))
        };
        let (folder, listener) = bind().map_err(failed_to("make the control socket"))?;
        Ok(Self { folder, name, listener })
    }

    /// Call inside the runtime. An order is carried out in full even if the client leaves.
    pub(crate) fn serve(self, desk: Arc<impl Desk>) -> Serving {
        let orders = TaskTracker::new();
        Serving { accepting: AbortOnDropHandle::new(tokio::spawn(self.accept(desk, orders.clone()))), orders }
    }

    async fn accept(self, desk: Arc<impl Desk>, orders: TaskTracker) {
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => {
                    let admitted = self.admit(&stream);
                    orders.spawn(answer(stream, admitted, Arc::clone(&desk)));
                }
                Err(_) => tokio::time::sleep(PAUSE_AFTER_ERROR).await,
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
        fs::remove_file(self.folder.socket(&self.name)).unwrap_or_default();
    }
}

async fn answer(mut stream: UnixStream, admitted: Result<(), &str>, desk: Arc<impl Desk>) -> io::Result<()> {
    let reply = match admitted {
        Err(why) => Err(Relayed::Text(why.to_owned())),
        Ok(()) => {
            let mut line = String::new();
            BufReader::new((&mut stream).take(LONGEST_ORDER)).read_line(&mut line).await?;
            match serde_json::from_str(&line) {
                Ok(order) => desk.obey(order).await.map_err(GatewayError::into_relayed),
                Err(_) => Err(Relayed::Text(
                    "the running cellgate does not know this order. Restart it with this version".to_owned(),
                )),
            }
        }
    };
    stream.write_all(format!("{}\n", serde_json::to_string(&reply)?).as_bytes()).await
}
