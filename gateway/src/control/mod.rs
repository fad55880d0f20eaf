//! Carries calls of the service between processes. Each `run`, and `serve`, has a Unix socket in the state
//! directory that takes one command as a line of JSON, and answers with another.

mod client;
mod command;
mod server;

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

pub use self::client::Control;
pub(crate) use self::server::{ControlSocket, Serving};

/// The socket of `serve`. Those of `run` lie beside it.
pub(crate) const GATEWAY_SOCKET: &str = "serve.sock";

/// The folder of sockets, held open because a socket's path may be only 107 bytes long.
struct SocketDir(File);

impl SocketDir {
    fn path_in(state: &Path) -> PathBuf {
        state.join("control")
    }

    fn open(state: &Path) -> io::Result<Self> {
        File::open(Self::path_in(state)).map(Self)
    }

    fn socket(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.0.as_raw_fd()).into()
    }
}
