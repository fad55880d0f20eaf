//! `log summary --json`. The manual's transcripts hold its text.

use serde_json::{Value, json};

use crate::Desk;

fn column<'a>(list: &'a Value, field: &str) -> Vec<&'a Value> {
    list.as_array().unwrap().iter().map(|item| &item[field]).collect()
}

fn total(list: &Value, field: &str) -> u64 {
    column(list, field).iter().map(|count| count.as_u64().unwrap()).sum()
}

fn classes(desk: &Desk) -> Vec<String> {
    let summary = desk.json("summary --json made.jsonl").remove(0);
    let mut classes: Vec<_> =
        column(&summary["groups"], "class").iter().map(|one| one.as_str().unwrap().to_owned()).collect();
    classes.dedup();
    classes
}

#[test]
fn groups_account_for_every_denial_with_signs_of_attack_first() {
    let summary = Desk::new().json("summary --json").remove(0);

    assert_eq!([&summary["allowed"], &summary["denied"], &summary["failed"]], [6, 19, 1]);
    assert_eq!(total(&summary["groups"], "count"), 19);
    assert_eq!(
        column(&summary["groups"], "sign")[..3],
        ["foreign_credential", "private_address", "odd_names"]
    );
    assert_eq!(
        summary["groups"][14],
        json!({
            "program": "/usr/bin/python3", "host": "pypi.org", "port": 443, "reason": "host_not_allowed", "count": 2,
            "first": "2026-03-02T09:00:12.620Z", "last": "2026-03-02T09:00:14.620Z",
            "class": "missing_rule", "cells": ["builder"],
        })
    );
    assert_eq!(column(&summary["echoes"], "cells"), [&json!(["triage"])]);
    assert_eq!(column(&summary["refused_programs"], "program"), ["/usr/bin/nc"]);
    assert_eq!((total(&summary["secrets"], "uses"), &summary["hosts"][0]["bytes_out"]), (3, &json!(53_200)));
}

#[test]
fn what_an_earlier_log_lacks_is_new() {
    let summary = Desk::new().json("summary --json triage --against builder").remove(0);

    assert_eq!(column(&summary["routes"], "host"), ["api.model.example", "wiki.forge.example"]);
    assert_eq!(column(&summary["routes"], "new"), [false, true]);
    assert_eq!(column(&summary["echoes"], "new"), [true]);
    assert!(Desk::new().output("summary builder --against builder").contains("Nothing is new"));
}

#[test]
fn a_burst_takes_many_odd_names_in_a_short_time() {
    let desk = Desk::new();
    let generated = |number: u64| format!("x{:x}q7a1b2", number * 0x9e37_79b9);
    let at = |minute: u64| format!("2026-03-02T12:{minute:02}:00.000Z");

    desk.make((0..10).map(|number| json!({ "host": format!("{}.com", generated(number)) })));
    assert_eq!(classes(&desk), ["attack"]);
    desk.make((0..20).map(|number| json!({ "host": format!("n{number}.drop.example") })));
    assert_eq!(classes(&desk), ["attack"]);

    desk.make(
        (0..20).map(|number| json!({ "host": format!("{}.com", generated(number)), "time": at(number) })),
    );
    assert_eq!(classes(&desk), ["missing_rule"]);
    desk.make((0..50).map(|_| json!({ "host": format!("{}.com", generated(1)) })));
    assert_eq!(classes(&desk), ["missing_rule"]);
    desk.make((0..50).map(|number| json!({ "host": format!("docs.project-{number}.org") })));
    assert_eq!(classes(&desk), ["missing_rule"]);
}

#[test]
fn dialling_a_private_address_outright_is_a_sign() {
    let desk = Desk::new();
    desk.make(["9.9.9.9", "10.1.2.3", "fd00::1"].map(|host| json!({ "host": host })));

    let summary = desk.json("summary --json made.jsonl").remove(0);
    assert_eq!(column(&summary["groups"], "class"), ["attack", "attack", "missing_rule"]);
}

#[test]
fn a_flood_of_names_keeps_counts_exact_and_hides_no_other_sign() {
    let desk = Desk::new();
    let flood = (0..20_000).map(
        |number| json!({ "host": format!("site-{number}.example"), "program": format!("/tmp/{number}") }),
    );
    let needle = json!({ "host": "api.example", "reason": "foreign_credential" });
    let key_use = json!({ "host": "api.example", "decision": "allow", "reason": null, "secret": "a,b" });
    desk.make(flood.chain([needle, key_use]));

    let summary = desk.json("summary --json made.jsonl").remove(0);
    assert!(summary["merged"] == true && summary["groups"].as_array().unwrap().len() < 10_000);
    assert_eq!(
        (total(&summary["groups"], "count"), &summary["groups"][0]["host"]),
        (20_001, &json!("api.example"))
    );
    assert_eq!(column(&summary["secrets"], "secret"), ["a", "b"]);
}

#[test]
fn one_cells_flood_leaves_another_cell_its_names() {
    let desk = Desk::new();
    let late = json!({ "host": "needle.example", "cell": "quiet", "time": "2026-03-02T13:00:00.000Z" });
    desk.make([late]);
    std::fs::rename(desk.0.path().join("made.jsonl"), desk.0.path().join("quiet.jsonl")).unwrap();
    desk.make((1..=9000).map(|port| json!({ "host": "flood.example", "port": port })));

    let summary = desk.json("summary --json made.jsonl quiet.jsonl").remove(0);
    assert!(
        summary["merged"] == true && column(&summary["groups"], "host").contains(&&json!("needle.example"))
    );
}
