//! A thread of pid 1 that makes socket calls on the cell's behalf, once the supervisor has checked them.
//!
//! The supervisor cannot make them itself. It has every capability over the cell's network, which netlink would
//! honour, and a server in the cell would see a stranger as its peer. This thread has the cell's user and rights.
//! It never waits: a call that would block fails, and the supervisor asks again.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use serde::{Deserialize, Serialize};

use crate::channel::{Channel, Descriptors};
use crate::sys;

/// It comes with the socket. A frame follows with the data, and the descriptors that are to be passed.
#[derive(Deserialize, Serialize)]
pub(crate) struct Request {
    pub(crate) address: Address,
    /// Absent for `connect`.
    pub(crate) send: Option<SendOptions>,
}

#[derive(Clone, Deserialize, Serialize)]
pub(crate) enum Address {
    /// As the caller gave it. It names no file.
    Given(Vec<u8>),
    /// The socket file whose handle follows the socket.
    File,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct SendOptions {
    pub(crate) flags: i32,
    /// The level, type and data of each control message but `SCM_RIGHTS`.
    pub(crate) control: Vec<(i32, i32, Vec<u8>)>,
    pub(crate) rights: usize,
}

/// What the call returned, or its error number.
pub(crate) type Reply = Result<usize, i32>;

/// Returns the supervisor's end. Call it before the filter is installed, which would hold this thread's calls too.
pub(super) fn start() -> io::Result<OwnedFd> {
    let (channel, supervisors) = Channel::pair()?;
    std::thread::Builder::new().spawn(move || while serve(&channel).is_ok() {})?;
    Ok(supervisors)
}

fn serve(channel: &Channel) -> io::Result<()> {
    let (request, handles) = channel.receive::<Request>()?;
    let (data, rights) = channel.receive_frame()?;
    let result = perform(request, handles, &data, rights.collect());
    let reply: Reply = result.map_err(|cause| cause.raw_os_error().unwrap_or(libc::EMFILE));
    channel.send(&reply, &[])
}

fn perform(
    request: Request,
    mut handles: Descriptors,
    data: &[u8],
    rights: Vec<OwnedFd>,
) -> io::Result<usize> {
    let socket = handles.required()?;
    let (address, _file) = match request.address {
        Address::Given(address) => (address, None),
        Address::File => {
            let file = handles.required()?;
            let family = libc::sa_family_t::try_from(libc::AF_UNIX).map_err(io::Error::other)?.to_ne_bytes();
            ([&family, format!("/proc/self/fd/{}", file.as_raw_fd()).as_bytes()].concat(), Some(file))
        }
    };
    let Some(SendOptions { flags, mut control, rights: expected }) = request.send else {
        let flags = fcntl_getfl(&socket)?;
        fcntl_setfl(&socket, flags | OFlags::NONBLOCK)?;
        let connected = sys::socket::connect(socket.as_fd(), &address);
        fcntl_setfl(&socket, flags)?;
        return connected.map(|()| 0);
    };
    if rights.len() != expected {
        return Err(io::Error::from_raw_os_error(libc::ETOOMANYREFS));
    }
    if expected > 0 {
        let numbers = rights.iter().flat_map(|right| right.as_raw_fd().to_ne_bytes());
        control.push((libc::SOL_SOCKET, libc::SCM_RIGHTS, numbers.collect()));
    }
    let flags = flags | libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
    sys::socket::send(socket.as_fd(), &address, data, &control, flags)
}
