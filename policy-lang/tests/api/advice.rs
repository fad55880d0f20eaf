//! Explanations, `[[test]]` cases and proposed rules.

use std::sync::Arc;

use cellgate_policy_lang::{Attempt, Caller, Program, Proposal, Request, Target};

use crate::support::{assert_decides, attempt, parse};

const POLICY: &str = r#"version = 1
[secret.key]
from = "env:KEY"
inject = "bearer"

[[allow]]
name = "model"
programs = ["curl"]
hosts = ["api.test"]
paths = ["/v1/**"]
secret = "key"

[[allow]]
programs = ["git"]
hosts = ["forge.test"]
"#;

#[track_caller]
fn assert_explains(question: &str, expected: &[&str]) {
    let policy = parse(POLICY);
    assert_eq!(policy.explain(&attempt(&policy, question)).to_string(), expected.join("\n"));
}

#[test]
fn an_allow_names_its_rule_its_secret_and_what_happens_to_tls() {
    assert_explains(
        "curl https://api.test/v1/x?token=1",
        &[
            "allow: curl GET https://api.test/v1/x",
            "  rule     model (p.toml:6)",
            "  TLS      opened, so that each request can be read",
            "  secret   key, as bearer",
        ],
    );
    assert_explains(
        "git forge.test:443",
        &[
            "allow: git forge.test:443",
            "  rule     p.toml:13",
            "  TLS      opened, so that each request can be read",
        ],
    );
}

#[test]
fn a_denial_names_the_nearest_rule_and_the_smallest_change() {
    assert_explains(
        "git forge.test:22",
        &[
            "deny: git forge.test:22",
            "  reason   port_not_allowed: No rule allows git to reach forge.test on port 22",
            "  nearest  p.toml:13, which misses on `ports`",
            "  change   in the rule at p.toml:13, set ports = [443, 22]",
            "           or, to allow nothing else, add this rule:",
            "           [[allow]]",
            "           programs = [\"git\"]",
            "           hosts = [\"forge.test\"]",
            "           ports = [22]",
        ],
    );
}

#[test]
fn a_change_says_when_it_shares_a_secret_and_never_takes_one_to_a_new_host() {
    let policy = parse(POLICY);
    let change = |question| policy.explain(&attempt(&policy, question)).change().unwrap();
    assert!(change("wget https://api.test/v1/x").starts_with(
        "in the rule at p.toml:6, add \"wget\" to `programs`, which also sends it secret `key`\n"
    ));
    assert_eq!(
        change("curl https://api.test/v1/x @10.0.0.1"),
        "add addresses = [\"10.0.0.1\"] to rule `model`"
    );

    let question = "curl https://apl.test/v1/x";
    let amended = parse(&format!("{POLICY}{}", change(question).strip_prefix("add this rule:").unwrap()));
    assert_decides(&amended, &[(question, "allow"), ("curl https://apl.test/v1/y", "request_not_allowed")]);
}

#[test]
fn a_failed_case_says_what_happened_instead() {
    for (keys, failure) in [
        ("request = 'POST https://api.test/v1/x', expect = 'allow', rule = 'model', secret = 'key'", None),
        (
            "request = 'https://api.test/v1/x', expect = 'deny'",
            Some("expected deny, got allow, by rule `model`"),
        ),
        (
            "request = 'b.test:22', expect = 'allow'",
            Some("expected allow, got deny (host_not_allowed): No rule allows b.test"),
        ),
        (
            "request = 'api.test:22', expect = 'deny', reason = 'denied_by_rule'",
            Some("expected reason denied_by_rule, got port_not_allowed"),
        ),
        (
            "request = 'https://api.test/v1/x', expect = 'allow', rule = 'x'",
            Some("expected rule x, got model"),
        ),
        (
            "request = 'https://api.test/v1/x', expect = 'allow', secret = []",
            Some("expected secret none, got key"),
        ),
    ] {
        let policy = parse(&format!("test = {{ program = 'curl', {keys} }}\n{POLICY}"));
        let outcome = &policy.run_tests(&|_| None)[0];
        assert_eq!(outcome.passed(), failure.is_none());
        assert_eq!(outcome.to_string().lines().nth(1).map(str::trim), failure);
    }
}

#[test]
fn proposed_rules_are_grouped_without_allowing_more() {
    let mut proposal = Proposal::default();
    let asked = [
        "pip GET https://a.test/x",
        "pip GET https://a.test/@s%2fy",
        "pip PUT https://a.test/z",
        "ssh a.test:22",
        "ssh b.test:22",
    ];
    asked.iter().for_each(|question| proposal.add(&attempt(&parse(""), question), 2).unwrap());

    assert_eq!(proposal.rules().iter().map(|(count, _)| *count).collect::<Vec<_>>(), [4, 4, 2]);
    let policy = parse(&proposal.to_string());
    assert_decides(&policy, &asked.map(|question| (question, "allow")));
    assert_decides(
        &policy,
        &[("pip PUT https://a.test/x", "request_not_allowed"), ("pip b.test:22", "program_not_allowed")],
    );
}

#[test]
fn a_path_that_servers_read_in_several_ways_gets_an_entry_for_each() {
    let (mut proposal, question) = (Proposal::default(), "curl https://a.test/wiki/C%23;v=1");
    proposal.add(&attempt(&parse(""), question), 1).unwrap();

    assert_eq!(proposal.rules()[0].0, 1);
    let policy = parse(&proposal.to_string());
    assert_decides(&policy, &[(question, "allow"), ("curl https://a.test/wiki/D", "request_not_allowed")]);
}

#[test]
fn a_rule_that_would_not_be_enough_comes_with_what_else_is_in_the_way() {
    let policy =
        parse(&format!("{POLICY}[[deny]]\nname = 'closed'\nprograms = '*'\nhosts = '**'\npaths = '/admin'"));
    for (question, expected) in [
        ("curl https://new.test/admin", "Rule `closed` denies this, so narrow or remove that rule"),
        ("curl https://new.test/ @10.0.0.1", "add addresses = [\"10.0.0.1\"]"),
    ] {
        let change = policy.explain(&attempt(&policy, question)).change().unwrap();
        assert!(change.starts_with("a rule is not enough") && change.contains(expected), "{change}");
    }
}

#[test]
fn a_cell_cannot_steer_a_proposal() {
    let proposed = |program: &str, host: &str, path: &str| {
        let caller = Caller::Known(Arc::new(Program { path: program.into(), ..Program::default() }));
        let origin = Target::parse(None, host).unwrap().origin().clone();
        let target = Target::new(origin, Some(Request { method: "GET", path, encrypted: true }));
        let mut proposal = Proposal::default();
        proposal.add(&Attempt { caller, target, resolves_to: None }, 1).ok().map(|()| proposal.to_string())
    };
    for (program, host, path) in [
        ("/**", "a.test", "/"),
        ("*", "a.test", "/"),
        ("/bin/a\n[[allow]]", "a.test", "/"),
        ("/bin/a", "a.test", "/**"),
        ("/bin/a", "a.test", "/x/%2e%2e/admin"),
        ("/bin/a", "169.254.169.254", "/"),
        ("/bin/a", "host.cellgate.internal", "/"),
    ] {
        assert_eq!(proposed(program, host, path), None, "{program} {host} {path}");
    }
    let quoting = "/bin/a\", \"curl\\\u{202e}";
    let text = proposed(quoting, "a.test", "/\",\"/x").unwrap();
    assert!(text.is_ascii(), "{text}");
    assert_eq!(parse(&text).selectors().iter().map(ToString::to_string).collect::<Vec<_>>(), [quoting]);
}
