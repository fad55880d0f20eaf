//! Credentials in the shared folders, as a cell sees them.

use std::fs;
use std::os::unix::fs::symlink;

use cellgate_lab::{Cell, Finished, KEY, Lab, Owner, allow, request};
use rustix::fs::{CWD, FileType, Mode, mknodat};

const OWNERS: [Owner; 2] = [Owner::Nobody, Owner::Root];
const PLACEHOLDER: &str = "cellgate-placeholder-key";
const RULE: &str = "hosts = ['api.test']\nsecret = 'key'";

/// As most editors save.
fn save_by_rename(lab: &Lab, path: &str, content: &str) {
    let draft = lab.write("work/draft", content);
    fs::set_permissions(&draft, std::os::unix::fs::PermissionsExt::from_mode(0o666)).unwrap();
    fs::rename(draft, lab.path(path)).unwrap();
}

async fn a_dotenv_file_holds_a_placeholder_that_works(mut lab: Lab) {
    let api = lab.https(443).await;
    let text = |key: &str, password: &str| {
        format!("PORT=3000\r\nANY_NAME=\"{key}\" # ours\nDB_PASSWORD={password}\n")
    };
    for (owner, source) in OWNERS.into_iter().zip(["env:LAB_KEY", "dotenv:apps/web/.env.local#ANY_NAME"]) {
        lab.owner = owner;
        let file = lab.write("work/apps/web/.env.local", text(KEY, "hunter2"));
        let cell = lab.start(&format!("{}[secret.key]\nfrom = '{source}'\ninject = 'bearer'", allow(RULE)));
        assert_eq!(cell.sh("cat apps/web/.env.local"), text(PLACEHOLDER, "xxxxxxx"));
        let header = format!("Bearer {PLACEHOLDER}");
        let answer = cell.send(request("GET https://api.test/", &[("authorization", &header)], "")).await;
        assert_eq!(answer.status, 200);

        assert_eq!(cell.finish().stderr, "cellgate: masked credentials in apps/web/.env.local\n");
        assert_eq!(fs::read_to_string(file).unwrap(), text(KEY, "hunter2"));
    }
    assert!(api.seen().iter().map(|seen| &seen.headers["authorization"]).eq([&format!("Bearer {KEY}"); 2]));
}

async fn a_declared_value_is_masked_under_any_name(mut lab: Lab) {
    lab.write("work/settings.yaml", format!("upstream: {KEY}\n"));
    lab.write("work/node_modules/left/.env", format!("A={KEY}\nTOKEN=public\n"));
    lab.write("work/.env.example", "API_KEY=yours\n");
    for owner in OWNERS {
        lab.owner = owner;
        let mut run = lab.run_command(&format!("[cell]\nenv = ['SECOND', 'EDITOR']\n{}", allow(RULE)));
        run.envs([("SECOND", format!("x {KEY}").as_str()), ("EDITOR", "ed")]);
        let run = Finished::of(run.args([
            "sh",
            "-c",
            "echo $SECOND $EDITOR; cat settings.yaml node_modules/left/.env .env.example",
        ]));
        assert_eq!(
            run.stderr,
            "cellgate: masked credentials in settings.yaml, node_modules/left/.env, $SECOND\n"
        );
        let expected = format!(
            "x {PLACEHOLDER} ed\nupstream: {PLACEHOLDER}\nA={PLACEHOLDER}\nTOKEN=public\nAPI_KEY=yours\n"
        );
        assert_eq!(run.ok(), expected);
    }
}

async fn the_usual_credential_files_are_masked_under_every_name(mut lab: Lab) {
    let key = format!("-----BEGIN PRIVATE KEY-----\n{}\n-----END PRIVATE KEY-----\n", "private0".repeat(8));
    let files = [
        ("home/.claude/.credentials.json", r#"{"claudeAiOauth":{"accessToken":"private1"}}"#),
        ("home/.aws/credentials", "aws_secret_access_key = private2\n"),
        ("home/.netrc", "machine a.test password private3\n"),
        ("work/.npmrc", "//npm.test/:_authToken=private4\n"),
        ("work/deploy/id_ed25519", &key),
        ("work/.mcp.json", r#"{"env":{"TRACKER_TOKEN":"private5"}}"#),
        ("work/.claude/settings.local.json", r#"{"env":{"ANTHROPIC_API_KEY":"private6"}}"#),
        ("work/shared/values", "SECRET=private7\n"),
    ];
    let paths = files.map(|(path, text)| lab.write(path, text).display().to_string()).join(" ");
    lab.write("home/.claude/CLAUDE.md", "instructions\n");
    symlink("shared/values", lab.path("work/.env")).unwrap();
    fs::hard_link(lab.path("work/.npmrc"), lab.path("work/shared/twin")).unwrap();
    for owner in OWNERS {
        lab.owner = owner;
        let policy = "[cell]\nread = ['~/.claude', '~/.aws', '~/.netrc']";
        let script = format!("cat {paths} .env shared/twin ~/.claude/CLAUDE.md; ! echo x >> ~/.netrc");
        let seen = lab.run(policy, &["sh", "-ec", &script]).ok();
        assert!(!seen.contains("private") && seen.contains("_authToken=xxxxxxxx\ninstructions\n"), "{seen}");
    }
}

async fn hide_and_show_take_globs(mut lab: Lab) {
    for file in ["work/.env", "work/a/.env.test"] {
        lab.write(file, format!("TOKEN=plain\nOURS={KEY}\n"));
    }
    for file in ["work/a/b/c.pem", "work/notes/diary", "work/other"] {
        lab.write(file, "text\n");
    }
    for owner in OWNERS {
        lab.owner = owner;
        let cell = lab
            .start(&format!("[cell]\nhide = ['**/*.pem', './notes']\nshow = ['.env.test']\n{}", allow(RULE)));
        lab.write("work/a/later.pem", "text\n");
        let seen = cell.sh("cat .env a/.env.test a/b/c.pem a/later.pem notes/diary other 2>/dev/null");
        assert_eq!(seen, format!("TOKEN=xxxxx\nOURS={PLACEHOLDER}\nTOKEN=plain\nOURS={PLACEHOLDER}\ntext\n"));
        cell.finish().ok();
        fs::remove_file(lab.path("work/a/later.pem")).unwrap();
    }
}

async fn what_the_cell_writes_to_a_masked_file_is_kept_aside(mut lab: Lab) {
    for owner in OWNERS {
        lab.owner = owner;
        let file = lab.write("work/.env", "TOKEN=plain\n");
        let run =
            lab.run("", &["sh", "-c", "echo MORE=1 >> .env; cp .env copy; mv copy .env; rm .env; cat .env"]);
        let aside = run.stderr.lines().find_map(|line| line.strip_prefix("cellgate:   .env: ")).unwrap();
        assert_eq!([run.stdout, fs::read_to_string(aside).unwrap()], ["TOKEN=xxxxx\nMORE=1\n"; 2]);
        assert_eq!(fs::read_to_string(file).unwrap(), "TOKEN=plain\n");
    }
}

async fn a_file_that_the_owner_saves_stays_covered(mut lab: Lab) {
    let secret = "[secret.other]\nfrom = 'file:keys/other'\ninject = 'bearer'";
    for owner in OWNERS {
        lab.owner = owner;
        lab.write("work/.env", "TOKEN=first\n");
        lab.write("work/keys/other", "the first value");
        let cell = lab.start(&format!("{secret}\n{}", allow(RULE)));
        let policy = fs::read_to_string(lab.path("work/policy.toml")).unwrap();
        for round in 1..=3 {
            save_by_rename(&lab, "work/.env", &format!("TOKEN=later\nROUND={round}\n"));
            save_by_rename(&lab, "work/keys/other", "the next value");
            save_by_rename(&lab, "work/policy.toml", &policy);
            let seen = cell.sh("exec 2>/dev/null; cat .env keys/other; echo '[[allow]]' >> policy.toml");
            assert_eq!(seen, format!("TOKEN=xxxxx\nROUND={round}\n"));
        }
        lab.write("work/.env", "TOKEN=in-place\n");
        assert_eq!(cell.sh("cat .env"), "TOKEN=xxxxxxxx\n");
        // As Vim saves.
        fs::rename(lab.path("work/.env"), lab.path("work/.env~")).unwrap();
        lab.write("work/.env", "TOKEN=vim\n");
        fs::remove_file(lab.path("work/.env~")).unwrap();
        assert_eq!(cell.sh("cat .env"), "TOKEN=xxx\n");
        assert_eq!(cell.finish().stderr, "cellgate: masked credentials in .env\n");
        assert_eq!(fs::read_to_string(lab.path("work/policy.toml")).unwrap(), policy);
    }
}

async fn a_secret_that_the_owner_adds_is_masked_and_the_cells_own_file_is_not(mut lab: Lab) {
    for owner in OWNERS {
        lab.owner = owner;
        let cell = lab.start(&allow(RULE));
        lab.write(&format!("work/{owner:?}/deep/.env"), format!("A={KEY}\n"));
        lab.write(&format!("work/{owner:?}/.env"), "B=ghp_0123456789abcdefghij\n");
        assert_eq!(
            cell.sh(&format!("cd {owner:?}; cat deep/.env .env")),
            format!("A={PLACEHOLDER}\nB=cellgate-masked-xxxxxxxx\n")
        );
        assert_eq!(
            cell.sh("echo PASSWORD=dev > .env.local; cat .env.local; rm .env.local"),
            "PASSWORD=dev\n"
        );
        cell.finish().ok();
    }
}

async fn the_hosts_named_pipes_are_out_of_reach_and_the_cells_own_work(mut lab: Lab) {
    let make_pipe = |lab: &Lab, path: &str| {
        let path = lab.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        mknodat(CWD, &path, FileType::Fifo, Mode::empty(), 0).unwrap();
        fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o666)).unwrap();
        // Held open, so that a writer would not block.
        fs::File::options().read(true).write(true).open(path).unwrap()
    };
    let reaches = |cell: &Cell, path: &str| {
        cell.sh(&format!("exec 2>/dev/null; (echo x > {path}) && echo yes")) == "yes\n"
    };
    let _early = ["work/early", "data/early"].map(|path| make_pipe(&lab, path));
    for owner in OWNERS {
        lab.owner = owner;
        let cell = lab.start("[cell]\nread = ['../data']");
        let _late = ["work", "data"].map(|top| make_pipe(&lab, &format!("{top}/{owner:?}/late")));
        for path in ["early", "../data/early", &format!("{owner:?}/late"), &format!("../data/{owner:?}/late")]
        {
            assert!(!reaches(&cell, path), "{path}");
        }
        assert!(reaches(&cell, "ordinary"));
        assert_eq!(
            cell.sh("mkfifo own; mv own moved; echo through > moved & cat moved; rm moved ordinary"),
            "through\n"
        );
        cell.finish().ok();
    }
}

async fn a_name_that_is_not_text_stops_nothing(lab: Lab) {
    lab.run(
        "",
        &[
            "bash",
            "-ec",
            r"mkdir $'\xff'; cd $'\xff'; echo TOKEN=plain > .env; mkfifo pipe; mkdir locked; chmod 0 locked",
        ],
    )
    .ok();
    assert_eq!(lab.run("", &["bash", "-c", r"cat $'\xff'/.env"]).ok(), "TOKEN=xxxxx\n");
}

cellgate_lab::tests![
    a_dotenv_file_holds_a_placeholder_that_works,
    a_declared_value_is_masked_under_any_name,
    the_usual_credential_files_are_masked_under_every_name,
    hide_and_show_take_globs,
    what_the_cell_writes_to_a_masked_file_is_kept_aside,
    a_file_that_the_owner_saves_stays_covered,
    a_secret_that_the_owner_adds_is_masked_and_the_cells_own_file_is_not,
    the_hosts_named_pipes_are_out_of_reach_and_the_cells_own_work,
    a_name_that_is_not_text_stops_nothing,
];
