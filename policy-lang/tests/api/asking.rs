//! `[[ask]]` and `unmatched = "ask"`.

use cellgate_policy_lang::{Action, Attempt, Caller, Decision, Diff, Origin, Policy, Program};

use crate::support::{assert_decides, attempt, caller, errors, parse, rules, text_of};

const HELD: &str = "awaiting_approval";

fn asking_about_the_rest(rules: &[&str]) -> Policy {
    parse(&format!("unmatched = 'ask'\n{}", text_of(rules)))
}

#[test]
fn deny_beats_ask_and_ask_beats_allow() {
    let policy = rules(&[
        "allow programs = '*', hosts = 'a.test', secret = 'key'",
        "ask programs = '*', hosts = 'a.test', methods = 'DELETE', paths = '/repos/**'",
        "deny programs = '*', hosts = 'a.test', paths = '/repos/main'",
        "ask programs = 'git', hosts = 'b.test'",
    ]);
    assert_decides(
        &policy,
        &[
            ("curl GET https://a.test/repos/x", "allow+key"),
            ("curl DELETE https://a.test/other", "allow+key"),
            ("curl DELETE https://a.test/repos/x", HELD),
            ("curl DELETE https://a.test/REPOS/x", HELD),
            ("curl DELETE https://a.test/other/../repos/x", HELD),
            ("curl DELETE https://a.test/repos/main", "denied_by_rule"),
            ("git b.test:443", HELD),
            ("git b.test:22", "port_not_allowed"),
            ("curl b.test:443", "program_not_allowed"),
        ],
    );
    let verdict = policy.judge(&attempt(&policy, "curl DELETE https://a.test/repos/x"));
    assert_eq!((verdict.decision(), verdict.secrets()), ("ask", vec!["key"]));
}

#[test]
fn a_tainted_program_neither_slips_a_question_nor_is_asked_about() {
    let policy =
        rules(&["allow programs = '*', hosts = '*.a.test'", "ask programs = 'git', hosts = 'x.a.test'"]);
    let Caller::Known(git) = caller(&policy, "git") else { unreachable!() };
    let tainted = Caller::Known(Program { tainted: Some("why".into()), ..Program::clone(&git) }.into());
    let decide = |target| {
        policy.judge(&Attempt { caller: tainted.clone(), ..attempt(&policy, &format!("git {target}")) })
    };
    assert_eq!(decide("x.a.test:443").reason().unwrap().as_str(), "program_tainted");
    assert!(decide("y.a.test:443").is_allowed());
}

#[test]
fn unmatched_traffic_is_asked_about_but_never_past_a_deny_or_into_the_owners_loopback() {
    let policy = asking_about_the_rest(&[
        "allow programs = 'curl', hosts = 'a.test', methods = 'GET', secret = 'key'",
        "deny programs = '*', hosts = 'b.test', paths = '/admin/**'",
        "deny programs = '*', hosts = 'c.test'",
    ]);
    assert_decides(
        &policy,
        &[
            ("curl https://a.test/", "allow+key"),
            ("curl POST https://a.test/", HELD),
            ("wget a.test:443", HELD),
            ("wget 192.0.2.1:22", HELD),
            ("curl https://b.test/", HELD),
            ("curl https://b.test/admin/x", "denied_by_rule"),
            ("curl c.test:443", "denied_by_rule"),
            ("curl host.cellgate.internal:5432", "host_not_allowed"),
        ],
    );
    assert!(policy.judge(&attempt(&policy, "curl POST https://a.test/")).secrets().is_empty());
    let origin = Origin { host: "b.test".parse().unwrap(), port: 443 };
    assert!(matches!(policy.decide(&Caller::Unknown, &origin, Action::Connect), Decision::NeedsRequests));
    assert!(matches!(policy.decide(&Caller::Unmarked, &origin, Action::Connect), Decision::Deny(_)));
}

#[test]
fn approving_unmatched_traffic_opens_no_private_address() {
    let policy = asking_about_the_rest(&[]);
    let origin = Origin { host: "a.test".parse().unwrap(), port: 443 };
    let Decision::Ask(question) = policy.decide(&Caller::Unknown, &origin, Action::Connect) else { panic!() };
    assert!(question.terms().admit([10, 0, 0, 1].into(), false).is_err());
    assert!(question.terms().admit([93, 184, 216, 34].into(), false).is_ok());
}

#[test]
fn diff_ranks_ask_between_deny_and_allow() {
    let [none, asks, allows] = [
        vec![],
        vec!["ask programs = '*', hosts = 'a.test'"],
        vec!["allow programs = '*', hosts = 'a.test'"],
    ]
    .map(|texts| rules(&texts));
    assert_eq!(
        Diff::between(&none, &asks).to_string(),
        "Newly reachable:\n  + with the owner's approval: any program -> a.test  port 443\n"
    );
    assert_eq!(
        Diff::between(&asks, &allows).to_string(),
        "Newly reachable:\n  + without asking: any program -> a.test  port 443\n"
    );
    assert!(!Diff::between(&allows, &asks).may_widen());
    assert!(Diff::between(&none, &asking_about_the_rest(&[])).may_widen());
}

#[test]
fn a_test_case_can_expect_a_question() {
    let case = |expect| format!("[[test]]\nprogram = 'git'\nrequest = 'a.test:443'\nexpect = '{expect}'\n");
    let policy = parse(&format!("unmatched = 'ask'\n{}{}", case("ask"), case("deny")));
    let passed: Vec<bool> = policy.run_tests(&|_| None).iter().map(|outcome| outcome.passed()).collect();
    assert_eq!(passed, [true, false]);
    assert!(errors("[[ask]]\nhosts = 'a.test'").contains("programs"));
}
