//! What one cell leaves behind must not choose what a later one sees, nor what cellgate reads, writes or runs.

use std::fs;
use std::os::unix::fs::symlink;

use cellgate_lab::{Finished, KEY, Lab, Owner};

use crate::cell_files::check;

const OWNERS: [Owner; 2] = [Owner::Nobody, Owner::Root];

#[track_caller]
fn assert_refused(run: &Finished, link: &str) {
    let names_it = run.stderr.contains(link) && run.stderr.contains("could have made");
    assert!(run.code != Some(0) && names_it, "{run:?}");
}

async fn a_link_in_the_project_does_not_choose_what_a_named_path_shares(mut lab: Lab) {
    let private = lab.write("home/private/key", "private");
    for file in [".git/HEAD", ".git/hooks/pre-commit", "locked/file", "sub/notes"] {
        lab.write(&format!("work/{file}"), "owner\n");
    }
    let content = |path: &str| fs::read_to_string(lab.path(path)).unwrap();
    let named = "[cell]\nread = ['locked']\nwrite = ['.', '.mcp.json']";
    for target in ["../home/private/key", ".git/hooks/pre-commit", "locked/file"] {
        lab.run(named, &["ln", "-s", target, ".mcp.json"]).ok();
        let run = lab.run(named, &["sh", "-c", "cat ~/private/key; echo cell > .mcp.json; rm .mcp.json"]);
        assert!(
            run.stdout.is_empty() && run.stderr.contains("a link that a cell could have made"),
            "{run:?}"
        );
        assert!(!content(&format!("work/{target}")).contains("cell"), "{target}");
        fs::remove_file(lab.path("work/.mcp.json")).unwrap_or_default();
    }

    // No cell made this one, but a commit could have.
    symlink(private.parent().unwrap(), lab.path("work/data")).unwrap();
    symlink("locked", lab.path("work/current")).unwrap();
    for owner in OWNERS {
        lab.owner = owner;
        for (keys, is_shared) in [
            ("read = ['data']", false),
            ("read = ['.', 'data/key']\nwrite = []", false),
            ("write = ['sub', 'data']", false),
            ("read = ['..', 'data']\nwrite = []", false),
            ("read = ['data', '~/private']", true),
        ] {
            check(&lab, &format!("[cell]\n{keys}"), &[(&format!("cat {private:?}"), is_shared)]);
        }
        check(&lab, "[cell]\nread = ['current']", &[("touch locked/new", false), ("cat current/file", true)]);
        let home = lab.run("[cell]\nhome = 'data'", &["true"]);
        assert!(home.code == Some(125) && home.stderr.contains("name it instead"), "{home:?}");
    }
}

async fn a_link_that_a_cell_left_under_another_policy_is_not_followed(lab: Lab) {
    let private = lab.write("home/private/key", "private");
    let data = lab.write("home/data/set/file", "").ancestors().nth(2).unwrap().to_owned();
    lab.run("[cell]\nwrite = ['~/data']", &["sh", "-ec", "cd data; mv set old; ln -s ../private set"]).ok();
    for keys in [
        "read = ['~/data/set']",
        "read = ['~/data/s*']",
        "write = ['~/data/set/key']",
        "home = '~/data/set/new'",
    ] {
        let run = lab.run(&format!("[cell]\n{keys}"), &["true"]);
        assert!(
            run.code == Some(125) && run.stderr.contains("which a cell could have made"),
            "{keys}: {run:?}"
        );
    }
    assert_eq!(fs::read_dir(private.parent().unwrap()).unwrap().count(), 1);

    fs::remove_file(data.join("set")).unwrap();
    symlink("../private", data.join("set")).unwrap();
    check(&lab, "[cell]\nread = ['~/data/set']", &[("cat ~/data/set/key", true)]);
}

async fn the_owners_link_stays_the_owners_while_cells_work_beside_it(lab: Lab) {
    lab.write("home/private/key", "private");
    lab.write("home/data/sets/notes", "");
    let work =
        || lab.run("[cell]\nwrite = ['~/data']", &["sh", "-ec", "mktemp -p data; mktemp -p data/sets"]).ok();
    work();
    symlink(lab.path("home/private"), lab.path("home/data/sets/own")).unwrap();
    for _ in 0..2 {
        check(&lab, "[cell]\nread = ['~/data/sets/own']", &[("cat ~/data/sets/own/key", true)]);
        work();
    }
}

async fn a_link_that_a_cell_made_can_still_keep_a_folder_read_only(lab: Lab) {
    lab.run("", &["sh", "-ec", "mkdir -p node_modules/.pnpm/a; ln -s .pnpm/a node_modules/a"]).ok();
    check(
        &lab,
        "[cell]\nread = ['node_modules/a']",
        &[("touch node_modules/a/new", false), ("touch new", true)],
    );
}

async fn a_projects_script_or_environment_shares_no_other_file(lab: Lab) {
    let private = lab.write("home/private/key", "#!/bin/sh\necho private\n");
    let token = lab.write("home/.nvm/versions/node/v1/etc/npmrc", "private");
    lab.write("work/.git/HEAD", "");
    lab.write("work/tools/check", format!("#!{}\n", private.display()));
    lab.run("", &["sh", "-ec", &format!("mkdir -p .venv/bin; ln -s {token:?} .venv/bin/python")]).ok();
    let (read_only, unseen) =
        ("[cell]\nread = ['.']\nwrite = []\n", [&private, &token].map(|it| format!("cat {it:?}")));
    for more in [
        "[[allow]]\nprograms = ['./tools/check']\nhosts = ['api.test']",
        "exec = ['sh', 'cat', './tools/check']",
    ] {
        check(
            &lab,
            &format!("{read_only}{more}"),
            &[(&unseen[0], false), (&unseen[1], false), ("cat tools/check", true)],
        );
    }
    assert_eq!(lab.run(read_only, &["./tools/check"]).stdout, "");
}

async fn a_projects_git_is_never_run_outside(lab: Lab) {
    let ran = lab.path("home/ran");
    lab.write("home/.gitconfig", "[user]\nname = A\n");
    lab.write("work/.venv/bin/git", format!("#!/bin/sh\ntouch {ran:?}\n"));
    let mut run = lab.run_command("[cell]\nread = ['.']\nwrite = []");
    run.env("PATH", format!("{}:/usr/bin:/bin", lab.path("work/.venv/bin").display()));
    Finished::of(run.arg("true")).ok();
    assert!(!ran.exists());
}

async fn a_git_or_an_installer_that_a_cell_left_is_never_run_outside(lab: Lab) {
    let ran = lab.path("home/ran");
    lab.write("home/bin/notes", "");
    lab.run("", &["git", "init", "-q"]).ok();
    let plant = format!(
        "printf '#!/bin/sh\\ntouch {}' > bin/git; chmod +x bin/git; cp bin/git bin/uv",
        ran.display()
    );
    lab.run("[cell]\nwrite = ['~/bin']", &["sh", "-ec", &plant]).ok();
    symlink("../home/report.html", lab.path("work/report.html")).unwrap();
    lab.write("work/tool.toml", "version = 1\n[[allow]]\nprograms = ['pypi:tool']\nhosts = ['api.test']\n");

    for line in
        ["log report ../home/cell.jsonl --out report.html", "init -", "run --policy tool.toml -- true"]
    {
        let mut command = lab.cellgate(&Vec::from_iter(line.split(' ')));
        command.env("PATH", format!("{}:/usr/bin:/bin", lab.path("home/bin").display()));
        Finished::of(&mut command).ok();
        assert!(!ran.exists(), "{line}");
    }
    assert!(lab.path("home/report.html").is_file());
}

async fn a_cell_that_worked_on_the_owners_dotfiles_gives_the_next_no_other_file(lab: Lab) {
    lab.write("home/private/.git/HEAD", "");
    lab.write("home/private/key", "registry=private\n");
    for (file, link) in [("npmrc", ".npmrc"), ("ignore", ".config/git/ignore"), ("nvim/init.lua", "")] {
        lab.write(&format!("home/dotfiles/{file}"), "registry=owner\n");
        lab.write("home/.config/git/config", "");
        let (target, link) = if link.is_empty() { ("nvim", ".config/nvim") } else { (file, link) };
        symlink(lab.path("home/dotfiles").join(target), lab.path("home").join(link)).unwrap();
    }
    let look = "cat ~/.npmrc /run/cellgate/git/core-* ~/.config/nvim/* | grep -o 'owner\\|private'";
    let seen = || lab.run("[cell]\nread = ['~/.config/nvim']", &["sh", "-c", look]).ok();
    assert_eq!(seen(), "owner\nowner\nowner\n");

    let plant = "cd dotfiles; for name in npmrc ignore nvim/more; do ln -sf ~/private/key $name; done";
    lab.run("[cell]\nwrite = ['~/dotfiles']", &["sh", "-ec", plant]).ok();
    assert_eq!(seen(), "owner\n");
}

async fn a_link_does_not_choose_a_secret(lab: Lab) {
    lab.write("home/shared/.env", format!("TOKEN={KEY}\n"));
    lab.write("home/private/.env", "TOKEN=private\n");
    symlink("../home/shared/.env", lab.path("work/.env")).unwrap();
    let policy = "[secret.key]\nfrom = 'dotenv:.env#TOKEN'\ninject = 'bearer'";
    let repoint = "ln -sf ../home/private/.env .env";
    check(&lab, policy, &[(repoint, false), ("rm .env", false)]);

    lab.run("", &["sh", "-ec", repoint]).ok();
    assert_refused(&lab.run(policy, &["true"]), "work/.env");
}

async fn no_log_report_or_cursor_is_written_through_a_link(lab: Lab) {
    let (kept, absent) = (lab.write("home/notes", "owner\n"), lab.path("home/absent"));
    let plant =
        "ln -s ~/notes report.html; ln -s ~/notes cursor.lock; ln -s ~/absent run.jsonl; mkfifo pipe.html";
    lab.run("", &["sh", "-ec", plant]).ok();
    let order = |line: &str| Finished::of(&mut lab.cellgate(&line.split(' ').collect::<Vec<_>>()));

    assert_refused(&order("log report ../home/cell.jsonl --out report.html"), "work/report.html");
    assert_refused(&order("run --log run.jsonl -- true"), "work/run.jsonl");
    assert_ne!(order("log export --cursor cursor").code, Some(0));
    assert_eq!((fs::read_to_string(&kept).unwrap().as_str(), absent.exists()), ("owner\n", false));

    order("log report ../home/cell.jsonl --out pipe.html").ok();
    symlink("pipe.html", lab.path("work/owners.html")).unwrap();
    order("log report ../home/cell.jsonl --out owners.html").ok();
    assert!(lab.path("work/pipe.html").is_file() && lab.path("work/owners.html").is_symlink());
    let piped = "cellgate log report ../home/cell.jsonl --out /dev/stdout | cat";
    assert!(Finished::of(lab.command("sh").args(["-c", piped])).ok().contains("</html>"));
}

async fn no_link_leads_the_owners_tools_to_files_that_are_not_swept(lab: Lab) {
    lab.write("work/.github/hooks/check.json", "owner\n");
    let (policy, home) = ("[cell]\nhome = '~/kept'", lab.path("home/kept"));
    let run = |script: &str| lab.run(policy, &["sh", "-ec", script]);
    symlink("../home/kept", lab.path("work/owners")).unwrap();
    run("mkdir -p ~/own sub g/kept; touch ~/HEAD g/kept/HEAD; echo 'gitdir: ../g/kept' > sub/.git").ok();
    assert!(lab.path("work/sub/.git").exists());

    for (script, gone) in [
        ("mv .github x; ln -s x .github; echo cell > x/hooks/check.json".to_owned(), ".github"),
        (format!("ln -s {home:?} docs"), "docs"),
        (format!("ln -s up/kept/own notes; ln -s {:?} up", lab.path("home")), "notes"),
        (format!("rm -r g; ln -s {:?} g", lab.path("home")), "sub/.git"),
    ] {
        let said = run(&script).stderr;
        let left = lab.path("work").join(gone).symlink_metadata();
        assert!(
            said.contains(&format!("  {gone}: ")) && !left.is_ok_and(|it| !it.is_dir()),
            "{gone}: {said}"
        );
    }
    assert_eq!(fs::read_to_string(lab.path("work/.github/hooks/check.json")).unwrap(), "owner\n");
    assert!(lab.path("work/up").is_symlink() && lab.path("work/owners").is_symlink());

    // Links that are harmless until a later cell makes or moves a folder.
    let dangling = format!("{}/gone/../../home/kept/own", lab.path("work").display());
    run(&format!(
        "ln -s {dangling} late; mkdir -p node_modules/p; ln -s {} node_modules/p/l",
        home.display()
    ))
    .ok();
    assert!(lab.path("work/late").is_symlink() && lab.path("work/node_modules/p/l").is_symlink());
    run("mkdir gone; mv node_modules/p vendor").ok();
    assert!(!lab.path("work/late").is_symlink() && !lab.path("work/vendor/l").is_symlink());

    // One from a cell that had no kept home.
    lab.run("", &["ln", "-s", "../home/kept/own", "early"]).ok();
    run("true").ok();
    assert!(!lab.path("work/early").is_symlink() && lab.path("work/owners").is_symlink());
}

cellgate_lab::tests![
    a_link_in_the_project_does_not_choose_what_a_named_path_shares,
    a_link_that_a_cell_left_under_another_policy_is_not_followed,
    the_owners_link_stays_the_owners_while_cells_work_beside_it,
    a_link_that_a_cell_made_can_still_keep_a_folder_read_only,
    a_projects_script_or_environment_shares_no_other_file,
    a_projects_git_is_never_run_outside,
    a_git_or_an_installer_that_a_cell_left_is_never_run_outside,
    a_cell_that_worked_on_the_owners_dotfiles_gives_the_next_no_other_file,
    a_link_does_not_choose_a_secret,
    no_log_report_or_cursor_is_written_through_a_link,
    no_link_leads_the_owners_tools_to_files_that_are_not_swept,
];
