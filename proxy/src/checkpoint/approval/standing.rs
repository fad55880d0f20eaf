//! The owner's answers that outlast their questions.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::{Lasts, Topic};

/// By the key of the topic that each covers, with the time from which it lasts.
#[derive(Default)]
pub(super) struct Standings(HashMap<Vec<u8>, (Standing, Instant)>);

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Standing {
    /// Of its question.
    pub(super) id: Arc<str>,
    pub(super) approves: bool,
    pub(super) lasts: Lasts,
}

/// The answers that stand, on their way to the process that takes the cell over.
#[derive(Deserialize, Serialize)]
pub struct StandingAnswers(Vec<(Vec<u8>, Standing)>);

impl Standings {
    pub(super) fn insert(&mut self, covered: &Topic, standing: Standing) {
        self.0.insert(covered.key(), (standing, Instant::now()));
    }

    /// The narrowest answer that covers `topic`. One for a single attempt is used up.
    pub(super) fn take(&mut self, topic: &Topic, is_about_connection: bool) -> Option<Standing> {
        self.0.retain(|_, (it, since)| !matches!(it.lasts, Lasts::For(time) if since.elapsed() >= time));
        let key = topic.key();
        if self.0.get(&key).is_some_and(|(it, _)| it.lasts == Lasts::Once) {
            return self.0.remove(&key).map(|(it, _)| it);
        }
        let wider = [Some(topic.whatever_its_bytes()), is_about_connection.then(|| topic.whole_connection())];
        let mut covering = wider.iter().flatten().filter_map(|it| Some(&self.0.get(&it.key())?.0));
        covering.find(|it| it.lasts != Lasts::Once).cloned()
    }

    pub(super) fn withdraw(&mut self, id: &str) -> bool {
        self.0.extract_if(|_, (standing, _)| *standing.id == *id).count() > 0
    }

    /// The lasting ones stay here too, for open connections. One for a single attempt must be in one place.
    pub(super) fn hand_over(&mut self) -> StandingAnswers {
        let from_now = |(key, (standing, since)): (&Vec<u8>, &(Standing, Instant))| {
            let mut standing = standing.clone();
            if let Lasts::For(time) = &mut standing.lasts {
                *time = time.saturating_sub(since.elapsed());
            }
            (key.clone(), standing)
        };
        let answers = self.0.iter().map(from_now).collect();
        self.0.retain(|_, (it, _)| it.lasts != Lasts::Once);
        StandingAnswers(answers)
    }

    pub(super) fn take_over(&mut self, StandingAnswers(answers): StandingAnswers) {
        self.0.extend(answers.into_iter().map(|(key, standing)| (key, (standing, Instant::now()))));
    }
}
