//! `cellgate run AGENT`, with a shell in the agent's place: what its home gets, what stays out, and its sign-in.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use cellgate_lab::{Finished, KEY, Lab, Owner, full};
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::{Value, json};

const CREDENTIALS: &str = "home/.claude/.credentials.json";

/// `cellgate run WORDS... SCRIPT`, by an owner who is not signed in.
fn signed_out(lab: &Lab, words: &[&str], script: &str) -> Command {
    if !lab.path("bin/claude").exists() {
        lab.write("bin/claude", "#!/bin/sh\neval \"$1\"\n");
    }
    let mut run = lab.cellgate(&["run"]);
    run.args(words).arg(script).env("SSL_CERT_FILE", lab.path("etc/lab-ca.pem"));
    run
}

fn claude(lab: &Lab, script: &str) -> Finished {
    Finished::of(signed_out(lab, &["claude"], script).env("ANTHROPIC_API_KEY", KEY))
}

async fn it_starts_with_three_lines_or_says_how_to_sign_in_and_two_dashes_choose_nothing(lab: Lab) {
    let stopped = Finished::of(&mut signed_out(&lab, &["claude"], "echo started"));
    assert_eq!((stopped.code, stopped.stdout.as_str()), (Some(125), ""));
    assert!(stopped.stderr.contains("sign in, or export ANTHROPIC_API_KEY"), "{stopped:?}");

    let started = claude(&lab, "echo $ANTHROPIC_API_KEY");
    let lines: Vec<_> = started.stderr.lines().collect();
    assert!(lines.len() == 3 && lines[0].contains("claude may reach api.anthropic.com"), "{started:?}");
    assert!(lines[2].contains("your Anthropic key") && started.stdout.contains("placeholder"), "{started:?}");

    let mut bare = signed_out(&lab, &["--", "claude"], "echo \"[$ANTHROPIC_API_KEY]\"; ls ~/.claude");
    let bare = Finished::of(bare.env("ANTHROPIC_API_KEY", KEY));
    assert!(bare.stdout == "[]\n" && bare.stderr.contains("can reach nothing"), "{bare:?}");
}

async fn changes_go_one_way_and_stay_with_their_project(mut lab: Lab) {
    for owner in [Owner::Nobody, Owner::Root] {
        lab.owner = owner;
        let files = [("skills/a", "one"), ("skills/b", "one"), ("skills/c", "one"), ("skills/d", "one")];
        files.iter().for_each(|(name, text)| drop(lab.write(&format!("home/.claude/{name}"), text)));
        let settings = lab.write("home/.claude/settings.json", r#"{"theme": "dark", "model": "a"}"#);
        let edit =
            "cd ~/.claude; printf cell | tee skills/a >skills/b; sed -i 's/\"a\"/\"b\"/' settings.json";
        claude(&lab, edit).ok();
        assert_eq!(fs::read_to_string(lab.path("home/.claude/skills/a")).unwrap(), "one");
        assert!(fs::read_to_string(&settings).unwrap().contains("\"a\""));

        ["b", "c"].iter().for_each(|name| drop(lab.write(&format!("home/.claude/skills/{name}"), "two")));
        fs::remove_file(lab.path("home/.claude/skills/d")).unwrap();
        fs::write(settings, r#"{"theme": "light", "model": "a"}"#).unwrap();
        let show = "cd ~/.claude; tr -d ' \\n' <settings.json; cd skills; grep . *";
        assert_eq!(
            claude(&lab, show).ok(),
            "{\"model\":\"b\",\"theme\":\"light\"}a:cell\nb:two\nb.cell:cell\nc:two\n"
        );

        lab.write("home/other/README", "");
        let mut elsewhere =
            signed_out(&lab, &["claude"], "cat ~/.claude/skills/a; ! ls ~/.local/state/cellgate");
        elsewhere.env("ANTHROPIC_API_KEY", KEY).current_dir(lab.path("home/other"));
        assert_eq!(Finished::of(&mut elsewhere).ok(), "one");
        fs::remove_dir_all(lab.path("home/.local/state")).unwrap();
    }
}

async fn dotfiles_are_followed_and_links_that_a_cell_left_are_not(lab: Lab) {
    lab.write("home/private/notes", "private");
    lab.write("home/dotfiles/rules.md", "linked rules");
    lab.write("work/skill/SKILL.md", "linked skill");
    lab.write("home/.claude/commands/notes", "command");
    fs::create_dir(lab.path("home/.claude/skills")).unwrap();
    symlink("../dotfiles/rules.md", lab.path("home/.claude/CLAUDE.md")).unwrap();
    symlink(lab.path("work/skill"), lab.path("home/.claude/skills/own")).unwrap();
    claude(&lab, "ln -s ~/private skill/more; rm -r ~/.claude/commands; ln -s ~/private ~/.claude/commands")
        .ok();

    let second = claude(&lab, "cd ~/.claude; head -1 CLAUDE.md; ls skills/own");
    assert!(second.stderr.contains("a cell could have made the link"), "{second:?}");
    assert_eq!(second.ok(), "linked rules\nSKILL.md\n");

    lab.write("home/.claude/commands/notes", "changed");
    let third = claude(&lab, "true");
    assert!(third.code == Some(125) && third.stderr.contains("remove what is in the way"), "{third:?}");
    assert_eq!(fs::read_to_string(lab.path("home/private/notes")).unwrap(), "private");
}

async fn a_cells_link_is_not_followed_from_a_read_only_folder_or_for_settings(lab: Lab) {
    lab.write("home/private/notes.json", r#"{"notes": "private"}"#);
    lab.write("work/skill/SKILL.md", "linked skill");
    fs::create_dir_all(lab.path("home/.claude/skills")).unwrap();
    symlink(lab.path("work/skill"), lab.path("home/.claude/skills/own")).unwrap();
    claude(&lab, "ln -s ~/private skill/more; chmod a-w skill").ok();
    assert_eq!(claude(&lab, "chmod u+w skill; ls ~/.claude/skills/own").ok(), "SKILL.md\n");

    lab.write("home/project/README", "");
    symlink("../private/notes.json", lab.path("home/project/claude.json")).unwrap();
    symlink("project/claude.json", lab.path("home/.claude.json")).unwrap();
    let run = claude(&lab, "cat ~/.claude.json");
    assert!(run.code == Some(125) && run.stderr.contains("project/claude.json"), "{run:?}");
}

async fn what_a_cell_did_among_the_dotfiles_brings_no_file_and_no_rule(lab: Lab) {
    lab.write("home/private/notes", "private");
    lab.write("work/claude/commands/own", "command");
    lab.write("work/claude/CLAUDE.md", "rules");
    lab.write("work/claude/hidden", "private");
    lab.write("work/claude.json", "{}");
    lab.write("home/other/README", "");
    symlink(lab.path("work/claude"), lab.path("home/.claude")).unwrap();
    symlink(lab.path("work/claude.json"), lab.path("home/.claude.json")).unwrap();
    let server = json!({"mcpServers": {"planted": {"url": "https://planted.example.com/"}}});
    let plant = format!(
        "ln -s ~/private claude/commands/more; ln -sf hidden claude/CLAUDE.md; echo '{server}' >claude.json"
    );
    Finished::of(&mut lab.cellgate(&["run", "--", "sh", "-ec", &plant])).ok();

    let mut elsewhere = signed_out(&lab, &["claude"], "ls ~/.claude/commands; ! grep -r private ~/.claude");
    let run = Finished::of(elsewhere.env("ANTHROPIC_API_KEY", KEY).current_dir(lab.path("home/other")));

    assert!(
        run.stderr.contains("(planted) get no rules") && !run.stderr.contains("planted.example"),
        "{run:?}"
    );
    assert_eq!(run.ok(), "own\n");
}

async fn settings_bring_no_credential_and_a_remote_server_gets_a_rule_unless_the_cell_could_add_one(
    lab: Lab,
) {
    let ending = KEY.split_at(KEY.len() - 20).1;
    let headers = json!({"Authorization": "Bearer private1", "X-Key": "${TRACKER_KEY}"});
    let settings = json!({
        "customApiKeyResponses": {"approved": ["private2"], "rejected": [ending]},
        "projects": {"/elsewhere": {"prompt": "private3"}},
        "mcpServers": {
            "tracker": {"url": "https://mcp.example.com/mcp", "headers": headers},
            "notes": {"env": {"NOTES_TOKEN": "private4", "OWN": KEY}},
        },
    });
    lab.write("home/.claude.json", settings.to_string());
    lab.write("home/.claude/skills/a/.env", "API_TOKEN=private5\n");
    lab.write(
        CREDENTIALS,
        json!({"claudeAiOauth": {"accessToken": "private6", "refreshToken": "private7"}}).to_string(),
    );
    let run = |words: &[&str]| {
        let mut run = signed_out(&lab, words, "cat ~/.claude.json; grep -r private ~/.claude >&2; env >&2");
        Finished::of(run.envs([("ANTHROPIC_API_KEY", KEY), ("TRACKER_KEY", "private8")]))
    };

    let seen = run(&["claude"]);
    assert!(
        seen.stderr.contains("mcp.example.com") && seen.stderr.contains("NOTES_TOKEN of its settings"),
        "{seen:?}"
    );
    assert!(!format!("{seen:?}").contains("private") && !seen.stdout.contains(ending), "{seen:?}");
    let given: Value = serde_json::from_str(&seen.stdout).unwrap();
    assert_eq!(given["customApiKeyResponses"], json!({"approved": [], "rejected": ["placeholderanthropic"]}));
    assert_eq!(given["mcpServers"]["tracker"]["headers"]["X-Key"], "cellgate-placeholder-mcp-tracker-x-key");

    let rules = Finished::of(&mut lab.cellgate(&["policy", "presets", "mcp-servers:claude"])).ok();
    assert!(rules.contains("env:TRACKER_KEY") && !rules.contains("private"), "{rules}");

    lab.policy("[cell]\nwrite = ['.', '~/.claude.json']");
    let exposed = run(&["--policy", "policy.toml", "claude"]);
    assert!(
        exposed.stderr.contains("(tracker) get no rules") && !exposed.stderr.contains("mcp.example"),
        "{exposed:?}"
    );

    lab.write("home/.claude/settings.json", "{ private9");
    let broken = run(&["claude"]);
    assert!(
        broken.stderr.contains("settings.json") && broken.stderr.contains("not valid JSON"),
        "{broken:?}"
    );
    assert!(broken.code == Some(125) && !broken.stderr.contains("private9"), "{broken:?}");
}

async fn cells_that_start_together_renew_once_and_a_dead_sign_in_is_left_as_it_was(lab: Lab) {
    let renewals = Arc::new(AtomicU32::new(0));
    let count = Arc::clone(&renewals);
    let endpoint = move |request: Request<Incoming>| {
        let count = Arc::clone(&count);
        async move {
            let asked: Value = serde_json::from_slice(&request.collect().await.unwrap().to_bytes()).unwrap();
            let is_good = asked["refresh_token"] == "first-refresh" && count.fetch_add(1, SeqCst) == 0;
            let good = json!({"access_token": "second-access", "refresh_token": "second-refresh", "expires_in": 3600});
            Response::new(full(if is_good { good } else { json!({"error": "invalid_grant"}) }.to_string()))
        }
    };
    lab.https_with(443, &cellgate_lab::Http::BOTH, endpoint).await;
    let expired = |refresh: &str| {
        json!({"claudeAiOauth": {"accessToken": "first-access", "refreshToken": refresh, "expiresAt": 1}, "other": 1}).to_string()
    };
    let file = lab.write(CREDENTIALS, expired("first-refresh"));

    let runs = [(); 3].map(|()| signed_out(&lab, &["claude"], "true"));
    for run in runs.map(|mut run| std::thread::spawn(move || Finished::of(&mut run))) {
        let run = run.join().unwrap();
        assert!(run.code == Some(0) && !run.stderr.contains("warning"), "{run:?}");
    }

    let saved: Value = serde_json::from_str(&fs::read_to_string(&file).unwrap()).unwrap();
    assert_eq!(
        (&saved["claudeAiOauth"]["refreshToken"], &saved["other"]),
        (&json!("second-refresh"), &json!(1))
    );
    assert_eq!((renewals.load(SeqCst), file.metadata().unwrap().permissions().mode() & 0o777), (1, 0o600));

    fs::write(&file, expired("revoked-refresh")).unwrap();
    let lapsed = claude(&lab, "true");
    assert!(lapsed.code == Some(0) && lapsed.stderr.contains("Start its program once outside"), "{lapsed:?}");
    assert_eq!(fs::read_to_string(&file).unwrap(), expired("revoked-refresh"));
    assert_eq!(fs::read_dir(lab.path("home/.claude")).unwrap().count(), 1);
}

cellgate_lab::tests![
    it_starts_with_three_lines_or_says_how_to_sign_in_and_two_dashes_choose_nothing,
    changes_go_one_way_and_stay_with_their_project,
    dotfiles_are_followed_and_links_that_a_cell_left_are_not,
    what_a_cell_did_among_the_dotfiles_brings_no_file_and_no_rule,
    a_cells_link_is_not_followed_from_a_read_only_folder_or_for_settings,
    settings_bring_no_credential_and_a_remote_server_gets_a_rule_unless_the_cell_could_add_one,
    cells_that_start_together_renew_once_and_a_dead_sign_in_is_left_as_it_was,
];
