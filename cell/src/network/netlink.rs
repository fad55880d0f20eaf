//! Just enough netlink to configure a namespace and read its packet log.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER: usize = 16;
const REQUEST: u16 = 0x1;
pub(super) const REPLACE: u16 = 0x100;
pub(super) const EXCLUSIVE: u16 = 0x200;
pub(super) const DUMP: u16 = 0x300;
pub(super) const CREATE: u16 = 0x400;
pub(super) const APPEND: u16 = 0x800;
const ERROR: u16 = 2;
const DONE: u16 = 3;
const MAX_DATAGRAM: usize = 32 << 10;
const NESTED: u16 = 0x8000;

pub(super) const IPV4: u8 = 2;
pub(super) const IPV6: u8 = 10;

/// A list of type-length-value attributes.
#[derive(Clone, Default)]
pub(super) struct Attributes(Vec<u8>);

impl Attributes {
    pub(super) fn new() -> Self {
        Self::default()
    }

    pub(super) fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        let length = u16::try_from(value.len() + 4).unwrap_or(u16::MAX);
        self.0.extend([&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat());
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub(super) fn text(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, &[value.as_bytes(), &[0]].concat())
    }

    /// Netfilter's numbers are big-endian.
    pub(super) fn number(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub(super) fn nested(self, kind: u16, inner: &Self) -> Self {
        self.bytes(kind | NESTED, &inner.0)
    }
}

pub(super) fn message(kind: u16, flags: u16, header: &[u8], attributes: &Attributes) -> Vec<u8> {
    let length = u32::try_from(HEADER + header.len() + attributes.0.len()).unwrap_or(u32::MAX);
    let (flags, sequence_and_port) = (flags | REQUEST, [0; 8]);
    [
        &length.to_ne_bytes()[..],
        &kind.to_ne_bytes(),
        &flags.to_ne_bytes(),
        &sequence_and_port,
        header,
        &attributes.0,
    ]
    .concat()
}

/// `None` is the routing protocol.
pub(super) fn open(protocol: Option<Protocol>) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol)?)
}

/// The kernel handles requests within the send, and answers only those that failed.
pub(super) fn request(socket: &OwnedFd, requests: &[Vec<u8>]) -> io::Result<()> {
    query(socket, &requests.concat()).map(drop)
}

/// The body of each answer. All are read even after an error, so that none is taken for the next query's.
pub(super) fn query(socket: &OwnedFd, question: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    rustix::net::send(socket, question, SendFlags::empty())?;
    let (mut datagram, mut answers, mut failure) = (vec![0; MAX_DATAGRAM], Vec::new(), None);
    loop {
        // Each read makes the kernel queue the next part of a dump, so an empty socket is the end.
        let length = match rustix::net::recv(socket, &mut *datagram, RecvFlags::empty()) {
            Ok((length, _)) => length,
            Err(Errno::AGAIN) => return failure.map_or(Ok(answers), Err),
            Err(error) => return Err(error.into()),
        };
        for (kind, body) in messages(datagram.get(..length).unwrap_or_default()) {
            match (kind, field(body, 0).map_or(0, i32::from_ne_bytes)) {
                (ERROR | DONE, 0) => {}
                (ERROR | DONE, code) => _ = failure.get_or_insert(io::Error::from_raw_os_error(-code)),
                _ => answers.push(body.to_vec()),
            }
        }
    }
}

/// The kind and body of each message in a datagram.
pub(super) fn messages(mut rest: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let length = usize::try_from(u32::from_ne_bytes(field(rest, 0)?)).ok()?;
        let message = (u16::from_ne_bytes(field(rest, 4)?), rest.get(HEADER..length)?);
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

pub(super) fn attribute(mut rest: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let length = usize::from(u16::from_ne_bytes(field(rest, 0)?));
        let value = rest.get(4..length)?;
        if u16::from_ne_bytes(field(rest, 2)?) & !NESTED == wanted {
            return Some(value);
        }
        rest = rest.get(length.next_multiple_of(4)..)?;
    }
}

pub(super) fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}
