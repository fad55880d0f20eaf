//! Wires a namespace that someone else made, in a way that can be repeated and undone.

use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::OwnedFd;
use std::{fs, io};

use super::nftables::{self, Table};
use super::{INHERIT_MARKS, capture, netlink, open_sockets, routes};
use crate::channel::Descriptors;
use crate::error::During;
use crate::{CellError, Step};

/// Docker listens here inside a container, and forwards queries from outside it.
const ENGINE_RESOLVER: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 11));

/// Wires the calling process's namespace. Returns the sockets of a [`Wiring`], then those of a `Network`.
pub(crate) fn wire(in_container: bool) -> Result<Vec<OwnedFd>, CellError> {
    let ipv6 = fs::read("/proc/sys/net/ipv6/conf/lo/disable_ipv6").is_ok_and(|it| it.starts_with(b"0"));
    let (routing, filter) = (netlink::open(None).during(Step::Addresses)?, nftables::open());
    let wiring = Wiring { routing, filter: filter.during(Step::Capture)? };
    // First, because binding fails if another cell has the namespace.
    let sockets = open_sockets(ipv6)?;
    let barred = in_container.then_some(ENGINE_RESOLVER);
    capture::table(ipv6, barred.as_slice()).replace(&wiring.filter).during(Step::Capture)?;
    let routed = routes::overrule_with_loopback(&wiring.routing, ipv6)
        .and_then(|()| if in_container { fs::write(INHERIT_MARKS, "1") } else { Ok(()) });
    if routed.is_err() {
        // The first failure is the one to report.
        let _ = wiring.remove();
    }
    routed.during(Step::Addresses)?;
    Ok([wiring.routing, wiring.filter].into_iter().chain(sockets).collect())
}

/// Netlink sockets of the wired namespace, which work from outside it.
pub(crate) struct Wiring {
    routing: OwnedFd,
    filter: OwnedFd,
}

impl Wiring {
    pub(crate) fn adopt(sockets: &mut Descriptors) -> io::Result<Self> {
        Ok(Self { routing: sockets.required()?, filter: sockets.required()? })
    }

    pub(crate) fn remove(&self) -> io::Result<()> {
        routes::withdraw(&self.routing)?;
        Table::named(capture::TABLE).delete(&self.filter)
    }
}
