//! Laws that hold for every policy, tried on seeded random ones drawn from a small, crowded world.

use std::cell::Cell;
use std::net::IpAddr;
use std::sync::Arc;

use cellgate_policy_lang::{Attempt, Caller, Diff, Origin, Policy, Program, Proposal, Request, Target};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select, subsequence};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::support::{attempt, parse, summary, text_of};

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
        "paths = '/@s/**'",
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
        let can_pass_tls = self.keys[3].is_empty() && self.keys[4].is_empty();
        let keys = self.keys[..count]
            .iter()
            .filter(|key| !key.is_empty() && (can_pass_tls || **key != "inspect = false"));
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

/// The same rules, and so many that cover no attempt that the host's paths are indexed.
fn padded(rules: &[Rule]) -> Policy {
    let mut all = texts(rules);
    for (number, (start, rest)) in
        texts(rules).iter().filter_map(|text| text.split_once("paths = ")).enumerate()
    {
        let end = rest.split_once(if rest.starts_with('[') { "']" } else { "'" }).unwrap().1;
        let end = if rest.starts_with('[') { end } else { end.split_once('\'').unwrap().1 };
        let copy =
            |copy| format!("{}paths = '/zz{number}-{copy}'{end}", start.replace("'r", &format!("'{copy}-r")));
        all.extend((0..17).map(copy));
    }
    load(&all)
}

fn load(texts: &[String]) -> Policy {
    parse(&text_of(texts))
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
        "/@s%2fx",
        "/@s/x",
        "/w;x",
        "/v/c%23",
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

/// `attempt`, by the program `/bin/c`, which a policy may come to name.
fn by_c(policy: &Policy, attempt: &Attempt) -> Attempt {
    let Caller::Known(program) = &attempt.caller else { return attempt.clone() };
    let mut program = Program { path: "/bin/c".into(), ..Program::clone(program) };
    program.matched.extend(policy.selector("/bin/c").cloned());
    Attempt { caller: Caller::Known(Arc::new(program)), ..attempt.clone() }
}

/// The policies that come of doing as `change` says, one for each alternative that it offers.
fn changed_as_told(text: &str, change: &str) -> Vec<String> {
    let mut policies = Vec::new();
    let mut edit = |edit: &dyn Fn(&mut Vec<toml::Value>)| {
        let mut policy: toml::Table = text.parse().unwrap();
        edit(policy["allow"].as_array_mut().unwrap());
        policies.push(policy.to_string());
    };
    if let Some((_, rule)) =
        change.split_once("add this rule:\n[[allow]]").filter(|_| !change.contains("not enough"))
    {
        edit(&|rules| rules.push(rule.parse::<toml::Table>().unwrap().into()));
    }
    if let Some(told) = change.lines().next().unwrap_or_default().strip_prefix("in the rule at p.toml:") {
        let (line, steps) = told.split(", which also").next().unwrap().split_once(", ").unwrap();
        // `text_of` puts the allow rules first, one on each line.
        edit(&|rules| {
            let rule = rules[line.parse::<usize>().unwrap() - 1].as_table_mut().unwrap();
            for step in steps.split(" and ") {
                let Some((value, key)) = step.strip_prefix("add ").and_then(|rest| rest.split_once(" to "))
                else {
                    rule.extend(step.strip_prefix("set ").unwrap().parse::<toml::Table>().unwrap());
                    continue;
                };
                let list = &mut rule[key.trim_matches('`')];
                let entries = list.as_array().cloned().unwrap_or_else(|| vec![list.clone()]);
                *list = [
                    entries,
                    format!("[{value}]").parse::<toml::Value>().unwrap().as_array().unwrap().clone(),
                ]
                .concat()
                .into();
            }
        });
    }
    policies
}

#[test]
fn every_rule_and_edit_that_is_advised_admits_the_request() {
    let (advised, obstructed) = (Cell::new(0), Cell::new(0));
    let cases = (vec(rule(0.25), 1..5), any::<bool>(), attempts());
    let check = |(rules, asks, attempts): (Vec<Rule>, bool, Vec<Attempt>)| {
        let text = text_of(&texts(&rules)) + if asks { "unmatched = 'ask'" } else { "" };
        let policy = parse(&text);
        for attempt in attempts.iter().take(20).map(|attempt| by_c(&policy, attempt)) {
            let admits = |text: &String| {
                let changed = parse(text);
                changed.judge(&by_c(&changed, &attempt)).is_allowed()
            };
            let Some(change) = policy.explain(&attempt).change() else { continue };
            for changed in changed_as_told(&text, &change) {
                advised.set(advised.get() + 1);
                prop_assert!(admits(&changed), "{attempt:?}\n{change}");
            }
            // What `suggest` goes by, both ways: no rule that would work is held back either.
            let mut proposal = Proposal::default();
            if proposal.add(&attempt, 1).is_ok() {
                let is_enough = policy.obstacle_beyond_a_rule(&attempt).is_none();
                obstructed.set(obstructed.get() + u32::from(!is_enough));
                let changed = changed_as_told(&text, &format!("add this rule:\n{proposal}"));
                prop_assert_eq!(admits(&changed[0]), is_enough, "{:?}\n{}", attempt, proposal);
            }
        }
        Ok(())
    };
    TestRunner::new(Config { cases: 80, ..seeded() }).run(&cases, check).unwrap();
    assert!(advised.get() > 300 && obstructed.get() > 30, "{advised:?} {obstructed:?}");
}

fn misses_a_change(old: &Policy, new: &Policy, attempts: &[Attempt]) -> bool {
    let diff = Diff::between(old, new);
    attempts.iter().any(|attempt| {
        let (old, new) = (old.judge(attempt), new.judge(attempt));
        let gains_secret = new.secrets().iter().any(|secret| !old.secrets().contains(secret));
        let is_wider = new.is_allowed() && (!old.is_allowed() || gains_secret);
        let differs = (old.decision(), old.secrets()) != (new.decision(), new.secrets());
        (is_wider && !diff.may_widen()) || (differs && diff.is_empty())
    })
}

#[test]
fn diff_misses_no_changed_decision_on_a_host_that_it_compares_by_regions() {
    let cases = (vec(rule(0.3), 2..4), select(&CHOICES[3][3..]), attempts());
    let check = |(mut rules, paths, attempts): (Vec<Rule>, &'static str, Vec<Attempt>)| {
        let filler = |n| format!("deny programs = '*', hosts = '**.a.test', paths = '/zz{n}'");
        let filled =
            |rules: &[Rule]| load(&texts(rules).into_iter().chain((0..17).map(filler)).collect::<Vec<_>>());
        let old = filled(&rules);
        rules[0].keys[3] = paths;
        prop_assert!(!misses_a_change(&old, &filled(&rules), &attempts));
        Ok(())
    };
    TestRunner::new(Config { cases: 40, ..seeded() }).run(&cases, check).unwrap();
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
        prop_assert!(!misses_a_change(&old, &new, &attempts));
    }

    #[test]
    fn an_index_of_paths_changes_no_decision(rules in vec(rule(0.3), 1..5), attempts in attempts()) {
        let (scanned, indexed) = (load(&texts(&rules)), padded(&rules));
        for attempt in &attempts {
            let (a, b) = (scanned.judge(attempt), indexed.judge(attempt));
            prop_assert_eq!((summary(&a), a.is_inspected()), (summary(&b), b.is_inspected()), "{:?}", attempt);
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
