//! Rotation keeps the chain, and retention leaves word of what it removes.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use cellgate_audit::{Log, LogOptions};

use crate::{Machine, assert_begins};

fn rotating(machine: &Machine, is_archived: bool, keep: u32) -> LogOptions {
    let mut options = machine.options(&format!("rotate_at = '4 KiB'\nkeep_parts = {keep}"));
    options.is_archived = is_archived;
    options
}

fn parts(machine: &Machine) -> Vec<PathBuf> {
    cellgate_audit::logs_in(&machine.log.with_added_extension("parts")).unwrap()
}

#[test]
fn the_chain_runs_through_every_part() {
    for is_archived in [true, false] {
        let machine = Machine::new();
        machine.run(rotating(&machine, is_archived, 100), 98);
        machine.run(rotating(&machine, is_archived, 100), 98);

        assert!(parts(&machine).len() > 10);
        assert!(parts(&machine).iter().all(|part| part.metadata().unwrap().len() < 5000));
        assert_eq!(machine.seqs(), (1..=200).collect::<Vec<_>>());
        assert_begins(&machine.verdict(), "intact: 200 records");

        fs::remove_file(&parts(&machine)[3]).unwrap();
        assert!(machine.verdict().contains("000005.jsonl holds record"), "{}", machine.verdict());
    }
}

#[test]
fn a_file_that_the_owner_named_stays_the_same_file() {
    let machine = Machine::new();
    machine.run(rotating(&machine, false, 1), 0);
    let before = File::open(&machine.log).unwrap();

    machine.run(rotating(&machine, false, 1), 100);

    assert_eq!(before.metadata().unwrap().ino(), machine.log.metadata().unwrap().ino());
}

#[test]
fn verify_tells_retention_from_theft() {
    for is_archived in [true, false] {
        let machine = Machine::new();
        machine.run(rotating(&machine, is_archived, 3), 200);

        assert_eq!(parts(&machine).len(), 3);
        let expired = format!("retention removed records 1 to {},", machine.seqs()[0] - 1);
        assert!(machine.verdict().starts_with("intact") && machine.verdict().contains(&expired));

        fs::remove_file(&parts(&machine)[0]).unwrap();
        assert!(machine.verdict().contains("are missing, and not through retention"));
    }
}

#[test]
fn a_crash_in_the_middle_of_a_rotation_loses_and_repeats_nothing() {
    for (denials, was_emptied) in [(1, false), (1, true), (50, false), (50, true)] {
        let machine = Machine::new();
        machine.run(rotating(&machine, false, 100), denials);
        let next = format!("agent.jsonl.parts/{:06}.jsonl", parts(&machine).len() + 1);
        fs::copy(&machine.log, machine.log.with_file_name(next)).unwrap();
        if was_emptied {
            machine.rewrite(&[]);
        }
        assert_begins(&machine.verdict(), &format!("intact: {} records", denials + 2));

        machine.run(rotating(&machine, false, 100), 50);
        assert_begins(&machine.verdict(), &format!("intact: {} records", denials + 54));
    }
}

#[test]
fn a_reader_keeps_its_place_while_the_log_rotates() {
    for is_archived in [true, false] {
        let machine = Machine::new();
        machine.run(rotating(&machine, is_archived, 100), 1);
        let mut records = cellgate_audit::read(&machine.log).unwrap().map(|record| record.unwrap().seq);
        assert_eq!(records.next(), Some(1));

        machine.run(rotating(&machine, is_archived, 100), 95);

        assert_eq!(records.collect::<Vec<_>>(), (2..=100).collect::<Vec<_>>());
    }
}

#[test]
fn parts_planted_beside_a_whole_log_are_not_read() {
    let machine = Machine::new();
    machine.run(machine.options(""), 1);
    let folder = machine.log.with_added_extension("parts");
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("000007.jsonl"), &machine.lines()[1]).unwrap();

    assert_eq!(machine.seqs(), [1, 2, 3]);
    let refused = Log::open_with(&machine.log, "agent", rotating(&machine, false, 3)).err().unwrap();
    assert!(refused.to_string().contains("holds something else"));
}

#[test]
fn only_an_idle_archived_log_past_its_own_term_expires() {
    for (table, is_archived, is_open, survives) in [
        ("keep_days = 7\nrotate_at = '4 KiB'", true, false, false),
        ("keep_days = 7", true, true, true),
        ("keep_days = 7", false, false, true),
        ("keep_days = 9", true, false, true),
        ("keep_days = 'forever'", true, false, true),
    ] {
        let machine = Machine::new();
        let mut options = machine.options(table);
        options.is_archived = is_archived;
        machine.run(options, 50);
        let _writer = is_open.then(|| Log::open(&machine.log, "agent").unwrap());
        let eight_days_ago = SystemTime::now() - Duration::from_hours(8 * 24);
        File::open(&machine.log).unwrap().set_modified(eight_days_ago).unwrap();

        machine.archive.expire().unwrap();

        assert_eq!(fs::read_dir(machine.archive.folder()).unwrap().count(), usize::from(survives), "{table}");
    }
}
