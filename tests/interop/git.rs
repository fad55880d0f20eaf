//! Git in a cell: it does what it does outside, stores no placeholder, and is left nothing to run.

use std::fs;

use cellgate_lab::{Finished, KEY, Lab, Owner, allow};

const OWNERS: [Owner; 2] = [Owner::Nobody, Owner::Root];
const IDENTITY: &str = "[user]\nname = A\nemail = a@home.test\n[init]\ndefaultBranch = main\n[protocol \"file\"]\nallow = always\n";

#[track_caller]
fn outside(lab: &Lab, script: &str) -> String {
    Finished::of(lab.command("sh").args(["-ec", script])).ok()
}

fn inside(lab: &Lab, script: &str) -> Finished {
    lab.run("", &["sh", "-ec", script])
}

/// For each owner: an empty repository in `work`, and these settings beside an identity.
fn each_owner(mut lab: Lab, settings: &str, test: impl Fn(&Lab)) {
    for owner in OWNERS {
        lab.owner = owner;
        lab.write("home/.gitconfig", format!("{IDENTITY}{settings}"));
        outside(&lab, "find . -mindepth 1 -delete; git init -q; echo policy.toml >> .git/info/exclude");
        test(&lab);
    }
}

async fn a_commit_is_the_same_as_outside(lab: Lab) {
    let work = lab.path("work");
    lab.write("home/.config/git/ignore", ".env.local\n*.log\n");
    lab.write("home/attributes", "*.bin filter=lfs diff=lfs merge=lfs -text\n*.txt text\n");
    lab.write("home/conf/job", "[include]\npath = more\n[core]\nautocrlf = input\n");
    lab.write("home/conf/more", "[user] email = \"a@job.test\" ; at work\nname = \"A \\\"B\\\" \\\n C\"\n");
    let settings = format!(
        "[core]\nattributesFile = ~/attributes\n[includeIf \"gitdir:{}/\"]\npath = conf/job\n\
         [filter \"lfs\"]\nclean = git-lfs clean -- %f\nsmudge = git-lfs smudge -- %f\nprocess = git-lfs filter-process\nrequired\n\
         [credential]\nhelper = \"!echo password=private\"\n[github]\ntoken = private\n\
         [http]\nextraHeader = Authorization: private\n[url \"https://me:private@forge.test/\"]\ninsteadOf = forge:\n",
        work.display()
    );
    let commit = "printf 'a\\r\\n' | tee a.txt a.c a.bin a.log .env.local >/dev/null; git add -A 2>/dev/null
        git commit -qm a; git log --format='%an <%ae> %T'; git ls-files; git show HEAD:a.bin | head -1";
    each_owner(lab, &settings, |lab| {
        let expected = outside(lab, commit);
        assert!(
            expected.contains("a@job.test") && expected.contains("git-lfs") && !expected.contains("a.log"),
            "{expected}"
        );
        outside(lab, "git update-ref -d HEAD; git rm -qrf .");
        assert_eq!(inside(lab, commit).ok(), expected);

        let elsewhere =
            "git init -q /tmp/other; cd /tmp/other; git config user.email; git ls-remote --get-url forge:a";
        assert_eq!(inside(lab, elsewhere).ok(), "a@home.test\nhttps://forge.test/a\n");
        let all = inside(lab, "git config --list; cat ~/.gitconfig /run/cellgate/git/*").ok();
        assert!(!all.contains("private") && !all.contains("helper"), "{all}");
    });
}

async fn an_identity_comes_from_wherever_git_takes_it(lab: Lab) {
    lab.write("home/.job", "[user]\nemail = a@job.test\n[github]\ntoken = private\n");
    each_owner(lab, "", |lab| {
        outside(lab, "git config include.path '~/.job'");
        for policy in ["", "[cell]\nhome = '~/kept'"] {
            let mut run = lab.run_command(policy);
            run.env("GIT_AUTHOR_NAME", "B").args([
                "sh",
                "-ec",
                "git var GIT_AUTHOR_IDENT; ! grep private ~/.job",
            ]);
            assert!(Finished::of(&mut run).ok().starts_with("B <a@job.test>"));
        }
    });
}

async fn a_commit_is_never_silently_unsigned(lab: Lab) {
    each_owner(lab, "[commit]\ngpgsign = true\n[user]\nsigningKey = ~/.ssh/id.pub\n", |lab| {
        for format in ["openpgp", "ssh"] {
            let run = inside(lab, &format!("git -c gpg.format={format} commit -q --allow-empty -m a"));
            assert!(run.code != Some(0) && run.stderr.contains("--no-gpg-sign"), "{run:?}");
        }
        assert_eq!(
            inside(lab, "git commit -q --allow-empty --no-gpg-sign -m a; git rev-list --count HEAD").ok(),
            "1\n"
        );
    });
}

async fn a_login_in_gits_settings_is_unreadable_and_git_works(mut lab: Lab) {
    let forge = lab.https(443).await;
    let policy = allow("programs = ['git']\nhosts = ['forge.test']\nsecret = 'key'");
    outside(
        &lab,
        "git init -q; git remote add origin https://x-access-token:private@forge.test/repo
         git config http.https://forge.test/.extraheader 'AUTHORIZATION: basic private'",
    );
    for owner in OWNERS {
        lab.owner = owner;
        let run = lab.run(&policy, &["sh", "-c", "cat .git/config; git ls-remote origin"]);
        assert!(run.stdout.contains("https://forge.test/repo") && !run.stdout.contains("private"), "{run:?}");
        assert!(run.stderr.starts_with("cellgate: masked credentials in .git/config\n"), "{run:?}");
        assert_eq!(outside(&lab, "grep -c private .git/config"), "2\n");
    }
    let logins: Vec<_> = forge.seen().iter().map(|seen| seen.headers["authorization"].clone()).collect();
    assert!(logins.len() >= 2 && logins.iter().all(|login| *login == format!("Bearer {KEY}")), "{logins:?}");
}

async fn git_never_stores_a_masked_file(lab: Lab) {
    each_owner(lab, "", |lab| {
        outside(
            lab,
            "mkdir 'a b'; echo TOKEN=committed > 'a b/.env'; echo TOKEN= > .env.dev; echo '* filter=other' > .gitattributes
             git add -A; git commit -qm a; echo TOKEN=local | tee .env > .env.dev",
        );
        let run = inside(
            lab,
            "git status --short; cat 'a b/.env'; touch new; git add -A; git commit -qam b; git ls-files
             git add -f .env || echo refused",
        );
        assert_eq!(
            run.stdout,
            " M .env.dev\nTOKEN=xxxxxxxxx\n.env.dev\n.gitattributes\na b/.env\nnew\nrefused\n"
        );
        assert!(run.stderr.contains(".env is masked in this cell"), "{run:?}");
        assert_eq!(
            outside(lab, "git show --format= --name-only; cat .env .env.dev"),
            "new\nTOKEN=local\nTOKEN=local\n"
        );

        outside(lab, "git checkout -q .env.dev");
        let run = inside(
            lab,
            "echo more > new; git reset -q --hard; touch loose; git stash -qu; git stash pop -q >/dev/null; git status --short",
        );
        assert_eq!(run.ok(), "?? loose\n");
        outside(lab, "rm -rf .git");
        assert_eq!(inside(lab, "git init -q; git add -A; git ls-files '*.env'").ok(), "");
    });
}

async fn git_never_stores_a_file_that_is_masked_during_the_run(lab: Lab) {
    each_owner(lab, "", |lab| {
        outside(lab, "echo KEY= > .env.dev; git add -A; git commit -qm a");
        // Made first, since that gives the owner all of their home, a running cell's copies included.
        let mut save = lab.command("sh");
        let cell = lab.start(&allow("hosts = ['api.test']\nsecret = 'key'"));
        Finished::of(save.args(["-ec", "echo KEY=$LAB_KEY | tee .env > .env.dev"])).ok();
        let seen = cell.sh("cat .env .env.dev; touch new; git add -A; git diff --cached --name-only");
        assert_eq!(seen, "KEY=cellgate-placeholder-key\nKEY=cellgate-placeholder-key\nnew\n");
        cell.finish().ok();
    });
}

async fn a_tracked_secret_stops_the_start(lab: Lab) {
    let policy = allow("hosts = ['api.test']\nsecret = 'key'");
    each_owner(lab, "", |lab| {
        outside(
            lab,
            "mkdir app; echo KEY= > app/.env; git add -A; git commit -qm a; echo KEY=$LAB_KEY > app/.env",
        );
        assert_eq!(lab.run(&policy, &["cat", "app/.env"]).ok(), "KEY=cellgate-placeholder-key\n");
        outside(lab, "git commit -qam b; echo KEY= > app/.env");
        let run = lab.run(&policy, &["touch", "started"]);
        assert!(
            run.code == Some(125) && run.stderr.contains("git tracks") && !run.stderr.contains(KEY),
            "{run:?}"
        );
        assert!(run.stderr.contains("app/.env") && !lab.path("work/started").exists());
    });
}

async fn git_commits_and_its_hooks_and_settings_stay_the_owners(lab: Lab) {
    let changes = [
        "mkdir -p .git/hooks; touch .git/hooks/pre-commit",
        "git config core.fsmonitor false",
        "echo >> .git/config",
        "echo >> shared",
        "touch .githooks/pre-commit",
        "git -C deep/part config core.fsmonitor false",
        "mkdir -p .git/modules/deep/part/hooks; touch .git/modules/deep/part/hooks/pre-commit",
        "echo >> deep/part/.git",
        "mv .git old && mv old .git",
    ];
    each_owner(lab, "", |lab| {
        outside(
            lab,
            "rm -rf ~/part .git/hooks; git init -q --template= ~/part; git -C ~/part commit -q --allow-empty -m a
             git -c init.templateDir= submodule -q add ~/part deep/part; echo shared >> .git/info/exclude
             mkdir .githooks; touch shared; git config core.hooksPath .githooks; git config include.path ../shared",
        );
        let work =
            "touch notes; git add -A; git commit -qm a; git switch -qc other; git mv notes deep/; git gc -q";
        assert_eq!(inside(lab, work).stderr, "");
        assert_eq!(outside(lab, "git log -1 --format=%s"), "a\n");
        for change in changes {
            let state = "cat .git/config shared .git/modules/deep/part/config deep/part/.git; ls .githooks .git/hooks";
            let (before, run) = (outside(lab, state), inside(lab, change));
            assert_eq!(run.code == Some(0), change.contains("config"), "{change}: {run:?}");
            assert_eq!(outside(lab, state), before, "{change}");
        }
        for change in changes {
            let run = lab.run("[cell]\nwrite_git_settings = true", &["sh", "-c", change]);
            assert_eq!((run.code, run.stderr.as_str()), (Some(0), ""), "{change}");
        }
    });
}

async fn no_repository_is_left_anything_to_run(lab: Lab) {
    each_owner(lab, "", |lab| {
        outside(
            lab,
            "git init -q sub; git -C sub remote add origin https://forge.test/a; git commit -q --allow-empty -m a
             git config --global core.hooksPath \"$PWD/global\"; git config include.path ../local; rm -f ~/ran",
        );
        let run = inside(
            lab,
            "plant() { mkdir -p $(dirname $1); printf '#!/bin/sh\\ntouch ~/ran\\n' > $1; chmod +x $1; }
             git clone -q . clone; git init -q --bare bare; git worktree add -q linked; plant tool
             for hooks in sub/.git/hooks clone/.git/hooks bare/hooks global; do plant $hooks/pre-commit; done
             for repository in sub clone; do git -C $repository config core.fsmonitor $PWD/tool; done
             git -C sub config user.name Kept; git -C sub remote set-url origin https://other.test/a
             git config -f local core.fsmonitor $PWD/tool
             cp -r .git other; git config -f other/config core.fsmonitor $PWD/tool; echo ../other > .git/commondir",
        );
        for named in
            ["sub/.git/hooks/pre-commit: ", "global/pre-commit: ", "clone/.git/config: ", ".git/commondir: "]
        {
            assert!(run.stderr.contains(named), "{named} in {run:?}");
        }
        let commit = "for top in . sub clone linked; do git -C $top status -s; git -C $top commit -q --allow-empty -m b; done";
        outside(lab, &format!("{commit}; git config --global --unset core.hooksPath; {commit}"));
        assert!(!lab.path("home/ran").exists() && !lab.path("work/bare/hooks/pre-commit").exists());
        let kept = outside(
            lab,
            "git -C sub config user.name; git -C sub remote get-url origin; git -C clone remote",
        );
        assert_eq!(kept, "Kept\nhttps://forge.test/a\norigin\n");
    });
}

async fn a_cells_partial_clone_makes_the_owners_git_fetch_nothing(lab: Lab) {
    each_owner(lab, "", |lab| {
        outside(lab, "for it in old new; do echo $it > a; git add a; git commit -qm $it; done");
        outside(lab, "git config uploadpack.allowFilter true");
        let clone = |name| format!("git clone -q --filter=blob:none \"file://$PWD\" {name}");
        let show_old = |name| outside(lab, &format!("git -C {name} show HEAD~:a || echo missing"));
        outside(lab, &clone("owners"));

        let run = inside(lab, &format!("{}; git -C cells config remote.origin.promisor", clone("cells")));
        assert!(run.stdout == "true\n" && run.stderr.contains("cells/.git/config: "), "{run:?}");
        assert_eq!([show_old("owners"), show_old("cells")], ["old\n", "missing\n"]);

        let aside = run.stderr.lines().find_map(|line| line.split_once("cells/.git/config: ")).unwrap().1;
        outside(lab, &format!("cp {aside} cells/.git/config"));
        assert_eq!(show_old("cells"), "old\n");
    });
}

async fn hooks_that_do_not_exist_yet_are_not_left_either(lab: Lab) {
    outside(&lab, "git init -q; git config core.hooksPath tools/hooks");
    for plant in
        ["mkdir -p tools/hooks; touch tools/own", "mkdir -p real/hooks; rm -r tools; ln -s real tools"]
    {
        let run = inside(&lab, &format!("{plant}; touch tools/hooks/pre-commit"));
        assert!(
            run.stderr.contains("that your tools obey") && !lab.path("work/tools/hooks").exists(),
            "{run:?}"
        );
        assert_eq!(lab.path("work/tools/own").exists(), plant.ends_with("own"));
    }
}

async fn a_worktree_and_a_repository_without_its_head_are_protected(lab: Lab) {
    each_owner(lab, "", |lab| {
        outside(
            lab,
            "git commit -q --allow-empty -m a; git config core.hooksPath hooks; git worktree add -q linked; mkdir linked/hooks",
        );
        inside(lab, "git worktree add -q new; mkdir new/hooks; touch new/hooks/pre-commit").ok();
        assert!(lab.path("work/new/.git").exists() && !lab.path("work/new/hooks/pre-commit").exists());
        inside(
            lab,
            "touch linked/notes; if touch linked/hooks/pre-commit; then exit 1; fi; mv .git/HEAD .git/aside",
        )
        .ok();
        inside(lab, "mv .git/aside .git/HEAD; git config core.editor planted; test -L .git/config").ok();
        outside(lab, "! git config core.editor");
    });
}

const OBEYED: &str = ".vscode/tasks.json .mcp.json .husky/pre-push app/.claude/settings.json";

/// `main` has each obeyed file, `other` has other versions and one more, and `bare` has none.
fn branches(lab: &Lab) {
    outside(
        lab,
        &format!(
            "write() {{ for f in {OBEYED} $2; do mkdir -p $(dirname $f); echo $1 > $f; done; git add -A; git commit -qm $1; }}
             git config core.hooksPath .husky; git commit -q --allow-empty -m bare; git branch bare
             write main; git switch -qc other; write other .zed/tasks.json; git switch -q main"
        ),
    );
}

async fn checkout_stash_and_reset_work_when_obeyed_files_differ(lab: Lab) {
    each_owner(lab, "", |lab| {
        branches(lab);
        for (script, branch) in [
            ("git checkout -q other", "other"),
            ("git reset -q --hard main", "main"),
            (
                &*format!(
                    "for f in {OBEYED}; do echo cell > $f; done; git stash -q; git stash pop -q; git checkout -q ."
                ),
                "main",
            ),
            ("git checkout -q bare", "bare"),
            ("git checkout -q main", "main"),
        ] {
            let run = inside(lab, &format!("{script}; git status --short"));
            assert_eq!((run.code, run.stdout.as_str(), run.stderr.as_str()), (Some(0), "", ""), "{script}");
            assert_eq!(
                outside(lab, "git status --short; git log -1 --format=%s"),
                format!("{branch}\n"),
                "{script}"
            );
        }
        assert_eq!(inside(lab, "git worktree add -q .claude/worktrees/a").stderr, "");
        assert_eq!(outside(lab, "git -C .claude/worktrees/a status --short"), "");
    });
}

async fn a_version_that_a_cell_committed_is_not_the_owners(lab: Lab) {
    each_owner(lab, "", |lab| {
        branches(lab);
        let version = format!("{:?}", lab.owner);
        let commit = format!(
            "git switch -qc agent; echo {version} > .mcp.json; git commit -qam cell; git switch -q main"
        );
        assert_eq!(inside(lab, &commit).stderr, "");
        assert!(inside(lab, "git switch -q agent").stderr.contains("  .mcp.json: "));
        assert_eq!(fs::read_to_string(lab.path("work/.mcp.json")).unwrap(), "main\n");

        // Until the owner has taken it over.
        outside(lab, "git restore .mcp.json");
        assert_eq!(inside(lab, "git switch -q main").stderr, "");
        assert_eq!(inside(lab, "git switch -q agent").stderr, "");
    });
}

async fn a_forged_object_is_not_the_owners(lab: Lab) {
    each_owner(lab, "", |lab| {
        branches(lab);
        let forge = "file() { echo .git/objects/$(echo $1 | sed 's|..|&/|'); }
            echo cell > app/.claude/settings.json; git add -A; forged=$(git write-tree --prefix=app/.claude)
            cp -f $(file $forged) $(file $(git rev-parse other:app/.claude)); git show other:app/.claude/settings.json";
        assert_eq!(inside(lab, forge).ok(), "cell\n");
        assert_eq!(fs::read_to_string(lab.path("work/app/.claude/settings.json")).unwrap(), "main\n");
    });
}

async fn everyday_commands_work_and_their_settings_are_kept(lab: Lab) {
    each_owner(lab, "", |lab| {
        for policy in
            ["[cell]\nwrite = ['.', '~/forge']", "[cell]\nwrite = ['.', '~/forge']\nnested_sandbox = true"]
        {
            outside(
                lab,
                "rm -rf ~/forge; find . -mindepth 1 -delete; git init -q ~/forge/part; git -C ~/forge/part commit -q --allow-empty -m a
                 git init -q ~/forge/seed; cd ~/forge/seed; git submodule -q add ~/forge/part; git commit -qm a; cd - >/dev/null
                 git clone -q --bare ~/forge/seed ~/forge/app; git clone -q ~/forge/app .; echo policy.toml >> .git/info/exclude
                 git config http.https://forge.test/.extraheader 'AUTHORIZATION: basic private'; echo '# mine' >> .git/config",
            );
            let work = "git switch -qc topic; git push -qu origin topic; git branch -m renamed
                git remote add fork https://forge.test/fork; git submodule -q update --init; git branch -q --unset-upstream main";
            let run = lab.run(policy, &["sh", "-ec", work]);
            assert!(
                run.code == Some(0) && !run.stderr.contains("obey") && !run.stderr.contains("error"),
                "{run:?}"
            );
            let kept = "git rev-parse --abbrev-ref HEAD @{u}; git remote get-url fork; git submodule status | cut -c1
                git status -s; grep -c 'private\\|# mine' .git/config; git config branch.main.remote || echo unset";
            assert_eq!(outside(lab, kept), "renamed\norigin/topic\nhttps://forge.test/fork\n \n2\nunset\n");
            lab.run(
                policy,
                &[
                    "sh",
                    "-ec",
                    "git submodule -q update --init; git -C part switch -qc a --track origin/main",
                ],
            )
            .ok();
            assert_eq!(outside(lab, "git -C part config branch.a.remote"), "origin\n");
        }
    });
}

async fn a_setting_that_runs_or_redirects_is_never_in_force_outside(lab: Lab) {
    each_owner(lab, "[remote \"everywhere\"]\nurl = https://forge.test/all\n", |lab| {
        outside(
            lab,
            "git commit -q --allow-empty -m a; git remote add origin https://forge.test/a; git remote add old https://forge.test/old
             git config branch.main.remote origin; git config core.hooksPath /usr/hooks; git config commit.gpgsign true",
        );
        let (before, cell) = (outside(lab, "git config --local --list"), lab.start(""));
        let changes = "git config core.fsmonitor planted; git config --unset core.hooksPath; git config commit.gpgsign false
            git remote set-url --push origin https://other.test/a; git config --unset remote.old.url
            git config remote.everywhere.pushurl https://other.test/a; git config branch.main.remote https://other.test/a
            git config remote.https://forge.test/a.url https://other.test/a; git config remote.a.url ext::planted
            git config remote.old.promisor true; git config remote.old.partialCloneFilter blob:none
            git config extensions.partialClone https://other.test/a
            git config user.name Cell; git config pull.rebase true; git config core.fsmonitor";
        assert_eq!(cell.sh(changes), "planted\n");
        assert_eq!(outside(lab, "git config --local --list"), before);
        outside(lab, "git config user.name Owner");

        let said = cell.finish().stderr;
        assert!(said.contains("core.fsmonitor") && said.contains("  .git/config: "), "{said}");
        assert_eq!(
            outside(lab, "git config --local --list"),
            format!("{before}user.name=Owner\npull.rebase=true\n")
        );

        let by_work_tree = "git config extensions.worktreeConfig true; git config --worktree remote.origin.pushurl https://other.test/a";
        inside(lab, by_work_tree).ok();
        assert_eq!(outside(lab, "git remote get-url --push origin"), "https://forge.test/a\n");
    });
}

async fn two_cells_together_move_no_branch_to_a_remote_of_theirs(lab: Lab) {
    each_owner(lab, "", |lab| {
        outside(
            lab,
            "git commit -q --allow-empty -m a; git remote add origin https://forge.test/a; git remote add old https://forge.test/old
             for name in main other third; do git config branch.$name.remote origin; done",
        );
        inside(lab, "git remote add fork https://other.test/a; git config --unset branch.other.remote").ok();
        let moves = "git config branch.main.remote fork; git config branch.main.pushRemote fork
            git config branch.other.remote fork; git config branch.third.remote old; git config branch.new.remote fork";
        inside(lab, moves).ok();
        assert_eq!(
            outside(lab, "git config --get-regexp ^branch"),
            "branch.main.remote origin\nbranch.third.remote old\nbranch.new.remote fork\n"
        );
    });
}

async fn a_committed_link_does_not_choose_a_secret(lab: Lab) {
    lab.write("home/token", KEY);
    each_owner(lab, "", |lab| {
        let run = || lab.run("[secret.key]\nfrom = 'file:token'\ninject = 'bearer'", &["true"]);
        outside(lab, "ln -s ~/token token");
        run().ok();
        outside(lab, "git add token");
        assert!(run().stderr.contains("a cell or a commit could have made"));
    });
}

async fn a_linked_worktree_works_and_reaches_no_more_than_its_repository(lab: Lab) {
    each_owner(lab, "", |lab| {
        outside(
            lab,
            "rm -rf .git ~/main ~/other; git init -q ~/main; cd ~/main; git commit -q --allow-empty -m a; echo mine > notes
             git worktree add -q -b linked $OLDPWD; git worktree add -q ~/other; echo policy.toml >> .git/info/exclude
             git remote add origin https://forge.test/a; git update-ref refs/remotes/origin/main HEAD",
        );
        let run = inside(
            lab,
            "touch new; git add -A; git commit -qm b; git branch -qu origin/main; git worktree add -q inner
             test ! -e ~/main/notes; if touch ~/main/.git/hooks/pre-commit; then exit 1; fi
             git worktree prune || true; git worktree add -q /tmp/lost",
        );
        assert!(run.code == Some(0) && run.stderr.contains("worktree /tmp/lost lay outside"), "{run:?}");
        let state = "git -C ~/main log -1 --format=%s linked; git config branch.linked.merge
            git -C ~/other branch --show-current; git -C inner branch --show-current";
        assert_eq!(outside(lab, state), "b\nrefs/heads/main\nother\ninner\n");

        for forged in ["~/main/.git/worktrees/other", "~/main/.git"] {
            outside(lab, &format!("echo gitdir: {forged} > .git"));
            inside(lab, "test ! -e ~/main").ok();
        }
    });
}

async fn a_branch_with_another_policy_is_checked_out_and_not_used_unseen(lab: Lab) {
    let wider = allow("hosts = ['api.test']");
    lab.write("home/.gitconfig", IDENTITY);
    lab.policy("");
    outside(&lab, "git init -q; git add -A; git commit -qm narrow");
    let run = |script: &str| {
        Finished::of(&mut lab.cellgate(&["run", "--policy", "policy.toml", "--", "sh", "-ec", script]))
    };
    assert_ne!(run("echo >> policy.toml").code, Some(0));
    outside(&lab, "git switch -qc wide");
    lab.policy(&wider);
    outside(&lab, "git commit -qam wide; git switch -q main");

    assert!(run("rm policy.toml").stderr.contains("yours are back"));
    let switched = run("git switch -q wide; git status -s");
    assert_eq!((switched.code, switched.stdout.as_str(), switched.stderr.as_str()), (Some(0), "", ""));
    assert_eq!(outside(&lab, "git status -s; git log -1 --format=%s"), "wide\n");
    let next = run("true");
    assert!(
        next.code == Some(125) && next.stderr.contains("api.test") && next.stderr.contains("--accept"),
        "{next:?}"
    );
}

cellgate_lab::tests![
    everyday_commands_work_and_their_settings_are_kept,
    a_setting_that_runs_or_redirects_is_never_in_force_outside,
    two_cells_together_move_no_branch_to_a_remote_of_theirs,
    a_committed_link_does_not_choose_a_secret,
    a_linked_worktree_works_and_reaches_no_more_than_its_repository,
    a_branch_with_another_policy_is_checked_out_and_not_used_unseen,
    a_commit_is_the_same_as_outside,
    an_identity_comes_from_wherever_git_takes_it,
    a_commit_is_never_silently_unsigned,
    a_login_in_gits_settings_is_unreadable_and_git_works,
    git_never_stores_a_masked_file,
    git_never_stores_a_file_that_is_masked_during_the_run,
    a_tracked_secret_stops_the_start,
    git_commits_and_its_hooks_and_settings_stay_the_owners,
    no_repository_is_left_anything_to_run,
    a_cells_partial_clone_makes_the_owners_git_fetch_nothing,
    hooks_that_do_not_exist_yet_are_not_left_either,
    a_worktree_and_a_repository_without_its_head_are_protected,
    checkout_stash_and_reset_work_when_obeyed_files_differ,
    a_version_that_a_cell_committed_is_not_the_owners,
    a_forged_object_is_not_the_owners,
];
