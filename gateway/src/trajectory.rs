//! Puts the programs that a cell ran, and the files that they touched, in its log.

use std::borrow::Cow;
use std::sync::Arc;

use cellgate_audit::{Event, Log, Record};
use cellgate_cell::{Activity, Cell};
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

    /// The last record is written before [`Cell::run`] returns.
    pub(crate) fn follow(self, cell: &Cell) {
        cell.record(move |activity| self.write(&activity));
    }

    fn write(&self, activity: &Activity) {
        // A log that has failed stays so: it stops the cell's traffic, and is reported when the cell ends.
        if let Err(error) = self.log.write(self.record(activity)) {
            tracing::debug!(%error, "an activity was not recorded");
        }
    }

    pub(crate) fn record(&self, activity: &Activity) -> Record<'static> {
        let masked = |text: &String| self.masked(text);
        let mut record = Record::new(if activity.kind.is_about_files() { Event::File } else { Event::Exec });
        record.change = Some(activity.kind.verb().into());
        record.program = activity.program.as_ref().map(masked);
        record.script = activity.script.as_ref().map(masked);
        record.launchers = activity.launchers.iter().map(masked).collect();
        record.arguments = activity.arguments.iter().map(masked).collect();
        record.file = activity.file.as_ref().map(masked);
        record.detail = activity.note.as_ref().map(masked);
        (record.pid, record.exit) = (activity.pid, activity.exit);
        record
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
