//! The records that socket marks refer to.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use cellgate_policy_lang::Program;

/// A record expires after this many later ones, far more than can wait to be accepted.
const LIFETIME: u32 = 1 << 16;

#[derive(Default)]
pub(super) struct Marks {
    latest: u32,
    records: HashMap<u32, Record>,
}

struct Record {
    program: Arc<Program>,
    destination: SocketAddr,
}

impl Marks {
    /// Never 0, which is what an unmarked socket has.
    pub(super) fn issue(&mut self, program: Arc<Program>, destination: SocketAddr) -> u32 {
        self.latest = self.latest.checked_add(1).unwrap_or(1);
        self.records.remove(&self.latest.wrapping_sub(LIFETIME));
        self.records.insert(self.latest, Record { program, destination });
        self.latest
    }

    /// A mark is good for one connection, to the address that its program asked for.
    pub(super) fn redeem(&mut self, mark: u32, dialled: SocketAddr) -> Option<Arc<Program>> {
        let Record { program, destination } = self.records.remove(&mark)?;
        ((destination.ip(), destination.port()) == (dialled.ip().to_canonical(), dialled.port()))
            .then_some(program)
    }

    pub(super) fn peek(&self, mark: u32) -> Option<Arc<Program>> {
        self.records.get(&mark).map(|record| Arc::clone(&record.program))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_is_good_once_for_its_destination_until_it_expires() {
        let (here, there) = ("192.0.2.1:443".parse().unwrap(), "192.0.2.2:443".parse().unwrap());
        let mut marks = Marks::default();
        let [used, diverted, forgotten] = [(); 3].map(|()| marks.issue(Arc::default(), here));

        assert!(marks.redeem(0, here).is_none());
        assert!(marks.redeem(used, here).is_some());
        assert!(marks.redeem(used, here).is_none());
        assert!(marks.redeem(diverted, there).is_none());

        assert!(marks.peek(forgotten).is_some());
        (0..LIFETIME).for_each(|_| _ = marks.issue(Arc::default(), here));
        assert!(marks.redeem(forgotten, here).is_none());
        assert_eq!(marks.records.len(), LIFETIME as usize);
    }
}
