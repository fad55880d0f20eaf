//! Network namespaces within the lab, and the devices between them, with no need of an `ip` program.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use nix::sched::{CloneFlags, unshare};
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketType};
use rustix::thread::move_into_link_name_space;

use crate::{Cell, Lab, seal};

pub(crate) const UNSHARED: &str = "--unshared";

impl Lab {
    /// Starts the agent in a new network namespace of the owner's, with this `resolv.conf`. It trusts
    /// the certificate that the test later writes to `home/NAME.pem`.
    pub fn guest(&self, name: &str, resolver: &str) -> Cell {
        let resolver = self.write(&format!("etc/{name}-resolv.conf"), resolver);
        let mut command = self.command(self.path("bin/client").to_str().unwrap());
        command.arg(UNSHARED).arg(resolver).env_remove("LAB_KEY");
        command.env("NODE_EXTRA_CA_CERTS", self.path(&format!("home/{name}.pem")));
        Cell::start(command)
    }
}

pub(crate) fn exec_unshared(resolver: &str, words: &[&str]) -> ExitCode {
    if !rustix::process::geteuid().is_root() {
        seal::become_in_new_user_namespace(0);
    }
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).unwrap();
    rustix::mount::mount_bind(resolver, "/etc/resolv.conf").unwrap();
    panic!("cannot start {}: {}", words[0], Command::new(words[0]).args(&words[1..]).exec());
}

/// The network namespace of a process in the lab.
pub struct Net(File);

const NEW_LINK: u16 = 16;
const NAME: u16 = 3;
const CREATE: u16 = 0x400;
const UP: [u8; 16] = link_header(1);

impl Net {
    /// The lab's own, where the origins and the gateway are.
    pub fn of_lab() -> Self {
        Self::of(std::process::id())
    }

    /// That of another process.
    pub fn of(process: u32) -> Self {
        Self(File::open(format!("/proc/{process}/ns/net")).unwrap())
    }

    /// Runs `work` on a thread in this namespace. A socket that it makes stays there.
    pub fn within<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let enter_and_work = || {
            move_into_link_name_space(self.0.as_fd(), None).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(enter_and_work).join().unwrap())
    }

    /// Adds a bridge that is up.
    pub fn add_bridge(&self, name: &str) {
        self.change(NEW_LINK, &[&UP, &text(NAME, name), &attribute(18, &text(1, "bridge"))]);
    }

    /// Adds a veth whose other end is `eth0` in the namespace of `process`. Both ends are up.
    pub fn add_veth(&self, name: &str, process: u32) {
        self.add_numbered_veth(name, [0; 4], process);
    }

    /// Deletes a veth, and adds one with the same name and index that leads to `process`.
    pub fn replace_veth(&self, name: &str, process: u32) {
        const DELETE_LINK: u16 = 17;
        const ACKNOWLEDGE: u16 = 4;
        let index = self.index(name);
        self.ask(None, DELETE_LINK, ACKNOWLEDGE, &[[0; 4], index, [0; 4], [0; 4]].concat());
        self.add_numbered_veth(name, index, process);
    }

    fn add_numbered_veth(&self, name: &str, index: [u8; 4], process: u32) {
        let peer =
            [&link_header(0)[..], &text(NAME, "eth0"), &attribute(19, &process.to_ne_bytes())].concat();
        let kind = [text(1, "veth"), attribute(2, &attribute(1, &peer))].concat();
        self.change(NEW_LINK, &[&UP[..4], &index, &UP[8..], &text(NAME, name), &attribute(18, &kind)]);
        Self::of(process).change(NEW_LINK, &[&UP, &text(NAME, "eth0")]);
    }

    /// Makes `device` a port of `bridge`.
    pub fn join(&self, device: &str, bridge: &str) {
        self.change(NEW_LINK, &[&UP, &text(NAME, device), &attribute(10, &self.index(bridge))]);
    }

    /// Gives `device` an address in a /24.
    pub fn add_address(&self, device: &str, address: Ipv4Addr) {
        self.change(20, &[&[2, 24, 0, 0], &self.index(device), &attribute(2, &address.octets())]);
    }

    /// Adds the default route.
    pub fn route_through(&self, gateway: Ipv4Addr) {
        self.change(24, &[&[2, 0, 0, 0, 254, 3, 0, 1, 0, 0, 0, 0], &attribute(5, &gateway.octets())]);
    }

    /// Brings the loopback up.
    pub fn raise_loopback(&self) {
        self.change(NEW_LINK, &[&UP, &text(NAME, "lo")]);
    }

    /// Its devices, IPv4 routes and addresses, and how many rules and firewall tables it has.
    pub fn settings(&self) -> String {
        let read =
            |name| self.within(|| fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap());
        let devices = read("dev");
        let devices: Vec<&str> = devices.lines().filter_map(|line| Some(line.split_once(':')?.0)).collect();
        let (rules, tables) = (self.count(None, 34), self.count(Some(net::netlink::NETFILTER), 0x0a01));
        let routes = read("fib_trie");
        let mut routes: Vec<&str> =
            routes.lines().map(str::trim).filter(|it| it.starts_with(['|', '/'])).collect();
        routes.sort_unstable();
        routes.dedup();
        format!("{devices:?}, {rules} rules, {tables} tables, {routes:?}")
    }

    fn index(&self, device: &str) -> [u8; 4] {
        net::netdevice::name_to_index(self.open(None), device).unwrap().to_ne_bytes()
    }

    fn change(&self, kind: u16, parts: &[&[u8]]) {
        const ACKNOWLEDGE: u16 = 4;
        let answer = self.ask(None, kind, CREATE | ACKNOWLEDGE, &parts.concat());
        assert_eq!(answer[16..20], [0; 4], "the kernel refused a change of kind {kind}");
    }

    /// The entries of a dump that fits in one datagram.
    fn count(&self, protocol: Option<Protocol>, kind: u16) -> usize {
        const DUMP: u16 = 0x300;
        const DONE: u8 = 3;
        let answer = self.ask(protocol, kind, DUMP, &[0; 12]);
        let next = |rest: &&[u8]| u32::from_ne_bytes(rest[..4].try_into().unwrap()) as usize;
        let messages = std::iter::successors(Some(&answer[..]), |rest| {
            Some(&rest[next(rest)..]).filter(|it| !it.is_empty())
        });
        messages.filter(|message| message[4..6] != u16::from(DONE).to_ne_bytes()).count()
    }

    fn ask(&self, protocol: Option<Protocol>, kind: u16, flags: u16, body: &[u8]) -> Vec<u8> {
        let length = u32::try_from(16 + body.len()).unwrap().to_ne_bytes();
        let message = [&length[..], &kind.to_ne_bytes(), &(flags | 1).to_ne_bytes(), &[0; 8], body].concat();
        let (socket, mut answer) = (self.open(protocol), vec![0; 1 << 15]);
        net::send(&socket, &message, SendFlags::empty()).unwrap();
        let (length, _) = net::recv(&socket, &mut *answer, RecvFlags::empty()).unwrap();
        answer[..length].to_vec()
    }

    fn open(&self, protocol: Option<Protocol>) -> OwnedFd {
        self.within(|| net::socket(AddressFamily::NETLINK, SocketType::RAW, protocol).unwrap())
    }
}

/// Sets the "up" flag to `up`.
const fn link_header(up: u8) -> [u8; 16] {
    [0, 0, 0, 0, 0, 0, 0, 0, up, 0, 0, 0, 1, 0, 0, 0]
}

fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, &[value.as_bytes(), &[0]].concat())
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = u16::try_from(4 + value.len()).unwrap();
    let mut bytes = [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}
