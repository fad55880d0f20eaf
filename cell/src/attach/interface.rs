//! A tap, veth or bridge whose guests have the host as their default gateway and resolver.

use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::netdevice::name_to_index;
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};

use super::error::{AttachError, Problem};
use crate::channel::Descriptors;
use crate::error::During;
use crate::network::links::{Link, Links};
use crate::network::mark::Mark;
use crate::network::redirect::Redirect;
use crate::{Network, Step};

/// A wired device. Its guests reach nothing but the [`Network`], even after this is dropped.
pub struct Interface {
    /// While this is open, nothing else can change the rules.
    rules: Redirect,
}

/// One device, as opposed to any that is later given its name or its index.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct InterfaceId(Mark);

impl InterfaceId {
    /// Whether it has been deleted, or is no longer called `name`, which is how its rules find it.
    pub fn is_gone(self, name: &str) -> bool {
        let Ok(links) = Links::open() else { return false };
        match self.0.device(&links) {
            Ok(device) => name_to_index(&links, name) != Ok(device),
            Err(error) => Errno::from_io_error(&error) == Some(Errno::NODEV),
        }
    }
}

impl Interface {
    /// Wires a device in this process's own network namespace. If it was wired before, it must be that one.
    pub fn wire(
        name: &str,
        earlier: Option<InterfaceId>,
    ) -> Result<(Self, Network, InterfaceId), AttachError> {
        let links = Links::open().during(Step::Addresses)?;
        let all = links.all().during(Step::Addresses)?;
        let link = all.iter().find(|link| link.name == name).ok_or(Problem::NoInterface(name.to_owned()))?;
        if earlier.is_some_and(|id| id.0.device(&links).ok() != Some(link.index)) {
            return Err(Problem::Replaced(name.to_owned()).into());
        }
        let addresses = links.addresses(link).during(Step::Addresses)?;
        let why_unfit = if links.has_default_route(link).during(Step::Addresses)? {
            Some("the host's own default route uses it. Name the device that leads to the guests".to_owned())
        } else {
            why_unfit(link, &all).or_else(|| {
                addresses.is_empty().then(|| {
                    format!("it has no IPv4 address for guests to route to: ip address add 10.77.0.1/24 dev {name}")
                })
            })
        };
        if let Some(why) = why_unfit {
            return Err(Problem::UnfitInterface { name: name.to_owned(), why }.into());
        }
        let held = rustix::thread::capabilities(None).during(Step::Capture)?.effective;
        if !held.contains(CapabilitySet::NET_ADMIN | CapabilitySet::NET_BIND_SERVICE) {
            return Err(Problem::Unprivileged(name.to_owned()).into());
        }
        let redirect = Redirect::of(name).during(Step::Capture)?;
        let mark = earlier.map_or_else(Mark::random, |id| Ok(id.0)).during(Step::Capture)?;
        let network =
            redirect.install(link, &addresses, mark).map_err(|error| Problem::wiring(name, error))?;
        if earlier.is_none() {
            mark.put_on(link, &links).during(Step::Capture)?;
        }
        Ok((Self { rules: redirect }, network, InterfaceId(mark)))
    }

    /// Takes on a device that another process wired. `sockets` are that of its [`Self::hand_over`], and then its
    /// [`Network`]'s: DNS, refused datagrams, the listener, and any for DHCP.
    pub fn inherit(
        name: &str,
        id: InterfaceId,
        mut sockets: Descriptors,
    ) -> Result<(Self, Network), AttachError> {
        let links = Links::open().during(Step::Addresses)?;
        let all = links.all().during(Step::Addresses)?;
        let link = all.iter().find(|link| link.name == name && id.0.device(&links).ok() == Some(link.index));
        let link = link.ok_or(Problem::Replaced(name.to_owned()))?;
        let addresses = links.addresses(link).during(Step::Addresses)?;
        let rules = Redirect::owned_by(name, sockets.required().during(Step::Sockets)?);
        Ok((Self { rules }, Redirect::network(link, &addresses, id.0, sockets).during(Step::Sockets)?))
    }

    /// The socket that owns its rules.
    pub fn hand_over(self) -> OwnedFd {
        self.rules.socket
    }

    /// Leaves the device, which may be gone, as open as it was before it was wired. Drop its
    /// `Interface` and [`Network`] first.
    pub fn unwire(name: &str, id: Option<InterfaceId>) -> Result<(), AttachError> {
        let links = Links::open().during(Step::Addresses)?;
        id.map(|id| id.0.remove(&links)).transpose().during(Step::Addresses)?;
        let all = links.all().during(Step::Addresses)?;
        let link = all.iter().find(|link| link.name == name);
        Ok(Redirect::of(name).and_then(|redirect| redirect.remove(link)).during(Step::Capture)?)
    }
}

/// A bridge passes frames between its ports without asking the host's IP rules.
fn why_unfit(link: &Link, all: &[Link]) -> Option<String> {
    let leads_to_a_guest = |link: &Link| ["tun", "veth"].contains(&link.kind.as_str());
    if let Some(master) = all.iter().find(|other| Some(other.index) == link.master) {
        return Some(format!("it is a port of {0}. Attach {0} instead", master.name));
    }
    if !leads_to_a_guest(link) && link.kind != "bridge" {
        return Some(
            "it is not a tap, a veth or a bridge. Name the device that leads to the guests".to_owned(),
        );
    }
    let uplink = all.iter().find(|port| port.master == Some(link.index) && !leads_to_a_guest(port))?;
    Some(format!("its port {0} is another way out: ip link set {0} nomaster", uplink.name))
}
