//! Follows the events, and tells the owner: on standard error, and of each question through `--notify`.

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
use tokio::task::JoinSet;

use crate::error::{GatewayError, Problem};
use crate::events::{EndCause, Event, EventKind, Subscription};
use crate::process::tell_owner;
use crate::status::Question;

/// For each cell. Beyond these, only `pending` shows a question.
const MAX_QUEUED: usize = 64;
const TIME_LIMIT: Duration = Duration::from_secs(10);

/// How a cell's questions reach its owner.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ApprovalOptions {
    /// How long a connection or request is held for an answer. By default, 30 seconds.
    pub patience: Option<Duration>,
    /// A program to run for each new question.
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

/// Runs `--notify` for one question of each cell at a time, so that a cell with many delays no other's.
pub(crate) struct Notifier {
    program: Option<PathBuf>,
    may_print: bool,
    /// For each cell whose program is running: the questions that come next.
    queued: HashMap<String, VecDeque<Question>>,
    running: JoinSet<(String, Result<(), String>)>,
}

impl Notifier {
    /// Call inside the runtime. `may_print` is false while a command draws on the owner's terminal.
    pub(crate) fn spawn(options: &ApprovalOptions, mut events: Subscription, may_print: bool) {
        let mut notifier = Self {
            program: options.notify.clone(),
            may_print,
            queued: HashMap::new(),
            running: JoinSet::new(),
        };
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    event = events.recv() => match event {
                        Ok(event) => notifier.handle(&event),
                        Err(RecvError::Lagged(count)) => tracing::debug!(count, "events were not announced"),
                        Err(RecvError::Closed) => return,
                    },
                    Some(Ok((cell, result))) = notifier.running.join_next() => {
                        result.unwrap_or_else(|failure| notifier.print(failure));
                        notifier.run_next(cell);
                    }
                }
            }
        });
    }

    fn handle(&mut self, Event { cell, kind }: &Event) {
        let queue = self.queued.get_mut(cell.as_str());
        match kind {
            EventKind::QuestionAsked(question) => {
                match queue {
                    Some(queue) => queue.extend((queue.len() < MAX_QUEUED).then(|| question.clone())),
                    None => {
                        self.queued.insert(cell.to_string(), [question.clone()].into());
                        self.run_next(cell.to_string());
                    }
                }
                self.print(sentence(question));
            }
            EventKind::QuestionAnswered(id) => {
                queue.into_iter().for_each(|it| it.retain(|question| question.id() != id))
            }
            // A container engine shows nobody what its plugins are told.
            EventKind::Attached(warnings) => {
                warnings.iter().for_each(|it| self.print(format!("cell {cell}: warning: {it}")))
            }
            EventKind::Ended(EndCause::SandboxGone) => {
                self.print(Problem::Ended(cell.to_string()).to_string())
            }
            EventKind::Ended(EndCause::Detached | EndCause::Expired)
            | EventKind::Reloaded
            | EventKind::Revoked => {}
        }
    }

    fn run_next(&mut self, cell: String) {
        let next = self.queued.get_mut(&cell).and_then(VecDeque::pop_front);
        let Some((question, program)) = next.zip(self.program.clone()) else {
            self.queued.remove(&cell);
            return;
        };
        self.running.spawn(async move {
            let result = notify(&program, &question).await;
            (cell, result.map_err(|error| format!("{} failed: {error}", program.display())))
        });
    }

    fn print(&self, line: String) {
        if self.may_print {
            tell_owner(line);
        }
    }
}

fn sentence(question: &Question) -> String {
    format!("cell {} asks: {question}; answer with `cellgate approve {}`", question.asker(), question.id())
}

/// No shell is involved, and the one argument begins with cellgate's own words, so it cannot pass for an option.
async fn notify(program: &Path, question: &Question) -> io::Result<()> {
    let mut command = Command::new(program);
    command
        .arg(sentence(question))
        .env("CELLGATE_QUESTION", question.id())
        .current_dir("/")
        .kill_on_drop(true);
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    let mut child = tokio::task::block_in_place(|| command.spawn())?;
    let finish = async {
        if let Some(mut input) = child.stdin.take() {
            // A program that wants only its argument need not read this.
            input.write_all(format!("{}\n", serde_json::to_string(question)?).as_bytes()).await.ok();
        }
        child.wait().await
    };
    let status = tokio::time::timeout(TIME_LIMIT, finish).await??;
    if status.success() { Ok(()) } else { Err(io::Error::other(status.to_string())) }
}
