//! What a cell's owner sees on cellgate's own screen: its questions and its denials, one at a time.

mod case;

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use cellgate_cell::{Dialog, Notice};
use cellgate_proxy::{Answer, Lasts, Pending};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::broadcast::error::RecvError;

use self::case::{Case, Choice, Key};
use crate::allow::{Allow, Allowed, Consent};
use crate::error::GatewayError;
use crate::events::{EventKind, Subscription};
use crate::live::LiveCell;
use crate::process::own_account;
use crate::status::Question;

/// A cell that floods its log rings no more often than this.
const BETWEEN_RINGS: Duration = Duration::from_millis(250);

pub(crate) struct Desk {
    live: Arc<LiveCell>,
    runtime: Handle,
    bell: UnixStream,
    /// The count of each case when it was announced, and when it was dealt with.
    announced: HashMap<Key, u64>,
    settled: HashMap<Key, u64>,
    /// Fixed when the screen opens, so that the cell cannot change what is being answered.
    queue: VecDeque<Case>,
    confirming: Option<(Choice, Allow, Consent)>,
    /// What came of the last answer.
    said: Vec<String>,
    once: Arc<Mutex<Vec<Case>>>,
}

impl Desk {
    /// Call inside the runtime.
    pub(crate) fn open(live: &Arc<LiveCell>, events: Subscription) -> io::Result<Box<Self>> {
        let ((bell, rope), once) = (UnixStream::pair()?, Arc::default());
        [&bell, &rope].iter().try_for_each(|end| end.set_nonblocking(true))?;
        tokio::spawn(ring(Arc::clone(live), events, rope, Arc::clone(&once)));
        let (announced, settled, queue, confirming, said) = Default::default();
        let (live, runtime) = (Arc::clone(live), Handle::current());
        Ok(Box::new(Self { live, runtime, bell, announced, settled, queue, confirming, said, once }))
    }

    /// Questions first, then the newest denial.
    fn cases(&self) -> Vec<Case> {
        let questions = self.live.proxy.pending().into_iter().map(Case::Question);
        let denials = Case::denials(self.live.proxy.refused(), &self.live.proxy.snapshot().policy);
        let is_open = |case: &Case| self.settled.get(&case.key()).is_none_or(|&count| case.count() > count);
        questions.chain(denials.into_iter().rev()).filter(is_open).collect()
    }

    /// `allow` is given if the owner has just agreed to what it needs.
    fn choose(&mut self, case: &Case, choice: Choice, allow: Option<Allow>) {
        let allow = allow.map_or_else(|| case.rule_for(choice, &self.live), |allow| Ok(Some(allow)));
        let (mut said, mut count) = (Vec::new(), case.count());
        let done = allow.map_err(str::to_owned).and_then(|allow| {
            let settle = self.settle(case, choice, allow.as_ref(), &mut said);
            let needs = self.runtime.block_on(settle).map_err(|error| error.to_string())?;
            Ok(allow.zip(needs))
        });
        match done {
            Ok(Some((allow, consent))) => return self.confirming = Some((choice, allow, consent)),
            Ok(None) if choice == Choice::Refuse => count = u64::MAX,
            Ok(None) => {}
            Err(why) => said.push(format!("That failed: {why}")),
        }
        self.settled.insert(case.key(), count);
        self.queue.pop_front();
        self.said = said;
    }

    async fn settle(
        &self,
        case: &Case,
        choice: Choice,
        allow: Option<&Allow>,
        said: &mut Vec<String>,
    ) -> Result<Option<Consent>, GatewayError> {
        if let Some(allow) = allow {
            match self.live.allow(allow).await? {
                Allowed::Needs(consent) => return Ok(Some(consent)),
                Allowed::Added(added) => said.extend(added.warnings),
            }
        }
        match (case, choice) {
            (Case::Question(question), _) => {
                let answer = Answer {
                    approves: choice != Choice::Refuse,
                    lasts: if matches!(choice, Choice::Run | Choice::Always) {
                        Lasts::Always
                    } else {
                        Lasts::Once
                    },
                    approver: own_account(),
                };
                self.live.answer(&question.id, answer).await?;
            }
            (Case::Denial(..), Choice::Once) => self.once.lock().push(case.clone()),
            (Case::Denial(..), _) => {}
        }
        Ok(None)
    }
}

impl Dialog for Desk {
    fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    fn notice(&mut self) -> Option<Notice> {
        while self.bell.read(&mut [0; 64]).is_ok_and(|length| length > 0) {}
        let mut news = self.cases().into_iter().filter(|case| {
            let (key, count) = (case.key(), case.count());
            // A repeat is news only if the owner has dealt with it since.
            let earlier = self.announced.get(&key).copied();
            let is_news =
                earlier.is_none_or(|earlier| self.settled.get(&key).is_some_and(|&it| it >= earlier));
            if is_news {
                self.announced.insert(key, count);
            }
            is_news
        });
        let first = news.next()?;
        let more = news.count();
        Some(Notice(if more > 0 {
            format!("{}, and {more} more", first.headline())
        } else {
            first.headline()
        }))
    }

    fn open(&mut self) -> bool {
        (self.queue, self.confirming, self.said) = (self.cases().into(), None, Vec::new());
        !self.queue.is_empty()
    }

    fn view(&self) -> Vec<String> {
        let mut lines = self.said.clone();
        lines.extend((!lines.is_empty()).then(String::new));
        match (self.queue.front(), &self.confirming) {
            (None, _) => lines.push("  q  back to the program".to_owned()),
            (Some(_), Some((_, _, consent))) => {
                lines.extend([
                    format!("First: {consent}."),
                    String::new(),
                    "  y  allow it all the same".to_owned(),
                    "  n  go back".to_owned(),
                ]);
            }
            (Some(case), None) => {
                lines.extend(case.view(&self.live));
                lines.extend(
                    (self.queue.len() > 1).then(|| format!("  s  skip to the next of {}", self.queue.len())),
                );
                lines.push("  q  back to the program".to_owned());
            }
        }
        lines
    }

    fn press(&mut self, key: char) -> bool {
        let Some(case) = self.queue.front().cloned().filter(|_| key != 'q') else { return false };
        match (self.confirming.take(), key) {
            (Some((choice, mut allow, consent)), 'y') => {
                allow.agree_to(&consent);
                self.choose(&case, choice, Some(allow));
            }
            (Some(_), 'n') => {}
            (Some(confirming), _) => self.confirming = Some(confirming),
            (None, 's') => self.queue.rotate_left(1),
            (None, _) => {
                let chosen = case.choices(&self.live).into_iter().find(|choice| choice.key() == key);
                chosen.into_iter().for_each(|choice| self.choose(&case, choice, None));
            }
        }
        !self.queue.is_empty() || !self.said.is_empty()
    }
}

/// Rings for each refusal and question. A denial that was allowed once comes back as a question, which is approved here.
async fn ring(
    live: Arc<LiveCell>,
    mut events: Subscription,
    mut rope: UnixStream,
    once: Arc<Mutex<Vec<Case>>>,
) {
    loop {
        tokio::select! {
            () = live.proxy.settled() => return,
            () = live.proxy.next_refusal() => {}
            event = events.recv() => match event {
                Err(RecvError::Closed) => return,
                Ok(event) => {
                    if let EventKind::QuestionAsked(Question::Traffic { about, .. }) = &event.kind
                        && take_once(&once, about)
                        && live.answer(&about.id, Answer { approves: true, lasts: Lasts::Once, approver: own_account() }).await.is_ok()
                    {
                        continue;
                    }
                }
                Err(RecvError::Lagged(_)) => {}
            }
        }
        // If it is full, it has rung already.
        rope.write_all(&[0]).ok();
        tokio::time::sleep(BETWEEN_RINGS).await;
    }
}

fn take_once(once: &Mutex<Vec<Case>>, question: &Pending) -> bool {
    once.lock().extract_if(.., |case| case.is_repeated_by(question)).next().is_some()
}
