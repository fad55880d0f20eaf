//! Gives the guests of a device their addresses, with the host as router and resolver (RFC 2131 and 2132).
//!
//! Nothing is stored. After a restart, the kernel's table of neighbours says which addresses are in use.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};
use std::{fs, io};

use parking_lot::Mutex;
use rustix::net::{SocketType, sockopt};

use super::links::{Address, Link, Subnet};
use super::netlink::field;
use super::transparent_socket;
use crate::sys::socket::set_option;

pub(super) const SERVER_PORT: u16 = 67;
const CLIENT_PORT: u16 = 68;
const LEASE_SECONDS: u32 = 3600;
const MAX_LEASES: u32 = 1024;
const NEIGHBOURS_LIFE: Duration = Duration::from_secs(1);

/// The fixed part of a message, which ends in the cookie.
const HEADER: usize = 240;
const COOKIE: [u8; 4] = [99, 130, 83, 99];
/// BOOTP's, which some clients insist on.
const MIN_REPLY: usize = 300;
/// A request from an Ethernet address, and the reply to one.
const FROM_CLIENT: [u8; 3] = [1, 1, 6];
const FROM_SERVER: [u8; 4] = [2, 1, 6, 0];

const DISCOVER: u8 = 1;
const OFFER: u8 = 2;
const REQUEST: u8 = 3;
const DECLINE: u8 = 4;
const ACK: u8 = 5;
const NAK: u8 = 6;
const RELEASE: u8 = 7;

const PAD: u8 = 0;
const MASK: u8 = 1;
const ROUTER: u8 = 3;
const RESOLVER: u8 = 6;
const WANTED: u8 = 50;
const LEASE_TIME: u8 = 51;
const KIND: u8 = 53;
const SERVER: u8 = 54;
const END: u8 = 255;

type Hardware = [u8; 6];

/// Answers the guests of one device.
pub struct DhcpSocket {
    socket: UdpSocket,
    device: String,
    /// With the time at which it last learnt from the kernel.
    leases: Mutex<(Leases, Option<Instant>)>,
}

struct Leases {
    own: Ipv4Addr,
    mask: Ipv4Addr,
    pool: RangeInclusive<u32>,
    /// With the number of the lease, which tells the oldest.
    held: HashMap<Ipv4Addr, (Hardware, u64)>,
    given: u64,
}

struct Message {
    kind: u8,
    transaction: [u8; 4],
    flags: [u8; 2],
    /// The address that the client has and can answer on.
    current: Option<Ipv4Addr>,
    client: Hardware,
    wanted: Option<Ipv4Addr>,
    server: Option<Ipv4Addr>,
}

pub(super) fn open(link: &Link) -> io::Result<OwnedFd> {
    let socket = transparent_socket(false, SocketType::DGRAM)?;
    set_option(&socket, libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX, link.index)?;
    // dnsmasq serves the host's other networks from the same port.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_socket_broadcast(&socket, true)?;
    rustix::net::bind(&socket, &SocketAddr::from((Ipv4Addr::UNSPECIFIED, SERVER_PORT)))?;
    Ok(socket)
}

impl DhcpSocket {
    pub(super) fn new(socket: OwnedFd, link: &Link, address: &Address) -> Self {
        let leases = Mutex::new((Leases::new(address.own, address.neighbours), None));
        Self { socket: socket.into(), device: link.name.clone(), leases }
    }

    /// Reads one message and answers it, or fails with `WouldBlock`.
    pub fn answer(&self) -> io::Result<()> {
        let mut buffer = [0; 1500];
        let length = self.socket.recv(&mut buffer)?;
        let Some(message) = buffer.get(..length).and_then(Message::parse) else { return Ok(()) };
        let (leases, learnt) = &mut *self.leases.lock();
        if learnt.is_none_or(|when| when.elapsed() >= NEIGHBOURS_LIFE) {
            *learnt = Some(Instant::now());
            leases.learn(&fs::read_to_string("/proc/net/arp").unwrap_or_default(), &self.device);
        }
        let Some((kind, given)) = leases.decide(&message) else { return Ok(()) };
        let to = message.current.filter(|current| *current == given).unwrap_or(Ipv4Addr::BROADCAST);
        // A reply that is lost is asked for again. Its error must not read as "no more messages".
        if let Err(error) = self.socket.send_to(&leases.reply(&message, kind, given), (to, CLIENT_PORT)) {
            tracing::debug!(%error, "a DHCP reply was not sent");
        }
        Ok(())
    }
}

impl Leases {
    fn new(own: Ipv4Addr, Subnet { address, prefix }: Subnet) -> Self {
        let mask = u32::MAX.checked_shl(32 - u32::from(prefix.min(32))).unwrap_or(0);
        // A link of two has no network or broadcast address.
        let spare = u32::from(prefix < 31);
        let (first, last) = ((address.to_bits() & mask) + spare, (address.to_bits() | !mask) - spare);
        let pool = first..=last.min(first.saturating_add(MAX_LEASES));
        Self { own, mask: mask.into(), pool, held: HashMap::new(), given: 0 }
    }

    /// Takes note of guests with static addresses, and of an earlier gateway's. `table` is `/proc/net/arp`.
    fn learn(&mut self, table: &str, device: &str) {
        let neighbour = |line: &str| {
            let [address, _, _, hardware, _, through] = line.split_whitespace().collect::<Vec<_>>()[..]
            else {
                return None;
            };
            let [_, _, hardware @ ..] =
                u64::from_str_radix(&hardware.replace(':', ""), 16).ok()?.to_be_bytes();
            Some((address.parse().ok()?, hardware)).filter(|_| through == device && hardware != [0; 6])
        };
        for (address, hardware) in table.lines().filter_map(neighbour) {
            if self.is_in_pool(address) {
                self.held.entry(address).or_insert((hardware, self.given));
            }
        }
    }

    /// The kind of reply, and the address in it.
    fn decide(&mut self, message: &Message) -> Option<(u8, Ipv4Addr)> {
        if message.server.is_some_and(|server| server != self.own) {
            return None;
        }
        let client = message.client;
        let asked = message.wanted.or(message.current).filter(|&address| self.is_free_for(address, client));
        let (kind, address) = match (message.kind, asked) {
            (DISCOVER, _) => (OFFER, self.choose(client, asked)?),
            (REQUEST, Some(address)) => (ACK, address),
            (REQUEST, None) => return Some((NAK, Ipv4Addr::UNSPECIFIED)),
            // It has found another guest there.
            (DECLINE, Some(address)) => return self.held.insert(address, ([0; 6], self.given)).and(None),
            (RELEASE, Some(address)) => return self.held.remove(&address).and(None),
            _ => return None,
        };
        self.given += 1;
        self.held.retain(|_, (holder, _)| *holder != client);
        self.held.insert(address, (client, self.given));
        Some((kind, address))
    }

    /// With none free, the oldest lease gives way: a tap with one address may see a new machine each minute.
    fn choose(&self, client: Hardware, asked: Option<Ipv4Addr>) -> Option<Ipv4Addr> {
        let own = self.held.iter().find(|(_, (holder, _))| *holder == client).map(|(address, _)| *address);
        let free =
            || self.pool.clone().map(Ipv4Addr::from).find(|&address| self.is_free_for(address, client));
        let oldest = || self.held.iter().min_by_key(|(_, (_, number))| *number).map(|(address, _)| *address);
        own.or(asked).or_else(free).or_else(oldest)
    }

    fn is_in_pool(&self, address: Ipv4Addr) -> bool {
        address != self.own && self.pool.contains(&address.to_bits())
    }

    fn is_free_for(&self, address: Ipv4Addr, client: Hardware) -> bool {
        self.is_in_pool(address) && self.held.get(&address).is_none_or(|(holder, _)| *holder == client)
    }

    fn reply(&self, to: &Message, kind: u8, given: Ipv4Addr) -> Vec<u8> {
        let (own, current) =
            (self.own.octets(), to.current.filter(|_| kind == ACK).map_or([0; 4], |it| it.octets()));
        let start: [&[u8]; 8] = [
            &FROM_SERVER,
            &to.transaction,
            &[0; 2],
            &to.flags,
            &current,
            &given.octets(),
            &[0; 8],
            &to.client,
        ];
        let mut reply = start.concat();
        reply.resize(HEADER - COOKIE.len(), 0);
        reply.extend(COOKIE.into_iter().chain([KIND, 1, kind]));
        let lease = [
            (LEASE_TIME, LEASE_SECONDS.to_be_bytes()),
            (MASK, self.mask.octets()),
            (ROUTER, own),
            (RESOLVER, own),
        ];
        for (code, value) in [(SERVER, own)].into_iter().chain(lease.into_iter().filter(|_| kind != NAK)) {
            reply.extend([code, 4].into_iter().chain(value));
        }
        reply.push(END);
        reply.resize(reply.len().max(MIN_REPLY), PAD);
        reply
    }
}

impl Message {
    /// `None` for anything but a client's own message. One that a relay has passed on is another network's.
    fn parse(bytes: &[u8]) -> Option<Self> {
        let is_clients = field(bytes, 0)? == FROM_CLIENT && field(bytes, 24)? == [0; 4];
        (is_clients && field(bytes, HEADER - COOKIE.len())? == COOKIE).then_some(())?;
        let (mut options, mut rest) = (HashMap::new(), bytes.get(HEADER..)?);
        loop {
            rest = match rest {
                [] | [END, ..] => break,
                [PAD, after @ ..] => after,
                [code, length, after @ ..] => {
                    let (value, after) = after.split_at_checked((*length).into())?;
                    options.insert(*code, value);
                    after
                }
                [_] => return None,
            };
        }
        let address = |bytes: Option<[u8; 4]>| bytes.map(Ipv4Addr::from).filter(|it| !it.is_unspecified());
        let option = |code| address(options.get(&code).and_then(|value| field(value, 0)));
        Some(Self {
            kind: *options.get(&KIND)?.first()?,
            transaction: field(bytes, 4)?,
            flags: field(bytes, 10)?,
            current: address(field(bytes, 12)),
            client: field(bytes, 28)?,
            wanted: option(WANTED),
            server: option(SERVER),
        })
    }
}

impl AsFd for DhcpSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsRawFd for DhcpSocket {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

#[cfg(fuzzing)]
pub(super) fn parse_any(input: &[u8]) {
    Message::parse(input);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn leases(prefix: u8) -> Leases {
        let own = Ipv4Addr::new(10, 77, 0, 1);
        Leases::new(own, Subnet { address: own, prefix })
    }

    fn message(kind: u8, client: u8, wanted: u8) -> Vec<u8> {
        let mut bytes =
            [&FROM_CLIENT[..], &[0; 25], &[client; 6], &[0; 202], &COOKIE, &[PAD, KIND, 1, kind]].concat();
        bytes.extend([WANTED, 4, 10, 77, 0, wanted].into_iter().filter(|_| wanted > 0));
        bytes
    }

    /// The reply's kind, and the last byte of its address.
    fn ask(leases: &mut Leases, kind: u8, client: u8, wanted: u8) -> Option<(u8, u8)> {
        let decided = leases.decide(&Message::parse(&message(kind, client, wanted)).unwrap());
        decided.map(|(kind, address)| (kind, address.octets()[3]))
    }

    #[test]
    fn no_guest_gets_an_address_that_is_in_use() {
        let mut leases = leases(24);
        leases.learn(
            "10.77.0.2 0x1 0x2 09:09:09:09:09:09 * br0\n10.77.0.3 0x1 0x2 08:08:08:08:08:08 * br1",
            "br0",
        );
        for (kind, client, wanted, reply) in [
            (DISCOVER, 1, 0, Some((OFFER, 3))),
            (DISCOVER, 2, 3, Some((OFFER, 4))),
            (REQUEST, 1, 3, Some((ACK, 3))),
            (REQUEST, 2, 3, Some((NAK, 0))),
            (REQUEST, 2, 1, Some((NAK, 0))),
            (REQUEST, 2, 255, Some((NAK, 0))),
            (REQUEST, 9, 2, Some((ACK, 2))),
            (DECLINE, 2, 4, None),
            (DISCOVER, 2, 0, Some((OFFER, 5))),
            (RELEASE, 2, 3, None),
            (DISCOVER, 3, 0, Some((OFFER, 6))),
            (RELEASE, 1, 3, None),
            (DISCOVER, 4, 0, Some((OFFER, 3))),
        ] {
            assert_eq!(ask(&mut leases, kind, client, wanted), reply, "{kind} from {client} for {wanted}");
        }
    }

    #[test]
    fn a_link_with_one_address_gives_it_to_each_new_machine() {
        let mut leases = leases(30);
        assert!((1..4).all(|client| ask(&mut leases, DISCOVER, client, 0) == Some((OFFER, 2))));
    }

    #[test]
    fn a_message_that_is_cut_inside_an_option_is_none() {
        let whole = message(DISCOVER, 1, 7);
        let readable: Vec<_> =
            (0..=whole.len()).filter(|&end| Message::parse(&whole[..end]).is_some()).collect();
        assert_eq!(readable, [HEADER + 4, whole.len()]);
    }
}
