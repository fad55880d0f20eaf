//! The makers' own agents and SDKs complete a streamed turn under their presets, holding only a placeholder.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use cellgate_lab::{Finished, KEY, Lab, Origin};
use rustix::mount::{MountFlags, mount_bind, mount_remount};

use crate::presets;
use crate::stand_in::{self, ANSWER, COMMAND_OUTPUT};

const CLAUDES_TURN: &[&str] =
    &["/", "/api/hello", "/api/claude_code/policy_limits", "/api/claude_code/settings", "/v1/messages"];

fn under_preset(lab: &Lab, preset: &str, key_variable: &str) -> Command {
    let mut run = presets::under(lab, preset);
    run.env(key_variable, KEY);
    run
}

/// Nothing but these paths reached any host.
#[track_caller]
fn assert_only(api: &Origin, paths: &[&str]) {
    let is_listed = |line: &String| paths.contains(&line.split([' ', '?']).nth(1).unwrap());
    assert!(api.lines().iter().all(is_listed), "{:?}", api.lines());
}

fn installed(lab: &Lab, program: &str) -> PathBuf {
    Finished::of(lab.command("sh").args(["-c", &format!("command -v {program}")])).ok().trim().into()
}

/// Shows an installed file or folder under the owner's home, without copying hundreds of megabytes.
fn show_in_home(lab: &Lab, source: &Path, relative: &str) -> PathBuf {
    let target = lab.path("home").join(relative);
    fs::create_dir_all(target.parent().unwrap()).unwrap();
    if source.is_dir() { fs::create_dir(&target) } else { fs::write(&target, "") }.unwrap();
    mount_bind(source, &target).unwrap();
    mount_remount(&target, MountFlags::BIND | MountFlags::RDONLY, "").unwrap();
    target
}

async fn claude_code_from_npm_with_an_api_key_runs_a_command(lab: Lab) {
    let api = stand_in::start(&lab).await;

    let mut run = under_preset(&lab, "claude-code", "ANTHROPIC_API_KEY");
    let printed = Finished::of(run.args(["claude", "-p", "Use your shell", "--allowedTools", "Bash"])).ok();

    assert_eq!(printed.trim(), format!("{ANSWER} {COMMAND_OUTPUT}"));
    assert_only(&api, CLAUDES_TURN);
    assert!(
        api.seen()
            .iter()
            .any(|seen| seen.line.starts_with("POST /v1/messages") && seen.header("x-api-key") == KEY)
    );
}

async fn claude_code_in_local_bin_with_a_subscription_token(lab: Lab) {
    let api = stand_in::start(&lab).await;
    let binary = show_in_home(
        &lab,
        &installed(&lab, "claude").canonicalize().unwrap(),
        ".local/share/claude/versions/current",
    );
    fs::create_dir(lab.path("home/.local/bin")).unwrap();
    symlink(&binary, lab.path("home/.local/bin/claude")).unwrap();

    let mut run = under_preset(&lab, "claude-code", "CLAUDE_CODE_OAUTH_TOKEN");
    run.env("PATH", format!("{}:/usr/bin:/bin", lab.path("home/.local/bin").display()));
    let printed = Finished::of(run.args(["claude", "-p", "Say something"])).ok();

    assert_eq!(printed.trim(), ANSWER);
    assert_only(&api, CLAUDES_TURN);
    let turn = api.seen().into_iter().find(|seen| seen.line.starts_with("POST /v1/messages")).unwrap();
    assert_eq!(
        [turn.header("authorization"), turn.header("x-api-key")],
        [format!("Bearer {KEY}"), String::new()]
    );
    assert!(
        lab.log()
            .iter()
            .any(|record| record["decision"] == "allow" && record["program"] == binary.to_str().unwrap())
    );
}

async fn codex_under_nvm_runs_a_command_in_its_own_sandbox(lab: Lab) {
    let api = stand_in::start(&lab).await;
    let (prefix, version) =
        (installed(&lab, "codex").ancestors().nth(2).unwrap().to_owned(), ".nvm/versions/node/v22.0.0");
    show_in_home(&lab, &prefix.join("lib"), &format!("{version}/lib"));
    let bin = lab.path("home").join(version).join("bin");
    fs::create_dir(&bin).unwrap();
    symlink(fs::read_link(prefix.join("bin/codex")).unwrap(), bin.join("codex")).unwrap();
    symlink(installed(&lab, "node"), bin.join("node")).unwrap();

    let mut run = under_preset(&lab, "codex", "OPENAI_API_KEY");
    run.env("PATH", format!("{}:/usr/bin:/bin", bin.display()));
    let arguments = [
        "codex",
        "exec",
        "--skip-git-repo-check",
        "--model",
        "stand-in",
        "--sandbox",
        "workspace-write",
        "Use your shell",
    ];
    let finished = Finished::of(run.args(arguments));

    assert_only(&api, &["/backend-api/codex/models", "/v1/models", "/v1/responses"]);
    assert!(
        api.seen().iter().all(|seen| seen.header("authorization").is_empty() == (seen.host == "chatgpt.com"))
    );
    assert!(finished.stderr.contains("sandbox: workspace-write"), "{finished:?}");
    assert_eq!(finished.stdout.trim(), format!("{ANSWER} {COMMAND_OUTPUT}"), "{finished:?}");
    assert!(
        lab.log()
            .iter()
            .any(|record| record["decision"] == "allow"
                && record["program"].as_str().unwrap().contains(".nvm"))
    );
}

async fn the_python_sdks(lab: Lab) {
    stand_in::start(&lab).await;
    let openai = "import openai\nevents = openai.OpenAI().responses.create(model='m', input='Hi', stream=True)\n\
                  print(''.join(event.delta for event in events if event.type.endswith('.delta')))";
    let anthropic = "import anthropic\nturn = dict(model='m', max_tokens=9, messages=[{'role': 'user', 'content': 'Hi'}])\n\
                     with anthropic.Anthropic().messages.stream(**turn) as stream: print(''.join(stream.text_stream))";

    for (preset, variable, code) in
        [("openai", "OPENAI_API_KEY", openai), ("anthropic", "ANTHROPIC_API_KEY", anthropic)]
    {
        let code = format!("{code}\nimport os; print(os.environ['{variable}'])");

        let printed = Finished::of(under_preset(&lab, preset, variable).args(["python3", "-c", &code])).ok();

        assert!(printed.starts_with(&format!("{ANSWER}\nsk-")) && !printed.contains(KEY), "{printed}");
    }
    for (preset, variable, call) in [
        ("openai", "OPENAI_API_KEY", "OpenAI().files.list()"),
        ("openai", "OPENAI_API_KEY", "OpenAI().chat.completions.list()"),
        ("anthropic", "ANTHROPIC_API_KEY", "Anthropic().beta.files.list()"),
    ] {
        let code = format!("import {preset}; {preset}.{call}");
        let closed = Finished::of(under_preset(&lab, preset, variable).args(["python3", "-c", &code]));
        assert!(closed.stderr.contains("request_not_allowed"), "{closed:?}");
    }
}

cellgate_lab::tests![
    claude_code_from_npm_with_an_api_key_runs_a_command,
    claude_code_in_local_bin_with_a_subscription_token,
    codex_under_nvm_runs_a_command_in_its_own_sandbox,
    the_python_sdks,
];
