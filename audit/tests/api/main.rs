//! The crate through its public interface, on real files.

#![cfg(test)]

mod format;
mod room;
mod rotation;
mod verifying;
mod writing;

use std::fs;
use std::path::PathBuf;

use cellgate_audit::{Archive, Log, LogOptions, NewRecord, Refused, Traffic, Trust, Verification};
use cellgate_policy_lang::{Caller, Origin, Policy, Reason};
use tempfile::TempDir;

/// A state directory, and a log in it.
struct Machine {
    folder: TempDir,
    archive: Archive,
    log: PathBuf,
}

impl Machine {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let archive = Archive::new(folder.path());
        fs::create_dir(archive.folder()).unwrap();
        Self { log: archive.folder().join("agent.jsonl"), folder, archive }
    }

    /// Signed, under a policy with this `[log]` table.
    fn options(&self, table: &str) -> LogOptions {
        let policy = self.folder.path().join("policy.toml");
        fs::write(&policy, format!("version = 1\n[log]\n{table}")).unwrap();
        let mut options = LogOptions::default();
        options.key = Some(self.archive.key_or_new().unwrap());
        options.archive = Some(self.archive.clone());
        options.settings = Policy::load(&policy).unwrap().log().clone();
        options
    }

    fn start(&self, options: LogOptions) -> Log {
        let log = Log::open_with(&self.log, "agent", options).unwrap();
        log.write(NewRecord::start(None, None)).unwrap();
        log
    }

    /// One whole run, with this many denials between `start` and `stop`.
    fn run(&self, options: LogOptions, denials: usize) {
        let log = self.start(options);
        for number in 0..denials {
            log.defer(denial(&format!("host-{number}.test"))).unwrap();
            // A part of a file that the owner named ends wherever the copying catches up.
            if log.parts_folder().is_some() {
                log.settle().unwrap();
            }
        }
        log.close(None).unwrap();
    }

    fn trust(&self) -> Trust {
        let mut trust = Trust::default();
        trust.keys.push((self.archive.key_or_new().unwrap().public(), "the test's".into()));
        trust.archive = Some(self.archive.clone());
        trust
    }

    fn verdict(&self) -> String {
        Verification::of(&self.log, &self.trust()).unwrap().to_string()
    }

    fn seqs(&self) -> Vec<u64> {
        cellgate_audit::read(&self.log).unwrap().flatten().map(|record| record.seq).collect()
    }

    fn parts(&self) -> Vec<PathBuf> {
        cellgate_audit::logs_in(&self.log.with_added_extension("parts")).unwrap()
    }

    fn lines(&self) -> Vec<String> {
        fs::read_to_string(&self.log).unwrap().lines().map(str::to_owned).collect()
    }

    fn rewrite(&self, lines: &[String]) {
        fs::write(&self.log, lines.iter().map(|line| format!("{line}\n")).collect::<String>()).unwrap();
    }
}

fn denial(host: &str) -> NewRecord<'static> {
    let origin = Box::leak(Box::new(Origin { host: host.parse().unwrap(), port: 443 }));
    Traffic::connection(&Caller::Unknown, origin).refused(Refused::new(Reason::HostNotAllowed, "No rule."))
}

#[track_caller]
fn assert_begins(text: &str, start: &str) {
    assert!(text.starts_with(start), "expected {start:?} to begin:\n{text}");
}
