//! One cell's questions to its owner, and the answers that stand.

mod preview;
mod standing;
mod topic;
mod waiter;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use cellgate_audit::{LogError, Reply};
use cellgate_policy_lang::{Question, Reason, Terms};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

pub(crate) use self::preview::{MAX_READ, Preview};
pub use self::standing::StandingAnswers;
use self::standing::{Standing, Standings};
pub use self::topic::Pending;
use self::topic::Topic;
pub(super) use self::waiter::Waiter;
use super::action::Attempt;
use super::journal::Journal;
use super::{Fault, Refusal};

const MAX_QUESTIONS: usize = 64;
/// What one question keeps of its request, outside the cell's memory budget.
const MAX_NAMES: usize = 64 << 10;
/// A question that is not repeated for this long gives up its place.
const QUESTION_LIFE: Duration = Duration::from_hours(1);

/// What the owner says to a question.
#[derive(Clone, Debug, Eq, PartialEq, serde::Deserialize, serde::Serialize)]
pub struct Answer {
    /// Otherwise it is rejected.
    pub approves: bool,
    /// What it covers.
    pub lasts: Lasts,
    /// Who gave it, for the log.
    pub approver: String,
}

/// What an answer covers.
#[derive(Clone, Copy, Debug, Eq, PartialEq, serde::Deserialize, serde::Serialize)]
pub enum Lasts {
    /// One request with the bytes that were shown, or the connections that are held. If nothing is held, the next.
    Once,
    /// For this long, all that has the same program, host, method, path and action, whatever its values.
    For(Duration),
    /// The same, for the cell's life.
    Always,
}

/// Proof that the owner approved one topic. It is made only of an answer that is in the log.
#[derive(Clone)]
pub(super) struct Approval {
    id: Arc<str>,
    topic: Arc<Topic>,
    /// Present if only one of those that wait may use it, and set by the first.
    is_used: Option<Arc<AtomicBool>>,
}

/// A question, beside the owner's approval of it.
pub(super) struct Approved {
    question: Question,
    approval: Approval,
}

pub(super) enum Consulted {
    Approved(Box<Approved>),
    Held(Box<Waiter>),
    NeedsPreview,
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
    standing: Standings,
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

    /// For the next look at the same action, which has already used up any answer for one attempt.
    pub(super) fn kept(&self) -> Approval {
        Approval { is_used: None, ..self.approval.clone() }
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
        preview: Option<&Preview>,
        held: Option<Approval>,
        earlier: Option<&Approved>,
    ) -> Result<Consulted, Refusal> {
        let topic = Arc::new(Topic::of(attempt, &question, preview));
        let is_first = |it: &Approval| it.is_used.as_ref().is_none_or(|it| !it.swap(true, Ordering::Relaxed));
        let covers = |Approved { question: asked, approval }: &&Approved| {
            let is_wide = asked.is_about_connection() && question.is_about_connection();
            approval.topic == topic
                || (is_wide && approval.topic.whole_connection() == topic.whole_connection())
        };
        let carried = earlier.filter(covers).map(|earlier| earlier.approval.clone());
        if let Some(approval) = held.filter(|approval| approval.topic == topic).filter(is_first).or(carried) {
            return Ok(Consulted::Approved(Box::new(Approved { question, approval })));
        }
        let mut state = self.state.lock();
        match (state.standing.take(&topic, question.is_about_connection()), preview) {
            (Some(Standing { id, approves: true, .. }), _) => Ok(Consulted::Approved(Box::new(Approved {
                question,
                approval: Approval { id, topic, is_used: None },
            }))),
            (Some(Standing { id, .. }), _) => {
                Err(self.journal.refuse(attempt, rejected(&id, question.rule()), None))
            }
            (None, None) => Ok(Consulted::NeedsPreview),
            (None, Some(preview)) => {
                let open = self.raise(&mut state.open, attempt, &question, topic, preview)?;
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
        preview: &Preview,
    ) -> Result<&'a Open, Refusal> {
        if attempt.operations().iter().map(|it| size_of_val(it) + it.name.len()).sum::<usize>() > MAX_NAMES {
            let why = format!(
                "It names more than {} KiB of things, which is too much to ask about.",
                MAX_NAMES >> 10
            );
            return Err(self.journal.refuse(attempt, Fault::new(Reason::LimitExceeded, why), None));
        }
        all.retain(Open::is_live);
        if all.len() < MAX_QUESTIONS && !all.iter().any(|open| open.topic == topic) {
            let shown = Pending {
                opens_private: question.terms().opens_private(),
                preview: preview.shown(&self.journal.vault()),
                topics: topic.keys(question.is_about_connection()),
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
        let reply = match (answer.approves, answer.lasts != Lasts::Once) {
            (true, false) => Reply::ApprovedOnce,
            (true, true) => Reply::Approved,
            (false, false) => Reply::RejectedOnce,
            (false, true) => Reply::Rejected,
        };
        self.journal.answer(attempt, shown, reply, answer.clone()).await?;
        Ok(self.state.lock().settle(id, &answer))
    }

    pub(super) fn withdraw(&self, id: &str) -> bool {
        self.state.lock().standing.withdraw(id)
    }

    pub(super) fn hand_over(&self) -> StandingAnswers {
        self.state.lock().standing.hand_over()
    }

    pub(super) fn take_over(&self, answers: StandingAnswers) {
        self.state.lock().standing.take_over(answers);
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
    fn settle(&mut self, id: &str, &Answer { approves, lasts, .. }: &Answer) -> Option<Pending> {
        let open = self.find(id)?;
        let shown = Pending { waiting: open.answered.receiver_count(), ..open.shown.clone() };
        let covered = |open: &Open| match lasts {
            Lasts::Once => Topic::clone(&open.topic),
            _ if open.is_about_connection => open.topic.whole_connection(),
            _ => open.topic.whatever_its_bytes(),
        };
        let settled = covered(open);
        for Open { shown, topic, answered, .. } in self.open.extract_if(.., |other| covered(other) == settled)
        {
            let is_used = (lasts == Lasts::Once && topic.is_about_bytes()).then(Arc::default);
            answered.send_replace(Some(approves.then(|| Approval { id: shown.id.into(), topic, is_used })));
        }
        if lasts != Lasts::Once || (approves && shown.waiting == 0) {
            self.standing.insert(&settled, Standing { id: id.into(), approves, lasts });
        }
        Some(shown)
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
