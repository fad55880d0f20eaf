//! Which lookups go on record. One that a connection follows needs no record of its own, since the connection's
//! names the host. The rest are merged, so that a cell can write some twenty a minute and no more.

use std::time::{Duration, Instant};

use cellgate_audit::RecentNames;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

/// How long a name has to be dialled.
const WAIT: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(250);
const MAX_WAITING: usize = 256;
/// In each window, this many names get a record each, and all other lookups share one.
const WINDOW: Duration = Duration::from_mins(1);
const MAX_NAMED: usize = 20;

/// Queries that no connection followed. Its name comes from the cell.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Lookup {
    /// What was asked for or, if it is merged, the last such name.
    pub name: String,
    /// How many queries it stands for.
    pub count: u64,
    /// They were for other names too.
    pub is_merged: bool,
    /// It belongs to a burst of odd names.
    pub is_odd: bool,
}

#[derive(Default)]
pub(super) struct Lookups {
    state: Mutex<State>,
    asked: Notify,
}

#[derive(Default)]
struct State {
    /// The oldest first.
    waiting: Vec<Waiting>,
    recent: RecentNames,
    /// What `recent` counts its time from.
    epoch: Option<Instant>,
    window: Option<Window>,
    merged: Option<Lookup>,
}

struct Waiting {
    name: String,
    count: u64,
    since: Instant,
    is_dialled: bool,
}

struct Window {
    start: Instant,
    named: Vec<String>,
    has_shown_burst: bool,
}

impl Lookups {
    pub(super) fn asked(&self, name: String) {
        self.state.lock().asked(name, Instant::now());
        self.asked.notify_one();
    }

    pub(super) fn dialled(&self, name: &str) {
        self.state.lock().dialled(name);
    }

    /// Never returns, and sleeps while nothing waits.
    pub(super) async fn report(&self, record: impl Fn(Lookup)) {
        loop {
            if self.state.lock().is_idle() {
                self.asked.notified().await;
                tokio::time::sleep(WAIT - TICK).await;
            }
            tokio::time::sleep(TICK).await;
            let due = self.state.lock().take(Instant::now(), false);
            due.into_iter().for_each(&record);
        }
    }

    pub(super) fn rest(&self) -> Vec<Lookup> {
        self.state.lock().take(Instant::now(), true)
    }
}

impl State {
    fn asked(&mut self, name: String, now: Instant) {
        if let Some(known) = self.waiting.iter_mut().find(|known| known.name == name) {
            known.count += 1;
        } else if self.waiting.len() < MAX_WAITING {
            self.waiting.push(Waiting { name, count: 1, since: now, is_dialled: false });
        } else {
            self.merge(name, 1);
        }
    }

    fn dialled(&mut self, name: &str) {
        self.waiting.iter_mut().filter(|it| it.name == name).for_each(|it| it.is_dialled = true);
    }

    fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.merged.is_none()
    }

    fn merge(&mut self, name: String, count: u64) {
        let count = count + self.merged.as_ref().map_or(0, |merged| merged.count);
        self.merged = Some(Lookup { name, count, is_merged: true, is_odd: false });
    }

    fn take(&mut self, now: Instant, is_last: bool) -> Vec<Lookup> {
        let mut records = Vec::new();
        if self.window.take_if(|window| now - window.start >= WINDOW).is_some() {
            records.extend(self.merged.take());
        }
        let due: Vec<_> = self.waiting.extract_if(.., |it| is_last || now - it.since >= WAIT).collect();
        for Waiting { name, count, since, .. } in due.into_iter().filter(|it| !it.is_dialled) {
            let age = since - *self.epoch.get_or_insert(since);
            let is_in_burst = self.recent.add(age.as_millis().try_into().unwrap_or(i64::MAX), &name);
            let window = self.window_at(now);
            let is_odd = is_in_burst && !std::mem::replace(&mut window.has_shown_burst, true);
            if is_odd || (window.named.len() < MAX_NAMED && !window.named.contains(&name)) {
                window.named.push(name.clone());
                records.push(Lookup { name, count, is_merged: false, is_odd });
            } else {
                self.merge(name, count);
            }
        }
        if is_last {
            records.extend(self.merged.take());
        } else if self.merged.is_some() {
            self.window_at(now);
        }
        records
    }

    fn window_at(&mut self, now: Instant) -> &mut Window {
        self.window.get_or_insert(Window { start: now, named: Vec::new(), has_shown_burst: false })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_is_dialled_has_no_record_and_repeats_are_merged() {
        let (mut state, now) = (State::default(), Instant::now());
        ["api.test", "alone.test", "alone.test"].into_iter().for_each(|it| state.asked(it.into(), now));
        state.dialled("api.test");
        state.asked("api.test".into(), now);
        assert!(state.take(now + TICK, false).is_empty());
        let shown =
            |it: Vec<Lookup>| Vec::from_iter(it.into_iter().map(|it| (it.name, it.count, it.is_merged)));
        assert_eq!(shown(state.take(now + WAIT, false)), [("alone.test".into(), 2, false)]);

        state.asked("alone.test".into(), now + WAIT);
        assert!(state.take(now + WINDOW, false).is_empty());
        assert_eq!(shown(state.take(now + WINDOW + WAIT, false)), [("alone.test".into(), 1, true)]);
        assert!(state.is_idle());
    }

    #[test]
    fn a_flood_is_counted_exactly_in_a_few_records_a_minute_with_its_sign() {
        let (mut state, start, mut records) = (State::default(), Instant::now(), Vec::new());
        for number in 0..12_000 {
            let now = start + Duration::from_millis(number * 10);
            // A cell cannot use up the window first, to keep its sign off the record.
            let name = if number < 30 { format!("plain{number}.org") } else { format!("{number}.drop.test") };
            state.asked(name, now);
            records.extend(state.take(now, number == 11_999));
        }
        assert_eq!(records.iter().map(|it| it.count).sum::<u64>(), 12_000);
        assert_eq!(records.iter().filter(|it| it.is_odd).count(), 2);
        assert!(records.len() <= 2 * (MAX_NAMED + 2), "{}", records.len());
    }
}
