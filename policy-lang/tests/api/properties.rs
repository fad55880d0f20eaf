//! Laws that hold for every policy, tried on seeded random ones drawn from a small, crowded world.

use std::net::IpAddr;
use std::sync::Arc;

use cellgate_policy_lang::{Attempt, Caller, Diff, Origin, Policy, Program, Request, Target};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select, subsequence};
use proptest::test_runner::{Config, RngSeed};

use crate::support::{attempt, summary, text_of};

/// For each key of a rule, what it can be. The first four apply to `deny` too.
const CHOICES: [&[&str]; 7] = [
    &[
        "programs = '*'",
        "programs = '*'",
        "programs = 'a'",
        "programs = ['a', 'b']",
        "programs = 'b', children = true",
    ],
    &[
        "hosts = 'x.a.test'",
        "hosts = '*.a.test'",
        "hosts = '**.a.test'",
        "hosts = ['x*.a.test', '10.0.0.0/8']",
        "hosts = ['x.a.test', '10.1.0.0/16']",
    ],
    &["", "", "ports = [80, 443]", "ports = '80-443'"],
    &[
        "",
        "",
        "methods = 'GET'",
        "paths = '/v/**'",
        "paths = '/*/x'",
        "paths = '/V*'",
        "paths = '/v%2fx'",
        "methods = 'PUT', paths = ['/v/x', '/w']",
    ],
    &["", "", "", "secret = 'key'", "secret = 'key', plaintext = true", "secret = 'extra'"],
    &["", "", "", "addresses = '10.0.0.0/8'", "addresses = '10.1.0.0/16'"],
    &["", "", "inspect = false", "inspect = true", "upload_limit = 5"],
];

#[derive(Clone, Debug)]
struct Rule {
    effect: &'static str,
    keys: Vec<&'static str>,
}

impl Rule {
    fn text(&self, name: usize) -> String {
        let (effect, count) = (self.effect, if self.effect == "deny" { 4 } else { CHOICES.len() });
        let keys = self.keys[..count].iter().filter(|key| !key.is_empty());
        keys.fold(format!("{effect} name = 'r{name}'"), |text, key| format!("{text}, {key}"))
    }
}

fn rule(deny_share: f64) -> impl Strategy<Value = Rule> {
    (
        prop::bool::weighted(deny_share),
        select(&["allow", "allow", "allow", "ask"]),
        CHOICES.map(select).to_vec(),
    )
        .prop_map(|(is_deny, other, keys)| Rule { effect: if is_deny { "deny" } else { other }, keys })
}

fn texts(rules: &[Rule]) -> Vec<String> {
    rules.iter().enumerate().map(|(name, rule)| rule.text(name)).collect()
}

fn load(texts: &[String]) -> Policy {
    crate::support::parse(&text_of(texts))
}

fn attempts() -> impl Strategy<Value = Vec<Attempt>> {
    let selectors = || subsequence(vec!["a".parse().unwrap(), "b".parse().unwrap()], 0..=2);
    let caller =
        (selectors(), selectors(), prop::bool::weighted(0.1)).prop_map(|(matched, descends, is_tainted)| {
            Caller::Known(Arc::new(Program {
                matched,
                descends,
                tainted: is_tainted.then(String::new),
                ..Program::default()
            }))
        });
    let hosts =
        select(&["x.a.test", "x.a.test", "xy.a.test", "y.a.test", "z.y.a.test", "10.1.0.1", "10.2.0.1"]);
    let paths = select(&[
        "/v/x",
        "/v/y",
        "/w/x",
        "/w",
        "/w/",
        "/V",
        "/v",
        "/V/x",
        "/v%2fx",
        "/v/../w",
        "/w/../v/x",
        "*",
    ]);
    let request = prop::option::weighted(
        0.9,
        (select(&["GET", "PUT", "get", "POST"]), paths, prop::bool::weighted(0.7)),
    );
    let address = prop::option::weighted(0.3, select(&[[10, 1, 0, 1], [10, 2, 0, 1]]).prop_map(IpAddr::from));
    let attempt = (caller, hosts, select(&[443, 443, 80, 81]), request, address).prop_map(
        |(caller, host, port, request, resolves_to)| {
            let request = request.map(|(method, path, encrypted)| Request { method, path, encrypted });
            Attempt {
                caller,
                target: Target::new(Origin { host: host.parse().unwrap(), port }, request),
                resolves_to,
            }
        },
    );
    vec(attempt, 150)
}

pub(crate) fn seeded() -> Config {
    Config { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Up to `most` pieces, joined. They are given between bars.
pub(crate) fn joined(pieces: &'static str, most: usize) -> impl Strategy<Value = String> {
    vec(select(pieces.split('|').collect::<Vec<_>>()), 0..=most).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_order_of_rules_never_matters(
        (written, shuffled) in vec(rule(0.25), 2..7).prop_map(|rules| texts(&rules))
            .prop_flat_map(|texts| (Just(texts.clone()), Just(texts).prop_shuffle())),
        attempts in attempts(),
    ) {
        let (written, shuffled) = (load(&written), load(&shuffled));
        for attempt in &attempts {
            let (a, b) = (written.judge(attempt), shuffled.judge(attempt));
            prop_assert_eq!((summary(&a), a.rule()), (summary(&b), b.rule()));
            prop_assert_eq!(a.is_inspected(), b.is_inspected());
        }
        prop_assert_eq!(Diff::between(&written, &shuffled).to_string(), "");
    }

    #[test]
    fn adding_a_deny_never_allows_more(
        rules in vec(rule(0.2), 1..5),
        deny in rule(1.0),
        attempts in attempts(),
    ) {
        let (before, after) = (load(&texts(&rules)), load(&texts(&[rules, vec![deny]].concat())));
        for attempt in &attempts {
            let (before, after) = (before.judge(attempt), after.judge(attempt));
            prop_assert!(!after.is_allowed() || summary(&before) == summary(&after), "{:?}", attempt);
        }
    }

    #[test]
    fn diff_misses_no_changed_decision(
        rules in vec(rule(0.3), 1..5),
        (edited, key, value) in any::<(Index, Index, Index)>(),
        attempts in attempts(),
    ) {
        let mut changed = rules.clone();
        let key = key.index(CHOICES.len());
        edited.get_mut(&mut changed).keys[key] = *value.get(CHOICES[key]);
        let (old, new) = (load(&texts(&rules)), load(&texts(&changed)));
        let diff = Diff::between(&old, &new);
        for attempt in &attempts {
            let (old, new) = (old.judge(attempt), new.judge(attempt));
            let gains_secret = new.secrets().iter().any(|secret| !old.secrets().contains(secret));
            if new.is_allowed() && (!old.is_allowed() || gains_secret) {
                prop_assert!(diff.may_widen(), "{:?}\n{}", attempt, diff);
            }
            if (old.decision(), old.secrets()) != (new.decision(), new.secrets()) {
                prop_assert!(!diff.is_empty(), "{:?}", attempt);
            }
        }
    }

    /// The URL parser is an independent reader of paths: it resolves dots, encoded dots and backslashes.
    #[test]
    fn an_allowed_path_stays_in_its_tree_for_a_url_parser(
        paths in vec(joined(r"/|/|..|.|%2e|%2E%2e|\|a|v|;", 8), 20),
    ) {
        let policy = load(&["allow programs = '*', hosts = 'a.test', paths = '/v/**'".to_owned()]);
        for url in paths.iter().map(|path| format!("https://a.test/v/{path}")) {
            let stays = url::Url::parse(&url).unwrap().path().starts_with("/v/");
            let verdict = policy.judge(&attempt(&policy, &format!("curl {url}")));
            prop_assert!(stays || !verdict.is_allowed(), "{}", url);
        }
    }

    #[test]
    fn any_text_is_loaded_or_refused_with_a_message(
        text in joined("[[allow]]\n|[secret.é]\n|hosts=|paths=|'|\"|*|/|é|[|]|\n|\r|{|1", 14),
    ) {
        if let Err(found) = Policy::parse("p.toml".as_ref(), &text) {
            prop_assert!(found.to_string().starts_with("error: "));
        }
    }
}
