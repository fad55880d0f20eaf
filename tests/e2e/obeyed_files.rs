//! The files that the owner's agents and editors obey. Git's are tested with git, in the interop suite.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use cellgate_lab::{Finished, Lab, Owner};

const OWNERS: [Owner; 2] = [Owner::Nobody, Owner::Root];

fn content(lab: &Lab, path: &str) -> Option<String> {
    fs::read_to_string(lab.path("work").join(path)).ok()
}

/// The cell's version of `path`, from where the end of the run says that it is.
#[track_caller]
fn kept(run: &Finished, path: &str) -> String {
    let named = run.stderr.lines().find_map(|line| line.strip_prefix(&format!("cellgate:   {path}: ")));
    fs::read_to_string(named.unwrap_or_else(|| panic!("{path} is not named in {run:?}"))).unwrap()
}

async fn the_cells_versions_are_kept_aside_and_the_owners_stay(mut lab: Lab) {
    let existing = [".claude/settings.json", ".mcp.json", "deep/er/.vscode/tasks.json", "deep/.mcp.json"];
    let new = [
        ".claude/commands/x.md",
        ".vscode/tasks.json",
        ".codex/config.toml",
        "made/.cursor/mcp.json",
        "a.code-workspace",
    ];
    existing.iter().for_each(|path| drop(lab.write(&format!("work/{path}"), "owner\n")));
    let all = [&existing[..], &new].concat();
    let script =
        format!("for f in {} notes; do mkdir -p $(dirname $f); echo cell > $f; cat $f; done", all.join(" "));
    for (owner, policy) in
        OWNERS.into_iter().flat_map(|owner| ["", "[cell]\nnested_sandbox = true"].map(|it| (owner, it)))
    {
        lab.owner = owner;
        let run = lab.run(policy, &["sh", "-ec", &script]);
        assert_eq!((run.code, &run.stdout), (Some(0), &"cell\n".repeat(all.len() + 1)), "{run:?}");
        all.iter().for_each(|path| assert_eq!(kept(&run, path), "cell\n"));
        existing.iter().for_each(|path| assert_eq!(content(&lab, path).unwrap(), "owner\n"));
        new.iter().for_each(|path| assert_eq!(content(&lab, path), None));
        assert_eq!(content(&lab, "notes").unwrap(), "cell\n");
        assert!(!lab.path("work/.vscode").exists() && !lab.path("work/.claude/worktrees").exists());
        let user = |path: &str| fs::metadata(lab.path(path)).unwrap().uid();
        assert_eq!(user("work/deep/.mcp.json"), user("work"));
    }
}

async fn no_trick_leaves_one_in_force(mut lab: Lab) {
    let private = lab.write("home/private/tasks.json", "private\n");
    lab.write("work/sub/.vscode/tasks.json", "owner\n");
    lab.write("work/configs/mcp", "owner\n");
    symlink("configs/mcp", lab.path("work/.mcp.json")).unwrap();
    for (owner, trick) in OWNERS.into_iter().flat_map(|owner| {
        [
            "echo cell > configs/mcp",
            "rm -r sub/.vscode",
            "rm -r sub/.vscode; ln -s ~/private sub/.vscode",
            "ln sub/.vscode/tasks.json twin; echo cell > twin; rm twin",
            "echo cell > sub/.vscode/tasks.json; chmod 0 sub/.vscode/tasks.json; chmod 100 sub/.vscode sub",
            "mkdir -p new/.zed; echo cell > new/.zed/tasks.json; chmod 111 new",
            "mkdir /tmp/x; mkdir -p plain; echo cell > plain/tasks.json; mv plain .zed",
        ]
        .map(|trick| (owner, trick))
    }) {
        lab.owner = owner;
        let run = lab.run("", &["sh", "-ec", trick]);
        assert!(
            run.code == Some(0) && run.stderr.contains("that your tools obey")
                || run.stderr.contains("are back"),
            "{trick}: {run:?}"
        );
        Finished::of(lab.command("chmod").args(["-R", "u+rwX", "."])).ok();
        let found = [".mcp.json", "sub/.vscode/tasks.json", "new/.zed/tasks.json", ".zed/tasks.json"]
            .map(|it| content(&lab, it));
        assert_eq!(found, [Some("owner\n".into()), Some("owner\n".into()), None, None], "{trick}");
        assert_eq!(fs::read_to_string(&private).unwrap(), "private\n");
    }
}

async fn ordinary_work_around_them_is_left_alone(mut lab: Lab) {
    lab.write("work/.claude/settings.json", "owner\n");
    for owner in OWNERS {
        lab.owner = owner;
        for file in ["work/old/.vscode/tasks.json", "work/gone/.vscode/tasks.json"] {
            lab.write(file, "owner\n");
        }
        let script = "rm -rf moved gone; mv old moved; mkdir -p node_modules/a/.vscode .claude/worktrees/a
            touch node_modules/a/.vscode/launch.json; echo work > .claude/worktrees/a/main.rs";
        let run = lab.run("", &["sh", "-ec", script]);
        assert_eq!((run.code, run.stderr.as_str()), (Some(0), ""));
        assert_eq!(content(&lab, "moved/.vscode/tasks.json").unwrap(), "owner\n");
        assert_eq!(content(&lab, ".claude/worktrees/a/main.rs").unwrap(), "work\n");
        assert!(!lab.path("work/old").exists() && !lab.path("work/gone").exists());
    }
}

async fn write_can_name_one(mut lab: Lab) {
    lab.write("work/.vscode/settings.json", "owner\n");
    for owner in OWNERS {
        lab.owner = owner;
        let policy = "[cell]\nwrite = ['.', '.mcp.json', '.vscode/settings.json', '.claude']";
        let files = [".mcp.json", ".vscode/settings.json", ".claude/settings.json", ".vscode/tasks.json"];
        let script = format!(
            "mkdir -p .claude; for f in {}; do echo {owner:?} > draft; mv draft $f; done",
            files.join(" ")
        );
        lab.run(policy, &["sh", "-ec", &script]).ok();
        let written = Some(format!("{owner:?}\n"));
        assert_eq!(files.map(|path| content(&lab, path)), [written.clone(), written.clone(), written, None]);
    }
}

async fn the_owners_edits_during_a_run_stay_and_reach_the_cell(mut lab: Lab) {
    let files = [".idea/workspace.xml", ".mcp.json"];
    for owner in OWNERS {
        lab.owner = owner;
        files.iter().for_each(|path| drop(lab.write(&format!("work/{path}"), "first\n")));
        let cell = lab.start("");
        for path in files {
            fs::rename(lab.write("work/draft", "second\n"), lab.path("work").join(path)).unwrap();
        }
        assert_eq!(
            cell.sh("cat .idea/workspace.xml .mcp.json; echo cell > .idea/run.xml"),
            "second\nsecond\n"
        );
        assert_eq!(content(&lab, ".idea/run.xml"), None);
        let run = cell.finish();
        assert_eq!((kept(&run, ".idea/run.xml").as_str(), run.stderr.lines().count()), ("cell\n", 2));
        files.iter().for_each(|path| assert_eq!(content(&lab, path).unwrap(), "second\n"));
    }
}

async fn a_cell_cannot_make_the_owners_files_pass_for_its_own(mut lab: Lab) {
    lab.write("work/.claude/settings.json", "owner\n");
    for owner in OWNERS {
        lab.owner = owner;
        assert_eq!(lab.run("", &["sh", "-ec", "top=$PWD; chmod 0 .; sleep 0.5; chmod 755 $top"]).stderr, "");
        assert_eq!(content(&lab, ".claude/settings.json").unwrap(), "owner\n");
    }
}

async fn they_are_put_back_when_cellgate_is_killed(mut lab: Lab) {
    lab.write("work/sub/.mcp.json", "owner\n");
    for owner in OWNERS {
        lab.owner = owner;
        let cell = lab.start("");
        assert_eq!(cell.sh("echo cell | tee sub/.mcp.json > .mcp.json"), "");
        let run = cell.kill();
        assert_eq!([".mcp.json", "sub/.mcp.json"].map(|path| kept(&run, path)), ["cell\n"; 2]);
        assert_eq!(
            [".mcp.json", "sub/.mcp.json"].map(|path| content(&lab, path)),
            [None, Some("owner\n".into())]
        );
    }
}

async fn a_second_cell_does_not_take_the_firsts_version_for_the_owners(lab: Lab) {
    let first = lab.start("");
    assert_eq!(first.sh("echo cell > .mcp.json"), "");
    let mut second = lab.cellgate(&["run", "--", "sh", "-c", "touch started; read line; touch more"]);
    let mut second = second.stdin(std::process::Stdio::piped()).spawn().unwrap();
    while !lab.path("work/started").exists() {
        assert_eq!(second.try_wait().unwrap(), None);
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    assert_eq!(kept(&first.finish(), ".mcp.json"), "cell\n");
    assert!(second.wait().unwrap().success());
    assert_eq!(content(&lab, ".mcp.json"), None);
}

cellgate_lab::tests![
    the_cells_versions_are_kept_aside_and_the_owners_stay,
    no_trick_leaves_one_in_force,
    ordinary_work_around_them_is_left_alone,
    write_can_name_one,
    the_owners_edits_during_a_run_stay_and_reach_the_cell,
    a_cell_cannot_make_the_owners_files_pass_for_its_own,
    they_are_put_back_when_cellgate_is_killed,
    a_second_cell_does_not_take_the_firsts_version_for_the_owners,
];
