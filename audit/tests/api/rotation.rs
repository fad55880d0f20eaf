//! Rotation keeps the chain, and retention leaves word of what it removes.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use cellgate_audit::{Log, LogOptions, OtlpRecord, Position};

use crate::{Machine, assert_begins, denial};

fn rotating(machine: &Machine, is_archived: bool, keep: u32) -> LogOptions {
    let mut options = machine.options(&format!("rotate_at = '4 KiB'\nkeep_parts = {keep}"));
    options.is_archived = is_archived;
    options
}

#[test]
fn the_chain_runs_through_every_part() {
    for is_archived in [true, false] {
        let machine = Machine::new();
        machine.run(rotating(&machine, is_archived, 100), 98);
        machine.run(rotating(&machine, is_archived, 100), 98);

        assert!(machine.parts().len() > 10);
        assert!(machine.parts().iter().all(|part| part.metadata().unwrap().len() < 2500));
        assert_eq!(machine.seqs(), (1..=200).collect::<Vec<_>>());
        assert_begins(&machine.verdict(), "intact: 200 records");

        fs::remove_file(&machine.parts()[3]).unwrap();
        assert!(machine.verdict().contains("000005.jsonl.zst holds record"), "{}", machine.verdict());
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

        assert_eq!(machine.parts().len(), 3);
        let expired = format!("retention removed records 1 to {},", machine.seqs()[0] - 1);
        assert!(machine.verdict().starts_with("intact") && machine.verdict().contains(&expired));

        fs::remove_file(&machine.parts()[0]).unwrap();
        assert!(machine.verdict().contains("are missing, and not through retention"));
    }
}

#[test]
fn a_crash_in_the_middle_of_a_rotation_loses_and_repeats_nothing() {
    for (denials, was_emptied) in [(1, false), (1, true), (50, false), (50, true)] {
        let machine = Machine::new();
        machine.run(rotating(&machine, false, 100), denials);
        let next = format!("agent.jsonl.parts/{:06}.jsonl", machine.parts().len() + 1);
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

/// Turns each part back into what the first release left.
fn decompress_parts(machine: &Machine, keeps_compressed: bool) {
    for part in machine.parts() {
        fs::write(part.with_extension(""), zstd::decode_all(File::open(&part).unwrap()).unwrap()).unwrap();
        if !keeps_compressed {
            fs::remove_file(part).unwrap();
        }
    }
}

#[test]
fn plain_parts_open_and_a_crash_while_compressing_loses_nothing() {
    for keeps_compressed in [false, true] {
        let machine = Machine::new();
        machine.run(rotating(&machine, true, 100), 98);
        decompress_parts(&machine, keeps_compressed);
        fs::write(machine.log.with_added_extension("parts").join("draft"), "half a part").unwrap();
        assert_begins(&machine.verdict(), "intact: 100 records");

        machine.run(rotating(&machine, true, 100), 0);

        assert_begins(&machine.verdict(), "intact: 102 records");
        let names = fs::read_dir(machine.log.with_added_extension("parts")).unwrap();
        assert!(names.flatten().all(|entry| entry.path().extension().is_some_and(|end| end == "zst")));
    }
}

/// Parts of several frames, made while the writer goes on.
fn with_large_parts(is_archived: bool) -> Machine {
    let machine = Machine::new();
    let mut options = machine.options("rotate_at = '200 KiB'");
    options.is_archived = is_archived;
    let log = machine.start(options);
    for number in 0..2998 {
        log.write(denial(&format!("host-{number}.test"))).unwrap();
    }
    log.close(None).unwrap();
    machine
}

#[test]
fn the_shipper_resumes_anywhere_in_a_compressed_part() {
    for is_archived in [true, false] {
        let machine = with_large_parts(is_archived);
        let (mut from, mut last) = (Position::START, 0);
        while let [first, .., end] = &OtlpRecord::read_batch(&machine.log, from).unwrap()[..] {
            assert_eq!(first.seq, last + 1);
            (from, last) = (end.end, end.seq);
        }

        assert_eq!(last, 3000);
        assert!(machine.parts()[0].ends_with("000001.jsonl.zst"));
        assert_begins(&machine.verdict(), "intact: 3,000 records");
    }
}

#[test]
fn damage_in_a_compressed_part_shows_and_hides_only_its_own_frame() {
    let machine = with_large_parts(true);
    let mut part = fs::read(&machine.parts()[1]).unwrap();
    part[100] ^= 1;
    fs::write(&machine.parts()[1], &part).unwrap();

    assert_begins(&machine.verdict(), "not verified: line 1 of");
    assert!((2700..3000).contains(&machine.seqs().len()) && machine.seqs().last() == Some(&3000));

    fs::write(&machine.parts()[1], &part[..part.len() - 1]).unwrap();
    let error = cellgate_audit::Verification::of(&machine.log, &machine.trust()).unwrap_err();
    assert!(error.to_string().contains("000002.jsonl.zst: it is cut short"), "{error}");
}
