//! Hosts, ports, programs, methods and secrets.

use std::path::Path;
use std::sync::Arc;

use cellgate_policy_lang::Inspection::{Https, Off, Required};
use cellgate_policy_lang::{
    Action, Attempt, Caller, Decision, Host, Permit, Policy, Program, Reason, Selector,
};

use crate::support::{assert_decides, attempt, parse, rules, summary};

fn permit(policy: &Policy, question: &str) -> Permit {
    let Attempt { caller, target, .. } = attempt(policy, question);
    let decision = policy.decide(&caller, target.origin(), Action::Request(target.request().unwrap()));
    let Decision::Allow(permit) = decision else { panic!("{decision:?}") };
    permit
}

#[test]
fn a_policy_without_rules_denies_everything() {
    assert_decides(&parse("version = 1"), &[("curl a.test:443", "host_not_allowed")]);
}

#[test]
fn a_host_has_one_spelling() {
    for (typed, canonical) in [
        ("API.Example.COM.", "api.example.com"),
        ("Bücher.example", "xn--bcher-kva.example"),
        ("_srv.example", "_srv.example"),
        ("0x7f.1", "127.0.0.1"),
        ("[::ffff:10.0.0.1]", "10.0.0.1"),
        ("2001:DB8::1", "2001:db8::1"),
    ] {
        assert_eq!(typed.parse::<Host>().unwrap().to_string(), canonical);
    }
    for invalid in [
        "",
        ".",
        "a..b",
        "a.b..",
        "%61.test",
        "a b",
        "a/b",
        "a:1",
        "*.test",
        "a\0.test",
        "a\t.test",
        &"a".repeat(64),
    ] {
        assert!(invalid.parse::<Host>().is_err(), "{invalid:?}");
    }
}

#[test]
fn host_patterns_follow_labels() {
    for (pattern, covered, not_covered) in [
        ("a.test", &["A.test."][..], &["b.a.test", "aa.test", "a.test.b.test"][..]),
        ("*.a.test", &["b.a.test"], &["a.test", "c.b.a.test", "ba.test"]),
        ("**.a.test", &["b.a.test", "c.b.a.test"], &["a.test", "ba.test"]),
        ("*-api.a.test", &["eu-api.a.test"], &["api.a.test", "x.eu-api.a.test"]),
        ("s3.*.a.test", &["s3.eu.a.test"], &["s3.a.test", "s3.x.y.a.test"]),
        ("*.BÜCHER.test", &["a.xn--bcher-kva.test"], &["a.bucher.test"]),
        ("**", &["a", "a.b.c.test"], &["8.8.8.8", "host.cellgate.internal"]),
        ("*.cellgate.internal", &["a.cellgate.internal"], &["host.cellgate.internal"]),
        ("8.8.8.0/24", &["8.8.8.8", "[::ffff:8.8.8.8]"], &["8.8.9.8", "a.test"]),
    ] {
        let policy = rules(&[format!("allow programs = '*', hosts = '{pattern}'")]);
        for (hosts, expected) in [(covered, "allow"), (not_covered, "host_not_allowed")] {
            hosts.iter().for_each(|host| assert_decides(&policy, &[(&format!("curl {host}:443"), expected)]));
        }
    }
}

#[test]
fn a_denial_gives_the_most_specific_reason() {
    let policy = rules(&[
        "allow programs = 'curl', hosts = 'api.test', methods = 'POST'",
        "allow programs = 'psql', hosts = 'db.test', ports = [5432, '6000-6009']",
        "allow programs = 'lynx', hosts = '**', ports = 80",
        "deny programs = '*', hosts = 'ads.test'",
    ]);
    assert_decides(
        &policy,
        &[
            ("curl POST https://api.test/", "allow"),
            ("curl GET https://api.test/", "request_not_allowed"),
            ("wget api.test:443", "program_not_allowed"),
            ("curl api.test:80", "port_not_allowed"),
            ("curl other.test:443", "host_not_allowed"),
            ("lynx db.test:5432", "program_not_allowed"),
            ("psql db.test:6009", "allow"),
            ("psql db.test:6010", "port_not_allowed"),
            ("lynx http://ads.test/", "denied_by_rule"),
            ("lynx ads.test:22", "denied_by_rule"),
        ],
    );
}

#[test]
fn a_deny_covers_a_method_in_any_case_and_an_allow_does_not() {
    let policy = rules(&[
        "allow programs = '*', hosts = 'open.test'",
        "allow programs = '*', hosts = 'read.test', methods = 'GET'",
        "deny programs = '*', hosts = 'open.test', methods = 'DELETE'",
    ]);
    for (host, method, reason) in
        [("open.test", "delete", Reason::DeniedByRule), ("read.test", "get", Reason::RequestNotAllowed)]
    {
        let Attempt { caller, target, .. } = attempt(&policy, &format!("curl https://{host}/"));
        let request = cellgate_policy_lang::Request { method, path: "/", encrypted: true };
        let decision = policy.decide(&caller, target.origin(), Action::Request(request));
        assert!(matches!(decision, Decision::Deny(denial) if denial.reason() == reason));
    }
}

#[test]
fn children_count_only_where_a_rule_asks() {
    let policy = rules(&[
        "allow programs = 'make', children = true, hosts = 'a.test'",
        "allow programs = 'make', hosts = 'b.test'",
        "deny programs = 'nc', hosts = '**'",
    ]);
    assert_decides(
        &policy,
        &[
            ("curl<sh<make a.test:443", "allow"),
            ("curl<sh a.test:443", "program_not_allowed"),
            ("curl<make b.test:443", "program_not_allowed"),
            ("nc<make a.test:443", "denied_by_rule"),
        ],
    );
}

#[test]
fn an_untrusted_identity_keeps_only_the_rules_for_everyone_and_its_denials() {
    let policy = rules(&[
        "allow programs = 'curl', hosts = 'named.test'",
        "allow programs = '*', hosts = ['open.test', 'closed.test']",
        "deny programs = 'curl', hosts = 'closed.test'",
    ]);
    let program = Program {
        matched: policy.selectors().to_vec(),
        tainted: Some("unset LD_PRELOAD".into()),
        ..Program::default()
    };
    let tainted = Caller::Known(Arc::new(program));
    for (caller, expected) in [
        (tainted, ["program_tainted", "allow", "denied_by_rule"]),
        (Caller::Unknown, ["program_unknown", "allow", "allow"]),
        (Caller::Unmarked, ["program_unknown"; 3]),
    ] {
        let decide =
            |host| {
                summary(&policy.judge(&Attempt {
                    caller: caller.clone(),
                    ..attempt(&policy, &format!("x {host}.test"))
                }))
            };
        assert_eq!(["named", "open", "closed"].map(decide), expected, "{caller:?}");
    }
}

#[test]
fn a_program_glob_stays_within_a_directory() {
    let selector: Selector = "/opt/*/bin/tool*".parse().unwrap();
    assert!(selector.matches_path(Path::new("/opt/v1/bin/tool2")));
    assert!(!selector.matches_path(Path::new("/opt/v1/nested/bin/tool")));
    assert_eq!(
        Path::new("./bin/x".parse::<Selector>().unwrap().as_str()),
        std::env::current_dir().unwrap().join("bin/x")
    );
}

#[test]
fn https_is_opened_unless_a_rule_says_otherwise_and_none_needs_it() {
    let plain = "allow programs = 'curl', hosts = 'a.test'";
    let off = format!("{plain}, inspect = false");
    for (second, beside_plain, beside_off) in [
        (format!("{plain}, addresses = '10.0.0.0/8'"), Https, Off),
        ("allow programs = '*', hosts = '**'".into(), Https, Off),
        ("ask programs = '*', hosts = '**'".into(), Https, Off),
        ("allow programs = 'wget', hosts = 'a.test', inspect = true".into(), Https, Off),
        ("allow programs = 'wget', hosts = 'a.test', inspect = false".into(), Https, Off),
        (format!("{off}, ports = 8443"), Https, Off),
        (format!("{plain}, inspect = true"), Required, Required),
        (format!("{plain}, secret = 'key'"), Required, Required),
        (format!("{plain}, methods = 'GET'"), Required, Required),
        (format!("{plain}, upload_limit = 10"), Required, Required),
        ("deny programs = '*', hosts = '**', paths = '/admin'".into(), Required, Required),
    ] {
        for (first, expected) in [(plain, beside_plain), (&off, beside_off)] {
            let policy = rules(&[first, &second]);
            let tried = attempt(&policy, "curl a.test:443");
            assert_eq!(
                policy.inspection(&tried.caller, tried.target.origin()).unwrap(),
                expected,
                "{second}"
            );
            assert_eq!(policy.judge(&tried).is_inspected(), expected != Off, "{second}");
        }
    }
}

#[test]
fn a_secret_goes_only_where_its_rule_says() {
    let policy = rules(&[
        "allow programs = '*', hosts = 'api.test', ports = [80, 443]",
        "allow programs = 'curl', hosts = 'api.test', ports = [80, 443], paths = '/v1/**', secret = 'key'",
        "allow programs = 'curl', hosts = 'api.test', paths = '/v1/both', secret = 'extra'",
        "allow programs = 'curl', hosts = 'tls.test', ports = 8080, secret = 'key'",
        "allow programs = 'curl', hosts = 'lan.test', ports = 8080, secret = 'key', plaintext = true",
        "allow programs = 'curl', hosts = '**.amazonaws.com', secret = 'key'",
    ]);
    assert_decides(
        &policy,
        &[
            ("curl https://api.test/v1/x", "allow+key"),
            ("curl https://api.test/v1/both", "allow+extra+key"),
            ("curl https://api.test/v2/x", "allow"),
            ("wget https://api.test/v1/x", "allow"),
            ("curl http://api.test/v1/x", "allow"),
            ("curl http://tls.test:8080/", "protocol_not_allowed"),
            ("curl http://lan.test:8080/", "allow+key"),
            ("curl https://sts.amazonaws.com/", "allow+key"),
            ("curl https://strangers-bucket.s3.amazonaws.com/", "host_not_allowed"),
        ],
    );
    let bound = |host: &str| policy.secrets_bound_to(&host.parse().unwrap()).len();
    assert_eq!((bound("api.test"), bound("tls.test"), bound("b.test")), (2, 1, 0));
}

#[test]
fn one_process_that_earns_two_secrets_for_one_slot_gets_neither() {
    let policy = rules(&[
        "allow programs = 'python3', hosts = 'api.test', secret = 'key'",
        "allow programs = '/opt/agent.py', hosts = 'api.test', secret = 'other'",
    ]);
    assert_decides(&policy, &[("python3 https://api.test/", "allow+key")]);
    let both =
        Caller::Known(Arc::new(Program { matched: policy.selectors().to_vec(), ..Program::default() }));
    let verdict = policy.judge(&Attempt { caller: both, ..attempt(&policy, "x https://api.test/") });
    assert_eq!(summary(&verdict), "ambiguous_request");
}

#[test]
fn connections_are_pooled_only_under_the_same_terms() {
    let written = [
        "allow programs = '*', hosts = 'a.test', paths = '/plain'",
        "allow programs = '*', hosts = 'a.test', paths = '/plain2'",
        "allow programs = '*', hosts = 'a.test', paths = '/key', secret = 'key'",
        "allow programs = '*', hosts = 'a.test', paths = '/lan', addresses = '10.0.0.0/8'",
    ];
    let policy = rules(&written);
    let scope =
        |policy: &Policy, path: &str| permit(policy, &format!("curl https://a.test/{path}")).terms().scope();
    assert_eq!(scope(&policy, "plain"), scope(&policy, "plain2"));
    assert_ne!(scope(&policy, "plain"), scope(&policy, "key"));
    assert_ne!(scope(&policy, "plain"), scope(&policy, "lan"));
    assert_ne!(scope(&policy, "key"), scope(&rules(&written), "key"));
}

#[test]
fn the_most_generous_upload_limit_holds() {
    let policy = rules(&[
        "allow name = 'small', programs = '*', hosts = '**', upload_limit = '1 KiB'",
        "allow name = 'large', programs = '*', hosts = '*.a.test', upload_limit = '1.5 MB'",
        "allow programs = '*', hosts = 'free.a.test'",
    ]);
    let limit = |host| {
        permit(&policy, &format!("curl https://{host}/"))
            .terms()
            .upload_limit()
            .map(|l| (l.rule.to_string(), l.bytes))
    };
    assert_eq!(limit("b.test"), Some(("small".into(), 1024)));
    assert_eq!(limit("x.a.test"), Some(("large".into(), 1_500_000)));
    assert_eq!(limit("free.a.test"), None);
}

#[test]
fn a_rules_identity_ignores_its_place_its_spelling_and_its_limit() {
    let id = |before: &str, keys: &str| {
        let policy = parse(&format!("{before}[[allow]]\nprograms = 'curl'\n{keys}"));
        policy.upload_limits().map(|(_, id)| id).next().unwrap()
    };
    let first = id("", "hosts = ['a.test', 'b.test']\nupload_limit = 5");
    let named = id("", "name = 'web'\nhosts = ['a.test', 'b.test']\nupload_limit = 5");
    let narrowed = id("", "hosts = 'a.test'\nupload_limit = 5");
    let elsewhere = id("", "name = 'web'\nhosts = 'c.test'\nupload_limit = 5");

    assert_eq!(first, id("# a comment\n", "upload_limit = 9\nports = 443\nhosts = ['B.test.', 'a.test']"));
    assert!(first.covers_same_as(&named) && !first.is_namesake_of(&narrowed));
    assert!(first.overlaps(&narrowed) && !first.covers_same_as(&narrowed));
    assert!(named.is_namesake_of(&elsewhere) && !named.overlaps(&elsewhere));
}
