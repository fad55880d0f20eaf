//! Which ports of `localhost` a cell dialled in vain, where it probably meant the host's.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use parking_lot::Mutex;

/// From here on, ports are usually the kernel's choice, and nobody's service.
const FIRST_EPHEMERAL: u16 = 32768;
/// Looking costs the cell's program milliseconds, so each port is looked at once, and only this many.
const MAX_PORTS: usize = 256;
const LISTEN: &str = "0A";

/// Each port that the cell has dialled on its loopback, and whether nothing listened there the first time.
#[derive(Clone, Default)]
pub(crate) struct LocalDials(Arc<Mutex<BTreeMap<u16, bool>>>);

impl LocalDials {
    /// `process` is about to dial `port`. `is_tcp` is asked only if that is news.
    pub(crate) fn note(&self, process: i32, port: u16, is_tcp: impl FnOnce() -> bool) {
        let mut dialled = self.0.lock();
        if port < FIRST_EPHEMERAL && dialled.len() < MAX_PORTS && !dialled.contains_key(&port) && is_tcp() {
            dialled.insert(port, !listening(&process.to_string()).contains(&port));
        }
    }

    /// The host is looked at only now, so that a cell learns nothing of it from how long a call takes.
    pub(crate) fn meant_for_host(&self) -> Vec<u16> {
        let refused: BTreeSet<u16> =
            self.0.lock().iter().filter(|(_, refused)| **refused).map(|(port, _)| *port).collect();
        if refused.is_empty() {
            Vec::new()
        } else {
            refused.intersection(&listening("self")).copied().collect()
        }
    }
}

/// The ports that answer on the loopback of that process's network. The kernel lists listeners first.
fn listening(process: &str) -> BTreeSet<u16> {
    let tables = ["tcp", "tcp6"]
        .into_iter()
        .filter_map(|table| File::open(format!("/proc/{process}/net/{table}")).ok());
    let listeners = tables.flat_map(|table| {
        let lines = BufReader::new(table).lines().map_while(Result::ok).skip(1);
        lines.take_while(|line| line.split_whitespace().nth(3) == Some(LISTEN))
    });
    listeners.filter_map(|line| loopback_port(line.split_whitespace().nth(1)?)).collect()
}

/// From `ADDRESS:PORT` in hexadecimal, where each four bytes of the address are in the host's order.
fn loopback_port(local: &str) -> Option<u16> {
    let (address, port) = local.split_once(':')?;
    let word = |at| u32::from_str_radix(address.get(at..at + 8)?, 16).ok().map(u32::to_ne_bytes);
    let address: IpAddr =
        match (0..address.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.as_slice() {
            [only] => Ipv4Addr::from(*only).into(),
            words => Ipv6Addr::from(<[u8; 16]>::try_from(words.concat()).ok()?).to_canonical(),
        };
    u16::from_str_radix(port, 16).ok().filter(|_| address.is_loopback() || address.is_unspecified())
}
