//! Hosts, programs, and paths against patterns. No spelling of a denied path is allowed.

#![no_main]

use std::sync::LazyLock;

use cellgate_policy_lang::{Action, Caller, Decision, Host, Origin, Policy, Request, Selector, Target};

static POLICY: LazyLock<Policy> = LazyLock::new(|| {
    let rules = "allow = { programs = '*', hosts = ['*-a.test', '**.b.test'], paths = ['/v1/**', '/*/x*y'] }
                 deny = { programs = '*', hosts = '**', paths = '/v1/files/**' }";
    Policy::parse("policy.toml".as_ref(), rules).unwrap()
});

libfuzzer_sys::fuzz_target!(|text: &str| {
    drop((Target::parse(None, text), text.parse::<Selector>()));
    let host = text.parse::<Host>().inspect(|host| assert_eq!(host.to_string().parse().ok().as_ref(), Some(host)));
    let origin = Origin { host: host.unwrap_or("a.b.test".parse().unwrap()), port: 443 };
    let allows = |path: &str| {
        let request = Request { method: "GET", path, encrypted: true };
        matches!(POLICY.decide(&Caller::Unknown, &origin, Action::Request(request)), Decision::Allow(_))
    };
    allows(text);
    assert!(!allows(&format!("/v1/files/{text}")));
});
