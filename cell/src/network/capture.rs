//! The nftables rules that hand all of a namespace's TCP to the listeners and refuse every datagram but DNS.
//!
//! They decide where traffic goes, not whether it can leave: the namespace has no link anyway.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::nftables::{Hook, Rule, TCP, Table, UDP};
use super::routes::LOOPBACK;
use super::{CAPTURE_PORT, DNS_PORT, OWN_ADDRESS, OWN_ADDRESS_V6};

pub(super) const TABLE: &str = "cellgate";
pub(super) const LOG_GROUP: u16 = 1;

/// Nothing reaches an address in `barred`, even on the loopback.
pub(super) fn table(ipv6: bool, barred: &[IpAddr]) -> Table {
    let mut loopbacks = vec![IpAddr::from(Ipv4Addr::LOCALHOST)];
    loopbacks.extend(ipv6.then_some(IpAddr::from(Ipv6Addr::LOCALHOST)));
    let table = Table::named(TABLE).filter("arriving", Hook::Prerouting, 0, arriving(&loopbacks));
    table.filter("leaving", Hook::Output, 0, leaving(barred))
}

/// Looped-back packets pass prerouting, which is the only place where tproxy works.
fn arriving(loopbacks: &[IpAddr]) -> Vec<Rule> {
    let dialled_directly = |&listener| Rule::new().to(listener).protocol(TCP).port(CAPTURE_PORT).reset();
    let captured =
        |&listener| Rule::new().family(listener).protocol(TCP).hand_to(listener, CAPTURE_PORT).accept();
    let mut rules = vec![Rule::new().not_in_through(LOOPBACK).discard()];
    rules.extend(loopbacks.iter().map(dialled_directly));
    rules.extend(left_alone());
    rules.extend(loopbacks.iter().map(captured));
    rules.push(Rule::new().protocol(TCP).reset());
    rules
}

fn leaving(barred: &[IpAddr]) -> Vec<Rule> {
    let mut rules = vec![Rule::new().not_out_through(LOOPBACK).discard()];
    rules.extend(barred.iter().map(|&address| Rule::new().to(address).log(LOG_GROUP).refuse()));
    rules.extend(left_alone());
    rules.push(Rule::new().protocol(TCP).accept());
    rules.push(Rule::new().log(LOG_GROUP).refuse());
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
