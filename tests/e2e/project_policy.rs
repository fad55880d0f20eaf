//! A project's own policy is used from any of its folders, once the owner has accepted it.

use cellgate_lab::{Cell, Finished, Lab};

use crate::cell_terminal::Person;
use crate::gateway::{allow_any, order, shell};

fn write(lab: &Lab, rest: &str) {
    let roots = format!("[upstream]\nca_files = [{:?}]\n", lab.path("etc/lab-ca.pem"));
    lab.write("work/cellgate.toml", format!("version = 1\n{rest}\n{roots}"));
}

/// Gives the command that accepts it.
#[track_caller]
fn assert_refused(run: &Finished, change: &str) -> String {
    assert!(run.code == Some(125) && run.stdout.is_empty() && run.stderr.contains(change), "{run:#?}");
    run.stderr.split_once("To accept it, run:\n").unwrap().1.to_owned()
}

async fn accept(lab: &Lab) {
    shell(lab, &assert_refused(&order(lab, "run -- true").await, "cellgate.toml")).await.ok();
}

async fn it_is_accepted_once_and_again_only_when_it_widens(lab: Lab) {
    let fetched = lab.path("home/fetched");
    let secret = format!("[secret.key]\nfrom = 'command:touch {}'\ninject = 'bearer'", fetched.display());
    write(&lab, &secret);
    assert_refused(&order(&lab, "run -- echo started").await, "[secret.key]");
    assert!(!fetched.exists());
    assert_eq!(order(&lab, "run --no-policy -- echo started").await.ok(), "started\n");

    write(&lab, &allow_any("hosts = ['api.test', 'docs.test']"));
    let stale = assert_refused(&order(&lab, "run -- echo started").await, "+ any program -> api.test");
    write(&lab, &allow_any("hosts = ['api.test', 'docs.test', 'more.test']"));
    let command = assert_refused(&shell(&lab, &stale).await, "more.test");
    assert_eq!(shell(&lab, &command).await.ok(), "started\n");
    order(&lab, "run -- true").await.ok();

    write(&lab, &allow_any("hosts = ['docs.test', 'api.test'] # narrower"));
    order(&lab, "run -- true").await.ok();
    write(&lab, &allow_any("hosts = ['api.test', 'docs.test', 'evil.test']"));
    let refused = order(&lab, "run --preset npm -- echo started").await;
    assert_refused(&refused, "+ any program -> evil.test");
    assert!(!refused.stderr.contains("docs.test") && !refused.stderr.contains("npmjs"), "{refused:#?}");
}

async fn it_means_the_same_from_any_folder_and_joins_a_preset(lab: Lab) {
    let api = lab.https(443).await;
    write(&lab, &format!("{}[cell]\nhide = ['./private']", allow_any("hosts = ['api.test']")));
    lab.write("work/private/notes", "notes");
    lab.write("work/deep/down/file", "");
    accept(&lab).await;

    let mut run = lab.cellgate(&["run", "--preset", "npm", "--"]);
    run.current_dir(lab.path("work/deep/down"));
    let cell = Cell::start(run);
    assert_eq!(
        cell.sh("ls; echo made > ../../made; cat ../../private/notes 2>/dev/null || echo hidden").trim(),
        "file\nhidden"
    );
    assert_eq!(cell.fetch("GET https://api.test/").await.text(), "ok");
    assert_eq!(cell.fetch("PUT https://registry.npmjs.org/a").await.verdict(), "403 request_not_allowed");
    cell.finish();
    assert!(lab.path("work/made").exists() && api.lines() == ["GET /"]);
}

async fn neither_an_empty_one_nor_a_preset_hides_what_is_accepted(lab: Lab) {
    lab.write("work/cellgate.toml", "version = 1");
    lab.write("work/deep/file", "");
    let below = shell(&lab, "cd deep; cellgate run -- echo started").await;
    assert_refused(&below, &format!("+ [cell] write = {}\n", lab.path("work").display()));
    accept(&lab).await;

    lab.write("work/cellgate.toml", "version = 1\ninclude = ['preset:pypi']");
    assert_refused(&order(&lab, "run --preset pypi -- echo started").await, "pypi.org");
}

async fn one_that_held_the_cell_back_does_not_go_unseen(lab: Lab) {
    write(&lab, "[cell]\nhide = ['./private']");
    lab.write("work/private/notes", "notes");
    accept(&lab).await;
    std::fs::remove_file(lab.path("work/cellgate.toml")).unwrap();

    assert_refused(&shell(&lab, "cd private; cellgate run -- cat notes").await, "cellgate.toml is gone");
    let command = assert_refused(&order(&lab, "run -- cat private/notes").await, "which `hide` forbids");
    assert_eq!(shell(&lab, &command).await.ok(), "notes");
    order(&lab, "run -- true").await.ok();
}

async fn a_repository_that_a_cell_makes_does_not_hide_it(lab: Lab) {
    lab.write("work/sub/hidden", "private");
    write(&lab, "[cell]\nhide = ['./sub/hidden']");
    accept(&lab).await;
    order(&lab, "run -- mkdir sub/.git").await.ok();

    let run = shell(&lab, "cd sub; cellgate run -- sh -c 'cat hidden; echo ran'").await;

    assert!(lab.path("work/sub/.git").exists());
    assert_eq!(run.ok(), "ran\n");
}

async fn at_a_terminal_the_owner_is_asked(lab: Lab) {
    write(&lab, &allow_any("hosts = ['api.test']"));
    let mut person = Person::at_shell(&lab);
    // What is typed ahead is no answer.
    let shown = person.types("cellgate run -- echo star''ted\ny\n").sees("[y/N] ");
    assert!(shown.contains("+ any program -> api.test"), "{shown}");
    person.types("\n").sees("nothing was started");
    person.types("cellgate run -- echo star''ted\n").sees("[y/N] ");
    person.types("y\n").sees("started");
    assert_eq!(order(&lab, "run -- echo again").await.ok(), "again\n");
}

cellgate_lab::tests![
    it_is_accepted_once_and_again_only_when_it_widens,
    it_means_the_same_from_any_folder_and_joins_a_preset,
    neither_an_empty_one_nor_a_preset_hides_what_is_accepted,
    one_that_held_the_cell_back_does_not_go_unseen,
    a_repository_that_a_cell_makes_does_not_hide_it,
    at_a_terminal_the_owner_is_asked,
];
