//! The nftables rules that hand all TCP to the listeners and refuse every datagram but DNS.
//!
//! They decide where traffic goes, not whether it can leave: the namespace has no link anyway.
//! Attribute numbers are those of `linux/netfilter/nf_tables.h`.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::netlink::{self, APPEND, Attributes, CREATE, IPV4, IPV6};
use super::refused::LOG_GROUP;
use super::routes::LOOPBACK;
use super::{CAPTURE_PORT, DNS_PORT, OWN_ADDRESS, OWN_ADDRESS_V6, octets};

const TABLE: &str = "cell";
const TCP: u8 = 6;
pub(super) const UDP: u8 = 17;

pub(super) fn install(ipv6: bool) -> io::Result<()> {
    const PREROUTING: u32 = 0;
    const OUTPUT: u32 = 3;
    let mut loopbacks = vec![IpAddr::from(Ipv4Addr::LOCALHOST)];
    loopbacks.extend(ipv6.then_some(IpAddr::from(Ipv6Addr::LOCALHOST)));

    let mut batch = vec![batch_marker(BATCH_BEGIN), change(NEW_TABLE, &Attributes::new().text(1, TABLE))];
    batch.extend(chain("arriving", PREROUTING, arriving(&loopbacks)));
    batch.extend(chain("leaving", OUTPUT, leaving()));
    batch.push(batch_marker(BATCH_END));
    netlink::request(&netlink::open(Some(rustix::net::netlink::NETFILTER))?, &batch)
}

/// Looped-back packets pass prerouting, which is the only place where tproxy works.
fn arriving(loopbacks: &[IpAddr]) -> Vec<Rule> {
    let dialled_directly = |&listener| Rule::new().to(listener).protocol(TCP).port(CAPTURE_PORT).reset();
    let captured = |&listener| Rule::new().family(listener).protocol(TCP).hand_to(listener).accept();
    let mut rules: Vec<Rule> = loopbacks.iter().map(dialled_directly).collect();
    rules.extend(left_alone());
    rules.extend(loopbacks.iter().map(captured));
    rules.push(Rule::new().protocol(TCP).reset());
    rules
}

fn leaving() -> Vec<Rule> {
    let mut rules = vec![Rule::new().not_through(LOOPBACK).discard()];
    rules.extend(left_alone());
    rules.push(Rule::new().protocol(TCP).accept());
    rules.push(Rule::new().log().refuse());
    rules
}

fn left_alone() -> [Rule; 5] {
    [
        Rule::new().within(Ipv4Addr::LOCALHOST.into(), &[127]).accept(),
        Rule::new().to(OWN_ADDRESS.into()).accept(),
        Rule::new().to(Ipv6Addr::LOCALHOST.into()).accept(),
        Rule::new().to(OWN_ADDRESS_V6.into()).accept(),
        Rule::new().protocol(UDP).port(DNS_PORT).accept(),
    ]
}

const SUBSYSTEM: u8 = 10;
const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;
const NEW_TABLE: u8 = 0;
const NEW_CHAIN: u8 = 3;
const NEW_RULE: u8 = 6;

fn batch_marker(kind: u16) -> Vec<u8> {
    netlink::message(kind, 0, &[0, 0, 0, SUBSYSTEM], &Attributes::new())
}

fn change(kind: u8, attributes: &Attributes) -> Vec<u8> {
    const BOTH_FAMILIES: u8 = 1;
    netlink::message(
        u16::from_be_bytes([SUBSYSTEM, kind]),
        CREATE | APPEND,
        &[BOTH_FAMILIES, 0, 0, 0],
        attributes,
    )
}

fn chain(name: &str, hook: u32, rules: Vec<Rule>) -> Vec<Vec<u8>> {
    let hook = Attributes::new().number(1, hook).number(2, 0);
    let chain = Attributes::new().text(1, TABLE).text(3, name).nested(4, &hook).text(7, "filter");
    let rule =
        |rule: Rule| change(NEW_RULE, &Attributes::new().text(1, TABLE).text(2, name).nested(4, &rule.0));
    std::iter::once(change(NEW_CHAIN, &chain)).chain(rules.into_iter().map(rule)).collect()
}

/// A rule's expressions: tests that load a register and compare it, then actions.
struct Rule(Attributes);

const VERDICT: u32 = 0;
const FIRST: u32 = 1;
const SECOND: u32 = 2;
const EQUAL: u32 = 0;
const DIFFERENT: u32 = 1;

impl Rule {
    fn new() -> Self {
        Self(Attributes::new())
    }

    fn family(self, of: IpAddr) -> Self {
        const FAMILY: u32 = 15;
        self.load_meta(FAMILY).compare(EQUAL, &[family(of)])
    }

    fn protocol(self, protocol: u8) -> Self {
        const PROTOCOL: u32 = 16;
        self.load_meta(PROTOCOL).compare(EQUAL, &[protocol])
    }

    fn not_through(self, device: u32) -> Self {
        const OUTPUT_DEVICE: u32 = 5;
        self.load_meta(OUTPUT_DEVICE).compare(DIFFERENT, &device.to_ne_bytes())
    }

    fn to(self, address: IpAddr) -> Self {
        self.within(address, &octets(address))
    }

    fn within(self, family_of: IpAddr, prefix: &[u8]) -> Self {
        const NETWORK_HEADER: u32 = 1;
        self.family(family_of).packet_has(NETWORK_HEADER, if family_of.is_ipv4() { 16 } else { 24 }, prefix)
    }

    fn port(self, port: u16) -> Self {
        const TRANSPORT_HEADER: u32 = 2;
        self.packet_has(TRANSPORT_HEADER, 2, &port.to_be_bytes())
    }

    fn hand_to(self, listener: IpAddr) -> Self {
        let tproxy = Attributes::new().number(1, family(listener).into()).number(2, FIRST).number(3, SECOND);
        self.set(FIRST, &data(&octets(listener)))
            .set(SECOND, &data(&CAPTURE_PORT.to_be_bytes()))
            .then("tproxy", &tproxy)
    }

    fn log(self) -> Self {
        self.then("log", &Attributes::new().bytes(1, &LOG_GROUP.to_be_bytes()))
    }

    fn accept(self) -> Self {
        self.verdict(1)
    }

    fn discard(self) -> Self {
        self.verdict(0)
    }

    fn reset(self) -> Self {
        const TCP_RESET: u32 = 1;
        self.then("reject", &Attributes::new().number(1, TCP_RESET))
    }

    fn refuse(self) -> Self {
        const ICMP_OF_EITHER_FAMILY: u32 = 2;
        const PORT_UNREACHABLE: u8 = 1;
        self.then("reject", &Attributes::new().number(1, ICMP_OF_EITHER_FAMILY).bytes(2, &[PORT_UNREACHABLE]))
    }

    fn verdict(self, code: u32) -> Self {
        self.set(VERDICT, &Attributes::new().nested(2, &Attributes::new().number(1, code)))
    }

    fn packet_has(self, header: u32, offset: u32, value: &[u8]) -> Self {
        let length = u32::try_from(value.len()).unwrap_or(u32::MAX);
        let load = Attributes::new().number(1, FIRST).number(2, header).number(3, offset).number(4, length);
        self.then("payload", &load).compare(EQUAL, value)
    }

    fn load_meta(self, key: u32) -> Self {
        self.then("meta", &Attributes::new().number(1, FIRST).number(2, key))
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
