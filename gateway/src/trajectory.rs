//! Puts the programs that a cell ran, and the files that they touched, in its log.

use std::borrow::Cow;
use std::sync::Arc;

use cellgate_audit::{ExecChange, FileChange, Log, LogError, NewRecord, Process};
use cellgate_cell::{Activity, ActivityKind, Cell};
use cellgate_policy_lang::Policy;
use cellgate_proxy::Proxy;

/// Writes one cell's activities, with no secret or placeholder left in their text.
pub(crate) struct Trajectory {
    log: Arc<Log>,
    proxy: Arc<Proxy>,
    /// Each placeholder that the cell holds, and what stands for it in the log.
    placeholders: Vec<(String, String)>,
}

impl Trajectory {
    pub(crate) fn new(log: &Arc<Log>, proxy: &Arc<Proxy>, policy: &Policy) -> Self {
        let secrets = policy.secrets().iter();
        let placeholders = secrets.map(|it| (it.placeholder().to_owned(), format!("[secret.{}]", it.name())));
        Self { log: Arc::clone(log), proxy: Arc::clone(proxy), placeholders: placeholders.collect() }
    }

    /// Writes what a paired machine reports of its `cell`, each with its number in the `run`. It blocks.
    pub(crate) fn write_reported(
        &self,
        cell: &str,
        run: &str,
        activities: &[(u64, Activity)],
    ) -> Result<(), LogError> {
        for (number, activity) in activities {
            self.log.defer(self.record(activity).in_cell(Some(cell)).reported(run, *number))?;
        }
        self.log.flush()
    }

    /// The last record is written before [`Cell::run`] returns.
    pub(crate) fn follow(self, cell: &Cell) {
        cell.record(move |activities| self.write(&activities));
    }

    fn write(&self, activities: &[Activity]) {
        // A log that has failed stays so: it stops the cell's traffic, and is reported when the cell ends.
        if let Err(error) = self.log.write_batch(activities.iter().map(|activity| self.record(activity))) {
            tracing::debug!(%error, "activities were not recorded");
        }
    }

    fn record(&self, activity: &Activity) -> NewRecord<'static> {
        let masked = |text: &String| self.masked(text);
        let process = Process {
            program: activity.program.as_ref().map(masked),
            script: activity.script.as_ref().map(masked),
            launchers: activity.launchers.iter().map(masked).collect(),
            pid: activity.pid,
            arguments: activity.arguments.iter().map(masked).collect(),
        };
        let detail = activity.note.as_ref().map(masked);
        let change = match activity.kind {
            ActivityKind::Started => return NewRecord::exec(ExecChange::Started, process, detail),
            ActivityKind::Refused => return NewRecord::exec(ExecChange::Refused, process, detail),
            ActivityKind::Ended => return NewRecord::exec(ExecChange::Ended(activity.exit), process, detail),
            ActivityKind::MissedPrograms => return NewRecord::missed_programs(detail.unwrap_or_default()),
            ActivityKind::MissedFiles => return NewRecord::missed_files(detail.unwrap_or_default()),
            ActivityKind::Created => FileChange::Created,
            ActivityKind::Changed => FileChange::Changed,
            ActivityKind::Removed => FileChange::Removed,
            ActivityKind::Read => FileChange::Read,
        };
        NewRecord::file(change, activity.file.as_ref().map(masked).unwrap_or_default(), process, detail)
    }

    /// The owner may have typed a real key into the command, and a placeholder would pass for one.
    fn masked(&self, text: &str) -> Cow<'static, str> {
        let unkeyed = self.proxy.loggable(text);
        self.placeholders
            .iter()
            .fold(unkeyed, |text, (placeholder, name)| text.replace(placeholder, name))
            .into()
    }
}
