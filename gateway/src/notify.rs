//! Follows the events, and tells the owner: on standard error, and through `--notify`.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use cellgate_proxy::Settings;
use cellgate_vault_adapter::is_within_reach;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet};

use crate::alert::Alert;
use crate::error::{GatewayError, Problem};
use crate::events::{EndCause, Event, EventKind, Subscription};
use crate::process::tell_owner;

/// For each cell. Beyond these, only `pending` shows a question.
const MAX_QUEUED: usize = 64;
const TIME_LIMIT: Duration = Duration::from_secs(10);
/// How long a `run` that has ended waits for the program.
const LAST_TIME: Duration = Duration::from_secs(2);

/// How a cell's questions reach its owner.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ApprovalOptions {
    /// How long a connection or request is held for an answer. By default, 30 seconds.
    pub patience: Option<Duration>,
    /// A program to run for each new question, and for what `[[on]]` notifies of.
    pub notify: Option<PathBuf>,
}

impl ApprovalOptions {
    pub(crate) fn proxy_settings(&self) -> Settings {
        let mut settings = Settings::new(cellgate_cell::OWN_ADDRESS.into());
        settings.patience = self.patience.unwrap_or(settings.patience);
        settings.release_free_memory = cellgate_cell::release_free_memory;
        settings
    }

    /// Fixes which file `notify` is. It runs as the owner, so it must be one that the cell has no say in.
    pub(crate) fn resolved(self, cell_writable: &[PathBuf]) -> Result<Self, GatewayError> {
        let Some(program) = &self.notify else { return Ok(self) };
        let path = std::env::var_os("PATH").unwrap_or_default();
        let candidates: Vec<PathBuf> = if program.components().count() > 1 {
            vec![program.clone()]
        } else {
            std::env::split_paths(&path).map(|folder| folder.join(program)).collect()
        };
        let mut found = candidates.iter().flat_map(std::path::absolute).filter(|path| path.is_file());
        let program = found
            .find(|path| !is_within_reach(cell_writable, path))
            .ok_or_else(|| Problem::Notifier(program.clone()))?;
        Ok(Self { notify: Some(program), ..self })
    }
}

/// Runs `--notify` for one alert of each cell at a time, so that a cell with many delays no other's.
pub(crate) struct Notifier {
    program: Option<PathBuf>,
    may_print: bool,
    /// For each cell whose program is running: the alerts that come next.
    queued: HashMap<String, VecDeque<Alert>>,
    running: JoinSet<(String, Result<(), String>)>,
    /// The signs that could not be printed.
    unsaid: Vec<String>,
}

/// A notifier at work. Dropping this leaves it so.
pub(crate) struct Notifying {
    stop: oneshot::Sender<()>,
    task: JoinHandle<Vec<String>>,
}

impl Notifying {
    /// Tells of the last signs, so that a cell cannot hide one by ending. Gives those that are still to be printed.
    pub(crate) async fn finish(self) -> Vec<String> {
        self.stop.send(()).ok();
        self.task.await.unwrap_or_default()
    }
}

impl Notifier {
    /// Call inside the runtime. `may_print` is false while a command draws on the owner's terminal.
    pub(crate) fn spawn(options: &ApprovalOptions, mut events: Subscription, may_print: bool) -> Notifying {
        let (queued, running, unsaid) = Default::default();
        let mut notifier = Self { program: options.notify.clone(), may_print, queued, running, unsaid };
        let (stop, stopped) = oneshot::channel();
        let task = tokio::spawn(async move {
            let mut stopped = std::pin::pin!(async {
                if stopped.await.is_err() {
                    std::future::pending().await
                }
            });
            loop {
                tokio::select! {
                    biased;
                    Some(Ok(ended)) = notifier.running.join_next() => notifier.go_on(ended),
                    event = events.recv() => match event {
                        Ok(event) => notifier.handle(&event),
                        Err(RecvError::Lagged(count)) => tracing::debug!(count, "events were not announced"),
                        Err(RecvError::Closed) => break,
                    },
                    () = &mut stopped => break,
                }
            }
            notifier.finish().await
        });
        Notifying { stop, task }
    }

    async fn finish(mut self) -> Vec<String> {
        // Nobody can answer a question any more.
        self.queued.values_mut().for_each(|queue| queue.retain(|alert| alert.question().is_none()));
        let rest = async {
            while let Some(Ok(ended)) = self.running.join_next().await {
                self.go_on(ended);
            }
        };
        let _cut_short = tokio::time::timeout(LAST_TIME, rest).await;
        self.unsaid
    }

    fn handle(&mut self, Event { cell, kind }: &Event) {
        match kind {
            EventKind::QuestionAsked(question) => {
                let alert = Alert::Question(question.clone());
                self.print(alert.to_string());
                self.enqueue(cell.to_string(), alert);
            }
            EventKind::Sign(alarm) if alarm.notifies || alarm.revokes => {
                let alert = Alert::Sign { cell: cell.to_string(), alarm: alarm.clone() };
                self.print(alert.to_string());
                self.unsaid
                    .extend((!self.may_print && self.unsaid.len() < MAX_QUEUED).then(|| alert.to_string()));
                if alarm.notifies {
                    self.enqueue(cell.to_string(), alert);
                }
            }
            EventKind::QuestionAnswered(id) => {
                let queue = self.queued.get_mut(cell.as_str());
                queue.into_iter().for_each(|it| it.retain(|alert| alert.question() != Some(id)));
            }
            // A container engine shows nobody what its plugins are told.
            EventKind::Attached(warnings) => {
                warnings.iter().for_each(|it| self.print(format!("cell {cell}: warning: {it}")))
            }
            EventKind::Ended(EndCause::SandboxGone) => {
                self.print(Problem::Ended(cell.to_string()).to_string())
            }
            EventKind::Ended(_) | EventKind::Reloaded | EventKind::Revoked(_) | EventKind::Sign(_) => {}
        }
    }

    /// A sign goes first, so that a cell cannot hold it back with questions.
    fn enqueue(&mut self, cell: String, alert: Alert) {
        match self.queued.get_mut(&cell) {
            Some(queue) if alert.question().is_none() => {
                queue.truncate(MAX_QUEUED - 1);
                queue.push_front(alert);
            }
            Some(queue) => queue.extend((queue.len() < MAX_QUEUED).then_some(alert)),
            None => {
                self.queued.insert(cell.clone(), [alert].into());
                self.go_on((cell, Ok(())));
            }
        }
    }

    /// Starts the cell's next, after one that ended so.
    fn go_on(&mut self, (cell, result): (String, Result<(), String>)) {
        result.unwrap_or_else(|failure| self.print(failure));
        let next = self.queued.get_mut(&cell).and_then(VecDeque::pop_front);
        let Some((alert, program)) = next.zip(self.program.clone()) else {
            self.queued.remove(&cell);
            return;
        };
        self.running.spawn(async move {
            let result = notify(&program, &alert).await;
            (cell, result.map_err(|error| format!("{} failed: {error}", program.display())))
        });
    }

    fn print(&self, line: String) {
        if self.may_print {
            tell_owner(line);
        }
    }
}

/// No shell is involved, and the one argument begins with cellgate's own words, so it cannot pass for an option.
async fn notify(program: &Path, alert: &Alert) -> io::Result<()> {
    let mut command = Command::new(program);
    command.arg(alert.to_string()).current_dir("/").kill_on_drop(true);
    command.envs(alert.question().map(|id| ("CELLGATE_QUESTION", id)));
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    let mut child = tokio::task::block_in_place(|| command.spawn())?;
    let finish = async {
        if let Some(mut input) = child.stdin.take() {
            // A program that wants only its argument need not read this.
            input.write_all(format!("{}\n", serde_json::to_string(alert)?).as_bytes()).await.ok();
        }
        child.wait().await
    };
    let status = tokio::time::timeout(TIME_LIMIT, finish).await??;
    if status.success() { Ok(()) } else { Err(io::Error::other(status.to_string())) }
}
