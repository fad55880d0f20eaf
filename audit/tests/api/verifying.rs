//! Each way to tamper with a log, and the line that it is found at.

use std::fs;

use aws_lc_rs::digest::{SHA256, digest};
use cellgate_audit::{LogOptions, Trust, Verification};

use crate::{Machine, assert_begins};

/// What a forger without the key can do: give every line the right `seq` and `prev` again.
fn rechain(lines: &mut [String]) {
    let mut prev = "0".repeat(64);
    for (line, seq) in lines.iter_mut().zip(1..) {
        let old: serde_json::Value = serde_json::from_str(line).unwrap();
        *line = line.replace(old["prev"].as_str().unwrap(), &prev);
        *line = line.replace(&format!("\"seq\":{},", old["seq"]), &format!("\"seq\":{seq},"));
        prev = hex::encode(digest(&SHA256, line.as_bytes()));
    }
}

#[test]
fn tampering_is_found_at_its_line() {
    type Tamper = fn(&mut Vec<String>);
    let machine = Machine::new();
    machine.run(machine.options(""), 5);
    let original = machine.lines();
    assert_begins(&machine.verdict(), "intact: 7 records");

    let cases: [(Tamper, &str); 13] = [
        (|lines| lines[3] = lines[3].replace("deny", "allow"), "line 4 was changed"),
        (|lines| lines[0] = lines[0].replace("agent", "other"), "line 1 does not match its signature"),
        (|lines| lines[6] = lines[6].replace("agent", "other"), "line 7 does not match its signature"),
        (|lines| drop(lines.remove(3)), "line 4 holds record 5 where record 4 belongs"),
        (|lines| drop(lines.drain(..2)), "line 1 holds record 3: records 1 to 2 are missing"),
        (|lines| drop(lines.remove(0)), "line 1 holds record 2: record 1 is missing"),
        (|lines| lines.swap(2, 3), "line 3 holds record 4 where record 3 belongs"),
        (|lines| lines.insert(3, lines[2].clone()), "line 4 holds record 3 where record 4 belongs"),
        (|lines| lines.insert(3, String::new()), "line 4 is not a record"),
        (|lines| lines.truncate(5), "line 5 is the last, and the log was never closed"),
        (|lines| lines.clear(), "line 1 is missing"),
        (|lines| lines.iter_mut().for_each(|line| line.push('\r')), "line 1 gained white space, a Windows"),
        (
            |lines| {
                lines.remove(3);
                rechain(lines);
            },
            "line 6 does not match its signature: it was changed, or a line before it and after line 1",
        ),
    ];
    for (tamper, expected) in cases {
        let mut lines = original.clone();
        tamper(&mut lines);
        machine.rewrite(&lines);
        assert_begins(&machine.verdict(), &format!("not verified: {expected}"));
    }
}

#[test]
fn no_byte_can_change_unnoticed() {
    let machine = Machine::new();
    machine.run(machine.options(""), 1);
    let (original, trust) = (fs::read(&machine.log).unwrap(), machine.trust());

    for (index, bit) in (0..original.len()).flat_map(|index| [(index, 0x01), (index, 0x20)]) {
        let mut changed = original.clone();
        changed[index] ^= bit;
        fs::write(&machine.log, &changed).unwrap();
        let verification = Verification::of(&machine.log, &trust).unwrap();
        assert!(!verification.is_intact(), "{}", String::from_utf8_lossy(&changed));
    }
}

#[test]
fn a_forger_can_neither_leave_out_the_signatures_nor_bring_a_key() {
    let (machine, forger) = (Machine::new(), Machine::new());

    machine.run(forger.options(""), 1);
    assert_begins(&machine.verdict(), "not verified: line 1 is signed by ed25519:");

    fs::remove_file(&machine.log).unwrap();
    machine.run(LogOptions::default(), 1);
    assert_begins(&machine.verdict(), "not verified: line 1 is unsigned");
    let mut lenient = Trust::default();
    lenient.accepts_unsigned = true;
    let verification = Verification::of(&machine.log, &lenient).unwrap();
    assert!(verification.is_intact() && verification.to_string().contains("unsigned"));

    // Nor does the owner's next run vouch for what it found.
    machine.run(machine.options(""), 1);
    assert_begins(&machine.verdict(), "not verified: line 1 is unsigned");
}

#[test]
fn a_later_run_does_not_hide_a_missing_tail() {
    let machine = Machine::new();
    machine.run(machine.options(""), 3);
    machine.rewrite(&machine.lines()[..3]);
    machine.run(machine.options(""), 0);

    assert_begins(&machine.verdict(), "not verified: line 3 ends a run that was never closed");
}

#[test]
fn a_whole_run_cut_from_the_end_shows_where_it_was_written() {
    let machine = Machine::new();
    machine.run(machine.options(""), 1);
    drop(cellgate_audit::Log::open_with(&machine.log, "never-started", machine.options("")).unwrap());
    assert_begins(&machine.verdict(), "intact");

    machine.run(machine.options(""), 1);
    machine.rewrite(&machine.lines()[..3]);
    assert_begins(
        &machine.verdict(),
        "not verified: line 3 is the last, but this machine appended another run",
    );
}

#[test]
fn a_long_run_has_a_checkpoint_every_thousand_records() {
    let machine = Machine::new();
    machine.run(machine.options(""), 2500);

    let lines = machine.lines();
    let signed: Vec<_> = (0..lines.len()).filter(|&index| lines[index].contains("\"signature\"")).collect();
    assert!(signed.len() < 20 && signed.windows(2).all(|pair| pair[1] - pair[0] <= 1000), "{signed:?}");
    assert_eq!((signed[0], signed[signed.len() - 1]), (0, 2501));
}
