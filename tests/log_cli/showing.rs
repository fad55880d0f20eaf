//! `log show`, and how every command finds and reads logs.

use serde_json::json;

use crate::{Desk, sample_log};

#[test]
fn json_is_the_stored_lines_merged_by_time() {
    let desk = Desk::new();
    assert_eq!(desk.output("show --json builder"), sample_log("builder"));

    let merged = desk.json("show --json");
    assert!(merged.is_sorted_by_key(|record| record["time"].as_str()));
    assert_eq!(merged.len(), (sample_log("builder") + &sample_log("triage")).lines().count());
    assert_eq!(desk.json("show --json triage builder triage"), merged);
}

#[test]
fn each_filter_keeps_just_its_records() {
    let desk = Desk::new();
    for (flags, expected) in [
        ("--denied --cell builder", vec![8, 9, 10, 16]),
        ("--cell bui* --program git --event exec", vec![5]),
        ("builder --program /usr/bin/python*", vec![8, 9]),
        ("builder --host FORGE.example. --host *.org", vec![6, 7, 8, 9]),
        ("builder --reason upstream_unreachable --reason request_not_allowed", vec![10, 14]),
        ("builder --secret model", vec![3, 4]),
        ("builder --since 2026-03-02T09:00:12 --until 2026-03-02T10:00:14.920+01:00", vec![8, 9]),
        ("builder --until 2026-03-02", vec![]),
        ("builder --since 1s", vec![]),
    ] {
        let records = desk.json(&format!("show --json {flags}"));
        assert_eq!(
            records.iter().map(|record| record["seq"].as_u64().unwrap()).collect::<Vec<_>>(),
            expected,
            "{flags}"
        );
    }
    for (flags, fix) in [("--reason nope", "host_not_allowed"), ("--since 03/02/2026", "2026-01-31")] {
        let run = desk.run(&format!("show {flags}"));
        assert!(run.code == 2 && run.stderr.contains(fix), "{run:?}");
    }
}

#[test]
fn an_outcome_that_comes_much_later_says_what_it_concludes() {
    let desk = Desk::new();
    let opened = json!({ "decision": "allow", "reason": null, "host": "slow.example" });
    let closed =
        json!({ "event": "outcome", "answers": 1, "decision": null, "reason": null, "bytes_in": 2048 });
    desk.make([opened].into_iter().chain(vec![json!({ "host": "other.example" }); 600]).chain([closed]));

    let shown = desk.output("show made.jsonl");
    assert!(
        shown.ends_with("done   /usr/bin/curl  slow.example:443   2.0 KiB in\n"),
        "{}",
        shown.lines().last().unwrap()
    );
}

#[test]
fn a_machines_log_names_the_cell_of_each_record() {
    let desk = Desk::new();
    desk.make(["laptop/build", "laptop/review"].map(|cell| json!({ "cell": cell, "host": "a.example" })));

    let shown = desk.output("show made.jsonl");
    let cells: Vec<_> = shown.lines().filter_map(|line| line.split_whitespace().nth(2)).collect();
    assert_eq!(cells, ["laptop/build", "laptop/review"]);
    for (cell, records) in [("laptop", 2), ("review", 1), ("laptop/r*", 1), ("lap", 0)] {
        assert_eq!(desk.json(&format!("show --json --cell {cell} made.jsonl")).len(), records, "{cell}");
    }
}

#[test]
fn one_spoilt_log_does_not_hide_the_verdict_on_the_next() {
    let desk = Desk::new();
    desk.write("spoilt.jsonl", "gone\n");

    let run = desk.run("verify spoilt.jsonl builder");
    assert!(run.code == 2 && run.stderr.contains("spoilt.jsonl") && run.stdout.contains("intact"), "{run:?}");
}

#[test]
fn a_damaged_line_is_reported_and_hides_no_other() {
    let (desk, log) = (Desk::new(), sample_log("builder"));
    desk.write("torn.jsonl", log.replacen('\n', "\n{\"v\":1,\"se\n", 1) + "{\"v\":1,\"seq\":20,\"ti");

    let run = desk.run("show --json torn.jsonl");
    assert!(
        run.code == 0 && run.stdout == log && run.stderr.contains("line 2") && run.stderr.contains("out: 2")
    );
    assert_eq!(desk.json("summary --json torn.jsonl")[0]["damaged_lines"], 2);
}

#[test]
fn a_copy_that_went_through_windows_reads_the_same() {
    let desk = Desk::new();
    desk.write("copy.jsonl", format!("\u{feff}{}\r\n", sample_log("triage").replace('\n', "\r\n")));

    for command in ["show", "show --json", "summary", "export --format csv", "export --format ocsf"] {
        assert_eq!(desk.output(&format!("{command} copy.jsonl")), desk.output(&format!("{command} triage")));
    }
}

#[test]
fn what_is_no_log_is_unusable_input() {
    let desk = Desk::new();
    desk.write("notes.txt", "shopping list\n");
    desk.write("indented.json", format!("{:#}", desk.json("show --json builder")[0]));
    let wide = format!("\u{feff}{}", sample_log("builder"));
    desk.write("wide.jsonl", wide.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    desk.write("later.jsonl", "{\"v\":2}\n");

    for command in ["show", "summary", "verify", "export --format csv", "report --out page.html"] {
        for (file, cause) in [
            ("absent.jsonl", "No such file"),
            ("notes.txt", "not a cellgate record"),
            ("indented.json", "a whole JSON object on each line"),
            ("wide.jsonl", "A log is UTF-8"),
            ("later.jsonl", "upgrade"),
        ] {
            let run = desk.run(&format!("{command} {file}"));
            assert!(
                run.code == 2 && run.stderr.contains(file) && run.stderr.contains(cause),
                "{command}: {run:?}"
            );
        }
    }
}

#[test]
fn a_line_put_before_a_log_is_its_only_flaw() {
    let desk = Desk::new();
    desk.write("noted.jsonl", format!("# from build-01\n{}", sample_log("builder")));

    let run = desk.run("verify noted.jsonl");
    assert_eq!(run.stdout, "noted.jsonl: not verified: line 1 is not a record: it was changed or put in.\n");
}

#[test]
fn a_report_never_overwrites_a_log() {
    let desk = Desk::new();
    desk.write("run.jsonl", sample_log("builder"));

    assert_eq!(desk.run("report run.jsonl --out ./run.jsonl").code, 2);
    assert_eq!(desk.read("run.jsonl"), sample_log("builder"));
}

#[test]
fn a_file_of_keys_says_whose_each_is() {
    let desk = Desk::new();
    let other = format!("ed25519:{}", "11".repeat(32));
    desk.write("keys.txt", format!("# The fleet\r\n{other}\r\n{} build-01\r\n", desk.output("key").trim()));

    assert!(desk.output("verify --key keys.txt builder triage").contains("build-01 in keys.txt"));
    assert_eq!(desk.run(&format!("verify --key {other} builder")).code, 1);
}
