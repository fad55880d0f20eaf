//! Exit codes and output of the commands that read only a policy.

use std::fs;

use serde_json::{Value, json};

use crate::Desk;

const POLICY: &str = r#"version = 1
secret.key = { from = "env:NOT_SET", inject = "bearer" }
allow = { name = "api", programs = "cat", hosts = "api.test", secret = "key" }
"#;

#[test]
fn check_exits_by_what_it_found() {
    let desk = Desk::with(&[
        ("good.toml", POLICY),
        ("odd.toml", &POLICY.replace("cat", "no-such-program")),
        ("bad.toml", "alow = 1"),
    ]);
    assert_eq!(desk.output(0, "policy check --strict good.toml"), "good.toml: ok\n");
    assert_eq!(desk.output(0, "policy check odd.toml"), "odd.toml: valid, with 1 warning\n");
    assert!(desk.run("policy check odd.toml").stderr.contains("`no-such-program` is not installed"));
    desk.output(1, "policy check --strict odd.toml");
    for command in [
        "check bad.toml",
        "check absent.toml",
        "test bad.toml",
        "diff good.toml bad.toml",
        "explain bad.toml --program cat a:1",
    ] {
        assert_eq!(desk.output(2, &format!("policy {command}")), "");
    }
}

#[test]
fn explain_answers_in_json_and_compares_files_not_names() {
    let desk = Desk::with(&[("p.toml", POLICY)]);
    std::os::unix::fs::symlink("/bin/cat", desk.0.path().join("link")).unwrap();
    fs::copy("/bin/cat", desk.0.path().join("cat")).unwrap();
    for (arguments, code, expected) in [
        ("--program cat", 0, json!(["allow", null, "api", "key"])),
        ("--program ./link --method post", 0, json!(["allow", null, "api", "key"])),
        ("--program ./cat", 1, json!(["deny", "program_not_allowed", null, null])),
        ("--program cat --resolves-to 10.0.0.1", 1, json!(["deny", "private_address", "api", null])),
    ] {
        let output =
            desk.output(code, &format!("policy explain p.toml --json {arguments} https://API.test./v1"));
        let answer: Value = serde_json::from_str(&output).unwrap();
        assert_eq!(
            json!(["decision", "reason", "rule", "secret"].map(|key| &answer[key])),
            expected,
            "{arguments}"
        );
    }
    desk.output(2, "policy explain p.toml --program cat api.test:http");
}

#[test]
fn test_exits_1_for_a_failed_case() {
    let case = "test = { program = 'cat', request = 'api.test:22', expect = 'allow' }";
    let desk = Desk::with(&[("p.toml", &format!("{POLICY}{case}"))]);
    let output = desk.output(1, "policy test p.toml");
    assert!(output.starts_with("FAIL  p.toml:4") && output.ends_with("0 passed, 1 failed\n"), "{output}");
}

#[test]
fn diff_exits_1_for_any_change() {
    let desk = Desk::with(&[
        ("old.toml", POLICY),
        ("same.toml", &POLICY.replace("api.test", "API.test.").replace("\"api\"", "\"renamed\"")),
        ("narrow.toml", &POLICY.replace("hosts", "methods = 'GET', hosts")),
    ]);
    assert_eq!(desk.output(0, "policy diff old.toml same.toml"), "The two policies mean the same.\n");
    assert!(desk.output(1, "policy diff old.toml narrow.toml").ends_with("The new policy only narrows.\n"));
    assert!(
        desk.output(1, "policy diff narrow.toml old.toml")
            .starts_with("Newly reachable:\n  + cat -> api.test  port 443  any method but GET")
    );
}

#[test]
fn each_listed_preset_prints_as_a_policy_that_means_the_same() {
    let desk = Desk::with(&[]);
    let listing = desk.output(0, "policy presets");
    assert_eq!(listing.lines().count(), 16);
    for name in listing.lines().map(|line| line.split(' ').next().unwrap()) {
        desk.write("printed.toml", &desk.output(0, &format!("policy presets {name}")));
        desk.output(0, &format!("policy diff preset:{name} printed.toml"));
        desk.output(0, &format!("policy test preset:{name}"));
    }
    assert!(desk.run("policy presets claude").stderr.contains("did you mean `claude-code`?"));
}

#[test]
fn init_writes_a_sound_policy_for_the_project_and_overwrites_nothing() {
    let desk = Desk::with(&[("go.mod", "module example")]);
    desk.output(0, "init");
    desk.output(0, "policy check --strict cellgate.toml");
    desk.output(0, "policy test cellgate.toml");
    desk.output(0, "policy diff preset:go cellgate.toml");

    desk.write("cellgate.toml", "mine");
    desk.output(2, "init");
    assert_eq!(fs::read_to_string(desk.0.path().join("cellgate.toml")).unwrap(), "mine");
    desk.output(0, "init --force");
    assert_eq!(fs::read_to_string(desk.0.path().join("cellgate.toml")).unwrap(), desk.output(0, "init -"));
}

#[test]
fn editors_and_shells_get_a_schema_completions_and_a_manual() {
    let desk = Desk::with(&[]);
    let schema: Value = serde_json::from_str(&desk.output(0, "policy schema")).unwrap();
    assert_eq!(schema["definitions"]["allow"]["required"], json!(["programs", "hosts"]));
    for shell in ["bash", "fish", "zsh"] {
        assert!(desk.output(0, &format!("completions {shell}")).contains("resolves-to"));
    }
    assert!(desk.output(0, "man").contains(".TH cellgate 1"));
    desk.output(0, "man --out pages");
    assert!(desk.0.path().join("pages/cellgate-policy-explain.1").exists());
}
