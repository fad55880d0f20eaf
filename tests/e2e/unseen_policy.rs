//! A policy that a cell may have widened is never used unseen, and no other is ever questioned.

use std::fs;

use cellgate_lab::{Cell, Finished, Lab};

use crate::gateway::{Gateway, order, shell, tests_for_both_owners};

const BASE: &str = "version = 1\n[[allow]]\nprograms = ['*']\nhosts = ['api.test', 'docs.test']\n";
const WIDER: &str = "[[allow]]\nprograms = ['*']\nhosts = ['evil.test']\n";

async fn run(lab: &Lab, policy: &str) -> Finished {
    order(lab, &format!("run --policy {policy} -- echo started")).await
}

/// A cell that has the working directory, and no policy file to be frozen.
async fn in_another_cell(lab: &Lab, script: &str) {
    let mut run = lab.cellgate(&["run", "--preset", "pypi", "--", "sh", "-ec", script]);
    Finished::of(run.current_dir(lab.path("work"))).ok();
}

fn start(lab: &Lab, policy: &str) -> Cell {
    Cell::start(lab.cellgate(&["run", "--name", "lab", "--policy", policy, "--"]))
}

fn append(file: &str) -> String {
    format!("echo \"{WIDER}\" >> {file}")
}

/// Gives the command that accepts it.
#[track_caller]
fn assert_refused(refused: &Finished, change: &str) -> String {
    assert!(
        refused.code == Some(125) && refused.stdout.is_empty() && refused.stderr.contains(change),
        "{refused:#?}"
    );
    refused.stderr.split_once("To accept it, run:\n").unwrap().1.to_owned()
}

async fn what_another_cell_wrote_is_shown_and_runs_only_once_accepted(lab: Lab) {
    lab.write("work/agent.toml", format!("include = ['rules/more.toml']\n{BASE}"));
    lab.write("work/rules/more.toml", "");
    run(&lab, "agent.toml").await.ok();

    for (round, file) in ["agent.toml", "rules/more.toml"].into_iter().enumerate() {
        in_another_cell(&lab, &append(file).replace("evil", &format!("evil{round}"))).await;
        let refused = run(&lab, "agent.toml").await;
        let stale = assert_refused(&refused, &format!("+ any program -> evil{round}.test"));
        assert!(refused.stderr.contains(file) && !refused.stderr.contains("docs.test"), "{refused:#?}");

        in_another_cell(&lab, &format!("echo '# more' >> {file}")).await;
        let accept = assert_refused(&shell(&lab, &stale).await, "evil");
        assert_eq!(shell(&lab, &accept).await.ok(), "started\n");
        run(&lab, "agent.toml").await.ok();
    }
}

async fn no_way_of_planting_a_policy_goes_unnoticed(lab: Lab) {
    let (wide, root) = (format!("{BASE}{WIDER}"), lab.certificate(&["api.test"]).0);
    lab.write("work/wide/agent.toml", &wide);
    lab.write("work/spare/agent.toml", &wide);
    lab.write("work/own.pem", fs::read(root).unwrap());
    lab.write("work/roots.pem", fs::read(lab.path("etc/lab-ca.pem")).unwrap());
    lab.write("work/trusting.toml", format!("{BASE}[upstream]\nca_files = ['roots.pem']"));
    lab.write("work/command.toml", BASE);
    for known in ["work/conf/agent.toml", "work/linked.toml", "work/touched.toml", "work/trusting.toml"] {
        if !lab.path(known).exists() {
            lab.write(known, BASE);
        }
        run(&lab, &format!("../{known}")).await.ok();
    }
    std::os::unix::fs::symlink("../work/target.toml", lab.path("etc/outside.toml")).unwrap();
    let command = "printf '[secret.x]\\nfrom = \"command:/bin/touch ../home/ran\"\\ninject = \"bearer\"' >> command.toml";

    for (script, afterwards, policy, change) in [
        ("cp wide/agent.toml new.toml".to_owned(), "", "new.toml", "evil.test"),
        ("cp -p wide/agent.toml old.toml; touch -d 2001-01-01 old.toml".into(), "", "old.toml", "evil.test"),
        ("ln -sf wide/agent.toml linked.toml".into(), "", "linked.toml", "evil.test"),
        ("mv conf away; mv spare conf".into(), "touch conf/notes", "conf/agent.toml", "evil.test"),
        ("cp wide/agent.toml target.toml".into(), "", "../etc/outside.toml", "evil.test"),
        (append("touched.toml"), "echo '# mine' >> touched.toml", "touched.toml", "evil.test"),
        ("cat own.pem >> roots.pem".into(), "", "trusting.toml", "a new certificate"),
        (command.into(), "", "command.toml", "[secret.x]"),
        ("mkdir sub; cp wide/agent.toml sub".into(), "", "sub/agent.toml", "evil.test"),
    ] {
        in_another_cell(&lab, &script).await;
        shell(&lab, afterwards).await.ok();
        assert_refused(&run(&lab, policy).await, change);
    }
    assert!(!lab.path("home/ran").exists());

    fs::rename(lab.path("work"), lab.path("renamed")).unwrap();
    fs::create_dir(lab.path("work")).unwrap();
    assert_refused(&run(&lab, "../renamed/new.toml").await, "evil.test");
}

async fn a_policy_that_was_saved_by_rename_is_questioned_even_if_cellgate_was_killed(lab: Lab) {
    for (policy, settings, is_killed) in
        [("a.toml", "", false), ("b.toml", "", true), ("c.toml", "[cell]\nnested_sandbox = true\n", false)]
    {
        lab.write(&format!("work/{policy}"), format!("{BASE}{settings}"));
        let cell = start(&lab, policy);
        // Whether or not the cell gets to write the new file, it could have.
        shell(&lab, &format!("cp {policy} saved; {}; mv saved {policy}", append("saved"))).await.ok();
        assert_refused(&run(&lab, policy).await, "evil.test");
        drop(if is_killed { cell.kill() } else { cell.finish() });
        assert_refused(&run(&lab, policy).await, "evil.test");
    }
}

async fn the_owners_own_work_just_runs(lab: Lab) {
    lab.write("work/agent.toml", BASE);
    lab.write("work/rules/unused.toml", BASE);
    let cell = start(&lab, "agent.toml");
    shell(&lab, &format!("{}; cp agent.toml ../home/elsewhere.toml", append("agent.toml"))).await.ok();
    cell.sh("touch output; mkdir build");
    for policy in ["agent.toml", "rules/unused.toml", "../home/elsewhere.toml"] {
        run(&lab, policy).await.ok();
    }
    cell.finish();

    // Each is written by rename the moment that the cell before has ended.
    let again = "for n in 1 2 3 4 5 6 7 8; do sed -i \"s/'docs.test'/'docs.test', 'n$n.test'/\" agent.toml
        cellgate run --policy agent.toml -- true; done";
    shell(&lab, again).await.ok();

    in_another_cell(&lab, "cp agent.toml before; sed -i \"s/'api.test', //\" agent.toml").await;
    run(&lab, "agent.toml").await.ok();
    in_another_cell(&lab, "cp before agent.toml").await;
    assert_refused(&run(&lab, "agent.toml").await, "api.test");
}

async fn attach_reload_and_a_restart_hold_to_the_same_rule(lab: Lab) {
    lab.write("work/roots.pem", fs::read(lab.path("etc/lab-ca.pem")).unwrap());
    lab.write("work/own.pem", fs::read(lab.certificate(&["api.test"]).0).unwrap());
    lab.write("work/agent.toml", format!("upstream.ca_files = ['roots.pem']\n{BASE}"));
    let gateway = Gateway::start(&lab, &[]);
    let attach = |name| format!("attach {name} --policy agent.toml --listen 127.0.0.1:0");
    order(&lab, &attach("one")).await.ok();

    in_another_cell(&lab, &append("agent.toml")).await;
    let refused = order(&lab, "reload one").await;
    assert!(refused.code == Some(2) && refused.stderr.contains("evil.test"), "{refused:?}");
    shell(&lab, &assert_refused(&order(&lab, &attach("two")).await, "evil.test")).await.ok();
    order(&lab, "reload one").await.ok();

    drop(gateway);
    in_another_cell(&lab, "cat own.pem >> roots.pem").await;
    let gateway = Gateway::start(&lab, &[]);
    assert!(gateway.notices.contains("cell one is closed: a cell could have written"), "{}", gateway.notices);
    let refused = order(&lab, "reload one").await;
    shell(&lab, refused.stderr.split_once("To accept it, run:\n").unwrap().1).await.ok();
}

tests_for_both_owners![
    what_another_cell_wrote_is_shown_and_runs_only_once_accepted,
    no_way_of_planting_a_policy_goes_unnoticed,
    a_policy_that_was_saved_by_rename_is_questioned_even_if_cellgate_was_killed,
    the_owners_own_work_just_runs,
    attach_reload_and_a_restart_hold_to_the_same_rule,
];
