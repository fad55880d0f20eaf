//! A tap, veth or bridge whose guests have the host as their default gateway and resolver.

use rustix::thread::CapabilitySet;

use super::error::{AttachError, Problem};
use crate::error::During;
use crate::network::links::{Link, Links};
use crate::network::redirect::Redirect;
use crate::{Network, Step};

/// A wired device. Its guests reach nothing but the [`Network`], even after this is dropped.
pub struct Interface {
    /// While this is open, nothing else can change the rules.
    _rules: Redirect,
}

impl Interface {
    /// Wires a device in this process's own network namespace.
    pub fn wire(name: &str) -> Result<(Self, Network), AttachError> {
        let links = Links::open().during(Step::Addresses)?;
        let all = links.all().during(Step::Addresses)?;
        let link = all.iter().find(|link| link.name == name).ok_or(Problem::NoInterface(name.to_owned()))?;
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
        let network = redirect.install(link, &addresses).map_err(|error| Problem::wiring(name, error))?;
        Ok((Self { _rules: redirect }, network))
    }

    /// Leaves the device, which may be gone, as open as it was before it was wired. Drop its
    /// `Interface` and [`Network`] first.
    pub fn unwire(name: &str) -> Result<(), AttachError> {
        let all = Links::open().and_then(|links| links.all()).during(Step::Addresses)?;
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
