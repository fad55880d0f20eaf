//! How many file records a cell may make.

use std::time::{Duration, Instant};

use super::activity::{Activity, ActivityKind};

/// More than a large install makes, and then less than the log can take beside traffic.
const BURST: u32 = 200_000;
const PER_PERIOD: u32 = 1000;
pub(super) const PERIOD: Duration = Duration::from_secs(1);

pub(super) struct Allowance {
    left: u32,
    replenished: Instant,
    pub(super) missed: u64,
}

impl Default for Allowance {
    fn default() -> Self {
        Self { left: BURST, replenished: Instant::now(), missed: 0 }
    }
}

impl Allowance {
    /// Whether one more record may be made. If not, it is counted.
    pub(super) fn spend(&mut self) -> bool {
        let left = self.left.checked_sub(1);
        self.missed += u64::from(left.is_none());
        self.left = left.unwrap_or(0);
        left.is_some()
    }

    /// Whether a period has passed.
    pub(super) fn replenish(&mut self) -> bool {
        let periods = self.replenished.elapsed().as_secs() / PERIOD.as_secs();
        if periods > 0 {
            let earned = PER_PERIOD.saturating_mul(periods.try_into().unwrap_or(u32::MAX));
            (self.left, self.replenished) = (self.left.saturating_add(earned).min(BURST), Instant::now());
        }
        periods > 0
    }

    pub(super) fn take_missed(&mut self) -> Option<Activity> {
        let count = Some(std::mem::take(&mut self.missed)).filter(|&count| count > 0)?;
        Some(Activity::new(ActivityKind::MissedFiles).noting(format!(
            "up to {count} uses of files have no record: they could not be examined, or went past the limit of \
             {BURST} records and {PER_PERIOD} more a second"
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_off_and_counted() {
        let mut allowance = Allowance::default();
        assert_eq!((0..BURST + 7).filter(|_| allowance.spend()).count(), BURST as usize);
        assert!(allowance.take_missed().unwrap().note.unwrap().starts_with("up to 7 uses"));
        assert_eq!(allowance.take_missed(), None);
    }
}
