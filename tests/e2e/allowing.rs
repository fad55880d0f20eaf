//! Lifting a denial: by `cellgate allow`, on cellgate's own screen, or all at once after `--observe`.

use std::time::Duration;

use cellgate_lab::{Cell, Finished, Lab, Net, allow, request};
use tokio::net::TcpListener;

use crate::cell_terminal::{PROMPT, Person, RUN};
use crate::gateway::{Gateway, Port, STATE, finish, json, order, until};
use crate::wire::dial_loopback;

async fn allow_from(lab: &Lab, folder: &str, line: &str) -> Finished {
    let mut command = lab.cellgate(&line.split(' ').collect::<Vec<_>>());
    command.current_dir(lab.path(folder));
    finish(command).await
}

async fn a_host_is_allowed_at_once_and_for_later_runs_of_this_project_alone(lab: Lab) {
    let origin = lab.https(443).await;
    lab.write("work/src/deep/file", "");
    lab.write("home/elsewhere/cellgate.toml", "version = 1");
    let cell = lab.start("");
    let denied = cell.fetch("GET https://docs.test/").await;
    assert!(denied.json()["message"].as_str().unwrap().contains("`cellgate allow docs.test`"), "{denied:?}");

    let unconfirmed = allow_from(&lab, "work/src/deep", "allow docs.test").await;
    assert!(unconfirmed.code != Some(0) && unconfirmed.stderr.contains("--private"), "{unconfirmed:?}");
    assert_eq!(cell.fetch("GET https://docs.test/").await.verdict(), "403 host_not_allowed");
    allow_from(&lab, "work/src/deep", "allow docs.test --private").await.ok();
    allow_from(&lab, "work", "allow https://today.test/a/page --private --session").await.ok();
    allow_from(&lab, "work", "allow tool.test --private --program git").await.ok();
    allow_from(&lab, "home/elsewhere", "allow theirs.test --private").await.ok();
    order(&lab, "reload lab").await.ok();

    let verdicts = async |cell: &Cell| {
        let mut verdicts = Vec::new();
        for host in ["docs", "today", "tool", "theirs"] {
            verdicts.push(cell.fetch(&format!("GET https://{host}.test/")).await.verdict());
        }
        verdicts
    };
    assert_eq!(verdicts(&cell).await, ["200", "200", "403 program_not_allowed", "403 host_not_allowed"]);
    assert!(!cell.sh(&format!("cat {}/allowed/*", lab.path(STATE).display())).contains("docs.test"));
    cell.finish().ok();
    let tomorrow = lab.start("");
    assert_eq!(
        verdicts(&tomorrow).await,
        ["200", "403 host_not_allowed", "403 program_not_allowed", "403 host_not_allowed"]
    );
    assert!(tomorrow.finish().stderr.contains("rules that `cellgate allow` saved"));
    assert_eq!(origin.seen().len(), 3);
    assert!(order(&lab, "allow").await.ok().contains("hosts = [\"docs.test\"]"));
    assert!(lab.log().iter().any(|record| record["file"] == "added:this-run"));
}

async fn a_script_gets_json_whether_or_not_a_cell_runs(lab: Lab) {
    let saved = json(&lab, "allow one.test --private --json").await;
    let cell = lab.start("");
    let for_now = json(&lab, "allow two.test --private --session --json").await;
    cell.finish().ok();
    let listed = json(&lab, "allow --json").await;

    assert!(saved[0]["cell"].is_null() && saved[0]["saved"] == listed["saved"], "{saved} {listed}");
    assert!(for_now[0]["cell"] == "lab" && for_now[0]["saved"].is_null(), "{for_now}");
    assert!(
        listed["rules"].as_str().unwrap().contains(saved[0]["rule"].as_str().unwrap().trim()),
        "{listed}"
    );
    let refused = order(&lab, "allow a.test --cell absent --json").await;
    assert!(refused.code != Some(0) && refused.stdout.contains("\"code\""), "{refused:?}");
}

async fn what_is_typed_wrong_changes_nothing(lab: Lab) {
    for (line, said) in [
        ("allow a.test:https", "is not a port"),
        ("allow a.test:0 --private", "port"),
        ("allow 10.1.2.3", "--private"),
        ("allow a\"]\nx.test", "host"),
        ("allow a.test --session", "no cell is running"),
        ("allow a.test --cell absent", "absent"),
    ] {
        let refused = allow_from(&lab, "work", line).await;
        assert!(refused.code != Some(0) && refused.stderr.contains(said), "{line}: {refused:?}");
    }
    assert!(order(&lab, "allow").await.ok().starts_with("Nothing is saved"));
}

async fn it_lifts_no_deny_and_takes_no_edit_of_the_policy_along(lab: Lab) {
    let _origin = lab.https(443).await;
    let cell = lab.start("[[deny]]\nprograms = ['*']\nhosts = ['evil.test']");
    lab.policy(&allow("hosts = ['edited.test']"));

    let allowed = order(&lab, "allow evil.test --private").await;

    assert!(allowed.stderr.contains("denies this"), "{allowed:?}");
    assert_eq!(cell.fetch("GET https://evil.test/").await.verdict(), "403 denied_by_rule");
    assert_eq!(cell.fetch("GET https://edited.test/").await.verdict(), "403 host_not_allowed");
}

async fn an_attached_cell_keeps_its_rules_until_it_is_detached(lab: Lab) {
    let (_origin, gateway) = (lab.https(443).await, Gateway::start(&lab, &[]));
    let port = Port::attach(&lab, "vm", "", "").await;
    order(&lab, "allow docs.test --cell vm --private").await.ok();
    drop(gateway);

    let _gateway = Gateway::start(&lab, &[]);
    assert_eq!(port.get("docs.test").await.verdict(), "200");
    order(&lab, "detach vm").await.ok();
    let namesake = Port::attach(&lab, "vm", "", "").await;
    assert_eq!(namesake.get("docs.test").await.verdict(), "403 host_not_allowed");
}

async fn an_approval_opens_a_private_address_only_with_consent(lab: Lab) {
    let _origin = lab.https(443).await;
    let cell = lab.start("unmatched = 'ask'");
    let owner = async {
        let pending = until(&lab, "pending --json", |list| list[0]["waiting"] == 1).await;
        let approve = format!("approve {}", pending[0]["id"].as_str().unwrap());
        assert!(order(&lab, &approve).await.stderr.contains("--private"));
        order(&lab, &format!("{approve} --private")).await.ok();
    };

    assert_eq!(tokio::join!(cell.fetch("GET https://wiki.test/"), owner).0.verdict(), "200");
}

async fn the_agent_can_read_what_it_may_reach(lab: Lab) {
    let cell = lab.start(&allow("hosts = ['api.test']\nmethods = ['GET']\nsecret = 'key'"));
    order(&lab, "allow host.cellgate.internal:8080").await.ok();
    let get =
        async |path| cell.fetch(&format!("GET http://cellgate.internal/{path}")).await.text().to_owned();

    let policy = get("policy").await;

    assert!(
        policy.contains("- api.test; port 443; by client; GET; secret `key` is added for you"),
        "{policy}"
    );
    assert!(policy.contains("port 8080; by any program") && !policy.contains("127.0.0.0"), "{policy}");
    assert_eq!(get("env").await, format!("export API_KEY='{}'\n", cell.variable("API_KEY").unwrap()));
    assert_eq!(get("ca.pem").await, order(&lab, "ca lab").await.ok());
    let long = request("GET http://cellgate.internal/", &[("filler", &"a".repeat(9000))], "");
    assert_eq!(cell.send(long).await.status, 431);
}

async fn observing_passes_and_marks_what_no_rule_covers_and_nothing_else(lab: Lab) {
    // The origin needs a public address that is not this machine's. It has one in a namespace of the lab's.
    let (origin, outside) = (lab.https(443).await, lab.guest("outside", ""));
    Net::of_lab().add_veth("wan", outside.pid());
    Net::of_lab().add_address("wan", [203, 0, 114, 2].into());
    Net::of(outside.pid()).add_address("eth0", [203, 0, 114, 1].into());
    let listener = Net::of(outside.pid()).within(|| std::net::TcpListener::bind("0.0.0.0:443").unwrap());
    listener.set_nonblocking(true).unwrap();
    tokio::spawn(async move {
        let listener = TcpListener::from_std(listener).unwrap();
        while let Ok((mut near, _)) = listener.accept().await {
            let mut far = dial_loopback(443).await;
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });
    let hosts = "203.0.114.1 docs.test api.test evil.test\n127.0.0.1 wiki.test\n";
    std::fs::write("/etc/hosts", hosts).unwrap();
    let rules = "[[allow]]\nprograms = ['client']\nhosts = ['api.test']\npaths = ['/v1']\nsecret = 'key'\n\
                 [[deny]]\nprograms = ['*']\nhosts = ['evil.test']\n";
    lab.policy(rules);
    let log = lab.path("home/cell.jsonl");
    let cell = Cell::start(lab.cellgate(&[
        "run",
        "--observe",
        "--policy",
        "policy.toml",
        "--log",
        log.to_str().unwrap(),
        "--",
    ]));

    let mut verdicts = Vec::new();
    for url in ["api.test/v1", "api.test/v2", "docs.test/a", "docs.test/b", "evil.test/", "wiki.test/"] {
        verdicts.push(cell.fetch(&format!("GET https://{url}")).await.verdict());
    }
    let ended = cell.finish();

    assert_eq!(verdicts[4..], ["403 denied_by_rule", "403 private_address"]);
    assert_eq!(verdicts[..4], ["200"; 4]);
    let keyed: Vec<_> = origin.seen().iter().map(|seen| seen.headers.contains_key("authorization")).collect();
    assert_eq!(keyed, [true, false, false, false]);
    let marked = lab.log().into_iter().filter(|record| record["observed"] == true);
    assert_eq!(
        marked.map(|record| record["path"].as_str().unwrap().to_owned()).collect::<Vec<_>>(),
        ["/v2", "/a", "/b", "/"]
    );
    assert!(ended.stderr.contains("cellgate policy suggest"), "{ended:?}");
    let suggested = order(&lab, &format!("policy suggest {}", log.display())).await.ok();
    assert!(
        suggested.contains("hosts = [\"docs.test\"]\n") && suggested.contains("paths = [\"/v2\"]"),
        "{suggested}"
    );
    assert!(!suggested.contains("\"/a\"") && !suggested.contains("[\"wiki.test\"]"), "{suggested}");
}

/// Longer than the pause that an answer must follow.
fn think() {
    std::thread::sleep(Duration::from_millis(1500));
}

/// `get HOST` prints the status of a plain request.
fn at_a_shell_in_a_cell(lab: &Lab, policy: &str) -> Person {
    let mut person = Person::at_shell(lab);
    lab.policy(policy);
    lab.write("work/rc", "PS1='cell> '\nget() { exec 3<>/dev/tcp/$1/80; printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3; read -r _ s _ <&3; echo \"got $s\"; }");
    person.types(&format!("{RUN} bash --rcfile rc --noediting\n")).sees("cell> ");
    person
}

fn answer(person: &mut Person, key: &str) {
    person.types("\x1d").sees("q  back to the program");
    think();
    person.types(key);
    if key != "n" {
        person.sees("y  allow it all the same");
        think();
        person.types("y");
    }
    person.sees("\x1b[?1049l");
}

async fn one_key_lifts_a_denial_once_for_the_run_or_always(lab: Lab) {
    let origin = lab.http(80).await;
    let mut person = at_a_shell_in_a_cell(&lab, "");

    for (host, key, status) in
        [("once", "o", 200), ("run", "r", 200), ("always", "a", 200), ("never", "n", 403)]
    {
        person
            .types(&format!("get {host}.test\n"))
            .sees(&format!("{host}.test:80 was denied. Press Ctrl-] to answer"));
        answer(&mut person, key);
        person.types(&format!("get {host}.test\n")).sees(&format!("got {status}"));
    }
    person.types("get once.test\n").sees("once.test:80 awaits your answer");
    answer(&mut person, "n");
    person.sees("got 403");
    person.types("exit\n").sees(PROMPT);

    person.types(&format!("{RUN} bash --rcfile rc --noediting\n")).sees("cell> ");
    person.types("get always.test\n").sees("got 200");
    person.types("get run.test\n").sees("got 403");
    assert_eq!(origin.seen().len(), 4);
}

async fn neither_the_cell_nor_typing_meant_for_it_answers(lab: Lab) {
    let origin = lab.http(80).await;
    let mut person = at_a_shell_in_a_cell(&lab, &allow("programs = ['*']\nhosts = ['a.test']"));
    // With nothing waiting, the key is the program's.
    person.types("head -c 1 | od -An -tx1\n").sees("tx1\r\n");
    person.types("\x1d");
    think();
    person.types("\n").sees(" 1d");
    person.types("get a.test\n").sees("Press Ctrl-]");

    // The cell prints the key, a terminal's reply has it, and the owner pastes it.
    person.types("printf '\\035a'; cat >/dev/null; echo d''one\n").sees("\x1da");
    person.types("\x1b]l\x1d\x1b\\\x1b[200~\x1d\x1b[201~\n\x04");
    assert!(!person.sees("done").contains("\x1b[?1049h"));
    // The owner opens the screen in the midst of a sentence.
    person.types("\x1d").sees("q  back to the program");
    person.types("a really long answer, or");
    person.sees("q  back to the program");
    think();
    assert!(!person.types("q").sees("\x1b[?1049l").contains("all the same"));

    person.types("get a.test\n").sees("got 403");
    assert_eq!(origin.seen().len(), 0);
}

async fn a_full_screen_program_is_not_drawn_over_and_is_asked_to_draw_again(lab: Lab) {
    let mut person = at_a_shell_in_a_cell(&lab, "");
    let program = "(trap 'echo re''drawn' WINCH; stty raw -echo; printf '\\033[?1049h\\033[3;'; get a.test >/dev/null; sleep 1; \
                   printf '4Hmid''dle'; for i in $(seq 300); do sleep .1; done)\n";

    person.types(program).sees("\x1b[?1049h");

    assert_eq!(person.sees("middle"), "\x1b[3;4Hmiddle");
    let signal = person.sees("\x07\x07");
    assert!(
        signal.starts_with("\x1b[22;2t\x1b]2;cellgate: a.test:80 was denied") && !signal.contains('\n'),
        "{signal:?}"
    );
    person.types("\x1b[93;5u").sees("q  back to the program");
    assert!(!person.types("\x1b").sees("redrawn").contains("\x1b[?1049l"));
}

cellgate_lab::tests![
    a_host_is_allowed_at_once_and_for_later_runs_of_this_project_alone,
    a_script_gets_json_whether_or_not_a_cell_runs,
    what_is_typed_wrong_changes_nothing,
    it_lifts_no_deny_and_takes_no_edit_of_the_policy_along,
    an_attached_cell_keeps_its_rules_until_it_is_detached,
    an_approval_opens_a_private_address_only_with_consent,
    the_agent_can_read_what_it_may_reach,
    observing_passes_and_marks_what_no_rule_covers_and_nothing_else,
    one_key_lifts_a_denial_once_for_the_run_or_always,
    neither_the_cell_nor_typing_meant_for_it_answers,
    a_full_screen_program_is_not_drawn_over_and_is_asked_to_draw_again,
];
