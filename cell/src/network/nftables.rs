//! Builds nftables tables. Attribute numbers are those of `linux/netfilter/nf_tables.h`.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use super::links::Subnet;
use super::netlink::{self, APPEND, Attributes, CREATE, EXCLUSIVE, IPV4, IPV6};
use super::octets;

pub(super) const TCP: u8 = 6;
pub(super) const UDP: u8 = 17;

/// Where a chain sees packets.
#[derive(Clone, Copy)]
pub(super) enum Hook {
    Prerouting = 0,
    Input = 1,
    Forward = 2,
    Output = 3,
}

/// A table for both address families, with its chains and rules.
pub(super) struct Table {
    name: String,
    contents: Vec<Vec<u8>>,
}

const SUBSYSTEM: u8 = 10;
const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;
const NEW_TABLE: u8 = 0;
const GET_TABLE: u8 = 1;
const DELETE_TABLE: u8 = 2;
const NEW_CHAIN: u8 = 3;
const NEW_RULE: u8 = 6;

pub(super) fn open() -> io::Result<OwnedFd> {
    netlink::open(Some(rustix::net::netlink::NETFILTER))
}

impl Table {
    pub(super) fn named(name: &str) -> Self {
        Self { name: name.to_owned(), contents: Vec::new() }
    }

    pub(super) fn filter(self, name: &str, hook: Hook, priority: i32, rules: Vec<Rule>) -> Self {
        self.chain("filter", name, hook, priority, rules)
    }

    pub(super) fn nat(self, name: &str, hook: Hook, priority: i32, rules: Vec<Rule>) -> Self {
        self.chain("nat", name, hook, priority, rules)
    }

    fn chain(mut self, kind: &str, name: &str, hook: Hook, priority: i32, rules: Vec<Rule>) -> Self {
        let hook = Attributes::new().number(1, hook as u32).number(2, priority.cast_unsigned());
        let table = self.identity();
        self.contents.push(change(NEW_CHAIN, &table.clone().text(3, name).nested(4, &hook).text(7, kind)));
        let rule = |rule: Rule| change(NEW_RULE, &table.clone().text(2, name).nested(4, &rule.0));
        self.contents.extend(rules.into_iter().map(rule));
        self
    }

    /// Fails if there is a table of this name.
    pub(super) fn create(&self, socket: &OwnedFd) -> io::Result<()> {
        commit(socket, &[&[message(NEW_TABLE, CREATE | EXCLUSIVE, &self.identity())], &self.contents])
    }

    /// Takes the place of any table of this name, in one step.
    pub(super) fn replace(&self, socket: &OwnedFd) -> io::Result<()> {
        // After a deletion, closing the socket waits until no processor can be using the old table.
        if self.is_absent(socket) {
            return self.create(socket);
        }
        commit(socket, &[&self.removal(), &[change(NEW_TABLE, &self.identity())], &self.contents])
    }

    /// As [`Self::replace`]. Since Linux 6.9, only `socket` can then change the table while it is
    /// open: a firewall that reloads with `flush ruleset` leaves it alone.
    pub(super) fn replace_and_own(&self, socket: &OwnedFd) -> io::Result<()> {
        const OWNED_BUT_LASTING: u32 = 0x2 | 0x4;
        let owned = change(NEW_TABLE, &self.identity().number(2, OWNED_BUT_LASTING));
        match commit(socket, &[&self.removal(), &[owned], &self.contents]) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EINVAL)) => {
                self.replace(socket)
            }
            outcome => outcome,
        }
    }

    /// Succeeds if there is no such table.
    pub(super) fn delete(&self, socket: &OwnedFd) -> io::Result<()> {
        commit(socket, &[&self.removal()])
    }

    fn is_absent(&self, socket: &OwnedFd) -> bool {
        let found = netlink::query(socket, &message(GET_TABLE, 0, &self.identity()));
        found.is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
    }

    /// Deleting what is missing would fail the batch, while adding what exists does nothing.
    fn removal(&self) -> [Vec<u8>; 2] {
        [NEW_TABLE, DELETE_TABLE].map(|kind| change(kind, &self.identity()))
    }

    fn identity(&self) -> Attributes {
        Attributes::new().text(1, &self.name)
    }
}

fn commit(socket: &OwnedFd, changes: &[&[Vec<u8>]]) -> io::Result<()> {
    let marker = |kind| vec![netlink::message(kind, 0, &[0, 0, 0, SUBSYSTEM], &Attributes::new())];
    netlink::request(socket, &[marker(BATCH_BEGIN), changes.concat(), marker(BATCH_END)].concat())
}

fn change(kind: u8, attributes: &Attributes) -> Vec<u8> {
    message(kind, if kind == DELETE_TABLE { 0 } else { CREATE | APPEND }, attributes)
}

fn message(kind: u8, flags: u16, attributes: &Attributes) -> Vec<u8> {
    const BOTH_FAMILIES: u8 = 1;
    netlink::message(u16::from_be_bytes([SUBSYSTEM, kind]), flags, &[BOTH_FAMILIES, 0, 0, 0], attributes)
}

/// A rule's expressions: tests that load a register and compare it, then actions.
pub(super) struct Rule(Attributes);

const VERDICT: u32 = 0;
const FIRST: u32 = 1;
const SECOND: u32 = 2;
const EQUAL: u32 = 0;
const DIFFERENT: u32 = 1;
const NETWORK_HEADER: u32 = 1;

impl Rule {
    pub(super) fn new() -> Self {
        Self(Attributes::new())
    }

    pub(super) fn family(self, of: IpAddr) -> Self {
        const FAMILY: u32 = 15;
        self.load_meta(FAMILY).compare(EQUAL, &[family(of)])
    }

    pub(super) fn protocol(self, protocol: u8) -> Self {
        const PROTOCOL: u32 = 16;
        self.load_meta(PROTOCOL).compare(EQUAL, &[protocol])
    }

    pub(super) fn not_in_through(self, device: u32) -> Self {
        const INPUT_DEVICE: u32 = 4;
        self.load_meta(INPUT_DEVICE).compare(DIFFERENT, &device.to_ne_bytes())
    }

    pub(super) fn not_out_through(self, device: u32) -> Self {
        const OUTPUT_DEVICE: u32 = 5;
        self.load_meta(OUTPUT_DEVICE).compare(DIFFERENT, &device.to_ne_bytes())
    }

    /// By name, so that it holds for a device that is made again.
    pub(super) fn in_through(self, device: &str) -> Self {
        const INPUT_NAME: u32 = 6;
        self.load_meta(INPUT_NAME).compare(EQUAL, &[device.as_bytes(), &[0]].concat())
    }

    pub(super) fn out_through(self, device: &str) -> Self {
        const OUTPUT_NAME: u32 = 7;
        self.load_meta(OUTPUT_NAME).compare(EQUAL, &[device.as_bytes(), &[0]].concat())
    }

    pub(super) fn not_unicast(self) -> Self {
        const PACKET_TYPE: u32 = 19;
        self.load_meta(PACKET_TYPE).compare(DIFFERENT, &[libc::PACKET_HOST])
    }

    pub(super) fn sent_from(self, subnet: Subnet) -> Self {
        const SOURCE: u32 = 12;
        let mask = u32::MAX.checked_shl(32 - u32::from(subnet.prefix.min(32))).unwrap_or(0);
        self.family(subnet.address.into())
            .load_packet(NETWORK_HEADER, SOURCE, 4)
            .keep_bits(mask.to_be_bytes())
            .compare(EQUAL, &(subnet.address.to_bits() & mask).to_be_bytes())
    }

    pub(super) fn to(self, address: IpAddr) -> Self {
        self.within(address, &octets(address))
    }

    pub(super) fn within(self, family_of: IpAddr, prefix: &[u8]) -> Self {
        let destination = if family_of.is_ipv4() { 16 } else { 24 };
        self.family(family_of).load_packet(NETWORK_HEADER, destination, prefix.len()).compare(EQUAL, prefix)
    }

    pub(super) fn port(self, port: u16) -> Self {
        const TRANSPORT_HEADER: u32 = 2;
        self.load_packet(TRANSPORT_HEADER, 2, 2).compare(EQUAL, &port.to_be_bytes())
    }

    /// Part of an exchange that the other side began.
    pub(super) fn answering(self) -> Self {
        const DIRECTION: u32 = 1;
        const REPLY: u8 = 1;
        self.load_connection(DIRECTION).compare(EQUAL, &[REPLY])
    }

    pub(super) fn redirected(self) -> Self {
        const STATUS: u32 = 2;
        const DESTINATION_REWRITTEN: u32 = 1 << 5;
        self.load_connection(STATUS)
            .keep_bits(DESTINATION_REWRITTEN.to_ne_bytes())
            .compare(DIFFERENT, &[0; 4])
    }

    pub(super) fn hand_to(self, listener: IpAddr, port: u16) -> Self {
        let tproxy = Attributes::new().number(1, family(listener).into()).number(2, FIRST).number(3, SECOND);
        self.set(FIRST, &data(&octets(listener)))
            .set(SECOND, &data(&port.to_be_bytes()))
            .then("tproxy", &tproxy)
    }

    /// To this port at the address of the device that the packet came through.
    pub(super) fn redirect(self, port: u16) -> Self {
        self.set(FIRST, &data(&port.to_be_bytes())).then("redir", &Attributes::new().number(1, FIRST))
    }

    pub(super) fn log(self, group: u16) -> Self {
        self.then("log", &Attributes::new().bytes(1, &group.to_be_bytes()))
    }

    pub(super) fn accept(self) -> Self {
        self.verdict(1)
    }

    pub(super) fn discard(self) -> Self {
        self.verdict(0)
    }

    pub(super) fn reset(self) -> Self {
        const TCP_RESET: u32 = 1;
        self.then("reject", &Attributes::new().number(1, TCP_RESET))
    }

    pub(super) fn refuse(self) -> Self {
        const ICMP_OF_EITHER_FAMILY: u32 = 2;
        const PORT_UNREACHABLE: u8 = 1;
        self.then("reject", &Attributes::new().number(1, ICMP_OF_EITHER_FAMILY).bytes(2, &[PORT_UNREACHABLE]))
    }

    fn verdict(self, code: u32) -> Self {
        self.set(VERDICT, &Attributes::new().nested(2, &Attributes::new().number(1, code)))
    }

    fn load_packet(self, header: u32, offset: u32, length: usize) -> Self {
        let length = u32::try_from(length).unwrap_or(u32::MAX);
        let load = Attributes::new().number(1, FIRST).number(2, header).number(3, offset).number(4, length);
        self.then("payload", &load)
    }

    fn load_meta(self, key: u32) -> Self {
        self.then("meta", &Attributes::new().number(1, FIRST).number(2, key))
    }

    fn load_connection(self, key: u32) -> Self {
        self.then("ct", &Attributes::new().number(1, FIRST).number(2, key))
    }

    fn keep_bits(self, mask: [u8; 4]) -> Self {
        let in_place = Attributes::new().number(1, FIRST).number(2, FIRST).number(3, 4);
        self.then("bitwise", &in_place.nested(4, &data(&mask)).nested(5, &data(&[0; 4])))
    }

    fn compare(self, operator: u32, value: &[u8]) -> Self {
        self.then("cmp", &Attributes::new().number(1, FIRST).number(2, operator).nested(3, &data(value)))
    }

    fn set(self, register: u32, value: &Attributes) -> Self {
        self.then("immediate", &Attributes::new().number(1, register).nested(2, value))
    }

    fn then(self, expression: &str, settings: &Attributes) -> Self {
        Self(self.0.nested(1, &Attributes::new().text(1, expression).nested(2, settings)))
    }
}

fn data(value: &[u8]) -> Attributes {
    Attributes::new().bytes(1, value)
}

fn family(address: IpAddr) -> u8 {
    if address.is_ipv4() { IPV4 } else { IPV6 }
}
