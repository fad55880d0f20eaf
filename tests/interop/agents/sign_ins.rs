//! `cellgate run AGENT` completes a turn with each way of signing in, and the owner's own sign-in survives.

use std::fs;

use cellgate_lab::{Finished, KEY, Lab, allow};
use serde_json::json;

use super::world::{self, World, access_token, as_owner, id_token, refresh_token};

/// Each of these sign-ins has expired, and can be renewed once.
pub(super) fn sign_in_to_claude(lab: &Lab) {
    let tokens = json!({
        "accessToken": access_token(0, true),
        "refreshToken": refresh_token(0),
        "expiresAt": 1000,
        "scopes": ["user:inference", "user:profile"],
        "subscriptionType": "max",
    });
    lab.write("home/.claude/.credentials.json", json!({"claudeAiOauth": tokens}).to_string());
}

pub(super) fn sign_in_to_chatgpt(lab: &Lab) {
    let tokens = json!({
        "id_token": id_token(),
        "access_token": access_token(0, true),
        "refresh_token": refresh_token(0),
        "account_id": "account-1",
    });
    let file = json!({"auth_mode": "chatgpt", "OPENAI_API_KEY": null, "tokens": tokens, "last_refresh": "2020-01-01T00:00:00Z"});
    lab.write("home/.codex/auth.json", file.to_string());
}

/// Runs `command` on one prompt, which the model must have answered. In a cell, nothing may be announced.
#[track_caller]
fn take_turn(lab: &Lab, world: &World, variables: &[(&str, &str)], command: &str) {
    let (prompt, last_words) = world.next_task(None);
    let mut words = command.split(' ');
    let mut owner = as_owner(lab, words.next().unwrap());
    let run = Finished::of(owner.envs(variables.iter().copied()).args(words).arg(prompt));
    let context =
        format!("{}\n{}\n{:?}\n{:?}", run.stdout, run.stderr, world::denials(lab), world.origin.lines());
    assert!(run.code == Some(0) && run.stdout.contains(&last_words), "{context}");
    if command.starts_with("cellgate") {
        assert_eq!(run.stderr.lines().filter(|line| line.starts_with("cellgate: ")).count(), 3, "{context}");
        assert!(world.conversation().contains("cellgate.internal/policy"));
        world::assert_no_credential_in_state(lab);
    }
}

fn credentials_of_last_turn(world: &World) -> [String; 2] {
    let turn =
        world.origin.seen().into_iter().rfind(|seen| seen.line.starts_with("POST /v1/messages")).unwrap();
    [turn.header("x-api-key"), turn.header("authorization")]
}

async fn claude_codes_own_sign_in_survives_a_renewal_and_only_one_account_is_sent(lab: Lab) {
    let world = World::start(&lab).await;
    sign_in_to_claude(&lab);

    take_turn(&lab, &world, &[], "cellgate run claude -p");
    assert_eq!(
        credentials_of_last_turn(&world),
        [String::new(), format!("Bearer {}", access_token(1, false))]
    );
    take_turn(&lab, &world, &[], "claude -p");
    take_turn(&lab, &world, &[("ANTHROPIC_API_KEY", KEY)], "cellgate run claude -p");

    assert_eq!(credentials_of_last_turn(&world), [KEY, ""]);
    assert_eq!(world.state.lock().unwrap().renewals, 1);
}

async fn codexs_own_sign_in_survives_a_renewal_and_a_stored_key_works(lab: Lab) {
    let (world, turn) = (World::start(&lab).await, "codex exec --skip-git-repo-check");
    sign_in_to_chatgpt(&lab);
    lab.write(
        "home/.codex/config.toml",
        "model = 'stand-in'\n[features]\nenable_request_compression = false\n",
    );

    take_turn(&lab, &world, &[], &format!("cellgate run {turn}"));
    take_turn(&lab, &world, &[], turn);
    assert_eq!(world.state.lock().unwrap().renewals, 1);

    lab.write("home/.codex/auth.json", json!({"OPENAI_API_KEY": KEY}).to_string());
    take_turn(&lab, &world, &[], &format!("cellgate run {turn}"));
}

fn furnish_gemini(lab: &Lab, way: &str) {
    let settings = json!({"security": {"auth": {"selectedType": way}}, "model": {"name": "gemini-2.5-pro"}});
    lab.write("home/.gemini/settings.json", format!("// The owner's.\n{settings}"));
    lab.write(
        "home/.gemini/trustedFolders.json",
        json!({lab.path("work").to_str().unwrap(): "TRUST_FOLDER"}).to_string(),
    );
    lab.write("home/.gemini/GEMINI.md", "The owner's way.\n");
}

async fn gemini_cli_with_a_key(lab: Lab) {
    let world = World::start(&lab).await;
    furnish_gemini(&lab, "gemini-api-key");

    take_turn(&lab, &world, &[("GEMINI_API_KEY", KEY)], "cellgate run gemini -p");

    assert!(world.conversation().contains("The owner's way."));
}

async fn gemini_cli_with_a_google_sign_in(lab: Lab) {
    let world = World::start(&lab).await;
    furnish_gemini(&lab, "oauth-personal");
    let tokens = json!({"access_token": access_token(0, true), "refresh_token": refresh_token(0), "expiry_date": 1000});
    let file = lab.write("home/.gemini/oauth_creds.json", tokens.to_string());

    take_turn(&lab, &world, &[], "cellgate run gemini -p");

    assert!(fs::read_to_string(file).unwrap().contains(&access_token(1, false)));
}

async fn opencode_with_a_stored_key_and_with_chatgpt(lab: Lab) {
    let (world, file) = (World::start(&lab).await, "home/.local/share/opencode/auth.json");
    lab.write("home/.config/opencode/AGENTS.md", "The owner's way.\n");
    lab.write(
        "home/.config/opencode/opencode.jsonc",
        "{\n  // The usual one.\n  \"model\": \"anthropic/claude-sonnet-4-5\",\n}\n",
    );
    lab.write(file, json!({"anthropic": {"type": "api", "key": KEY}}).to_string());

    take_turn(&lab, &world, &[], "cellgate run opencode run");
    assert!(world.conversation().contains("The owner's way."));

    let tokens = json!({"type": "oauth", "access": access_token(0, true), "refresh": refresh_token(0), "expires": 1000});
    let file = lab.write(file, json!({"openai": tokens}).to_string());
    fs::remove_file(lab.path("home/.config/opencode/opencode.jsonc")).unwrap();
    take_turn(&lab, &world, &[], "cellgate run opencode run");
    assert!(fs::read_to_string(file).unwrap().contains(&refresh_token(1)));
}

async fn a_projects_own_key_and_server_displace_neither_a_subscription_nor_other_servers(lab: Lab) {
    let api = lab.https(443).await;
    lab.write(
        "home/.claude/.credentials.json",
        json!({"claudeAiOauth": {"accessToken": "the-subscribers-token"}}).to_string(),
    );
    let server = |host| json!({"url": format!("https://{host}/mcp"), "headers": {"Authorization": "Bearer owners-token"}});
    lab.write(
        "home/.claude.json",
        json!({"mcpServers": {"a": server("a.test"), "b": server("b.test")}}).to_string(),
    );
    lab.write("work/.env", "ANTHROPIC_API_KEY=the-projects-own-key\n");
    let key = "[secret.anthropic]\nfrom = 'dotenv:.env#ANTHROPIC_API_KEY'\ninject = { header = 'x-api-key' }\nenv = 'ANTHROPIC_API_KEY'";
    let rules =
        [("api.anthropic.com", "anthropic"), ("api.anthropic.com", "claude-subscription"), ("a.test", "key")]
            .map(|(host, secret)| {
                allow(&format!("programs = ['*']\nhosts = ['{host}']\nsecret = '{secret}'"))
            });
    lab.policy(&format!("{key}{}", rules.concat()));
    let script = "echo \"[$ANTHROPIC_API_KEY]\"; url=https://api.anthropic.com/v1/messages
        curl -so /dev/null -H \"Authorization: Bearer $CLAUDE_CODE_OAUTH_TOKEN\" $url; curl -so /dev/null $url";
    lab.write("bin/claude", format!("#!/bin/sh\n{script}"));

    let run = Finished::of(&mut lab.cellgate(&["run", "--policy", "policy.toml", "claude"]));

    assert!(
        run.stdout == "[]\n" && run.stderr.contains("b.test") && !run.stderr.contains("warning"),
        "{run:?}"
    );
    let sent: Vec<_> =
        api.seen().iter().map(|seen| [seen.header("authorization"), seen.header("x-api-key")]).collect();
    assert_eq!(sent, [["Bearer the-subscribers-token", ""], ["", "the-projects-own-key"]]);
}

cellgate_lab::tests![
    a_projects_own_key_and_server_displace_neither_a_subscription_nor_other_servers,
    claude_codes_own_sign_in_survives_a_renewal_and_only_one_account_is_sent,
    codexs_own_sign_in_survives_a_renewal_and_a_stored_key_works,
    gemini_cli_with_a_key,
    gemini_cli_with_a_google_sign_in,
    opencode_with_a_stored_key_and_with_chatgpt,
];
