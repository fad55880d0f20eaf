//! Each warning, beside the nearest policy that does not earn it.

use crate::support::{parse, rules};

/// The `warning:` lines, apart from those about the secrets that every test policy declares.
fn warnings(written: &[&str]) -> Vec<String> {
    let rendered = rules(written).warnings(&[]).to_string();
    let causes = rendered.lines().filter_map(|line| line.strip_prefix("warning: "));
    causes.filter(|cause| !cause.ends_with("is never used")).map(str::to_owned).collect()
}

#[track_caller]
fn assert_warns(cause: &str, common: &[&str], faulty: &str, sound: &str) {
    assert_eq!(warnings(&[common, &[faulty]].concat()), [cause]);
    assert_eq!(warnings(&[common, &[sound]].concat()), [""; 0]);
}

#[test]
fn a_warning_shows_its_line_and_fix() {
    let policy = parse(
        "version = 1\n[secret.spare]\nfrom = 'env:A'\n[[allow]]\nprograms = ['crul']\nhosts = 'a.test'\n",
    );
    let expected = r#"warning: secret `spare` is never used
 --> p.toml:2:1
  |
2 | [secret.spare]
  | ^^^^^^^^^^^^^^
  |
  = help: add secret = "spare" to an [[allow]] rule, or remove it

warning: `crul` is not installed here, so it matches nothing
 --> p.toml:5:13
  |
5 | programs = ['crul']
  |             ^^^^^^
  |
  = help: install it, correct its name, or give its full path"#;
    assert_eq!(policy.warnings(policy.selectors()).to_string(), expected);
}

#[test]
fn shadowed_rules() {
    let narrow = ["allow programs = 'curl', hosts = 'b.a.test'"];
    assert_warns(
        "this rule is shadowed: the [[deny]] at p.toml:3 covers all that it allows",
        &narrow,
        "deny programs = '*', hosts = '**.a.test'",
        "deny programs = '*', hosts = '**.a.test', methods = 'PUT'",
    );
    assert_warns(
        "this rule is shadowed: the rule at p.toml:2 already covers it",
        &narrow,
        "allow programs = ['curl', 'wget'], hosts = '*.a.test'",
        "allow programs = 'wget', hosts = '*.a.test'",
    );
    assert_eq!(
        warnings(&[narrow[0], narrow[0]]),
        ["this rule is shadowed: the rule at p.toml:1 already covers it"]
    );
}

#[test]
fn a_wide_rule_that_undoes_a_narrow_one() {
    assert_warns(
        "the wide rule at p.toml:2 undoes the `methods` or `paths` of the rule at p.toml:1",
        &["allow programs = 'curl', hosts = 'b.a.test', methods = 'GET'"],
        "allow programs = '*', hosts = '*.a.test'",
        "allow programs = '*', hosts = '*.a.test', methods = 'PUT'",
    );
    assert_warns(
        "the wide rule at p.toml:2 undoes the `upload_limit` of the rule at p.toml:1",
        &["allow programs = 'curl', hosts = 'b.a.test', upload_limit = 100"],
        "allow programs = 'curl', hosts = '*.a.test'",
        "allow programs = 'curl', hosts = 'c.a.test'",
    );
}

#[test]
fn a_named_deny_that_a_copy_would_evade() {
    assert_warns(
        "a copy of the program would evade this [[deny]], and be allowed by the rule at p.toml:1",
        &["deny programs = 'curl', hosts = 'b.a.test'"],
        "allow programs = '*', hosts = '*.a.test'",
        "allow programs = ['curl', 'wget'], hosts = '*.a.test'",
    );
}

#[test]
fn warnings_about_one_rule() {
    let sound = "allow programs = '/opt/agent.py', hosts = 'github.com', secret = 'key'";
    for (keys, cause) in [
        ("programs = '*', hosts = 'a.test', secret = 'key'", "any program in the cell can use secret `key`"),
        (
            "programs = '/bin/python3.13', hosts = 'a.test', secret = 'key'",
            "`/bin/python3.13` is an interpreter, so any script can use secret `key`",
        ),
        (
            "programs = 'curl', hosts = 'a.test', ports = 80, secret = 'key'",
            "this rule allows no plain HTTP on port 80, because it adds secret `key`",
        ),
        (
            "programs = 'curl', hosts = 'localhost'",
            "in a cell, localhost is the cell itself, which no rule governs",
        ),
        ("programs = 'curl', hosts = 'a.test', methods = 'GTE'", "`GTE` is not a usual HTTP method"),
    ] {
        assert_warns(cause, &[], &format!("allow {keys}"), sound);
    }
}

#[test]
fn hosts_where_anyone_can_store_data() {
    assert_warns(
        "anyone can store data on `pastebin.com`, so the cell could upload to a stranger's account",
        &[],
        "allow programs = 'curl', hosts = 'pastebin.com'",
        "allow programs = 'curl', hosts = 'pastebin.com', methods = 'GET'",
    );
    assert_warns(
        "anyone can own a host under `*.workers.dev`, and store data that is sent to it",
        &[],
        "allow programs = 'curl', hosts = '*.workers.dev', methods = 'GET'",
        "allow programs = 'curl', hosts = '*.workers.dev', methods = 'GET', upload_limit = 4096",
    );
}

#[test]
fn an_inspect_false_that_is_overridden() {
    let off = "allow programs = 'curl', hosts = 'b.a.test', inspect = false";
    assert_warns(
        "TLS is opened despite `inspect = false`, where the rule at p.toml:2 applies",
        &[off],
        "allow programs = '*', hosts = '*.a.test', methods = 'GET'",
        "allow programs = '*', hosts = '*.a.test'",
    );
}
