//! Wires a namespace that someone else made, in a way that can be repeated and undone.

use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::OwnedFd;
use std::{fs, io};

use super::nftables::{self, Table};
use super::{CAPTURE_PORT, INHERIT_MARKS, capture, listener, open_sockets, routes, unless_taken};
use crate::error::During;
use crate::{CellError, Step};

/// Docker listens here inside a container, and forwards queries from outside it.
const ENGINE_RESOLVER: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 11));

/// Wires the calling process's namespace, and returns the sockets of a `Network`.
pub(crate) fn wire(in_container: bool) -> Result<Vec<OwnedFd>, CellError> {
    let ipv6 = fs::read("/proc/sys/net/ipv6/conf/lo/disable_ipv6").is_ok_and(|it| it.starts_with(b"0"));
    // First, because binding fails if another cell has the namespace.
    let sockets = open_sockets(ipv6)?;
    let rules = capture::table(ipv6, in_container.then_some(ENGINE_RESOLVER).as_slice());
    nftables::open().and_then(|socket| rules.replace(&socket)).during(Step::Capture)?;
    let routed = routes::overrule_with_loopback(ipv6)
        .and_then(|()| if in_container { fs::write(INHERIT_MARKS, "1") } else { Ok(()) });
    if routed.is_err() {
        // The first failure is the one to report.
        let _ = remove();
    }
    routed.map(|()| sockets).during(Step::Addresses)
}

/// Undoes [`wire`], unless the namespace has since become another cell's.
pub(crate) fn unwire() -> Result<(), CellError> {
    let claim = || listener((Ipv4Addr::LOCALHOST, CAPTURE_PORT).into());
    unless_taken(claim, remove).during(Step::Addresses)
}

fn remove() -> io::Result<()> {
    routes::withdraw()?;
    Table::named(capture::TABLE).delete(&nftables::open()?)
}
