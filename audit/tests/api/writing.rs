//! Appending: the chain, the lock, and files that are not as the last run left them.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::{Arc, Mutex};

use cellgate_audit::{Log, NewRecord};

use crate::{Machine, assert_begins, denial};

fn refusal(machine: &Machine) -> String {
    Log::open(&machine.log, "agent").err().unwrap().to_string()
}

#[test]
fn a_second_run_continues_the_chain() {
    let machine = Machine::new();
    machine.run(machine.options(""), 2);
    machine.run(machine.options("sync = true"), 1);

    assert_eq!(machine.seqs(), [1, 2, 3, 4, 5, 6, 7]);
    assert_begins(&machine.verdict(), "intact: 7 records of agent, closed, with 4 signatures");
    for private in [&machine.log, &machine.archive.key_path()] {
        assert_eq!(fs::metadata(private).unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[test]
fn a_deferred_record_waits_for_the_next_write() {
    let machine = Machine::new();
    let (mut options, told) = (machine.options(""), Arc::new(Mutex::new(0)));
    let count = Arc::clone(&told);
    options.observer = Some(Box::new(move |_| *count.lock().unwrap() += 1));
    let log = machine.start(options);

    log.defer(denial("a.test")).unwrap();
    assert_eq!((machine.seqs(), *told.lock().unwrap()), (vec![1], 1));
    assert_eq!(log.write(denial("b.test")).unwrap().seq(), 3);
    assert_eq!((machine.seqs(), *told.lock().unwrap()), (vec![1, 2, 3], 2));
}

#[test]
fn one_commit_writes_all_that_was_deferred_and_the_next_has_nothing_to_do() {
    let machine = Machine::new();
    let log = machine.start(machine.options(""));
    let [first, second] = ["a.test", "b.test"].map(|host| log.defer(denial(host)).unwrap());

    assert_eq!((log.commit(&first).unwrap().seq(), machine.seqs()), (2, vec![1, 2, 3]));
    let third = log.defer(denial("c.test")).unwrap();
    assert_eq!((log.commit(&second).unwrap().seq(), machine.seqs()), (3, vec![1, 2, 3]));
    assert_eq!((log.commit(&third).unwrap().seq(), machine.seqs()), (4, vec![1, 2, 3, 4]));
}

#[test]
fn a_torn_line_stays_and_hides_nothing() {
    for torn in ["{", "{\"v\":1,\"seq\":3,\"ti", "{\"v\":1,\"s\0\0\0\0", "\0\0\0\0"] {
        let machine = Machine::new();
        machine.start(machine.options("")).write(denial("a.test")).unwrap();
        fs::write(&machine.log, fs::read_to_string(&machine.log).unwrap() + torn).unwrap();

        machine.run(machine.options(""), 1);

        assert_eq!((machine.seqs(), machine.lines()[2].as_str()), (vec![1, 2, 3, 4, 5], torn));
        assert_eq!(machine.verdict().lines().count(), 1);
        assert_begins(&machine.verdict(), "not verified: line 3 is cut short");
    }
}

#[test]
fn a_foreign_file_is_refused_and_left_alone() {
    let machine = Machine::new();
    for foreign in ["shopping list\n", "{\"name\":\"package\"}\n", "\0\0\0\0", "\n"] {
        fs::write(&machine.log, foreign).unwrap();
        assert!(refusal(&machine).contains("something other than cellgate's records"), "{foreign:?}");
        assert_eq!(fs::read_to_string(&machine.log).unwrap(), foreign);
    }
}

#[test]
fn a_later_format_is_refused_by_name() {
    let machine = Machine::new();
    fs::write(&machine.log, "{\"v\":2,\"number\":1}\n").unwrap();

    assert!(refusal(&machine).contains("format version 2"));
    let error = cellgate_audit::read(&machine.log).unwrap().next().unwrap().unwrap_err();
    assert!(error.to_string().contains("upgrade"));
}

#[test]
fn two_writers_at_once_are_refused() {
    let machine = Machine::new();
    let first = Log::open(&machine.log, "agent").unwrap();

    assert!(refusal(&machine).contains("in use by another cell"));
    drop(first);
    assert!(Log::open(&machine.log, "agent").is_ok());
}

#[test]
fn the_file_itself_is_safe_to_print() {
    let machine = Machine::new();
    let host = "\u{1b}[2J\u{9b}2J\u{7f}\u{202e}\u{e0041}\n\",\"signer\":\"é";
    let log = machine.start(machine.options(""));
    log.write(NewRecord::missed_files(host.into())).unwrap();
    log.write(NewRecord::stop(None)).unwrap();

    assert!(machine.lines()[1].chars().all(|character| matches!(character, ' '..='~' | 'é')));
    assert_eq!(cellgate_audit::read(&machine.log).unwrap().nth(1).unwrap().unwrap().detail.unwrap(), host);
    assert_begins(&machine.verdict(), "intact");
}

#[test]
fn a_damaged_key_is_never_replaced() {
    let machine = Machine::new();
    fs::write(machine.archive.key_path(), "cellgate-log-key-1:00").unwrap();

    assert!(machine.archive.key_or_new().err().unwrap().to_string().contains("damaged"));
}
