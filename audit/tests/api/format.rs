//! Format 1 stays readable, and stays what is written.

use std::fs;
use std::path::Path;

use cellgate_audit::{Archive, Log, LogOptions, Trust, Verification};

const KEY: &str = "ed25519:03a107bff3ce10be1d70dd18e74bc09967e4d6309ba50d5f1ddc8664125531b8";

fn sample() -> Archive {
    Archive::new(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/format-1"))
}

/// A line without the values that depend on when it was written.
fn timeless(line: &str) -> String {
    let (start, rest) = line.split_once("\"time\":\"").unwrap();
    format!("{start}{}", rest.split_once('"').unwrap().1.split_once("\"prev\":").unwrap().0)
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
fn the_writer_spells_each_record_as_the_sample_does() {
    let folder = tempfile::tempdir().unwrap();
    for original in sample().logs().unwrap() {
        let (copy, mut options) = (folder.path().join(original.file_name().unwrap()), LogOptions::default());
        options.key = sample().key().unwrap();
        let log = Log::open_with(&copy, original.file_stem().unwrap().to_str().unwrap(), options).unwrap();
        for record in cellgate_audit::read(&original).unwrap() {
            log.write(record.unwrap()).unwrap();
        }

        let lines = |path| fs::read_to_string(path).unwrap().lines().map(timeless).collect::<Vec<_>>();
        assert_eq!(lines(&copy), lines(&original));
    }
}
