//! `command:`. The cell can write the owner's `work` directory.

use std::fs;
use std::os::unix::fs::symlink;

use crate::fixture::Owner;

fn from(command: &str) -> String {
    format!("from = '''command:{command}'''\ninject = 'bearer'")
}

#[tokio::test]
async fn a_command_runs_without_a_shell_and_away_from_the_working_directory() {
    let owner = Owner::new();
    owner.script("tools/where", "echo \"runs in $PWD\"");

    for (command, expected) in
        [(r#"printf "%s+%s\n" 'two words' *$HOME"#, "two words+*$HOME"), ("tools/where", "runs in /")]
    {
        assert_eq!(owner.open(&from(command)).await.unwrap().bearer().await.unwrap(), expected);
    }
}

#[tokio::test]
async fn nothing_that_the_cell_can_change_is_run() {
    let owner = Owner::new();
    let (ran, work) = (owner.path("ran"), owner.path("work"));
    let body = format!("touch {}; echo the-real-value", ran.display());
    owner.script("safe", &body);
    owner.script("work/get", &body);
    owner.script("interpreted", &format!("#!{}/get", work.display()));
    symlink("work/get", owner.path("link-in")).unwrap();
    symlink("../safe", owner.path("work/link-out")).unwrap();
    symlink("work/link-out", owner.path("link-through")).unwrap();

    for command in [
        "work/get",
        "./link-in",
        "work/link-out",
        "./link-through",
        "./interpreted",
        &format!("sh {}/get", work.display()),
        &format!("./safe --config={}/not-there-yet", work.display()),
    ] {
        let error = owner.failure(&from(command)).await;

        assert!(error.contains("the cell could change") && !ran.exists(), "{command}: {error}");
    }
    assert_eq!(owner.open(&from("./safe")).await.unwrap().bearer().await.unwrap(), "the-real-value");
}

#[tokio::test]
async fn a_failure_shows_neither_output_nor_arguments() {
    for (command, cause) in [
        ("sh -c 'echo hunter2; echo hunter2 >&2; exit 3'", "exit status: 3"),
        ("yes hunter2", "larger than"),
        ("true hunter2", "empty"),
        ("no-such-program hunter2", "not on PATH"),
        ("./key hunter2", "cannot be run"),
    ] {
        let error = Owner::new().failure(&from(command)).await;

        assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_command_has_a_time_limit() {
    assert!(Owner::new().failure(&from("sleep 60")).await.contains("within 30 seconds"));
}

#[tokio::test]
async fn callers_that_wait_together_share_one_failure() {
    let owner = Owner::new();
    let (key, count) = (owner.path("key"), owner.path("count"));
    owner.script("get", &format!("printf x >> {}; cat {}", count.display(), key.display()));
    let cell = owner.open(&format!("{}\nttl = '0s'", from("./get"))).await.unwrap();
    fs::remove_file(key).unwrap();

    let answers = <[_; 3]>::from(tokio::join!(cell.bearer(), cell.bearer(), cell.bearer()));

    assert!(answers.iter().all(Result::is_err));
    assert_eq!(fs::read_to_string(count).unwrap(), "xx");
}
