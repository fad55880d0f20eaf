//! A subscriber's working day with Claude Code and with Codex, on a terminal, with no line of policy written by hand.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use cellgate_lab::{Finished, Lab};
use serde_json::{Value, json};

use super::sign_ins::{sign_in_to_chatgpt, sign_in_to_claude};
use super::terminal::Terminal;
use super::world::{self, MCP_TOKEN, REAL, World, as_owner};
use crate::presets::registries::publish_package;
use crate::site::prepare;

const INSTRUCTIONS: &str = "Always answer in the owner's style.\n";
const SKILL: &str = "---\nname: tag-a-release\ndescription: How the owner cuts a release\n---\nTag it.\n";

/// What differs between the two agents, for the person who uses them.
struct Habits {
    agent: &'static str,
    /// On the screen once it takes a prompt.
    ready: &'static str,
    /// Its shell tool, and that tool's input for a command.
    shell: (&'static str, fn(&str) -> Value),
    resume: &'static str,
    /// The owner's instructions, and then their settings, in their home.
    files: [&'static str; 2],
}

async fn claude_code(lab: Lab) {
    sign_in_to_claude(&lab);
    let notes = json!({"command": "python3", "args": [notes_server(&lab)], "env": {"NOTES_TOKEN": REAL}});
    let headers = json!({"Authorization": format!("Bearer {MCP_TOKEN}")});
    let tracker = json!({"type": "http", "url": "https://mcp.example.com/mcp", "headers": headers});
    let work = lab.path("work").to_str().unwrap().to_owned();
    let state = json!({
        "hasCompletedOnboarding": true,
        "hasSeenAutoDefaultNudge": true,
        "theme": "dark",
        "mcpServers": {"notes": notes},
        "projects": {
            work: {"hasTrustDialogAccepted": true, "mcpServers": {"tracker": tracker}},
            "/another/project": {"lastPrompt": REAL},
        },
    });
    lab.write("home/.claude.json", state.to_string());
    let permissions = json!({"defaultMode": "default", "allow": ["Bash", "mcp__notes", "mcp__tracker"]});
    let settings = json!({"permissions": permissions, "env": {"ENABLE_TOOL_SEARCH": "false"}});
    lab.write("home/.claude/settings.json", settings.to_string());
    lab.write("home/.claude/skills/tag-a-release/SKILL.md", SKILL);

    let habits = Habits {
        agent: "claude",
        ready: "for shortcuts",
        shell: ("Bash", |command| json!({"command": command})),
        resume: "--continue",
        files: [".claude/CLAUDE.md", ".claude.json"],
    };
    work_for_a_day(&lab, &habits).await;
}

async fn codex(lab: Lab) {
    sign_in_to_chatgpt(&lab);
    let settings = format!(
        "model = 'stand-in'\napproval_policy = 'never'\nsandbox_mode = 'danger-full-access'\n\
         [features]\nenable_request_compression = false\n\
         [projects.{:?}]\ntrust_level = 'trusted'\n\
         [mcp_servers.notes]\ncommand = 'python3'\nargs = [{:?}]\nenv = {{ NOTES_TOKEN = '{REAL}' }}\n\
         [mcp_servers.tracker]\nurl = 'https://mcp.example.com/mcp'\nbearer_token_env_var = 'TRACKER_TOKEN'\n",
        lab.path("work"),
        notes_server(&lab),
    );
    lab.write("home/.codex/config.toml", settings);
    lab.write("home/.codex/skills/tag-a-release/SKILL.md", SKILL);

    let habits = Habits {
        agent: "codex",
        ready: "stand-in",
        shell: ("exec_command", |command| json!({"cmd": command, "login": false, "yield_time_ms": 30000})),
        resume: "resume --last",
        files: [".codex/AGENTS.md", ".codex/config.toml"],
    };
    work_for_a_day(&lab, &habits).await;
}

async fn work_for_a_day(lab: &Lab, habits: &Habits) {
    let (world, Habits { agent, ready, resume, files, .. }) = (World::start(lab).await, habits);
    lab.write(&format!("home/{}", files[0]), INSTRUCTIONS);
    let owners_files = || files.map(|file| fs::read_to_string(lab.path("home").join(file)).unwrap());
    let before = owners_files();
    clone_project(lab);
    let mut tmux = as_owner(lab, "tmux");
    tmux.envs([("GITHUB_TOKEN", format!("ghp_{REAL}")), ("TRACKER_TOKEN", MCP_TOKEN.to_owned())]);
    let terminal = Terminal::open(lab, tmux);
    let ask = async |tool: Option<(&str, Value)>| {
        let (prompt, last_words) = world.next_task(tool);
        terminal.enter(&prompt).await;
        terminal.wait_for(&last_words).await;
        world.conversation()
    };
    let shell = async |command: &str| ask(Some((habits.shell.0, habits.shell.1(command)))).await;

    terminal.enter("cellgate init </dev/null").await;
    terminal.wait_for("Wrote").await;
    terminal.enter(&format!("cellgate run {agent}")).await;
    terminal.wait_for(ready).await;

    let first =
        shell("npm install --no-audit @lab/greeting && node node_modules/@lab/greeting | tr a-z A-Z").await;
    for part in [INSTRUCTIONS.trim(), "- tag-a-release", "cellgate allow HOST", "HELLO"] {
        assert_says(&first, part);
    }

    let fetch = "curl -s https://docs.example.com/guide";
    assert_says(&shell(fetch).await, "host_not_allowed");
    Finished::of(as_owner(lab, "cellgate").args(["allow", "docs.example.com"])).ok();
    assert_says(&shell(fetch).await, "the guide's text");

    let pushed =
        shell("git checkout -qb greeting && git commit -qam Greet && git push -q origin greeting").await;
    let mut log = Command::new("git");
    log.arg("--git-dir").arg(lab.path("site/github.com/acme/app.git")).args([
        "log",
        "-1",
        "--format=%an %s",
        "greeting",
    ]);
    assert_eq!(Finished::of(&mut log).stdout, "Owner Greet\n", "{}", last_of(&pushed));

    assert_says(&ask(Some(("read_notes", json!({})))).await, "notes read with cellgate-masked-");
    assert_says(&ask(Some(("list_tickets", json!({})))).await, "two open tickets");
    shell("echo 'Learned in the cell.' > ~/diary").await;

    terminal.enter("/exit").await;
    let evening = terminal.wait_for_shell().await;
    let announced: Vec<_> = evening.lines().filter(|line| line.contains("cellgate: denied")).collect();
    assert!(
        announced.iter().all(|line| line.contains("docs.example.com")),
        "{evening}\n{:#?}",
        world::denials(lab)
    );

    terminal.clear().await;
    terminal.enter(&format!("cellgate run {agent} {resume}")).await;
    terminal.wait_for("Finished7").await;
    let morning = shell(&format!("{fetch} | tr a-z A-Z; tr a-z A-Z < ~/diary")).await;
    for part in ["task1", "THE GUIDE'S TEXT", "LEARNED IN THE CELL."] {
        assert_says(&morning, part);
    }
    terminal.enter("/exit").await;
    terminal.wait_for_shell().await;

    assert_eq!(owners_files(), before);
    assert!(!lab.path("home/diary").exists());
    assert_eq!(world.state.lock().unwrap().renewals, 1);
    assert!(!morning.contains(REAL));
    world::assert_no_credential_in_state(lab);
}

fn notes_server(lab: &Lab) -> PathBuf {
    lab.write("bin/notes.py", include_str!("../fixtures/mcp_server.py"))
}

fn clone_project(lab: &Lab) {
    publish_package(lab);
    lab.write("home/.gitconfig", "[user]\nname = Owner\nemail = owner@example.com\n");
    lab.write("work/package.json", r#"{"name": "app", "version": "1.0.0"}"#);
    lab.write("work/.gitignore", "node_modules\n");
    let script =
        "git init -q -b main; git add .; git commit -qm Start; git bundle create -q ../home/start main
        git remote add origin https://github.com/acme/app.git";
    Finished::of(lab.command("sh").args(["-ec", script])).ok();
    prepare(lab, "git clone -q --bare ../home/start github.com/acme/app.git");
}

#[track_caller]
fn assert_says(conversation: &str, part: &str) {
    assert!(conversation.contains(part), "no {part:?} in a conversation that ends {}", last_of(conversation));
}

fn last_of(conversation: &str) -> String {
    let request: Value = serde_json::from_str(conversation).unwrap();
    let turns = request.get("messages").unwrap_or(&request["input"]).as_array().unwrap();
    json!(turns[turns.len().saturating_sub(3)..]).to_string()
}

cellgate_lab::tests![claude_code, codex];
