//! Tells the owner of each new question.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use cellgate_proxy::{Pending, Settings};
use cellgate_vault_adapter::is_within_reach;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::sync::mpsc;

use crate::control::Question;
use crate::error::{GatewayError, Problem};
use crate::name::CellName;

const BACKLOG: usize = 64;
const TIME_LIMIT: Duration = Duration::from_secs(10);

/// How a cell's questions reach its owner.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Asking {
    /// How long a connection or request is held for an answer. By default, 30 seconds.
    pub patience: Option<Duration>,
    /// A program to run for each new question.
    pub notify: Option<PathBuf>,
}

impl Asking {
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

    /// Call inside the runtime. `may_print` is false while a command draws on the owner's terminal.
    pub(crate) fn settings_for(&self, cell: &CellName, may_print: bool) -> Settings {
        let (sender, mut questions) = mpsc::channel::<Pending>(BACKLOG);
        let (cell, program) = (cell.to_string(), self.notify.clone());
        tokio::spawn(async move {
            while let Some(pending) = questions.recv().await {
                let question = Question::Traffic { cell: cell.clone(), about: pending.into() };
                let line =
                    format!("cell {cell} asks: {question}; answer with `cellgate approve {}`", question.id());
                if may_print {
                    writeln!(io::stderr().lock(), "cellgate: {line}").unwrap_or_default();
                }
                let Some(program) = &program else { continue };
                if let Err(error) = Box::pin(notify(program, &line, &question)).await
                    && may_print
                {
                    writeln!(io::stderr().lock(), "cellgate: {} failed: {error}", program.display())
                        .unwrap_or_default();
                }
            }
        });
        let mut settings = Settings::new(cellgate_cell::OWN_ADDRESS.into());
        settings.patience = self.patience.unwrap_or(settings.patience);
        settings.release_free_memory = cellgate_cell::release_free_memory;
        settings.on_question = Some(sender);
        settings
    }
}

/// No shell is involved, and the one argument begins with cellgate's own words, so it cannot pass for an option.
async fn notify(program: &Path, line: &str, question: &Question) -> io::Result<()> {
    let mut command = Command::new(program);
    command.arg(line).env("CELLGATE_QUESTION", question.id()).current_dir("/").kill_on_drop(true);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    let finish = async {
        if let Some(mut input) = child.stdin.take() {
            // A program that wants only its argument need not read this.
            input
                .write_all(format!("{}\n", serde_json::to_string(question)?).as_bytes())
                .await
                .unwrap_or_default();
        }
        child.wait().await
    };
    let status = tokio::time::timeout(TIME_LIMIT, finish).await??;
    if status.success() { Ok(()) } else { Err(io::Error::other(status.to_string())) }
}
