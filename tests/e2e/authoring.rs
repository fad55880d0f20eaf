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

async fn suggest_takes_a_cells_name_and_gives_a_rule_for_a_question_that_went_unanswered(lab: Lab) {
    let policy = format!(
        "unmatched = 'ask'\n{}\n[[ask]]\nname = 'careful'\nprograms = '*'\nhosts = 'api.test'\nmethods = 'DELETE'",
        allow("hosts = ['api.test']\npaths = ['/known']\nsecret = 'key'")
    );
    lab.policy(&policy);
    let run = ["run", "--policy", "policy.toml", "--name", "builder", "--ask-timeout", "1s", "--"];
    let cell = Cell::start(lab.cellgate(&run));
    let answers =
        tokio::join!(cell.fetch("GET https://api.test/new"), cell.fetch("DELETE https://api.test/old"));
    assert_eq!([answers.0.verdict(), answers.1.verdict()], ["403 awaiting_approval"; 2]);
    cell.finish();
    let command = |line: &str| Finished::of(&mut lab.cellgate(&line.split(' ').collect::<Vec<_>>()));

    let suggested = command("policy suggest builder").ok();

    let (rules, left_out) = suggested.split_once("No rule is suggested").unwrap();
    assert!(!rules.contains("/old") && left_out.contains("Rule `careful` holds this"), "{suggested}");
    assert!(rules.contains("add: secret = \"key\""), "{suggested}");
    lab.policy(&format!("{policy}\n{suggested}"));
    command("policy explain policy.toml --program client https://api.test/new").ok();
    // The policy is no longer the one that asked, so nothing can be tried.
    assert!(command("policy suggest builder").ok().contains("narrow that rule too"));
    assert!(command("policy suggest bilder").stderr.contains("neither a file nor a cell"));
}

async fn an_entry_that_cannot_have_its_effect_stops_check_and_run(lab: Lab) {
    let _socket = std::os::unix::net::UnixListener::bind(lab.path("home/agent.sock")).unwrap();
    lab.write("home/file", "");
    let frozen = lab.path("etc/frozen");
    std::fs::create_dir(&frozen).unwrap();
    rustix::mount::mount("tmpfs", &frozen, "tmpfs", rustix::mount::MountFlags::RDONLY, None).unwrap();
    for (keys, cause) in [
        ("write = ['.', '/dev/zero']", "can open no device"),
        ("read = ['/dev/null']", "can open no device"),
        ("write = ['.', '~/agent.sock']", "host.cellgate.internal"),
        ("write = ['.', '../etc/frozen']", "mounted read-only"),
        ("read = ['.']", "can write there all the same"),
        ("home = '~/file'", "not a folder"),
        ("hide = ['/etc/passwd']", "which `hide` does not reach"),
    ] {
        let run = lab.run(&format!("[cell]\n{keys}"), &["echo", "started"]);
        let check = Finished::of(&mut lab.cellgate(&["policy", "check", "policy.toml"]));
        assert_eq!((run.code, check.code), (Some(125), Some(2)), "{keys}: {run:?}");
        assert!(run.stderr.contains(cause) && check.stderr.contains(cause), "{keys}: {run:?}");
    }
    // The fix that the last one names.
    let hidden = lab.run(
        "[cell]\nread = ['/usr/share']\nhide = ['/usr/share/common-licenses']",
        &["ls", "/usr/share/common-licenses"],
    );
    assert!(hidden.stderr.contains("Permission denied"), "{hidden:?}");
}

cellgate_lab::tests![
    a_real_log_gives_rules_that_allow_what_it_denied,
    presets_need_no_policy_file,
    suggest_takes_a_cells_name_and_gives_a_rule_for_a_question_that_went_unanswered,
    an_entry_that_cannot_have_its_effect_stops_check_and_run,
];
