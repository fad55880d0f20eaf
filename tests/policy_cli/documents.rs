//! The reference and the examples say only what is true.

use std::fs;
use std::path::Path;

use cellgate_policy_lang::{JSON_SCHEMA, Policy, Preset};

use crate::Desk;

const REFERENCE: &str = concat!(
    include_str!("../../docs/policy.md"),
    include_str!("../../docs/conditions.md"),
    include_str!("../../docs/limits.md"),
    include_str!("../../docs/logins.md"),
    include_str!("../../docs/start/policy.md"),
);

fn blocks(language: &str) -> impl Iterator<Item = &'static str> {
    REFERENCE
        .split("```")
        .skip(1)
        .step_by(2)
        .filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

/// A block that starts with `# NAME.toml` is the file of that name.
fn file_name(block: &str) -> Option<&str> {
    block.lines().next()?.strip_prefix("# ").filter(|name| name.ends_with(".toml"))
}

fn desk_with_named_blocks() -> Desk {
    let desk = Desk::with(&[("run.jsonl", include_str!("run.jsonl"))]);
    blocks("toml")
        .filter_map(|block| Some((file_name(block)?, block)))
        .for_each(|(name, block)| desk.write(name, block));
    desk
}

#[track_caller]
fn assert_sound(desk: &Desk, text: &str) {
    desk.write("sample.toml", text);
    desk.output(0, "policy test sample.toml");
    let policy = Policy::load(&desk.0.path().join("sample.toml")).unwrap();
    assert_eq!(policy.warnings(&[]).to_string(), "");
}

#[test]
fn every_policy_in_the_reference_is_sound() {
    let desk = desk_with_named_blocks();
    let sound: Vec<_> = blocks("toml").filter(|block| file_name(block) != Some("broken.toml")).collect();
    assert!(sound.len() >= 5);
    sound.iter().for_each(|block| assert_sound(&desk, block));
}

#[test]
fn every_command_in_the_reference_prints_what_it_shows() {
    let desk = desk_with_named_blocks();
    let transcripts: Vec<_> =
        blocks("console").flat_map(|block| block.split("$ cellgate ").skip(1)).collect();
    assert!(transcripts.len() >= 7);
    for (arguments, shown) in transcripts.iter().map(|transcript| transcript.split_once('\n').unwrap()) {
        let run = desk.run(arguments);
        assert_eq!(if run.code == 2 { run.stderr } else { run.stdout }, shown);
    }
}

#[test]
fn the_reference_names_every_key_and_preset() {
    let schema: serde_json::Value = serde_json::from_str(JSON_SCHEMA).unwrap();
    let tables = ["allow", "cell", "limit", "test", "upstream"]
        .map(|table| &schema["definitions"][table]["properties"]);
    let keys = tables.iter().flat_map(|table| table.as_object().unwrap().keys()).map(String::as_str);
    for name in keys.chain(Preset::all().iter().map(Preset::name)) {
        assert!(REFERENCE.contains(&format!("`{name}`")), "{name}");
    }
}

#[test]
fn every_example_is_sound_and_has_cases() {
    let examples = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("examples")).unwrap();
    let texts: Vec<_> = examples.map(|entry| fs::read_to_string(entry.unwrap().path()).unwrap()).collect();
    assert!(texts.len() >= 4);
    for text in texts {
        assert!(text.contains("[[test]]"), "{text}");
        assert_sound(&Desk::with(&[]), &text);
    }
}

#[test]
fn every_test_that_the_threat_model_names_exists() {
    let quoted = include_str!("../../docs/threat-model.md").split('`').skip(1).step_by(2);
    let named: Vec<_> = quoted.filter_map(|words| words.split_once("::")).collect();
    assert!(named.len() >= 6);
    for (module, test) in named {
        let sources = [
            "e2e",
            "interop",
            "interop/conditions",
            "interop/fleet",
            "interop/logins",
            "interop/sandboxes",
            "interop/ssh",
        ]
        .map(|suite| fs::read_to_string(format!("{}/tests/{suite}/{module}.rs", env!("CARGO_MANIFEST_DIR"))));
        let definition = format!("async fn {test}{}", if test.is_empty() { "" } else { "(" });
        assert!(sources.iter().flatten().any(|source| source.contains(&definition)), "{module}::{test}");
    }
}
