//! The bounded table of which name has which made-up address.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use cellgate_policy_lang::{DnsName, Host};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

const MAX_NAMES: usize = 65_536;
/// A name is live for this long after it was last looked up or dialled: far past its TTL, for careless caches.
const LIFE: Duration = Duration::from_mins(30);
/// How many entries one query may examine for a dead one, once the table is full.
const SWEEP: usize = 256;

pub(super) struct Names {
    pool: Ipv4Net,
    own_address: IpAddr,
    /// Where in the pool offsets begin. They wrap round at its end.
    start: u32,
    /// By offset. An address that is never given out has no entry.
    entries: Vec<Option<Entry>>,
    offsets: HashMap<DnsName, usize>,
    hand: usize,
    /// Another process gives the addresses out now.
    is_frozen: bool,
}

/// Which name has which address, on its way to another process.
#[derive(Deserialize, Serialize)]
pub struct GivenNames {
    pool: String,
    start: u32,
    names: Vec<Option<String>>,
}

struct Entry {
    name: DnsName,
    used: Instant,
}

impl Names {
    pub(super) fn new(pool: Ipv4Net, own_address: IpAddr, start: u32) -> Self {
        Self {
            pool,
            own_address,
            start,
            entries: Vec::new(),
            offsets: HashMap::new(),
            hand: 0,
            is_frozen: false,
        }
    }

    pub(super) fn hand_over(&mut self) -> GivenNames {
        self.is_frozen = true;
        let names = self.entries.iter().map(|entry| Some(entry.as_ref()?.name.as_str().to_owned())).collect();
        GivenNames { pool: self.pool.to_string(), start: self.start, names }
    }

    /// Addresses from another pool then lead nowhere, as after a restart.
    pub(super) fn take_over(&mut self, given: GivenNames, now: Instant) {
        if given.pool != self.pool.to_string() {
            return;
        }
        let entry = |text: Option<String>| match text?.parse() {
            Ok(Host::Name(name)) => Some(Entry { name, used: now }),
            _ => None,
        };
        (self.start, self.entries) = (given.start, given.names.into_iter().map(entry).collect());
        let offset = |(at, entry): (usize, &Option<Entry>)| Some((entry.as_ref()?.name.clone(), at));
        self.offsets = self.entries.iter().enumerate().filter_map(offset).collect();
    }

    pub(super) fn name_at(&mut self, address: Ipv4Addr, now: Instant) -> Option<DnsName> {
        let offset = address.to_bits().wrapping_sub(self.start) & self.pool.hostmask().to_bits();
        self.pool.contains(&address).then_some(())?;
        let entry = self.entries.get_mut(offset as usize)?.as_mut()?;
        entry.used = now;
        Some(entry.name.clone())
    }

    /// `None` if every address belongs to a live name.
    pub(super) fn address_of(&mut self, name: DnsName, now: Instant) -> Option<Ipv4Addr> {
        let known = self.offsets.get(&name).copied();
        (known.is_some() || !self.is_frozen).then_some(())?;
        let offset = known.or_else(|| self.unused_offset()).or_else(|| self.reclaimed_offset(now))?;
        *self.entries.get_mut(offset)? = Some(Entry { name: name.clone(), used: now });
        self.offsets.insert(name, offset);
        self.address_at(offset)
    }

    pub(super) fn count(&self) -> usize {
        self.offsets.len()
    }

    fn unused_offset(&mut self) -> Option<usize> {
        while self.offsets.len() < MAX_NAMES {
            let offset = self.entries.len();
            let address = self.address_at(offset)?;
            self.entries.push(None);
            // Some clients refuse what looks like a network or broadcast address.
            if IpAddr::V4(address) != self.own_address && !matches!(address.octets(), [.., 0 | 255]) {
                return Some(offset);
            }
        }
        None
    }

    fn reclaimed_offset(&mut self, now: Instant) -> Option<usize> {
        (0..SWEEP).find_map(|_| {
            self.hand = (self.hand + 1).checked_rem(self.entries.len())?;
            let dead = self.entries.get_mut(self.hand)?.take_if(|entry| now - entry.used > LIFE)?;
            self.offsets.remove(&dead.name)
        })
    }

    fn address_at(&self, offset: usize) -> Option<Ipv4Addr> {
        let last = self.pool.hostmask().to_bits();
        let offset = u32::try_from(offset).ok().filter(|offset| *offset <= last)?;
        Some(Ipv4Addr::from_bits(self.pool.network().to_bits() | (offset.wrapping_add(self.start) & last)))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn name(number: usize) -> DnsName {
        let Ok(Host::Name(name)) = format!("host{number}.test").parse() else { panic!() };
        name
    }

    #[test]
    fn a_full_table_refuses_new_names_until_an_old_one_is_dead() {
        let mut names = Names::new("198.18.0.0/24".parse().unwrap(), "198.18.0.1".parse().unwrap(), 1000);
        let start = Instant::now();
        let given: Vec<Ipv4Addr> =
            (0..253).map(|number| names.address_of(name(number), start).unwrap()).collect();

        assert_eq!(given.iter().collect::<HashSet<_>>().len(), 253);
        assert!(given.iter().all(|address| !matches!(address.octets()[3], 0 | 1 | 255)));
        assert_eq!(names.address_of(name(253), start + LIFE), None);

        for &address in &given[1..] {
            names.name_at(address, start + LIFE).unwrap();
        }
        let later = start + LIFE + Duration::from_secs(1);
        assert_eq!(names.address_of(name(253), later), Some(given[0]));
        assert_eq!(names.name_at(given[0], later), Some(name(253)));
        assert_eq!(names.address_of(name(0), later), None);
    }
}
