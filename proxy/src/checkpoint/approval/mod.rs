//! One cell's questions to its owner, and the answers that stand.

mod topic;
mod waiter;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cellgate_audit::{LogError, Reply};
use cellgate_policy_lang::{Question, Reason, Terms};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

pub use self::topic::Pending;
use self::topic::Topic;
pub(super) use self::waiter::Waiter;
use super::action::Attempt;
use super::journal::Journal;
use super::{Fault, Refusal};

const MAX_QUESTIONS: usize = 64;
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

/// Proof that the owner approved one topic. It is made only of an answer that is in the log.
#[derive(Clone)]
pub(super) struct Approval {
    id: Arc<str>,
    topic: Arc<Topic>,
}

/// A question, beside the owner's approval of it.
pub(super) struct Approved {
    question: Question,
    approval: Approval,
}

pub(super) enum Consulted {
    Approved(Approved),
    Held(Box<Waiter>),
}

pub(super) struct Approvals {
    journal: Arc<Journal>,
    on_question: Option<mpsc::Sender<Pending>>,
    policy_changed: watch::Sender<()>,
    /// Held from finding a question to settling it, so that it gets one answer.
    answering: tokio::sync::Mutex<()>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    open: Vec<Open>,
    standing: HashMap<Topic, (Answer, Arc<str>)>,
}

struct Open {
    topic: Arc<Topic>,
    shown: Pending,
    is_about_connection: bool,
    /// The first attempt that raised it.
    attempt: Attempt,
    repeated: Instant,
    /// Has a receiver for each attempt that is waiting. A rejection is `Some(None)`.
    answered: watch::Sender<Option<Option<Approval>>>,
}

impl Approved {
    pub(super) fn terms(&self) -> &Terms {
        self.question.terms()
    }

    pub(super) fn id(&self) -> &str {
        &self.approval.id
    }
}

impl Approvals {
    pub(super) fn new(journal: Arc<Journal>, on_question: Option<mpsc::Sender<Pending>>) -> Arc<Self> {
        let (policy_changed, answering, state) = Default::default();
        Arc::new(Self { journal, on_question, policy_changed, answering, state })
    }

    /// Finds the owner's answer to a question, or asks it. `held` is one that was given to this very attempt,
    /// and `earlier` to the step before it.
    pub(super) fn consult(
        self: &Arc<Self>,
        attempt: &Attempt,
        question: Question,
        held: Option<Approval>,
        earlier: Option<&Approved>,
    ) -> Result<Consulted, Refusal> {
        let topic = Arc::new(Topic::of(attempt, &question));
        let covers = |Approved { question: asked, approval }: &&Approved| {
            let is_wide = asked.is_about_connection() && question.is_about_connection();
            approval.topic == topic
                || (is_wide && approval.topic.whole_connection() == topic.whole_connection())
        };
        let carried = earlier.filter(covers).map(|earlier| earlier.approval.clone());
        if let Some(approval) = held.filter(|approval| approval.topic == topic).or(carried) {
            return Ok(Consulted::Approved(Approved { question, approval }));
        }
        let mut state = self.state.lock();
        match state.take_standing(&topic, question.is_about_connection()) {
            Some((true, id)) => {
                Ok(Consulted::Approved(Approved { question, approval: Approval { id, topic } }))
            }
            Some((false, id)) => Err(self.journal.refuse(attempt, rejected(&id, question.rule()), None)),
            None => {
                let open = self.raise(&mut state.open, attempt, &question, topic)?;
                Ok(Consulted::Held(Box::new(Waiter::new(self, attempt, open))))
            }
        }
    }

    fn raise<'a>(
        &self,
        all: &'a mut Vec<Open>,
        attempt: &Attempt,
        question: &Question,
        topic: Arc<Topic>,
    ) -> Result<&'a Open, Refusal> {
        all.retain(Open::is_live);
        if all.len() < MAX_QUESTIONS && !all.iter().any(|open| open.topic == topic) {
            let shown = Pending {
                opens_private: question.terms().opens_private(),
                ..self.journal.ask(attempt, question)?
            };
            if self.on_question.as_ref().is_some_and(|notifier| notifier.try_send(shown.clone()).is_err()) {
                tracing::debug!("the notifier has fallen behind, and only `pending` shows this question");
            }
            all.push(Open {
                topic: Arc::clone(&topic),
                shown,
                is_about_connection: question.is_about_connection(),
                attempt: attempt.clone(),
                repeated: Instant::now(),
                answered: watch::Sender::new(None),
            });
        }
        let Some(open) = all.iter_mut().find(|open| open.topic == topic) else {
            let limit = format!(
                "The cell already has {MAX_QUESTIONS} questions that its owner has not answered, which is the limit."
            );
            return Err(self.journal.refuse(attempt, Fault::new(Reason::LimitExceeded, limit), None));
        };
        open.shown.count += 1;
        open.repeated = Instant::now();
        Ok(open)
    }

    pub(super) fn pending(&self) -> Vec<Pending> {
        let state = self.state.lock();
        let live = state.open.iter().filter(|open| open.is_live());
        live.map(|open| Pending { waiting: open.answered.receiver_count(), ..open.shown.clone() }).collect()
    }

    /// An answer takes effect only once it is in the log. `None` if there is no such question.
    pub(super) async fn answer(&self, id: &str, answer: Answer) -> Result<Option<Pending>, LogError> {
        let _one_at_a_time = self.answering.lock().await;
        let asked = self.state.lock().find(id).map(|open| (open.attempt.clone(), open.shown.clone()));
        let Some((attempt, shown)) = asked else { return Ok(None) };
        let reply = match (answer.approves, answer.always) {
            (true, false) => Reply::ApprovedOnce,
            (true, true) => Reply::Approved,
            (false, false) => Reply::RejectedOnce,
            (false, true) => Reply::Rejected,
        };
        self.journal.answer(attempt, shown, reply).await?;
        Ok(self.state.lock().settle(id, answer))
    }

    /// Has all that is waiting put to the policy again.
    pub(super) fn decide_again(&self) {
        self.policy_changed.send_replace(());
    }

    pub(super) fn forget_all(&self) {
        *self.state.lock() = State::default();
    }
}

impl State {
    fn find(&self, id: &str) -> Option<&Open> {
        self.open.iter().find(|open| open.shown.id == id)
    }

    /// Acts on an answer that is in the log.
    fn settle(&mut self, id: &str, answer: Answer) -> Option<Pending> {
        let open = self.find(id)?;
        let shown = Pending { waiting: open.answered.receiver_count(), ..open.shown.clone() };
        let is_wide = answer.always && open.is_about_connection;
        let settled = if is_wide { open.topic.whole_connection() } else { Topic::clone(&open.topic) };
        let is_settled = |other: &mut Open| {
            *other.topic == settled
                || (is_wide && other.is_about_connection && other.topic.whole_connection() == settled)
        };
        for Open { shown, topic, answered, .. } in self.open.extract_if(.., is_settled) {
            answered.send_replace(Some(answer.approves.then(|| Approval { id: shown.id.into(), topic })));
        }
        if answer.always || (answer.approves && shown.waiting == 0) {
            self.standing.insert(settled, (answer, id.into()));
        }
        Some(shown)
    }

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
        self.answered.receiver_count() > 0 || self.repeated.elapsed() < QUESTION_LIFE
    }
}

fn rejected(id: &str, rule: &str) -> Fault {
    Fault::about_question(Reason::DeniedByRule, id, rule, "The owner was asked, and rejected this.".into())
}
