//! From a first denied run to a policy that works, and running on presets alone.

use cellgate_lab::{Cell, Finished, KEY, Lab, allow};

async fn a_real_log_gives_rules_that_allow_what_it_denied(lab: Lab) {
    let api = lab.https(443).await;
    let first = allow("hosts = ['api.test']\npaths = ['/known']");
    let cell = lab.start(&first);
    assert_eq!(cell.fetch("GET https://api.test/known").await.text(), "ok");
    assert_eq!(cell.fetch("PUT https://api.test/new?q=1").await.verdict(), "403 request_not_allowed");
    cell.finish();

    let log = lab.path("home/cell.jsonl");
    let policy = |arguments: &[&str]| Finished::of(lab.cellgate(&["policy"]).args(arguments).arg(&log));
    assert_eq!(policy(&["replay", "policy.toml"]).ok(), "0 of 2 decisions would change\n");

    // The lab's origins are on loopback, which a suggestion never opens.
    let second = format!("{first}{}addresses = ['127.0.0.0/8', '::1']\n", policy(&["suggest"]).ok());
    lab.policy(&second);
    assert!(policy(&["replay", "policy.toml"]).stdout.ends_with("1 of 2 decisions would change\n"));

    let cell = lab.start(&second);
    assert_eq!(cell.fetch("PUT https://api.test/new?q=1").await.text(), "ok");
    assert_eq!(cell.fetch("GET https://api.test/new").await.verdict(), "403 request_not_allowed");
    cell.finish();
    assert_eq!(api.lines(), ["GET /known", "PUT /new?q=1"]);
}

async fn presets_need_no_policy_file(lab: Lab) {
    let mut run = lab.cellgate(&["run", "--preset", "claude-code", "--preset", "npm", "--"]);
    run.env("ANTHROPIC_API_KEY", KEY);
    let cell = Cell::start(run);

    assert!(cell.variable("ANTHROPIC_API_KEY").unwrap().starts_with("sk-ant-api03-cellgate"));
    assert_eq!(cell.variable("CLAUDE_CODE_OAUTH_TOKEN"), None);
    let verdict = async |request| cell.fetch(request).await.verdict();
    assert_eq!(verdict("POST https://api.anthropic.com/v1/messages").await, "403 program_not_allowed");
    assert_eq!(verdict("PUT https://registry.npmjs.org/left-pad").await, "403 request_not_allowed");
    assert_eq!(lab.names_asked(), [""; 0]);
    // Only an allowed request is looked up.
    verdict("GET https://registry.npmjs.org/left-pad").await;
    assert!(lab.names_asked().iter().any(|name| name.starts_with("registry.npmjs.org")));
    assert!(!cell.finish().stderr.contains("warning"));
}

cellgate_lab::tests![a_real_log_gives_rules_that_allow_what_it_denied, presets_need_no_policy_file];
