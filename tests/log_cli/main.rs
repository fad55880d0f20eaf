//! The reviewer's commands, through the built binary, on the sample logs and on logs made here.

#![cfg(test)]

mod following;
mod hostile_text;
mod manual;
mod reporting;
mod showing;
mod summarising;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

/// A scratch working directory, with the sample as its state directory.
struct Desk(TempDir);

#[derive(Debug)]
struct Run {
    code: i32,
    stdout: String,
    stderr: String,
}

fn sample(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("audit/tests/samples/format-1").join(relative)
}

fn sample_log(cell: &str) -> String {
    fs::read_to_string(sample(&format!("logs/{cell}.jsonl"))).unwrap()
}

impl Desk {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    /// Writes `made.jsonl`. Each record is a denial of curl at noon, but for the fields that it gives.
    fn make(&self, records: impl IntoIterator<Item = Value>) {
        let lines = records.into_iter().zip(1..).map(|(fields, seq)| {
            let mut record = json!({
                "v": 1, "seq": seq, "time": "2026-03-02T12:00:00.000Z", "cell": "made", "event": "connection",
                "decision": "deny", "reason": "host_not_allowed", "program": "/usr/bin/curl", "port": 443, "prev": "",
            });
            record.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
            format!("{record}\n")
        });
        self.write("made.jsonl", lines.collect::<String>());
    }

    fn run(&self, arguments: &str) -> Run {
        let mut command = Command::new(env!("CARGO_BIN_EXE_cellgate"));
        command.env_clear().env("CELLGATE_HOME", sample("")).current_dir(&self.0);
        let output = command.arg("log").args(arguments.split(' ')).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Run { code: output.status.code().unwrap(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    /// The standard output of a run that must succeed.
    #[track_caller]
    fn output(&self, arguments: &str) -> String {
        let run = self.run(arguments);
        assert_eq!(run.code, 0, "cellgate log {arguments}: {run:#?}");
        run.stdout
    }

    #[track_caller]
    fn json(&self, arguments: &str) -> Vec<Value> {
        self.output(arguments).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}
