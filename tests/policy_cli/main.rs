//! The policy author's commands, through the built binary. None of them needs a cell or a network.

#![cfg(test)]

mod commands;
mod documents;
mod logs;

use std::fs;
use std::process::Command;

use tempfile::TempDir;

/// A scratch working directory.
struct Desk(TempDir);

#[derive(Debug)]
struct Run {
    code: i32,
    stdout: String,
    stderr: String,
}

impl Desk {
    fn with(files: &[(&str, &str)]) -> Self {
        let desk = Self(tempfile::tempdir().unwrap());
        files.iter().for_each(|(name, text)| desk.write(name, text));
        desk
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    /// Runs cellgate with no secret in its environment.
    fn run(&self, arguments: &str) -> Run {
        let mut command = Command::new(env!("CARGO_BIN_EXE_cellgate"));
        command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", self.0.path().join("home"));
        let output = command.args(arguments.split(' ')).current_dir(&self.0).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Run { code: output.status.code().unwrap(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    /// The standard output of a run that must exit with `code`.
    #[track_caller]
    fn output(&self, code: i32, arguments: &str) -> String {
        let run = self.run(arguments);
        assert_eq!(run.code, code, "cellgate {arguments}\n{}{}", run.stdout, run.stderr);
        run.stdout
    }
}
