//! One call on one control socket. The commands have no runtime, and each connection has one answer.

use std::io::{self, ErrorKind as Cause, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use cellgate_gateway::{ErrorKind, GATEWAY_SOCKET, GatewayError, SocketDir};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Result;
use crate::access::PRINCIPAL;
use crate::error::ErrorBody;
use crate::routes::owner::SHELL_PROTOCOL;

/// For calls that need no file or secret read. A `run` that was stopped by Ctrl-Z does not answer at all.
const QUICK: Duration = Duration::from_secs(5);
const SLOW: Duration = Duration::from_mins(5);
/// Younger sockets may belong to a process that is about to listen.
const STALE_AFTER: Duration = Duration::from_mins(1);

pub(super) struct Call {
    method: &'static str,
    path: String,
    body: Vec<u8>,
    is_quick: bool,
    /// Further lines of its head.
    headers: String,
}

/// A call whose answer has not been read.
pub(super) struct Sent {
    stream: UnixStream,
    socket: String,
}

impl Call {
    /// `segments` follow `/v1`.
    pub(super) fn new(method: &'static str, segments: &[&str]) -> Self {
        let path =
            segments.iter().map(|it| format!("/{}", utf8_percent_encode(it, NON_ALPHANUMERIC))).collect();
        Self { method, path, body: Vec::new(), is_quick: false, headers: String::new() }
    }

    pub(super) fn with(self, body: &impl Serialize) -> Result<Self> {
        let unsent = |cause| failure(ErrorKind::InvalidRequest, format!("cannot send this: {cause}"));
        Ok(Self { body: serde_json::to_vec(body).map_err(unsent)?, ..self })
    }

    pub(super) fn on_behalf_of(self, name: &str) -> Self {
        Self { headers: format!("{PRINCIPAL}: {}\r\n", name.escape_default()), ..self }
    }

    pub(super) fn quick(self) -> Self {
        Self { is_quick: true, ..self }
    }

    /// `None` if nothing listens there.
    pub(super) fn send(&self, state: &Path, socket: &str) -> Result<Option<Sent>> {
        let Self { method, path, body, is_quick, headers } = self;
        let send = || {
            let folder = SocketDir::open(state)?;
            let mut stream = UnixStream::connect(folder.socket(socket)).inspect_err(|error| {
                if error.kind() == Cause::ConnectionRefused && socket != GATEWAY_SOCKET {
                    remove_if_stale(&folder.socket(socket));
                }
            })?;
            stream.set_read_timeout(Some(if *is_quick && socket != GATEWAY_SOCKET {
                QUICK
            } else {
                SLOW
            }))?;
            // Only the shell's route takes the offer up.
            let head = format!(
                "{method} /v1{path} HTTP/1.1\r\nHost: cellgate\r\n{headers}Upgrade: {SHELL_PROTOCOL}\r\nContent-Length: {}\r\n\r\n",
                body.len()
            );
            // A process that refuses this client may have answered already, and closed.
            stream.write_all(&[head.as_bytes(), body].concat()).ok();
            io::Result::Ok(Sent { stream, socket: socket.to_owned() })
        };
        match send() {
            Err(error) if matches!(error.kind(), Cause::NotFound | Cause::ConnectionRefused) => Ok(None),
            Err(cause) if matches!(cause.kind(), Cause::PermissionDenied | Cause::NotADirectory) => {
                let (folder, advice) =
                    (SocketDir::path_in(state), "Run this as the user who owns it, or set CELLGATE_HOME");
                Err(failure(
                    ErrorKind::Forbidden,
                    format!("cannot read {}: {cause}. {advice}", folder.display()),
                ))
            }
            sent => sent.map(Some).map_err(|cause| silent(socket, &cause)),
        }
    }
}

impl Sent {
    /// `None` from a `run` that has just ended, and so holds no cell.
    pub(super) fn receive<T: DeserializeOwned>(mut self) -> Result<Option<T>> {
        let body = self.read()?;
        body.map(|body| serde_json::from_slice(&body).map_err(|cause| silent(&self.socket, &cause.into())))
            .transpose()
    }

    pub(super) fn switch_protocols(mut self) -> Result<UnixStream> {
        self.read()?;
        let ready = self.stream.read_exact(&mut [0]).and_then(|()| self.stream.set_read_timeout(None));
        ready.map_err(|cause| silent(&self.socket, &cause)).map(|()| self.stream)
    }

    fn read(&mut self) -> Result<Option<Vec<u8>>> {
        match read_answer(&mut self.stream) {
            Ok((..400, body)) => Ok(Some(body)),
            Ok((_, body)) => Err(relayed(&body).unwrap_or_else(|cause| silent(&self.socket, &cause.into()))),
            Err(cause) if matches!(cause.kind(), Cause::UnexpectedEof | Cause::ConnectionReset) => {
                let is_run = self.socket != GATEWAY_SOCKET;
                if is_run { Ok(None) } else { Err(silent(&self.socket, &io::Error::other("it ended first"))) }
            }
            Err(cause) => Err(silent(&self.socket, &cause)),
        }
    }
}

/// The status and the body. It reads no further, since what follows may be a shell's.
fn read_answer(stream: &mut UnixStream) -> io::Result<(u16, Vec<u8>)> {
    let unknown = || io::Error::other("it is an older cellgate, which must be restarted with this version");
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        let mut byte = [0];
        stream.read_exact(&mut byte)?;
        head.extend(byte);
        head.starts_with(b"H").then_some(()).ok_or_else(unknown)?;
    }
    let mut headers = [httparse::EMPTY_HEADER; 16];
    let mut answer = httparse::Response::new(&mut headers);
    answer.parse(&head).map_err(io::Error::other)?;
    let length = answer.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
    let mut body = vec![0; length.and_then(|it| str::from_utf8(it.value).ok()?.parse().ok()).unwrap_or(0)];
    stream.read_exact(&mut body)?;
    Ok((answer.code.ok_or_else(unknown)?, body))
}

fn relayed(body: &[u8]) -> serde_json::Result<GatewayError> {
    let ErrorBody { code, message, unaccepted } = serde_json::from_slice(body)?;
    Ok(GatewayError::relayed(serde_json::from_value(code.into())?, message, unaccepted))
}

pub(super) fn failure(kind: ErrorKind, message: String) -> GatewayError {
    GatewayError::relayed(kind, message, None)
}

fn silent(socket: &str, cause: &io::Error) -> GatewayError {
    let message =
        format!("the process behind {socket} did not answer: {cause}. If it was suspended, resume it");
    failure(ErrorKind::NoAnswer, message)
}

fn remove_if_stale(socket: &Path) {
    let age = socket.metadata().and_then(|file| file.modified()).ok().and_then(|made| made.elapsed().ok());
    if age.is_some_and(|age| age > STALE_AFTER) {
        // The next client tries again.
        std::fs::remove_file(socket).ok();
    }
}
