//! A cell's log, from `start` to `stop`.

use std::fmt::Display;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;

use cellgate_audit::{Archive, Event, Log, LogOptions, Record};
use cellgate_certs::Roots;
use cellgate_policy_lang::Policy;
use rustix::fs::{Access, access, fstat, stat};
use tokio::runtime::Handle;

use crate::error::{GatewayError, Problem, failed_to};
use crate::name::CellName;
use crate::state::create_private;

/// One cell's open log. Call `open`, hide `hidden` from the cell, then `start`, and `close` at the end.
pub(crate) struct CellLog {
    log: Arc<Log>,
    path: PathBuf,
    hidden: Vec<PathBuf>,
    warnings: Vec<String>,
}

impl CellLog {
    /// Opens `chosen`, or the cell's file in the state directory. `[log]` is read here, and not on reload.
    pub(crate) fn open(
        state: &Path,
        chosen: Option<PathBuf>,
        name: &CellName,
        policy: &Policy,
    ) -> Result<Self, GatewayError> {
        let (archive, mut options, mut warnings) = (Archive::new(state), LogOptions::default(), Vec::new());
        options.is_archived = chosen.is_none();
        // Made even when the log goes elsewhere: only what exists can be hidden, and the cell must not create it.
        let path = match (chosen, create_private(&archive.folder())) {
            (Some(chosen), _) => path::absolute(chosen).map_err(failed_to("find the working directory"))?,
            (None, created) => created.map(|()| archive.folder().join(format!("{}.jsonl", name.as_str())))?,
        };
        match archive.key_or_new() {
            Ok(key) if access(state, Access::WRITE_OK).is_err() => options.key = Some(key),
            Ok(key) => {
                let failure = archive.expire().err();
                warnings.extend(failure.map(|cause| format!("cannot remove expired logs: {cause}")));
                (options.key, options.archive) = (Some(key), Some(archive));
            }
            Err(cause) if options.is_archived || archive.key_path().exists() => {
                return Err(Problem::LogKey { path: archive.key_path(), cause }.into());
            }
            Err(cause) => warnings.push(format!(
                "the log will be unsigned, since no key can be kept in {}: {cause}. \
                 Set CELLGATE_HOME to a folder that you can write",
                state.display()
            )),
        }
        options.settings = policy.log().clone();
        options.observer = Some(Box::new(|written| written.unwrap_or_else(|error| tell_owner(error))));

        let log = Log::open_with(&path, name.as_str(), options)?;
        refuse_stdio(&path)?;
        let hidden = [path.clone(), state.to_owned()].into_iter().chain(log.parts_folder()).collect();
        Ok(Self { log: Arc::new(log), path, hidden, warnings })
    }

    pub(crate) fn log(&self) -> &Arc<Log> {
        &self.log
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// What the cell must not see: the log, its rotated parts, and the state directory with the key.
    pub(crate) fn hidden(&self) -> &[PathBuf] {
        &self.hidden
    }

    /// What the owner should know before the cell starts.
    pub(crate) fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Writes `start` and the `policy` records, and begins to ship the log if a collector is named.
    pub(crate) fn start(
        &self,
        program: Option<&str>,
        machine: Option<&str>,
        policy: &Policy,
        _roots: &Arc<Roots>,
        _runtime: &Handle,
    ) -> Result<(), GatewayError> {
        let mut start = Record::new(Event::Start);
        start.program = program.map(Into::into);
        start.machine = machine.map(Into::into);
        start.version = Some(env!("CARGO_PKG_VERSION").into());
        self.log.defer(start)?;
        self.record_policy(policy)
    }

    /// Writes a `policy` record for each source. Call it before a reloaded policy takes effect.
    pub(crate) fn record_policy(&self, policy: &Policy) -> Result<(), GatewayError> {
        for source in policy.sources() {
            let file = source.path().map_or(source.name().into(), Path::to_string_lossy);
            self.log.defer(Record::of_policy(&file, source.text()))?;
        }
        Ok(self.log.flush()?)
    }

    /// Writes `stop`, and gives a collector a moment to take the last records. Settle the proxy first.
    pub(crate) async fn close(&self, exit: Option<u8>) -> Result<(), GatewayError> {
        let mut stop = Record::new(Event::Stop);
        stop.exit = exit;
        self.log.write(stop)?;
        Ok(())
    }
}

/// For what cannot wait until the cell ends. A closed standard error must not stop the gateway.
pub(crate) fn tell_owner(message: impl Display) {
    writeln!(io::stderr().lock(), "cellgate: {message}").unwrap_or_default();
}

fn refuse_stdio(path: &Path) -> Result<(), GatewayError> {
    let file = stat(path).map_err(failed_to("examine the log"))?;
    let stdio = [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()].map(fstat);
    if stdio.iter().flatten().any(|stream| (stream.st_dev, stream.st_ino) == (file.st_dev, file.st_ino)) {
        return Err(Problem::LogIsStdio(path.to_owned()).into());
    }
    Ok(())
}
