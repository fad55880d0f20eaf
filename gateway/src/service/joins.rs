//! Requests to join. Anyone who can reach the port can make one, so they are few, slow and short-lived.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::{Greeting, Membership};
use crate::name::CellName;
use crate::port::network_of;
use crate::status::JoinRequest;

pub(super) const LIFE: Duration = Duration::from_mins(15);
pub(super) const MAX_WAITING: usize = 256;
const WINDOW: Duration = Duration::from_mins(1);
/// In one window: from one address or IPv6 network, and from all together.
const MAX_FROM_ONE: usize = 10;
const MAX_FROM_ALL: usize = 100;

#[derive(Default)]
pub(super) struct Joins {
    waiting: Vec<Join>,
    recent: VecDeque<(Instant, IpAddr)>,
}

struct Join {
    shown: JoinRequest,
    name: CellName,
    key: String,
    asked: Instant,
}

impl Joins {
    /// The code is the gateway's choice, and is told only to the holder of the key. No other machine can show it.
    pub(super) fn ask(&mut self, greeting: Greeting, key: &str, address: IpAddr, now: Instant) -> Membership {
        self.expire(now);
        if let Some(join) = self.waiting.iter().find(|join| join.key == key && join.name == greeting.machine)
        {
            return Membership::AwaitingApproval { code: join.shown.code.clone() };
        }
        let network = network_of(address);
        let from_one = self.recent.iter().filter(|(_, earlier)| *earlier == network).count();
        let mut random = [0; 4];
        if from_one >= MAX_FROM_ONE
            || self.recent.len() >= MAX_FROM_ALL
            || self.waiting.len() >= MAX_WAITING
            || aws_lc_rs::rand::fill(&mut random).is_err()
        {
            return Membership::TooManyRequests;
        }
        self.recent.push_back((now, network));
        self.waiting.retain(|join| join.key != key);

        let (code, Greeting { machine: name, version, system, .. }) = (hex::encode(random), greeting);
        let shown = JoinRequest {
            id: code.clone(),
            code: code.clone(),
            machine: name.to_string(),
            address,
            version,
            system,
        };
        self.waiting.push(Join { shown, name, key: key.to_owned(), asked: now });
        Membership::AwaitingApproval { code }
    }

    pub(super) fn all(&mut self, now: Instant) -> Vec<JoinRequest> {
        self.expire(now);
        self.waiting.iter().map(|join| join.shown.clone()).collect()
    }

    pub(super) fn code_of(&mut self, key: &str, now: Instant) -> Option<String> {
        self.expire(now);
        self.waiting.iter().find(|join| join.key == key).map(|join| join.shown.code.clone())
    }

    /// The machine's name and key.
    pub(super) fn find(&mut self, code: &str, now: Instant) -> Option<(CellName, String)> {
        self.expire(now);
        self.waiting
            .iter()
            .find(|join| join.shown.code == code)
            .map(|join| (join.name.clone(), join.key.clone()))
    }

    pub(super) fn remove(&mut self, code: &str) -> Option<JoinRequest> {
        self.waiting.extract_if(.., |join| join.shown.code == code).next().map(|join| join.shown)
    }

    fn expire(&mut self, now: Instant) {
        self.waiting.retain(|join| now - join.asked < LIFE);
        self.recent.retain(|(asked, _)| now - *asked < WINDOW);
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;

    #[test]
    fn requests_are_limited_by_network_and_expire() {
        let greeting =
            Greeting { machine: "m".parse().unwrap(), cell: None, version: "1".into(), system: "s".into() };
        let (mut joins, start) = (Joins::default(), Instant::now());
        let mut ask = |key: u16, network: u16, now| {
            let address = Ipv6Addr::new(0x2001, 0xdb8, 0, network, 0, 0, 0, key).into();
            joins.ask(greeting.clone(), &key.to_string(), address, now)
        };
        let first = ask(0, 1, start);
        assert!((1..10).all(|key| ask(key, 1, start) != Membership::TooManyRequests));

        assert_eq!([ask(10, 1, start), ask(0, 1, start)], [Membership::TooManyRequests, first]);
        assert_ne!(ask(11, 2, start), Membership::TooManyRequests);
        assert_ne!(ask(10, 1, start + WINDOW), Membership::TooManyRequests);
        assert_eq!((joins.all(start + LIFE).len(), joins.code_of("0", start + LIFE)), (1, None));
    }
}
