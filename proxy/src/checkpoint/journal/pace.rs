//! Slows a cell that floods its log with denials. Each is still recorded: only its answer waits.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// A thousand denials at once, and a thousand a second after that.
const BURST: Duration = Duration::from_secs(1);
const COST: Duration = Duration::from_millis(1);
const MAX_WAIT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Pace {
    /// When the denials so far will have been paid for.
    paid_at: Mutex<Option<Instant>>,
}

impl Pace {
    /// Counts one denial, and says how long its answer must wait.
    pub(super) fn charge(&self, now: Instant) -> Duration {
        let mut paid_at = self.paid_at.lock();
        let later = paid_at.map_or(now, |at| at.max(now)) + COST;
        paid_at.insert(later.min(now + BURST + MAX_WAIT)).saturating_duration_since(now + BURST)
    }

    pub(super) fn debt(&self, now: Instant) -> Duration {
        self.paid_at.lock().map_or(Duration::ZERO, |at| at.saturating_duration_since(now + BURST))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_free_and_a_flood_waits_its_turn_until_it_stops() {
        let (pace, now) = (Pace::default(), Instant::now());
        let waits: Vec<Duration> = (0..100_000).map(|_| pace.charge(now)).collect();

        assert_eq!([waits[999], waits[1000], waits[1999]], [Duration::ZERO, COST, BURST]);
        assert_eq!(pace.debt(now), MAX_WAIT);
        assert_eq!(pace.debt(now + MAX_WAIT), Duration::ZERO);
    }
}
