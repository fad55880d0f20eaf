//! One cell's questions to its owner, and the answers that stand.

mod topic;
mod waiter;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cellgate_audit::LogError;
use cellgate_policy_lang::{Denial, Permit, Question, Reason};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

pub use self::topic::Pending;
use self::topic::Topic;
pub(crate) use self::waiter::{Halt, Waiter};
use crate::fault::Fault;
use crate::journal::{Attempt, Journal};

const MOST_QUESTIONS: usize = 64;
/// A question that is not repeated for this long gives up its place.
const QUESTION_LIFE: Duration = Duration::from_hours(1);

/// What the owner says to a question.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Answer {
    /// Otherwise it is rejected.
    pub approves: bool,
    /// For the cell's life. Otherwise, for what is waiting now or, if nothing is, for the next attempt.
    pub always: bool,
}

/// Proof of the owner's approval of one topic, with the id of the question that they answered.
#[derive(Clone)]
pub(crate) struct Pass {
    pub(crate) id: Arc<str>,
    topic: Arc<Topic>,
}

pub(crate) struct Approvals {
    journal: Arc<Journal>,
    patience: Duration,
    on_question: Option<mpsc::Sender<Pending>>,
    policy_changed: watch::Sender<()>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    open: Vec<Open>,
    standing: HashMap<Topic, (Answer, Arc<str>)>,
}

struct Open {
    pass: Pass,
    shown: Pending,
    is_about_connection: bool,
    /// The first attempt that raised it.
    attempt: Attempt,
    repeated: Instant,
    /// Has a receiver for each attempt that is waiting.
    approved: watch::Sender<Option<bool>>,
}

impl Approvals {
    pub(crate) fn new(
        journal: Arc<Journal>,
        patience: Duration,
        on_question: Option<mpsc::Sender<Pending>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            journal,
            patience,
            on_question,
            policy_changed: watch::Sender::new(()),
            state: Mutex::default(),
        })
    }

    /// Turns the policy's denial into a permit if the owner has approved it, and otherwise asks or refuses.
    pub(crate) fn consult(
        self: &Arc<Self>,
        attempt: &Attempt,
        denial: Denial,
        held: Option<Pass>,
    ) -> Result<(Permit, Pass), Halt> {
        let question = denial.into_question().map_err(|denial| self.refuse(attempt, denial.into()))?;
        let topic = Arc::new(Topic::of(attempt, &question));
        if let Some(pass) = held.filter(|pass| pass.topic == topic) {
            return Ok((question.approved(), pass));
        }
        let mut state = self.state.lock();
        match state.take_standing(&topic, question.is_about_connection()) {
            Some((true, id)) => Ok((question.approved(), Pass { id, topic })),
            Some((false, id)) => Err(self.refuse(attempt, rejected(&id, question.rule()))),
            None => {
                let open = self.raise(&mut state.open, attempt, &question, topic)?;
                Err(Halt::Held(Box::new(Waiter::new(self, attempt, open))))
            }
        }
    }

    fn raise<'a>(
        &self,
        all: &'a mut Vec<Open>,
        attempt: &Attempt,
        question: &Question,
        topic: Arc<Topic>,
    ) -> Result<&'a Open, Halt> {
        all.retain(Open::is_live);
        if all.len() < MOST_QUESTIONS && !all.iter().any(|open| open.pass.topic == topic) {
            let shown = self.journal.record_question(attempt, question).map_err(Halt::Refused)?;
            if let Some(notifier) = &self.on_question {
                // A notifier that has fallen behind misses some. `pending` still has them all.
                notifier.try_send(shown.clone()).unwrap_or_default();
            }
            all.push(Open {
                pass: Pass { id: shown.id.as_str().into(), topic: Arc::clone(&topic) },
                shown,
                is_about_connection: question.is_about_connection(),
                attempt: attempt.clone(),
                repeated: Instant::now(),
                approved: watch::Sender::new(None),
            });
        }
        let Some(open) = all.iter_mut().find(|open| open.pass.topic == topic) else {
            let limit = format!(
                "The cell already has {MOST_QUESTIONS} questions that its owner has not answered, which is the limit."
            );
            return Err(self.refuse(attempt, Fault::new(Reason::LimitExceeded, limit)));
        };
        open.shown.count += 1;
        open.repeated = Instant::now();
        Ok(open)
    }

    fn refuse(&self, attempt: &Attempt, fault: Fault) -> Halt {
        Halt::Refused(self.journal.refuse(attempt, fault))
    }

    pub(crate) fn pending(&self) -> Vec<Pending> {
        let state = self.state.lock();
        let live = state.open.iter().filter(|open| open.is_live());
        live.map(|open| Pending { waiting: open.approved.receiver_count(), ..open.shown.clone() }).collect()
    }

    /// An answer takes effect only once it is in the log. `None` if there is no such question.
    pub(crate) fn answer(&self, id: &str, answer: Answer) -> Result<Option<Pending>, LogError> {
        let state = &mut *self.state.lock();
        let Some(open) = state.open.iter().find(|open| open.shown.id == id) else { return Ok(None) };
        self.journal.record_answer(&open.attempt, &open.shown, answer)?;

        let (shown, topic) = (open.shown.clone(), &*open.pass.topic);
        let is_wide = answer.always && open.is_about_connection;
        let settled = if is_wide { topic.whole_connection() } else { topic.clone() };
        let waiting = open.approved.receiver_count();
        let is_settled = |other: &mut Open| {
            *other.pass.topic == settled
                || (is_wide && other.is_about_connection && other.pass.topic.whole_connection() == settled)
        };
        for open in state.open.extract_if(.., is_settled) {
            open.approved.send_replace(Some(answer.approves));
        }
        if answer.always || (answer.approves && waiting == 0) {
            state.standing.insert(settled, (answer, id.into()));
        }
        Ok(Some(Pending { waiting, ..shown }))
    }

    /// Has all that is waiting put to the policy again.
    pub(crate) fn decide_again(&self) {
        self.policy_changed.send_replace(());
    }

    pub(crate) fn forget_all(&self) {
        *self.state.lock() = State::default();
    }
}

impl State {
    /// Whether the owner approved, and the question's id. An answer for one attempt is used up.
    fn take_standing(&mut self, topic: &Topic, is_about_connection: bool) -> Option<(bool, Arc<str>)> {
        let wide = is_about_connection.then(|| topic.whole_connection());
        let wide = wide.filter(|wide| self.standing.get(wide).is_some_and(|(answer, _)| answer.always));
        let topic = wide.as_ref().filter(|_| !self.standing.contains_key(topic)).unwrap_or(topic);
        let (answer, id) = self.standing.get(topic)?.clone();
        if !answer.always {
            self.standing.remove(topic);
        }
        Some((answer.approves, id))
    }
}

impl Open {
    fn is_live(&self) -> bool {
        self.approved.receiver_count() > 0 || self.repeated.elapsed() < QUESTION_LIFE
    }
}

fn rejected(id: &str, rule: &str) -> Fault {
    Fault::about_question(Reason::DeniedByRule, id, rule, "The owner was asked, and rejected this.".into())
}
