//! Takes commands on a socket that only the owner can use.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::SocketDir;
use super::command::Command;
use crate::error::{ErrorKind, GatewayError, Relayed, failed_to};
use crate::files::create_private;
use crate::service::Service;

/// A command can carry a whole policy.
const MAX_COMMAND: u64 = 64 << 20;
const LAST_COMMANDS_TIME: Duration = Duration::from_secs(2);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(50);

/// Its file is removed when it is dropped.
pub(crate) struct ControlSocket {
    folder: SocketDir,
    name: String,
    listener: UnixListener,
}

/// A socket that is taking commands.
pub(crate) struct Serving {
    accepting: AbortOnDropHandle<()>,
    commands: TaskTracker,
}

impl Serving {
    /// Lets the commands under way be answered. One of them may be the `revoke` that let this process end.
    pub(crate) async fn stop(self) {
        self.accepting.abort();
        // The error says that it was aborted.
        self.accepting.await.ok();
        self.commands.close();
        let _cut_short = tokio::time::timeout(LAST_COMMANDS_TIME, self.commands.wait()).await;
    }
}

impl ControlSocket {
    /// Call inside the runtime. It replaces any socket of that name.
    pub(crate) fn bind(state: &Path, name: String) -> Result<Self, GatewayError> {
        create_private(&SocketDir::path_in(state))?;
        let bind = || {
            let folder = SocketDir::open(state)?;
            let path = folder.socket(&name);
            // If anything is left there, binding fails.
            fs::remove_file(&path).ok();
            let listener = UnixListener::bind(&path)?;
            fs::set_permissions(&path, Permissions::from_mode(0o600))?;
            io::Result::Ok((folder, listener))
        };
        let (folder, listener) = bind().map_err(failed_to("make the control socket"))?;
        Ok(Self { folder, name, listener })
    }

    /// Call inside the runtime. A command is carried out in full even if the client leaves.
    pub(crate) fn serve(self, service: Arc<Service>) -> Serving {
        let commands = TaskTracker::new();
        Serving {
            accepting: AbortOnDropHandle::new(tokio::spawn(self.accept(service, commands.clone()))),
            commands,
        }
    }

    async fn accept(self, service: Arc<Service>, commands: TaskTracker) {
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => {
                    let admitted = self.admit(&stream);
                    commands.spawn(answer(stream, admitted, Arc::clone(&service)));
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
        // Clients remove a socket that is left behind.
        fs::remove_file(self.folder.socket(&self.name)).ok();
    }
}

async fn answer(mut stream: UnixStream, admitted: Result<(), &str>, service: Arc<Service>) -> io::Result<()> {
    let mut way_in = None;
    let reply = match admitted {
        Err(why) => Err(Relayed::Text(why.to_owned())),
        Ok(()) => {
            let mut line = String::new();
            BufReader::new((&mut stream).take(MAX_COMMAND)).read_line(&mut line).await?;
            let command = serde_json::from_str(&line);
            if let Ok(Command::Shell { cell }) = &command {
                way_in = service.way_in(cell).ok();
            }
            match command {
                Ok(command) => match Command::call(command, &service).await {
                    // The client asks every process, and another may have it.
                    Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
                    result => result.map(Some).map_err(GatewayError::into_relayed),
                },
                Err(_) => Err(Relayed::Text(
                    "the running cellgate does not know this command. Restart it with this version"
                        .to_owned(),
                )),
            }
        }
    };
    stream.write_all(format!("{}\n", serde_json::to_string(&reply)?).as_bytes()).await?;
    let Some(way_in) = way_in else { return Ok(()) };
    let stream = stream.into_std()?;
    stream.set_nonblocking(false)?;
    tokio::task::spawn_blocking(move || way_in.admit_shell(&stream)).await?
}
