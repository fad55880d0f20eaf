//! The program in the cell. It does what the test asks over a Unix socket in the working directory.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{TcpStream, ToSocketAddrs, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::{Command, ExitCode, Stdio};
use std::{env, fs};

use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(crate) const SERVE: &str = "--agent";

#[derive(Debug, Deserialize, Serialize)]
pub(crate) enum Order {
    Connect(String),
    /// Gives a UDP socket, connected but unused.
    Datagram(String),
    Open(String),
    Resolve(String),
    Variable(String),
    Shell(String),
    /// Starts this program as the agent, until it is told to leave.
    Become(String),
    Leave,
}

/// Text, or an `errno` and its message.
pub(crate) type Reply = Result<String, (Option<i32>, String)>;

pub(crate) fn unix_socket() -> OwnedFd {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap()
}

/// Waits for the test to connect at `path`. The test cannot listen instead: a cell reaches no socket of the host.
pub(crate) fn serve_at(path: &str) -> ExitCode {
    let listener = unix_socket();
    net::bind(&listener, &SocketAddrUnix::new(path).unwrap()).unwrap();
    net::listen(&listener, 1).unwrap();
    let orders = net::accept_with(&listener, SocketFlags::CLOEXEC).unwrap();
    fs::remove_file(path).unwrap();
    serve(orders.as_fd())
}

pub(crate) fn serve(orders: BorrowedFd<'_>) -> ExitCode {
    while let Some((order, _)) = receive(orders) {
        if matches!(order, Order::Leave) {
            break;
        }
        let (reply, handle): (Reply, _) = match obey(order, orders) {
            Ok((text, handle)) => (Ok(text), handle),
            Err(error) => (Err((error.raw_os_error(), error.to_string())), None),
        };
        send(orders, &reply, handle);
    }
    ExitCode::SUCCESS
}

fn obey(order: Order, orders: BorrowedFd<'_>) -> io::Result<(String, Option<OwnedFd>)> {
    let handle = |handle: OwnedFd| Ok((String::new(), Some(handle)));
    let text = match order {
        Order::Connect(address) => return handle(TcpStream::connect(address)?.into()),
        Order::Datagram(address) => {
            let socket = UdpSocket::bind(if address.starts_with('[') { "[::]:0" } else { "0.0.0.0:0" })?;
            socket.connect(address)?;
            return handle(socket.into());
        }
        Order::Open(path) => return handle(fs::File::open(path)?.into()),
        Order::Resolve(name) => (name, 0).to_socket_addrs()?.next().unwrap().ip().to_string(),
        Order::Variable(name) => env::var(name).map_err(io::Error::other)?,
        Order::Shell(script) => {
            let output = Command::new("sh").args(["-c", &script]).stdin(Stdio::null()).output()?;
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()
        }
        Order::Become(program) => {
            Command::new(program).arg(SERVE).stdin(orders.try_clone_to_owned()?).status()?.to_string()
        }
        Order::Leave => String::new(),
    };
    Ok((text, None))
}

/// Closes this side's copy of `handle` before the message can be acted on.
pub(crate) fn send(socket: BorrowedFd<'_>, message: &impl Serialize, handle: Option<OwnedFd>) {
    let handles: Vec<BorrowedFd<'_>> = handle.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !handles.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(&handles));
    }
    sendmsg(socket, &[IoSlice::new(b".")], &mut control, SendFlags::NOSIGNAL).unwrap();
    drop(handle);
    net::send(socket, &serde_json::to_vec(message).unwrap(), SendFlags::NOSIGNAL).unwrap();
}

/// `None` once the other side has gone.
pub(crate) fn receive<T: DeserializeOwned>(socket: BorrowedFd<'_>) -> Option<(T, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut text = vec![0; 1 << 17];
    recvmsg(socket, &mut [IoSliceMut::new(&mut text)], &mut control, RecvFlags::CMSG_CLOEXEC).ok()?;
    let handle = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut handles) => handles.next(),
        _ => None,
    });
    let length = rustix::io::read(socket, &mut text).ok().filter(|&length| length > 0)?;
    Some((serde_json::from_slice(&text[..length]).unwrap(), handle))
}
