//! Sends a command to whichever process holds the cell that it is about.

use std::fs;
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cellgate_policy_lang::Publication;
use serde::de::DeserializeOwned;

use super::command::Command;
use super::{GATEWAY_SOCKET, SocketDir};
use crate::allow::{Allow, Allowed};
use crate::attachment::{Attached, Attachment};
use crate::error::{self, GatewayError, Problem, Relayed, failed_to};
use crate::files::{self, state_dir};
use crate::policy_source::PolicySource;
use crate::status::{GuestConfig, Question, Reloaded, Status};
use crate::store::Store;

/// For commands that need no file or secret read. A `run` that was stopped by Ctrl-Z does not answer at all.
const QUICK: Duration = Duration::from_secs(5);
const SLOW: Duration = Duration::from_mins(5);
/// Younger sockets may belong to a process that is about to listen.
const STALE_AFTER: Duration = Duration::from_mins(1);

/// By the name of each process's socket.
type Replies<T> = Vec<(String, Result<T, GatewayError>)>;

/// The owner's way to the cells under one state directory.
pub struct Control {
    state: PathBuf,
}

impl Control {
    /// For the usual state directory.
    pub fn new() -> Result<Self, GatewayError> {
        Ok(Self::at(&state_dir()?))
    }

    /// For another.
    pub fn at(state: &Path) -> Self {
        Self { state: state.to_owned() }
    }

    /// Every cell, whether of `run` or of `serve`.
    pub fn status(&self) -> Result<Status, GatewayError> {
        let (mut all, mut others) = (Status::default(), Status::default());
        for (socket, answer) in self.ask_each::<Status>(&Command::Status)? {
            match answer {
                Ok(status) if socket == GATEWAY_SOCKET => all = status,
                Ok(status) => others.cells.extend(status.cells),
                Err(error) if is_silence(&error) => others.warnings.push(error.to_string()),
                Err(error) => return Err(error),
            }
        }
        all.cells.extend(others.cells);
        all.cells.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Status { warnings: others.warnings, ..all })
    }

    /// Every question that awaits the owner, and a warning for each process that did not answer.
    pub fn pending(&self) -> Result<(Vec<Question>, Vec<String>), GatewayError> {
        let (mut questions, mut warnings) = (Vec::new(), Vec::new());
        for (_, answer) in self.ask_each::<Vec<Question>>(&Command::Pending)? {
            match answer {
                Err(error) if is_silence(&error) => warnings.push(error.to_string()),
                answer => questions.extend(answer?),
            }
        }
        Ok((questions, warnings))
    }

    /// Settles a question, once or for its cell's life, and gives it back.
    pub fn answer(&self, id: &str, approves: bool, always: bool) -> Result<Question, GatewayError> {
        self.ask_holder(
            &Command::Answer { id: id.into(), approves, always },
            Problem::NoSuchQuestion(id.into()),
        )
    }

    /// Approves a machine's request to join, and gives it its policy and log.
    pub fn approve_machine(
        &self,
        id: &str,
        policy: &PolicySource,
        log: Option<&Path>,
        accepted: Option<String>,
    ) -> Result<Attached, GatewayError> {
        let log =
            log.map(std::path::absolute).transpose().map_err(failed_to("find the working directory"))?;
        let command = Command::ApproveMachine { id: id.into(), policy: policy.for_gateway()?, log, accepted };
        self.ask_holder(&command, Problem::NoSuchMachineRequest(id.into()))
    }

    /// Has a cell's policy read again. `accepted` is the fingerprint that an earlier refusal gave.
    pub fn reload(&self, cell: &str, accepted: Option<String>) -> Result<Reloaded, GatewayError> {
        self.ask_holder(&Command::Reload { cell: cell.into(), accepted }, Problem::NoSuchCell(cell.into()))
    }

    /// Adds a rule to a cell's policy.
    pub fn allow(&self, cell: &str, allow: &Allow) -> Result<Allowed, GatewayError> {
        self.ask_holder(
            &Command::Allow { cell: cell.into(), allow: allow.clone() },
            Problem::NoSuchCell(cell.into()),
        )
    }

    /// Offers a port of a cell on this machine's loopback, and gives the port that it got there.
    pub fn publish(&self, cell: &str, port: Publication) -> Result<Publication, GatewayError> {
        self.ask_holder(&Command::Publish { cell: cell.into(), port }, Problem::NoSuchCell(cell.into()))
    }

    /// A connection for [`cellgate_cell::run_shell`].
    pub fn shell(&self, cell: &str) -> Result<UnixStream, GatewayError> {
        // Asked first, and quickly, so that a `run` which is suspended does not hold the rest up.
        let is_holder = |status: &Status| status.cells.iter().any(|it| it.name == cell);
        let holder = self
            .ask_each(&Command::Status)?
            .into_iter()
            .find(|(_, status)| status.as_ref().is_ok_and(is_holder));
        let connect = |(socket, _): (String, _)| {
            let Some(stream) = self.send(&socket, &Command::Shell { cell: cell.into() })? else {
                return Ok(None);
            };
            let answer =
                receive::<bool>(stream.try_clone().map_err(failed_to("keep the connection"))?, &socket)?;
            stream.set_read_timeout(None).map_err(failed_to("keep the connection"))?;
            Ok::<_, GatewayError>(answer.map(|_| stream))
        };
        holder.map(connect).transpose()?.flatten().ok_or_else(|| Problem::NoSuchCell(cell.into()).into())
    }

    /// Cuts a cell off, and says how many connections were open.
    pub fn revoke(&self, cell: &str) -> Result<usize, GatewayError> {
        self.ask_holder(&Command::Revoke { cell: cell.into() }, Problem::NoSuchCell(cell.into()))
    }

    /// A cell's certificates and placeholders.
    pub fn guest_config(&self, cell: &str) -> Result<GuestConfig, GatewayError> {
        self.ask_holder(&Command::GuestConfig { cell: cell.into() }, Problem::NoSuchCell(cell.into()))
    }

    /// Has `serve` become a sandbox's way out.
    pub fn attach(&self, attachment: Attachment) -> Result<Attached, GatewayError> {
        self.ask_gateway(&Command::Attach(Box::new(attachment.for_gateway()?)))
    }

    /// Undoes [`Self::attach`]. The cell's log stays.
    pub fn detach(&self, cell: &str) -> Result<(), GatewayError> {
        self.ask_holder::<bool>(&Command::Detach { cell: cell.into() }, Problem::NoSuchCell(cell.into()))
            .map(drop)
    }

    /// The same for a sandbox that is gone. It works while no gateway runs, so that the cell does not come back.
    pub fn detach_or_forget(&self, cell: &str) -> Result<(), GatewayError> {
        match self.detach(cell) {
            Err(error) if error.kind() == error::ErrorKind::NotFound => match cell.parse() {
                Ok(name) => Store::directory(&self.state).with(|store| store.remove_cell(&name)),
                Err(_) => Ok(()),
            },
            detached => detached,
        }
    }

    fn ask_gateway<T: DeserializeOwned>(&self, command: &Command) -> Result<T, GatewayError> {
        self.ask(GATEWAY_SOCKET, command)?.ok_or_else(|| Problem::NotServing(self.state.clone()).into())
    }

    /// Every process gets the command, so a revocation reaches namesakes too.
    fn ask_holder<T: DeserializeOwned>(
        &self,
        command: &Command,
        otherwise: Problem,
    ) -> Result<T, GatewayError> {
        let answers = self.ask_each(command)?.into_iter().map(|(_, answer)| answer);
        let best = answers.min_by_key(|answer| answer.as_ref().err().map(is_silence));
        best.unwrap_or_else(|| Err(otherwise.into()))
    }

    /// All at once, so that one process that hangs delays no command to another.
    fn ask_each<T: DeserializeOwned>(&self, command: &Command) -> Result<Replies<T>, GatewayError> {
        let sockets = files::entries(&SocketDir::path_in(&self.state))?;
        let names = sockets.iter().filter_map(|path| Some(path.file_name()?.to_str()?.to_owned()));
        let names = names.filter(|name| name.ends_with(".sock"));
        let sent: Vec<_> = names.map(|name| (self.send(&name, command), name)).collect();
        let answer = |(stream, name): (Result<Option<UnixStream>, GatewayError>, String)| {
            let answer = stream.and_then(|stream| stream.map_or(Ok(None), |stream| receive(stream, &name)));
            Some((name, answer.transpose()?))
        };
        Ok(sent.into_iter().filter_map(answer).collect())
    }

    fn ask<T: DeserializeOwned>(&self, socket: &str, command: &Command) -> Result<Option<T>, GatewayError> {
        self.send(socket, command)?.map_or(Ok(None), |stream| receive(stream, socket))
    }

    /// `None` if nothing listens there.
    fn send(&self, socket: &str, command: &Command) -> Result<Option<UnixStream>, GatewayError> {
        let send = || {
            let folder = SocketDir::open(&self.state)?;
            let mut stream = UnixStream::connect(folder.socket(socket)).inspect_err(|error| {
                if error.kind() == ErrorKind::ConnectionRefused && socket != GATEWAY_SOCKET {
                    remove_if_stale(&folder.socket(socket));
                }
            })?;
            let is_quick = matches!(
                command,
                Command::Status
                    | Command::Pending
                    | Command::Answer { .. }
                    | Command::Publish { .. }
                    | Command::Revoke { .. }
            );
            stream.set_read_timeout(Some(if is_quick && socket != GATEWAY_SOCKET { QUICK } else { SLOW }))?;
            // A process that refuses this client has already answered, and closed.
            writeln!(stream, "{}", serde_json::to_string(command)?).ok();
            io::Result::Ok(stream)
        };
        match send() {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                Ok(None)
            }
            Err(cause) if matches!(cause.kind(), ErrorKind::PermissionDenied | ErrorKind::NotADirectory) => {
                Err(Problem::StateUnreadable { path: SocketDir::path_in(&self.state), cause }.into())
            }
            sent => Ok(Some(sent.map_err(|cause| Problem::Silent { socket: socket.into(), cause })?)),
        }
    }
}

fn receive<T: DeserializeOwned>(stream: UnixStream, socket: &str) -> Result<Option<T>, GatewayError> {
    let receive = || {
        let mut line = String::new();
        // A `run` that has just ended holds no cell.
        match BufReader::new(stream).read_line(&mut line) {
            Err(error) if error.kind() != ErrorKind::ConnectionReset => Err(error),
            _ if line.is_empty() && socket != GATEWAY_SOCKET => Ok(Ok(None)),
            _ if line.is_empty() => Err(io::Error::other("it ended first")),
            _ => Ok(serde_json::from_str::<Result<Option<T>, Relayed>>(&line)?),
        }
    };
    Ok(receive().map_err(|cause| Problem::Silent { socket: socket.into(), cause })??)
}

fn is_silence(error: &GatewayError) -> bool {
    error.kind() == error::ErrorKind::NoAnswer
}

fn remove_if_stale(socket: &Path) {
    let age = socket.metadata().and_then(|file| file.modified()).ok().and_then(|made| made.elapsed().ok());
    if age.is_some_and(|age| age > STALE_AFTER) {
        // The next client tries again.
        fs::remove_file(socket).ok();
    }
}
