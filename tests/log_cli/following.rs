//! `log export` from a cursor.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::{Desk, sample_log};

impl Desk {
    fn export(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_cellgate"));
        command.env_clear().env("CELLGATE_HOME", self.0.path()).current_dir(&self.0);
        command.args(["log", "export"]).args(arguments.split(' '));
        command
    }

    fn exported(&self, arguments: &str) -> String {
        let output = self.export(arguments).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn append(&self, line: &str) {
        fs::create_dir_all(self.0.path().join("logs")).unwrap();
        let log = fs::File::options().append(true).create(true).open(self.0.path().join("logs/triage.jsonl"));
        writeln!(log.unwrap(), "{line}").unwrap();
    }
}

#[test]
fn an_export_that_stops_after_every_record_gives_what_a_whole_one_does() {
    let (desk, mut pieces) = (Desk::new(), [const { String::new() }; 3]);
    let formats = ["--format ocsf", "--format csv", "--format csv --host api.model.example"];
    for line in sample_log("triage").lines() {
        desk.append(line);
        for (number, format) in formats.iter().enumerate() {
            pieces[number] += &desk.exported(&format!("{format} --cursor {number}.json"));
        }
    }
    assert_eq!(pieces, formats.map(|format| desk.exported(format)));
    assert_eq!(desk.exported("--format json --after 26").lines().count(), 2);
}

#[test]
fn it_follows_and_no_two_share_a_cursor() {
    let (desk, log) = (Desk::new(), sample_log("triage"));
    let mut follower =
        desk.export("--format json --follow --cursor at.json").stdout(Stdio::piped()).spawn().unwrap();
    let mut printed = BufReader::new(follower.stdout.take().unwrap()).lines();
    for (line, cursor) in log.lines().zip(1..4) {
        desk.append(line);
        let record: Value = serde_json::from_str(&printed.next().unwrap().unwrap()).unwrap();
        assert_eq!([&record["cursor"], &record["seq"]], [cursor, cursor]);
    }
    let rival = desk.export("--format json --cursor at.json").output().unwrap();
    follower.kill().and_then(|()| follower.wait()).unwrap();
    assert!(String::from_utf8(rival.stderr).unwrap().contains("another export is using"));
}

#[test]
fn a_cursor_in_format_1_opens_and_one_that_is_wrong_is_an_error() {
    let desk = Desk::new();
    sample_log("triage").lines().take(4).for_each(|line| desk.append(line));
    desk.write("at.json", include_str!("../../audit/tests/samples/cursor-1/cursor.json"));
    assert!(desk.exported("--format ocsf --cursor at.json").contains(r#""http_response":{"code":200}"#));

    desk.write("at.json", "7");
    for (arguments, cause) in
        [("--cursor at.json", "repair or remove it"), ("--after 99", "not been given out")]
    {
        let failed = desk.export(&format!("--format csv {arguments}")).output().unwrap();
        assert!(failed.stdout.is_empty() && String::from_utf8(failed.stderr).unwrap().contains(cause));
    }
}
