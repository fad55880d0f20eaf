//! `query`, `json`, `graphql`, `mcp` and `git`, case by case. `readers` has the laws.

use cellgate_policy_lang::{Attempt, Diff, Operation, Policy};
use serde_json::json;

use crate::support::{attempt, errors, on_a_host, summary, text_of, with_body};

const NO: &str = "request_not_allowed";
const DENIED: &str = "denied_by_rule";
const UNCLEAR: &str = "ambiguous_request";

#[track_caller]
fn assert_bodies(policy: &Policy, cases: &[(&str, &str)]) {
    for (body, expected) in cases {
        assert_eq!(with_body(policy, "POST /", body), *expected, "{body}");
    }
}

#[track_caller]
fn assert_lines(policy: &Policy, cases: &[(&str, &str)]) {
    for (line, expected) in cases {
        assert_eq!(with_body(policy, line, ""), *expected, "{line}");
    }
}

#[test]
fn an_allow_needs_a_fitting_value_at_every_key() {
    let policy = on_a_host(&["allow json = { amount = { max = 100 }, 'items.*.kind' = ['book', 'e-*'] }"]);
    assert_bodies(
        &policy,
        &[
            (r#"{"amount": 100, "items": [{"kind": "book"}, {"kind": "e-pub"}], "note": {"a": 1}}"#, "allow"),
            (r#"{"\u0061mount": 1e2, "items": [{"kind": "b\u006fok"}]}"#, "allow"),
            (r#"{"amount": 100.01, "items": [{"kind": "book"}]}"#, NO),
            (r#"{"amount": "100", "items": [{"kind": "book"}]}"#, NO),
            (r#"{"amount": [1], "items": [{"kind": "book"}]}"#, NO),
            (r#"{"amount": null, "items": [{"kind": "book"}]}"#, NO),
            (r#"{"Amount": 1, "items": [{"kind": "book"}]}"#, NO),
            (r#"{"amount": 1, "items": [{"kind": "book"}, {"kind": "car"}]}"#, NO),
            (r#"{"amount": 1, "items": [{"kind": "book"}, {}]}"#, NO),
            (r#"{"amount": 1, "items": []}"#, NO),
            ("", NO),
            (r#"{"amount": 1, "amount": 500, "items": [{"kind": "book"}]}"#, UNCLEAR),
            (r#"{"amount": 1, "AMOUNT": 500, "items": [{"kind": "book"}]}"#, UNCLEAR),
            (r#"{"amount": 1, "items": [{"kind": "book"}]} {"amount": 500}"#, UNCLEAR),
            (r#"{"amount": 1, "items": [{"kind": "book"}],}"#, UNCLEAR),
        ],
    );
    assert_eq!(
        with_body(&policy, "POST /x?amount=500", r#"{"amount": 1, "items": [{"kind": "book"}]}"#),
        UNCLEAR
    );
}

#[test]
fn a_deny_takes_any_value_as_any_origin_might_read_it() {
    let policy = on_a_host(&[
        "allow",
        "deny json = { amount = { min = 101 }, force_push = true, 'to.*' = '*@evil.test' }",
    ]);
    assert_bodies(
        &policy,
        &[
            (r#"{"amount": 100, "force_push": false, "to": ["a@good.test"]}"#, "allow"),
            ("", "allow"),
            (r#"{"amount": 101}"#, DENIED),
            (r#"{"AMOUNT": "101"}"#, DENIED),
            (r#"{"amount": [1, 101]}"#, DENIED),
            (r#"{"amount": "0x100"}"#, DENIED),
            (r#"[{"amount": 1}, {"amount": 101}]"#, DENIED),
            (r#"{"forcePush": 1}"#, DENIED),
            (r#"{"to": ["a@good.test", "b@EVIL.test"]}"#, DENIED),
            (r#"{"to": "b@evil.test"}"#, DENIED),
            ("amount=101", UNCLEAR),
        ],
    );
}

#[test]
fn a_query_has_one_reading_or_none() {
    assert_lines(
        &on_a_host(&["allow query = { currency = 'eur', count = { min = 1, max = 5 } }"]),
        &[
            ("GET /x?count=5&currency=eur&other=1&other=2", "allow"),
            ("GET /x?count=5&%63urrency=%65ur", "allow"),
            ("GET /x?count=6&currency=eur", NO),
            ("GET /x?count=5", NO),
            ("GET /x?count=5&Currency=eur", NO),
            ("GET /x?count=5&currency=eur&currency=usd", UNCLEAR),
            ("GET /x?count=5&currency=eur&currency[]=usd", UNCLEAR),
            ("GET /x?count=5&currency=eur&a=1;currency=usd", UNCLEAR),
        ],
    );
    assert_lines(
        &on_a_host(&["allow", "ask query = { force = true }"]),
        &[("GET /x?force=false", "allow"), ("GET /x?FORCE=1", "awaiting_approval")],
    );
}

#[test]
fn graphql_is_judged_by_every_root_field_that_could_run() {
    let policy = on_a_host(&[
        "allow graphql = { operations = 'query' }",
        "allow graphql = { operations = 'mutation', fields = ['createIssue', 'addComment'] }",
    ]);
    for (query, expected) in [
        ("{ viewer { deleteRef } }", "allow"),
        ("mutation A { deleteRef: createIssue(title: \"} deleteRef {\") { id } __typename }", "allow"),
        ("mutation { ...F } fragment F on Mutation { ...F ... { addComment } }", "allow"),
        ("mutation { createIssue: deleteRef }", NO),
        ("mutation { createIssue ...F } fragment F on Mutation { ... on Mutation { deleteRef } }", NO),
        ("query A { viewer } mutation B { deleteRef }", NO),
        ("subscription { changes }", NO),
        ("mutation { createIssue # \r deleteRef \n }", UNCLEAR),
        (r#"{ a(text: """two "quoted" words""") }"#, "allow"),
        (r#"{ a(ids: ["""a"""""" " ]) } mutation { deleteRef } # """ ]) }"#, UNCLEAR),
        (r#"{ a(text: """a\""") } mutation { deleteRef } # """) }"#, UNCLEAR),
        ("mutation { ...Absent }", UNCLEAR),
        ("mutation { createIssue", UNCLEAR),
    ] {
        assert_bodies(&policy, &[(&json!({"query": query}).to_string(), expected)]);
    }
    assert_bodies(
        &policy,
        &[
            (r#"[{"query": "{ a }"}, {"query": "{ b }"}]"#, "allow"),
            (r#"[{"query": "{ a }"}, {"query": "mutation { deleteRef }"}]"#, NO),
            (r#"{"query": "{ a }", "Query": "mutation { deleteRef }"}"#, UNCLEAR),
            (r#"{"query": "{ a }", "extensions": {"persistedQuery": {"sha256Hash": "ab"}}}"#, UNCLEAR),
            (r#"{"id": "stored"}"#, UNCLEAR),
        ],
    );
    assert_lines(
        &policy,
        &[("GET /graphql?query=%7Ba%7D", "allow"), ("GET /graphql?query=mutation%7BdeleteRef%7D", NO)],
    );
    assert_eq!(
        with_body(&policy, "POST /graphql?query=mutation%7BdeleteRef%7D", r#"{"query": "{ a }"}"#),
        UNCLEAR
    );
    assert_lines(&policy, &[("DELETE /graphql?query=%7Ba%7D", NO), ("GET /secrets?query=%7Ba%7D", NO)]);
    let long = json!({"query": format!("{{ a }}{}", " ".repeat(256 << 10))}).to_string();
    assert_eq!(with_body(&policy, "POST /graphql", &long), "limit_exceeded");
}

#[test]
fn mcp_covers_its_handshake_and_the_listed_tools() {
    let policy = on_a_host(&[
        "allow mcp = { tools = ['get_*'], arguments = { project = 'widgets' }, resources = 'docs://*' }",
        "deny mcp = { tools = 'get_secret' }",
    ]);
    let message =
        |method: &str, params| json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
    let call = |name: &str, project: &str| {
        message("tools/call", json!({"name": name, "arguments": {"project": project}}))
    };
    for (body, expected) in [
        (message("initialize", json!({})), "allow"),
        (message("notifications/initialized", json!({})), "allow"),
        (message("tools/list", json!({})), "allow"),
        (call("get_issue", "widgets"), "allow"),
        (message("resources/read", json!({"uri": "docs://guide"})), "allow"),
        (call("get_issue", "payroll"), NO),
        (call("delete_issue", "widgets"), NO),
        (call("get_Secret", "widgets"), DENIED),
        (json!([call("get_issue", "widgets"), call("delete_issue", "widgets")]), NO),
        (message("resources/read", json!({"uri": "file:///etc/passwd"})), NO),
        (message("resources/read", json!({"uri": "docs://a/.\t./secret"})), UNCLEAR),
        (message("resources/read", json!({"uri": "docs://a/./secret"})), UNCLEAR),
        (message("prompts/get", json!({"name": "any"})), NO),
        (message("admin/reset", json!({})), NO),
        (message("tools/call", json!({"name": "get_issue", "Name": "delete_issue"})), UNCLEAR),
    ] {
        assert_bodies(&policy, &[(&body.to_string(), expected)]);
    }
    assert_lines(&policy, &[("DELETE /issues/1", NO), ("GET /issues", NO)]);
    assert_eq!(with_body(&policy, "POST /projects/1/archive", r#"{"jsonrpc": "2.0"}"#), NO);
}

#[test]
fn a_tools_argument_is_also_judged_as_the_json_that_it_spells() {
    let policy = on_a_host(&[
        "allow mcp = { tools = 'deploy' }",
        "deny mcp = { tools = 'deploy', arguments = { 'target.env' = 'prod', zone = 'main' } }",
    ]);
    let nest = |inner: String, _| {
        let quoted = inner.replace('\\', r"\u005c").replace('"', r"\u0022");
        format!("{}\"{quoted}\"{}", "[".repeat(100), "]".repeat(100))
    };
    for (arguments, expected) in [
        (json!({"zone": (0..150).fold("main".to_owned(), nest)}), "allow"),
        (json!({"target": r#"{"env": "test"}"#, "zone": "[draft] main"}), "allow"),
        (json!({"target": r#"{"env": "prod"}"#}), DENIED),
        (json!({"zone": r#" ["main"]"#}), DENIED),
        (json!({"target": r#"{"n": NaN, "env": "prod"}"#}), UNCLEAR),
    ] {
        let params = json!({"name": "deploy", "arguments": arguments});
        let call = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params});
        assert_bodies(&policy, &[(&call.to_string(), expected)]);
    }
}

#[test]
fn a_parameter_cannot_stand_in_for_a_key_that_begins_with_a_wildcard() {
    let policy = on_a_host(&["allow methods = 'POST'", "deny json = { '*.contents.*.uri' = '*' }"]);
    for (query, expected) in
        [("alt=sse", "allow"), ("contents.uri=a", UNCLEAR), ("request.contents.uri=a", UNCLEAR)]
    {
        assert_eq!(with_body(&policy, &format!("POST /?{query}"), "{}"), expected, "{query}");
    }
}

#[test]
fn git_covers_its_repositories_and_refs() {
    let policy = on_a_host(&[
        "allow git = { repositories = 'acme/widgets', push = 'refs/heads/agent/**' }",
        "allow git = { repositories = 'acme/docs' }",
        "deny git = { push = 'refs/heads/agent/locked' }",
    ]);
    assert_lines(
        &policy,
        &[
            ("GET /acme/widgets.git/info/refs?service=git-upload-pack", "allow"),
            ("POST /acme/docs/git-upload-pack", "allow"),
            ("PUT /acme/widgets.git/info/lfs/objects/ab/3", "allow"),
            ("PUT /acme/docs.git/info/lfs/objects/ab/3", NO),
            ("GET /acme/widgets-fork.git/info/refs", NO),
            ("GET /acme/widgets.git/../other.git/info/refs", NO),
            ("POST /acme/widgets/settings", NO),
            ("POST /acme/widgets.git/GIT-RECEIVE-PACK", UNCLEAR),
        ],
    );
    for (repository, action, expected) in [
        ("widgets", "push refs/heads/agent/a/b", "allow"),
        ("widgets", "push refs/heads/agent/a, push refs/heads/main", NO),
        ("widgets", "push refs/tags/agent/a", NO),
        ("widgets", "delete refs/heads/agent/a", NO),
        ("widgets", "push refs/heads/agent/a, push-options", NO),
        ("widgets", "push refs/heads/agent/LOCKED", DENIED),
        ("docs", "push refs/heads/agent/a", NO),
    ] {
        let asked =
            attempt(&policy, &format!("git POST https://a.test/acme/{repository}.git/git-receive-pack"));
        let target = asked.target.doing(Operation::parse_action(action).unwrap());
        assert_eq!(summary(&policy.judge(&Attempt { target, ..asked })), expected, "{action}");
    }
    for (operation, expected) in [("download", "allow"), ("upload", NO)] {
        let body = json!({"operation": operation}).to_string();
        assert_eq!(with_body(&policy, "POST /acme/docs.git/info/lfs/objects/batch", &body), expected);
    }
}

#[test]
fn a_wildcard_opens_no_api_and_no_spelling_passes_a_deny() {
    assert_lines(
        &on_a_host(&["allow git = { repositories = '**' }", "deny git = { repositories = 'acme/widgets' }"]),
        &[
            ("POST /group/team/app/git-upload-pack", "allow"),
            ("POST /api/v1/repos/acme/docs/contents/git-upload-pack", NO),
            ("GET /acme/widgets/.git/info/refs", DENIED),
        ],
    );
}

#[test]
fn a_mistake_in_a_condition_names_its_fix() {
    for (keys, fix) in [
        ("git = { repositories = 'a/b', push = 'main' }", r#"write "refs/heads/main" for a branch"#),
        ("git = { repositories = 'https://a.test/a/b' }", "put the host in `hosts`"),
        ("git = { repositories = 'a/b', delete = true }", "add the refs"),
        ("git = { repositories = 'a/b', psuh = 'refs/**' }", "did you mean `push`?"),
        ("graphql = { fields = 'a' }", "add operations"),
        ("mcp = { arguments = { a = 1 } }", "add tools"),
        ("json = { a = { min = 2, max = 1 } }", "swap them"),
        ("json = { 'a[0]' = 1 }", "with `*` for each item"),
        ("json = { a = { max = '5' } }", "without quotes"),
        ("git = { repositories = 'a/b' }, mcp = { tools = '*' }", "give each a rule of its own"),
        ("json = { a = 1 }, inspect = false", "inspect"),
    ] {
        let rendered = errors(&text_of(&[format!("allow programs = '*', hosts = 'a.test', {keys}")]));
        assert!(rendered.contains(fix), "{keys}: {rendered}");
    }
}

#[test]
fn diff_tells_a_wider_condition_from_a_narrower_one() {
    for (narrow, wide, shown) in [
        ("json = { amount = { max = 100 } }", "json = { amount = { max = 101 } }", r#"{"amount":101}"#),
        ("query = { a = 'x', b = 'y' }", "query = { a = 'x' }", "?a=x"),
        (
            "git = { repositories = 'a/b' }",
            "git = { repositories = 'a/b', push = 'refs/heads/x' }",
            "write a/b",
        ),
        (
            "git = { repositories = 'a/b', push = 'refs/heads/x/**' }",
            "git = { repositories = 'a/b', push = 'refs/heads/**' }",
            "push refs/heads/",
        ),
        (
            "graphql = { operations = 'query' }",
            "graphql = { operations = ['query', 'mutation'] }",
            "mutation",
        ),
        ("mcp = { tools = 'get_*' }", "mcp = { tools = ['get_*', 'drop'] }", "tool drop"),
        ("mcp = { tools = 'a', arguments = { p = 'w' } }", "mcp = { tools = 'a' }", "tool a"),
    ] {
        let [narrow, wide] = [narrow, wide].map(|keys| on_a_host(&[&format!("allow {keys}")]));
        let (widening, narrowing) = (Diff::between(&narrow, &wide), Diff::between(&wide, &narrow));
        assert!(widening.may_widen() && widening.to_string().contains(shown), "{widening}");
        assert!(!narrowing.may_widen(), "{narrowing}");
        assert_eq!(Diff::between(&wide, &wide).to_string(), "");
    }
    let pushing = on_a_host(&["allow git = { repositories = 'a/b', push = 'refs/heads/x' }"]);
    assert!(
        Diff::between(&on_a_host(&[]), &pushing)
            .to_string()
            .contains("`fetch a/b` or `write a/b, push refs/heads/x`")
    );
    let [less, more] =
        [500, 100].map(|min| on_a_host(&["allow", &format!("deny json = {{ a = {{ min = {min} }} }}")]));
    assert!(Diff::between(&more, &less).may_widen() && !Diff::between(&less, &more).may_widen());
}
