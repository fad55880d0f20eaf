//! The readers of queries, JSON, GraphQL, MCP and git's paths. What an allow takes, a deny with the same keys takes too.

#![no_main]

use std::sync::LazyLock;

use cellgate_policy_lang::{Attempt, Caller, Policy, Target, mcp_calls};

const KEYS: [&str; 5] = [
    "query = { id = { max = 5 } }",
    "json = { 'params.*.name' = ['a*', true, { min = 1 }] }",
    "graphql = { operations = ['query', 'mutation'] }",
    "mcp = { tools = '*' }",
    "git = { repositories = 'a/*' }",
];

static POLICIES: LazyLock<[[Policy; 2]; 5]> = LazyLock::new(|| {
    let rule = |effect: &str, keys: &str| format!("{effect} = {{ programs = '*', hosts = 'a.test', {keys} }}\n");
    let parse = |text: String| Policy::parse("policy.toml".as_ref(), &text).unwrap();
    KEYS.map(|keys| [parse(rule("allow", keys)), parse(rule("allow", "") + &rule("deny", keys))])
});

libfuzzer_sys::fuzz_target!(|text: &str| {
    mcp_calls(text.as_bytes());
    let as_graphql = serde_json::json!({"query": text}).to_string();
    let as_call = format!(r#"{{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {text}}}"#);
    for (path, body) in [(text, ""), ("a/b/info/lfs/objects/batch", text), ("", &as_graphql), ("", &as_call)] {
        let Ok(target) = Target::parse(Some("POST"), &format!("https://a.test/{path}")) else { continue };
        let attempt = Attempt { caller: Caller::Unknown, target: target.with_body(Some(body.into())), resolves_to: None };
        for (keys, policies) in KEYS.iter().zip(&*POLICIES) {
            let passes = policies.each_ref().map(|policy| policy.judge(&attempt).reason().is_none());
            // An allow also covers MCP's handshake, and GraphQL's `__typename`.
            let is_extra = (keys.starts_with("mcp") && body != as_call) || keys.starts_with("graphql") && text.contains("subscription");
            assert!(passes != [true; 2] || is_extra, "{keys}");
        }
    }
});
