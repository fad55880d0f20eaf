//! A cell's log, from `start` to `stop`.

mod aside;
mod bookmarks;
mod collector;
mod environment;
mod link;
mod shipper;

use std::fmt::Display;
use std::io;
use std::os::fd::AsFd;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;

use cellgate_audit::{Archive, Log, LogOptions, NewRecord, Relay};
use cellgate_certs::Roots;
use cellgate_policy_lang::Policy;
use cellgate_proxy::Snapshot;
use cellgate_vault_adapter::{Surroundings, Vault};
use parking_lot::Mutex;
use rustix::fs::{Access, access, fstat, stat};
use tokio::runtime::{Handle, Runtime};
use tokio::sync::Notify;

use self::collector::Collector;
use self::environment::Endpoint;
use self::shipper::{Shipment, Shipper};
use crate::error::{GatewayError, Problem, failed_to};
use crate::files::{create_private, state_dir};
use crate::history::output_path;
use crate::name::CellName;
use crate::process::{blocking, tell_owner};

/// One cell's open log. Call `open`, hide `hidden` from the cell, then `start`, and `close` at the end.
pub(crate) struct CellLog {
    log: Arc<Log>,
    path: PathBuf,
    hidden: Vec<PathBuf>,
    warnings: Vec<String>,
    state: PathBuf,
    written: Arc<Notify>,
    shipper: Mutex<Option<Shipper>>,
}

impl CellLog {
    /// Opens `chosen`, or the cell's file in the state directory. `[log]` is read here, and not on reload.
    pub(crate) fn open(
        state: &Path,
        chosen: Option<PathBuf>,
        name: &CellName,
        policy: &Policy,
    ) -> Result<Self, GatewayError> {
        let (archive, mut options) = (Archive::new(state), LogOptions::default());
        options.is_archived = chosen.is_none();
        // Made even when the log goes elsewhere: only what exists can be hidden, and the cell must not create it.
        let path = match (chosen, create_private(&archive.folder())) {
            (Some(chosen), _) => {
                output_path(state, &chosen)?;
                path::absolute(chosen).map_err(failed_to("find the working directory"))?
            }
            (None, created) => created.map(|()| archive.folder().join(format!("{}.jsonl", name.as_str())))?,
        };
        let mut warnings: Vec<_> = add_key(&mut options, archive, state)?.into_iter().collect();
        options.settings = policy.log().clone();
        let written = Arc::new(Notify::new());
        let shipper = Arc::clone(&written);
        options.observer = Some(Box::new(move |result| match result {
            Ok(()) => shipper.notify_one(),
            Err(error) => tell_owner(error),
        }));

        let log = Arc::new(Log::open_with(&path, name.as_str(), options)?);
        refuse_stdio(&path)?;
        warnings.extend(log.obstacle().map(|full| full.to_string()));
        let hidden = [path.clone(), state.to_owned()].into_iter().chain(log.parts_folder()).collect();
        Ok(Self { log, path, hidden, warnings, state: state.to_owned(), written, shipper: Mutex::default() })
    }

    pub(crate) fn log(&self) -> &Arc<Log> {
        &self.log
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn is_in_state_directory(&self) -> bool {
        self.path.parent() == Some(&Archive::new(&self.state).folder())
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
        start: Option<NewRecord<'_>>,
        snapshot: &Snapshot,
        runtime: &Handle,
    ) -> Result<(), GatewayError> {
        let (policy, written) = (&snapshot.policy, Arc::clone(&self.written));
        let shipment = Shipment { state: &self.state, log: &self.path, from: self.log.position(), written };
        let shipper = Endpoint::find(policy.log().otlp(), &variable).and_then(|found| {
            found.map(|endpoint| Shipper::start(shipment, endpoint, snapshot, runtime)).transpose()
        });
        // The variables may be meant for another program, so they do not stop the cell.
        *self.shipper.lock() =
            shipper.inspect_err(|cause| tell_owner(format_args!("warning: {cause}"))).ok().flatten();

        start.map(|start| self.log.defer(start)).transpose()?;
        self.record_policy(policy)
    }

    /// Writes a `policy` record for each source. Call it before a reloaded policy takes effect.
    pub(crate) fn record_policy(&self, policy: &Policy) -> Result<(), GatewayError> {
        for source in policy.sources().chain(policy.additions()) {
            let file = source.path().map_or(source.name().into(), Path::to_string_lossy);
            self.log.defer(NewRecord::policy(&file, source.text()))?;
        }
        Ok(self.log.flush()?)
    }

    /// Leaves the file, and its shipping, to another process. It blocks.
    pub(crate) fn hand_over(&self, relay: Relay) {
        drop(self.shipper.lock().take());
        self.log.hand_over(relay);
    }

    /// Writes `stop`, waits for the disk, and gives a collector a moment to take the last records. Settle the proxy first.
    pub(crate) async fn close(&self, exit: Option<u8>) -> Result<(), GatewayError> {
        let (log, shipper) = (Arc::clone(&self.log), self.shipper.lock().take());
        let stopped = blocking(move || Ok(log.close(exit)?)).await;
        if let Some(shipper) = shipper {
            shipper.finish(&self.path).await;
        }
        stopped
    }
}

/// Sends what ended cells left unshipped, and what was set aside, to the collector that `policy` or the environment names.
/// Gives the number of logs that were behind.
pub fn ship_logs(policy: Arc<Policy>) -> Result<usize, GatewayError> {
    let unshipped = |cause: &dyn Display| Problem::Unshipped(cause.to_string());
    let endpoint = Endpoint::find(policy.log().otlp(), &variable).map_err(|cause| unshipped(&cause))?;
    let advice = "no collector is named. Give the --policy that names it, or set OTEL_EXPORTER_OTLP_ENDPOINT";
    let (endpoint, roots) =
        (endpoint.ok_or_else(|| unshipped(&advice))?, Arc::new(Roots::load(policy.upstream().ca_files())?));
    let (state, runtime) = (state_dir()?, Runtime::new().map_err(failed_to("start threads"))?);
    let for_stores = Arc::clone(&roots);
    let tls = Arc::new(move || for_stores.client());
    let surroundings =
        Surroundings { state_dir: state.clone(), cell_writable: policy.cell().shared()[1].tops(), tls };
    let dialler = runtime.block_on(Vault::open_dialler(policy, surroundings))?;
    let collector = Collector::new(endpoint, &state, &roots, &dialler).map_err(|cause| unshipped(&cause))?;
    Ok(runtime
        .block_on(collector.ship_everything())
        .map_err(|cause| unshipped(&format_args!("logs are still waiting: {cause}")))?)
}

/// Gives a warning, if there is one. Only a file that the owner named may go unsigned.
fn add_key(options: &mut LogOptions, archive: Archive, state: &Path) -> Result<Option<String>, Problem> {
    match archive.key_or_new() {
        Ok(key) => options.key = Some(key),
        Err(cause) if options.is_archived || archive.key_path().exists() => {
            return Err(Problem::LogKey { path: archive.key_path(), cause });
        }
        Err(cause) => {
            return Ok(Some(format!(
                "the log will be unsigned, since no key can be kept in {}: {cause}. \
                 Set CELLGATE_HOME to a folder that you can write",
                state.display()
            )));
        }
    }
    options.archive = Some(archive).filter(|_| access(state, Access::WRITE_OK).is_ok());
    let failure = options.archive.as_ref().and_then(|archive| archive.expire().err());
    Ok(failure.map(|cause| format!("cannot remove expired logs: {cause}")))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

fn refuse_stdio(path: &Path) -> Result<(), GatewayError> {
    let file = stat(path).map_err(failed_to("examine the log"))?;
    let stdio = [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()].map(fstat);
    if stdio.iter().flatten().any(|stream| (stream.st_dev, stream.st_ino) == (file.st_dev, file.st_ino)) {
        return Err(Problem::LogIsStdio(path.to_owned()).into());
    }
    Ok(())
}
