//! A flood deletes nothing: decisions stop the traffic at their limit, and the trajectory is left out at its own.

use std::fs::File;
use std::time::{Duration, SystemTime};

use cellgate_audit::{ExecChange, FileChange, Log, LogOptions, NewRecord, Process, Record};

use crate::{Machine, assert_begins, denial};

fn archived(machine: &Machine, table: &str) -> LogOptions {
    let mut options = machine.options(table);
    options.is_archived = true;
    options
}

fn records(machine: &Machine) -> Vec<Record<'static>> {
    cellgate_audit::read(&machine.log).unwrap().map(Result::unwrap).collect()
}

fn count(machine: &Machine, change: &str) -> usize {
    records(machine).iter().filter(|record| record.change.as_deref() == Some(change)).count()
}

fn files(count: usize) -> impl Iterator<Item = NewRecord<'static>> {
    (0..count).map(|number| {
        NewRecord::file(FileChange::Created, format!("/{number}").into(), Process::default(), None)
    })
}

/// How many denials there was room for.
fn fill(log: &Log) -> usize {
    (0..2000).take_while(|_| log.write(denial("flood.test")).is_ok()).count()
}

#[test]
fn a_full_log_refuses_decisions_and_keeps_its_first() {
    let (machine, table) = (Machine::new(), "max_size = '128 KiB'\nrotate_at = '4 KiB'");
    let log = machine.start(archived(&machine, table));
    log.write(denial("first.test")).unwrap();

    assert!((300..600).contains(&fill(&log)));
    assert!(log.defer(denial("late.test")).unwrap_err().to_string().contains("max_size, 128.0 KiB"));
    log.close(None).unwrap();
    drop(log);

    assert!(machine.parts().len() > 16 && records(&machine)[1].host.as_deref() == Some("first.test"));
    assert_eq!(count(&machine, "missed"), 1);
    assert!(machine.verdict().starts_with("intact") && machine.verdict().contains("records are missing"));
    assert_eq!(fill(&machine.start(archived(&machine, table))), 0);
    assert!(fill(&machine.start(archived(&machine, "max_size = '160 KiB'"))) > 50);
}

#[test]
fn only_parts_past_keep_days_make_room() {
    let (machine, table) = (Machine::new(), "max_size = '64 KiB'\nkeep_days = 7");
    let log = machine.start(archived(&machine, table));
    fill(&log);
    log.close(None).unwrap();
    drop(log);
    let parts = machine.parts();
    for (part, days) in parts.iter().zip([9, 8, 8, 6]) {
        File::open(part).unwrap().set_modified(SystemTime::now() - Duration::from_hours(24 * days)).unwrap();
    }

    // With room to spare, their age does not matter.
    machine.run(archived(&machine, "keep_days = 7"), 0);
    assert_eq!(machine.parts(), parts);
    let log = machine.start(archived(&machine, table));
    assert!((10..60).contains(&fill(&log)));
    log.close(None).unwrap();

    assert_eq!(machine.parts()[0], parts[3]);
    assert!(machine.verdict().starts_with("intact") && machine.verdict().contains("retention removed"));
}

#[test]
fn the_trajectory_has_a_share_of_its_own_in_every_run() {
    let (machine, table) = (Machine::new(), "max_size = '16 KiB'\nmax_trajectory_size = '64 KiB'");
    let mut created = Vec::new();
    for run in 1..=2 {
        let log = machine.start(archived(&machine, table));
        log.write_batch(files(5000)).unwrap();
        log.write(NewRecord::exec(ExecChange::Started, Process::default(), None)).unwrap();
        log.write(denial("after.test")).unwrap();
        log.close(None).unwrap();

        assert_eq!((count(&machine, "missed"), count(&machine, "started")), (run, run));
        created.push(count(&machine, "created"));
    }
    assert!((150..300).contains(&created[0]) && created[0] == created[1], "{created:?}");
    assert_begins(&machine.verdict(), "intact");
}

#[test]
fn under_keep_parts_files_do_not_rotate_a_decision_out() {
    let machine = Machine::new();
    let log = machine.start(archived(&machine, "rotate_at = '4 KiB'\nkeep_parts = 4"));
    log.write(denial("first.test")).unwrap();
    log.write_batch(files(5000)).unwrap();
    log.close(None).unwrap();

    assert_eq!(records(&machine)[1].host.as_deref(), Some("first.test"));
}

#[test]
fn a_batch_is_one_write() {
    let writes = || {
        let counts = std::fs::read_to_string("/proc/thread-self/io").unwrap();
        counts.lines().find_map(|line| line.strip_prefix("syscw: ")?.parse::<u64>().ok()).unwrap()
    };
    let machine = Machine::new();
    let log = machine.start(machine.options(""));
    let before = writes();

    log.write_batch(files(1000)).unwrap();

    assert_eq!((writes() - before, count(&machine, "created")), (1, 1000));
}
