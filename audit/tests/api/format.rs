//! Format 1 stays readable, and stays what is written.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use cellgate_audit::{
    Archive, Event, ExecChange, FileChange, Log, LogOptions, NewRecord, Outcome, Process, Record, Refused,
    Reply, Traffic, Trust, Verification,
};
use cellgate_policy_lang::{Caller, Origin, Program};

const KEY: &str = "ed25519:03a107bff3ce10be1d70dd18e74bc09967e4d6309ba50d5f1ddc8664125531b8";

fn sample() -> Archive {
    Archive::new(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/format-1"))
}

/// A line without the values that depend on when it was written.
fn timeless(line: &str) -> String {
    let (start, rest) = line.split_once("\"time\":\"").unwrap();
    format!("{start}{}", rest.split_once('"').unwrap().1.split_once("\"prev\":").unwrap().0)
        // The sample lacks some fields that a constructor asks for.
        .replace(",\"detail\":\"\"", "")
        .replace(",\"rule\":\"\"", "")
}

/// Writes what `old` says, through the constructor of its event.
fn rewrite(old: &Record<'static>, log: &Log) {
    let process = Process {
        program: old.program.clone(),
        script: old.script.clone(),
        launchers: old.launchers.clone(),
        pid: old.pid,
        arguments: old.arguments.clone(),
    };
    let (file, detail) = (old.file.clone().unwrap_or_default(), old.detail.clone());
    let record = match (old.event, old.change.as_deref()) {
        (Event::Start, _) => NewRecord::start(old.program.as_deref(), None),
        (Event::Policy, _) => NewRecord::policy(&file, "policy"),
        (Event::Inbound, _) => NewRecord::inbound(old.port.unwrap()),
        (Event::Exec, Some("started")) => NewRecord::exec(ExecChange::Started, process, detail),
        (Event::Exec, Some("refused")) => NewRecord::exec(ExecChange::Refused, process, detail),
        (Event::Exec, _) => NewRecord::exec(ExecChange::Ended(old.exit), process, detail),
        (Event::File, Some("read")) => NewRecord::file(FileChange::Read, file, process, detail),
        (Event::File, _) => NewRecord::file(FileChange::Changed, file, process, detail),
        (Event::Stop, _) => NewRecord::stop(old.exit),
        (Event::Outcome, _) => NewRecord::outcome(
            old.answers.unwrap(),
            Outcome {
                address: old.address,
                status: old.status,
                bytes_out: old.bytes_out.unwrap(),
                bytes_in: old.bytes_in.unwrap(),
                duration: Duration::from_millis(old.duration_ms.unwrap()),
                scrubbed: old.scrubbed.unwrap_or(0),
                tokens: None,
                is_complete: !old.broken,
            },
        ),
        _ => return rewrite_traffic(old, log),
    };
    log.write(record).unwrap();
}

fn rewrite_traffic(old: &Record<'static>, log: &Log) {
    let caller = Caller::Known(Arc::new(Program {
        path: old.program.as_deref().unwrap().into(),
        script: old.script.as_deref().map(Into::into),
        launchers: old.launchers.iter().map(|launcher| launcher.as_ref().into()).collect(),
        matched: old.matched.to_vec(),
        descends: old.descends.to_vec(),
        tainted: None,
    }));
    let origin = Origin { host: old.host.as_deref().unwrap().parse().unwrap(), port: old.port.unwrap() };
    let traffic = match old.method.as_deref().zip(old.path.clone()) {
        Some((method, path)) => Traffic::request(&caller, &origin, method, path, !old.plaintext),
        None => Traffic::connection(&caller, &origin),
    };
    let (rule, question) = (old.rule.as_deref(), old.question.as_deref());
    let refused = old.reason.map(|reason| {
        let detail = old.detail.clone().unwrap_or_default();
        Refused { reason, detail, rule, address: old.address, question, answers: old.answers }
    });
    let record = match (refused, old.answer.as_deref()) {
        (Some(refused), _) if old.event == Event::Datagram => NewRecord::datagram(&caller, &origin, refused),
        (Some(refused), _) => traffic.refused(refused),
        (None, Some("asked")) => traffic.asked(question.unwrap().into(), rule.unwrap_or(""), None),
        (None, Some("approved")) => {
            traffic.answered(question.unwrap(), rule.unwrap_or(""), Reply::Approved, "", None)
        }
        (None, Some(_)) => {
            traffic.answered(question.unwrap(), rule.unwrap_or(""), Reply::ApprovedOnce, "", None)
        }
        (None, None) => traffic.allowed(rule.unwrap(), old.secret.clone(), question),
    };
    log.write(record).unwrap();
}

#[test]
fn the_sample_verifies_with_the_samples_key() {
    let mut trust = Trust::default();
    trust.keys.push((KEY.parse().unwrap(), "the sample's".into()));

    assert_eq!(sample().key().unwrap().unwrap().public().to_string(), KEY);
    let logs = sample().logs().unwrap();
    assert!(logs.len() == 2 && logs.iter().all(|log| Verification::of(log, &trust).unwrap().is_intact()));
}

#[test]
fn the_constructors_spell_each_record_as_the_sample_does() {
    let folder = tempfile::tempdir().unwrap();
    for original in sample().logs().unwrap() {
        let (copy, mut options) = (folder.path().join(original.file_name().unwrap()), LogOptions::default());
        options.key = sample().key().unwrap();
        let log = Log::open_with(&copy, original.file_stem().unwrap().to_str().unwrap(), options).unwrap();
        for record in cellgate_audit::read(&original).unwrap() {
            rewrite(&record.unwrap(), &log);
        }

        let lines = |path| fs::read_to_string(path).unwrap().lines().map(timeless).collect::<Vec<_>>();
        assert_eq!(lines(&copy), lines(&original));
    }
}

#[test]
fn a_compressed_part_of_layout_1_verifies() {
    let log = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/compressed-1/triage.jsonl");
    let mut trust = Trust::default();
    trust.keys.push((KEY.parse().unwrap(), "the sample's".into()));

    let verdict = Verification::of(&log, &trust).unwrap().to_string();
    assert!(verdict.starts_with("intact: 28 records"), "{verdict}");
}
