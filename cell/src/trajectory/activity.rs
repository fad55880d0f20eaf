//! One thing that a cell did, as plain data.

use std::path::Path;

use cellgate_policy_lang::Program;
use serde::{Deserialize, Serialize};

/// One thing that a cell did. All of its text is the cell's own, and may hold anything.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Activity {
    /// What happened.
    pub kind: ActivityKind,
    /// The executable that it is about, or that touched the file.
    pub program: Option<String>,
    /// The script that the program was started on.
    pub script: Option<String>,
    /// The programs that led to one that starts, nearest first.
    pub launchers: Vec<String>,
    /// The process's id in the cell.
    pub pid: Option<u32>,
    /// Without the program's name. Empty unless the policy asks for them.
    pub arguments: Vec<String>,
    /// The exit status, or 128 + the signal. Linux tells it from 6.15 on.
    pub exit: Option<u8>,
    /// The file's path in the cell.
    pub file: Option<String>,
    /// What is uncertain or left out, and why.
    pub note: Option<String>,
}

/// What an [`Activity`] is.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ActivityKind {
    /// A program started.
    Started,
    /// `[cell] exec` kept a program from starting.
    Refused,
    /// A process that had started a program ended.
    Ended,
    /// Some programs, or their ends, went unrecorded.
    MissedPrograms,
    /// A file or folder appeared.
    Created,
    /// It was written to, replaced, or given another mode.
    Changed,
    /// It went.
    Removed,
    /// It was opened for reading.
    Read,
    /// Some of the last four went unrecorded.
    MissedFiles,
}

impl Activity {
    pub(crate) fn new(kind: ActivityKind) -> Self {
        let (program, script, launchers, pid, arguments, exit, file, note) = Default::default();
        Self { kind, program, script, launchers, pid, arguments, exit, file, note }
    }

    pub(crate) fn by(kind: ActivityKind, program: &Program) -> Self {
        let path = program.path.is_absolute().then(|| text(&program.path));
        Self { program: path, script: program.script.as_deref().map(text), ..Self::new(kind) }
    }

    pub(crate) fn noting(self, note: impl Into<String>) -> Self {
        Self { note: Some(note.into()), ..self }
    }
}

pub(super) fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_activity_keeps_its_form_on_the_wire() {
        let sample = r#"{"kind":"started","program":"/bin/sh","script":null,"launchers":[],"pid":2,"arguments":["-e"],"exit":null,"file":null,"note":null}"#;
        let activity: Activity = serde_json::from_str(sample).unwrap();
        assert_eq!((activity.kind, activity.pid), (ActivityKind::Started, Some(2)));
        assert_eq!(serde_json::to_string(&activity).unwrap(), sample);
    }
}
