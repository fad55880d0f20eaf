//! Laws of the readers of requests, tried on seeded random ones against plain models.

use cellgate_policy_lang::{Diff, Policy};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Value, json};

use crate::support::{on_a_host, with_body};

fn check<S: Strategy>(cases: u32, inputs: S, law: impl Fn(S::Value)) {
    let config =
        Config { cases, rng_seed: RngSeed::Fixed(17), failure_persistence: None, ..Config::default() };
    let held = TestRunner::new(config).run(&inputs, |input| {
        law(input);
        Ok(())
    });
    held.unwrap_or_else(|failure| panic!("{failure}"));
}

fn document() -> impl Strategy<Value = Value> {
    let leaf = select(vec![
        json!(null),
        json!(true),
        json!(1),
        json!(5),
        json!(9.5),
        json!("x"),
        json!("y"),
        json!("5"),
    ]);
    let inner = leaf.prop_recursive(2, 8, 3, |inner| {
        prop_oneof![vec(inner.clone(), 0..3).prop_map(Value::from), object(inner)]
    });
    object(inner)
}

fn object(values: impl Strategy<Value = Value>) -> impl Strategy<Value = Value> {
    btree_map(select(vec!["a", "b"]), values, 0..4).prop_map(|members| json!(members))
}

/// What a key leads to. Each branch that ends early gives `None`.
fn values_at<'a>(value: &'a Value, path: &[&str]) -> Vec<Option<&'a Value>> {
    let Some((first, rest)) = path.split_first() else { return vec![Some(value)] };
    let below: Vec<_> = match (value, *first) {
        (Value::Array(items), "*") => items.iter().collect(),
        (Value::Object(members), "*") => members.values().collect(),
        (_, name) => value.get(name).into_iter().collect(),
    };
    if below.is_empty() { vec![None] } else { below.into_iter().flat_map(|it| values_at(it, rest)).collect() }
}

type Fits = fn(&Value) -> bool;

const KEYS: [&str; 5] = ["a", "a.b", "a.*", "*.a", "b.*.a"];
const VALUES: [(&str, Fits); 4] = [
    ("'x'", |value| value == "x"),
    ("{ max = 5 }", |value| value.as_f64().is_some_and(|number| number <= 5.0)),
    ("[true, 'y']", |value| value == true || value == "y"),
    ("'*'", |value| !value.is_null()),
];

fn allows(policy: &Policy, line: &str, body: &str) -> bool {
    with_body(policy, line, body) == "allow"
}

#[test]
fn an_allow_takes_just_the_json_whose_every_value_fits_and_a_deny_at_least_that_with_any() {
    check(
        200,
        (select(&KEYS[..]), select(&VALUES[..]), vec(document(), 20)),
        |(key, (values, fits), documents)| {
            let keys = format!("json = {{ '{key}' = {values} }}");
            let (allow, deny) =
                (on_a_host(&[&format!("allow {keys}")]), on_a_host(&["allow", &format!("deny {keys}")]));
            for document in documents {
                let (found, body) =
                    (values_at(&document, &key.split('.').collect::<Vec<_>>()), format!("{document:#}"));
                assert_eq!(
                    allows(&allow, "POST /", &body),
                    found.iter().all(|it| it.is_some_and(fits)),
                    "{keys} {body}"
                );
                // An empty list holds no value for a deny to find.
                let is_hit = found.iter().flatten().any(|it| fits(it) && !it.is_array());
                assert!(!is_hit || !allows(&deny, "POST /", &body), "{keys} {body}");
            }
        },
    );
}

#[test]
fn a_query_passes_only_if_the_first_and_the_last_value_agree_however_it_is_split() {
    let policy = on_a_host(&["allow query = { k = 'good' }"]);
    let pieces = select(vec![
        "k=good",
        "k=good",
        "%6b=g%6fod",
        "k=bad",
        "K=bad",
        "k[]=bad",
        "other=1",
        "&",
        "&",
        "&",
        ";",
    ]);
    check(3000, vec(pieces, 1..6), |pieces| {
        let query = pieces.concat().replace("%6b", "k").replace("%6f", "o");
        let values = |separators: &[char]| -> Vec<&str> {
            let pairs = query.split(separators).filter_map(|pair| pair.split_once('='));
            pairs.filter(|(name, _)| ["k", "K", "k[]"].contains(name)).map(|(_, value)| value).collect()
        };
        let is_good = values(&['&']) == ["good"] && values(&['&', ';']) == ["good"];
        assert_eq!(allows(&policy, &format!("GET /?{}", pieces.concat()), ""), is_good, "{query}");
    });
}

#[test]
fn no_alias_fragment_or_batch_hides_a_graphql_field() {
    let allow = on_a_host(&["allow graphql = { operations = 'mutation', fields = 'good' }"]);
    let deny = on_a_host(&["allow", "deny graphql = { operations = 'mutation', fields = 'bad' }"]);
    let field = (select(vec!["good", "good", "good", "bad"]), vec(0..5, 0..4));
    check(500, vec(vec(field, 1..3), 1..3), |messages| {
        let document = |fields: &Vec<(&str, Vec<i32>)>| {
            let (mut root, mut fragments) = (String::new(), Vec::new());
            for (name, wrappings) in fields {
                let mut text = format!("bad: {name}(note: \"\"\" }} bad {{ \"\"\") {{ bad }}");
                for wrapping in wrappings {
                    text = match wrapping {
                        0 => format!("... on Mutation {{ {text} }}"),
                        1 => format!("... @skip(if: $v) {{ {text} }}"),
                        2 => format!("# bad\n,{text}"),
                        _ => {
                            fragments.push(format!("fragment F{} on Mutation {{ {text} }}", fragments.len()));
                            format!("...F{}", fragments.len() - 1)
                        }
                    };
                }
                root += &format!("{text}\n");
            }
            json!({"query": format!("{} mutation M {{ {root} }}", fragments.concat())})
        };
        let body = Value::from_iter(messages.iter().map(document)).to_string();
        let is_good = messages.iter().flatten().all(|(name, _)| *name == "good");
        assert_eq!([allows(&allow, "POST /", &body), allows(&deny, "POST /", &body)], [is_good; 2], "{body}");
    });
}

#[test]
fn an_mcp_batch_passes_only_if_each_of_its_messages_would() {
    let policy = on_a_host(&["allow mcp = { tools = 'get', arguments = { a = 'x' } }"]);
    let message =
        (select(vec!["ping", "tools/call", "tools/call"]), select(vec!["get", "get", "put"]), document());
    check(1000, vec(message, 1..3), |messages| {
        let spelled = |(method, name, arguments): &(&str, &str, Value)| json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": {"name": name, "arguments": arguments}});
        let is_good =
            messages.iter().all(|(method, name, it)| *method == "ping" || (*name == "get" && it["a"] == "x"));
        assert_eq!(
            allows(&policy, "POST /", &Value::from_iter(messages.iter().map(spelled)).to_string()),
            is_good
        );
    });
}

#[test]
fn no_spelling_of_a_path_reaches_another_repository() {
    let policy = on_a_host(&["allow git = { repositories = 'a/b' }"]);
    let segments = select(vec!["a", "a", "b", "b.git", "other", "..", "%2e%2e", ".", "", "b%2f..%2fother"]);
    check(2000, vec(segments, 1..5), |segments| {
        let (path, mut resolved) = (segments.join("/"), Vec::new());
        let decoded = path.replace("%2e", ".").replace("%2f", "/");
        for segment in decoded.split('/').filter(|it| !matches!(*it, "" | ".")) {
            if segment == ".." {
                resolved.truncate(resolved.len().saturating_sub(1))
            } else {
                resolved.push(segment)
            }
        }
        let is_allowed = allows(&policy, &format!("POST /{path}/git-upload-pack"), "");
        assert!(!is_allowed || matches!(resolved[..], ["a", "b" | "b.git"]), "{path}");
        assert!(is_allowed || !matches!(segments[..], ["a", "b" | "b.git"]), "{path}");
    });
}

#[test]
fn diff_misses_no_body_that_newly_passes() {
    let rule = (select(vec!["allow", "allow", "deny", "ask"]), select(&KEYS[..3]), select(&VALUES[..]));
    let rule =
        rule.prop_map(|(effect, key, (values, _))| format!("{effect} json = {{ '{key}' = {values} }}"));
    check(
        150,
        (vec(rule.clone(), 1..3), vec(rule, 0..2), 0..3_usize, vec(document(), 40)),
        |(old, added, kept, documents)| {
            let new: Vec<_> = old.iter().take(kept).chain(&added).map(String::as_str).collect();
            let (old, new) =
                (on_a_host(&old.iter().map(String::as_str).collect::<Vec<_>>()), on_a_host(&new));
            let is_new = |body: &String| allows(&new, "POST /", body) && !allows(&old, "POST /", body);
            let witness = documents.iter().map(Value::to_string).find(is_new);
            assert!(witness.is_none() || Diff::between(&old, &new).may_widen(), "{witness:?}");
        },
    );
}
