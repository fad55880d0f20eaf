//! docs/audit.md says only what is true.

use cellgate_policy_lang::{JSON_SCHEMA, Policy};
use serde_json::Value;

use crate::{Desk, sample, sample_log};

const MANUAL: &str = include_str!("../../docs/audit.md");

fn blocks(language: &str) -> impl Iterator<Item = &'static str> {
    MANUAL
        .split("```")
        .skip(1)
        .step_by(2)
        .filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

#[test]
fn every_command_in_the_review_prints_what_it_shows() {
    let desk = Desk::new();
    desk.write("edited.jsonl", sample_log("triage").replace("/srv/app/.env", "/srv/app/README"));
    let transcripts: Vec<_> =
        blocks("console").flat_map(|block| block.split("$ cellgate log ").skip(1)).collect();

    assert!(transcripts.len() >= 5);
    for (arguments, shown) in transcripts.iter().map(|transcript| transcript.split_once('\n').unwrap()) {
        let printed =
            desk.run(arguments).stdout.replace(sample("").to_str().unwrap(), "~/.local/state/cellgate/");
        assert_eq!(printed, shown, "{arguments}");
    }
}

#[test]
fn it_names_every_field_and_setting() {
    let source = include_str!("../../audit/src/record/mod.rs");
    let fields = source.lines().filter_map(|line| Some(line.strip_prefix("    pub ")?.split_once(": ")?.0));
    let schema: Value = serde_json::from_str(JSON_SCHEMA).unwrap();
    let settings = schema["definitions"]["log"]["properties"].as_object().unwrap().keys().map(String::as_str);

    for name in fields.filter(|name| !name.starts_with("fn ")).chain(settings) {
        assert!(MANUAL.contains(&format!("`{name}`")), "{name}");
    }
}

#[test]
fn its_policies_load_and_their_mistakes_are_named() {
    let desk = Desk::new();
    let load = |text: &str| {
        desk.write("policy.toml", format!("version = 1\n{text}"));
        Policy::load(&desk.0.path().join("policy.toml")).map_err(|mistakes| mistakes.to_string())
    };
    let policies: Vec<_> = blocks("toml").map(|block| load(block).unwrap()).collect();
    assert_eq!(policies.last().unwrap().log().otlp(), Some("https://collector.example:4318/v1/logs"));

    for (setting, cause) in [
        ("rotate_at = 100", "less than 4 KiB"),
        ("keep_parts = 0", "from 1"),
        ("keep_days = '7d'", "\"forever\""),
        ("otlp = 'collector:4317'", "not the URL"),
        ("otlp = 'https://me:hunter2@collector.example'", "OTEL_EXPORTER_OTLP_HEADERS"),
    ] {
        let mistake = load(&format!("[log]\n{setting}")).unwrap_err();
        assert!(mistake.contains(cause) && !mistake.contains("hunter2"), "{mistake}");
    }
}
