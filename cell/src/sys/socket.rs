//! Socket options, calls with addresses of any family, and datagrams answered from the address they were sent to.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::{io, mem, ptr};

use libc::{c_int, socklen_t};

use super::{checked, new_descriptor};

const OPTION_LENGTH: socklen_t = 4;

pub(crate) fn set_option(socket: impl AsFd, level: c_int, name: c_int, value: u32) -> io::Result<()> {
    let socket = socket.as_fd().as_raw_fd();
    // SAFETY: the kernel reads the four bytes of `value`.
    checked(unsafe { libc::setsockopt(socket, level, name, ptr::from_ref(&value).cast(), OPTION_LENGTH) })
        .map(drop)
}

pub(crate) fn mark(socket: impl AsFd) -> io::Result<u32> {
    let (socket, mut mark, mut length) = (socket.as_fd().as_raw_fd(), 0_u32, OPTION_LENGTH);
    let value = ptr::from_mut(&mut mark).cast();
    // SAFETY: the kernel writes at most `length` bytes, which is the size of `mark`.
    checked(unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_MARK, value, &mut length) })?;
    Ok(mark)
}

/// A number that only sockets of the same network namespace share.
pub(crate) fn network_cookie(socket: impl AsFd) -> io::Result<u64> {
    const SO_NETNS_COOKIE: c_int = 71;
    let (socket, mut cookie, mut length) = (socket.as_fd().as_raw_fd(), 0_u64, 2 * OPTION_LENGTH);
    let value = ptr::from_mut(&mut cookie).cast();
    // SAFETY: the kernel writes at most `length` bytes, which is the size of `cookie`.
    checked(unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, SO_NETNS_COOKIE, value, &mut length) })?;
    Ok(cookie)
}

/// An `O_PATH` handle on the file that a Unix socket is bound to. It takes `CAP_NET_ADMIN` over the socket's network.
pub(crate) fn bound_file(socket: impl AsFd) -> io::Result<OwnedFd> {
    const SIOCUNIXFILE: libc::Ioctl = 0x89e0;
    // SAFETY: the request takes no argument, and returns a new descriptor.
    unsafe { new_descriptor(libc::ioctl(socket.as_fd().as_raw_fd(), SIOCUNIXFILE).into()) }
}

/// `address` is a `sockaddr`, or any other bytes: the kernel judges it.
pub(crate) fn connect(socket: BorrowedFd<'_>, address: &[u8]) -> io::Result<()> {
    let length = address.len().try_into().map_err(io::Error::other)?;
    // SAFETY: the kernel copies `length` bytes, whatever their alignment.
    checked(unsafe { libc::connect(socket.as_raw_fd(), address.as_ptr().cast(), length) }).map(drop)
}

/// `sendmsg`, with the level, type and data of each control message. An empty `address` is none.
pub(crate) fn send(
    socket: BorrowedFd<'_>,
    address: &[u8],
    data: &[u8],
    control: &[(c_int, c_int, Vec<u8>)],
    flags: c_int,
) -> io::Result<usize> {
    let mut packed = Vec::new();
    for (level, kind, data) in control {
        let length = size_of::<libc::cmsghdr>() + data.len();
        packed.extend([&length.to_ne_bytes()[..], &level.to_ne_bytes(), &kind.to_ne_bytes(), data].concat());
        packed.resize(packed.len().next_multiple_of(size_of::<usize>()), 0);
    }
    let mut payload = libc::iovec { iov_base: data.as_ptr().cast_mut().cast(), iov_len: data.len() };
    // SAFETY: all zeroes is a valid `msghdr`: null pointers with no length.
    let mut header: libc::msghdr = unsafe { mem::zeroed() };
    if !address.is_empty() {
        header.msg_name = address.as_ptr().cast_mut().cast();
        header.msg_namelen = address.len().try_into().map_err(io::Error::other)?;
    }
    (header.msg_iov, header.msg_iovlen) = (&mut payload, 1);
    (header.msg_control, header.msg_controllen) = (packed.as_mut_ptr().cast(), packed.len() as _);
    // SAFETY: each pointer in `header` leads to a live buffer of the length beside it, which the kernel only copies.
    checked(unsafe { libc::syscall(libc::SYS_sendmsg, socket.as_raw_fd(), &header, flags) })?
        .try_into()
        .map_err(io::Error::other)
}

/// A datagram's sender, and the packet information that says where it was sent.
#[derive(Clone, Debug)]
pub(crate) struct Envelope {
    // Words rather than bytes, for the alignment of `sockaddr` and `cmsghdr`.
    sender: [u64; 4],
    sender_length: socklen_t,
    control: [u64; 8],
    control_length: usize,
}

impl Envelope {
    fn header(&mut self, payload: &mut libc::iovec) -> libc::msghdr {
        // SAFETY: all zeroes is a valid `msghdr`: null pointers with no length.
        let mut header: libc::msghdr = unsafe { mem::zeroed() };
        header.msg_name = self.sender.as_mut_ptr().cast();
        header.msg_namelen = self.sender_length;
        header.msg_control = self.control.as_mut_ptr().cast();
        header.msg_controllen = self.control_length as _;
        header.msg_iov = payload;
        header.msg_iovlen = 1;
        header
    }
}

pub(crate) fn receive_datagram(socket: impl AsFd, buffer: &mut [u8]) -> io::Result<(usize, Envelope)> {
    let mut envelope = Envelope { sender: [0; 4], sender_length: 32, control: [0; 8], control_length: 64 };
    let mut payload = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let mut header = envelope.header(&mut payload);
    // SAFETY: each pointer in `header` leads to a live buffer of the length beside it.
    let length = checked(unsafe { libc::recvmsg(socket.as_fd().as_raw_fd(), &mut header, 0) })?;
    envelope.sender_length = header.msg_namelen.min(envelope.sender_length);
    envelope.control_length = header.msg_controllen as _;
    Ok((length.unsigned_abs(), envelope))
}

pub(crate) fn answer_datagram(socket: impl AsFd, mut envelope: Envelope, answer: &[u8]) -> io::Result<()> {
    let mut payload = libc::iovec { iov_base: answer.as_ptr().cast_mut().cast(), iov_len: answer.len() };
    let header = envelope.header(&mut payload);
    // SAFETY: each pointer in `header` leads to a live buffer of the length beside it, and is only read.
    checked(unsafe { libc::sendmsg(socket.as_fd().as_raw_fd(), &header, 0) }).map(drop)
}
