//! Tells a network device from every later one.
//!
//! Its name and its index can both be given to another. So it gets a random alternative name, which lasts
//! exactly as long as the device does.

use std::io;
use std::os::fd::AsFd;

use serde::{Deserialize, Serialize};

use super::links::{Link, Links};
use super::netlink::{self, APPEND, Attributes, CREATE, EXCLUSIVE};

const NEW_PROPERTY: u16 = 108;
const DELETE_PROPERTY: u16 = 109;

/// Short enough for the name to be looked up with one `ioctl`.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub(crate) struct Mark([u8; 6]);

impl Mark {
    pub(crate) fn random() -> io::Result<Self> {
        let mut random = [0; 6];
        aws_lc_rs::rand::fill(&mut random).map_err(|_| io::Error::other("no randomness"))?;
        Ok(Self(random))
    }

    /// The index of the device that has it, in the namespace of `socket`.
    pub(crate) fn device(self, socket: impl AsFd) -> io::Result<u32> {
        Ok(rustix::net::netdevice::name_to_index(socket, &self.name())?)
    }

    pub(crate) fn put_on(self, link: &Link, links: &Links) -> io::Result<()> {
        self.change(NEW_PROPERTY, CREATE | EXCLUSIVE | APPEND, link.index, links)
    }

    /// Does nothing if no device has it.
    pub(crate) fn remove(self, links: &Links) -> io::Result<()> {
        self.device(links).map_or(Ok(()), |device| self.change(DELETE_PROPERTY, 0, device, links))
    }

    fn change(self, kind: u16, flags: u16, device: u32, links: &Links) -> io::Result<()> {
        let name = Attributes::new().text(libc::IFLA_ALT_IFNAME, &self.name());
        let header = [[0; 4], device.to_ne_bytes(), [0; 4], [0; 4]].concat();
        let properties = Attributes::new().nested(libc::IFLA_PROP_LIST, &name);
        netlink::request(&links.0, &[netlink::message(kind, flags, &header, &properties)])
    }

    fn name(self) -> String {
        self.0.iter().fold("cg-".to_owned(), |name, byte| format!("{name}{byte:02x}"))
    }
}
