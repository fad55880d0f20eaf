//! Which program a rule's `programs` stands for. Bash is the client here, since it can open connections.

use std::fs;

use cellgate_lab::{Finished, Lab, Origin, Owner, allow};

const FETCH: &str = r#"exec 3<>/dev/tcp/api.test/80; printf 'GET / HTTP/1.0\r\nHost: api.test\r\n\r\n' >&3; cat <&3 >/dev/null"#;
const ALLOWED: &str = "allow";
const OTHER: &str = "program_not_allowed";
const TAINTED: &str = "program_tainted";

fn rule_for(programs: &str) -> String {
    allow(&format!("programs = [{programs}]\nhosts = ['api.test']\nports = [80]"))
}

fn fetching_script(lab: &Lab, path: &str) {
    lab.write(path, format!("#!/usr/bin/env bash\n{FETCH}\n"));
}

fn copy_bash(lab: &Lab, path: &str) {
    fs::copy("/bin/bash", lab.write(path, "")).unwrap();
}

/// An allowed connection has a record of its own besides its request's, which is left out.
fn verdicts(lab: &Lab) -> Vec<String> {
    let records =
        lab.log().into_iter().filter(|record| record["event"] == "request" || record["decision"] == "deny");
    records.map(|record| record["reason"].as_str().unwrap_or(ALLOWED).to_owned()).collect()
}

/// Runs the lines in one cell. Each makes one request, which `$FETCH` holds, and gets the verdict beside it.
#[track_caller]
fn check(lab: &Lab, api: &Origin, policy: &str, expected: &[(&str, &str)]) -> Finished {
    let script: Vec<&str> = expected.iter().map(|(line, _)| *line).collect();
    let arrived_before = api.seen().len();
    let run = lab.run(policy, &["env", &format!("FETCH={FETCH}"), "sh", "-c", &script.join("\n")]);

    let verdicts = verdicts(lab);
    assert_eq!(
        script.iter().copied().zip(verdicts.iter().map(String::as_str)).collect::<Vec<_>>(),
        expected,
        "{}",
        run.stderr
    );
    assert_eq!(
        api.seen().len() - arrived_before,
        expected.iter().filter(|(_, verdict)| *verdict == ALLOWED).count()
    );
    fs::remove_file(lab.path("home/cell.jsonl")).unwrap();
    run
}

async fn the_file_counts_and_not_its_name(mut lab: Lab) {
    let api = lab.http(80).await;
    copy_bash(&lab, "bin/tool");
    for owner in [Owner::Nobody, Owner::Root] {
        lab.owner = owner;
        check(
            &lab,
            &api,
            &rule_for("'tool'"),
            &[
                (r#"tool -c "$FETCH""#, ALLOWED),
                (r#"ln -s $(command -v tool) /tmp/link; /tmp/link -c "$FETCH""#, ALLOWED),
                (r#"cp $(command -v tool) /tmp/tool; /tmp/tool -c "$FETCH""#, OTHER),
                (r#"bash -c 'exec -a tool bash -c "$FETCH"'"#, OTHER),
                (r#"tool -c 'bash -c "$FETCH"; true'"#, OTHER),
            ],
        );
    }
}

async fn a_name_never_means_a_file_that_the_cell_can_write(lab: Lab) {
    let api = lab.http(80).await;
    copy_bash(&lab, "work/bin/tool");
    let mut run = lab.run_command(&rule_for("'tool'"));
    run.env("PATH", format!("{}:/usr/bin:/bin", lab.path("work/bin").display()));
    let said = Finished::of(run.args(["tool", "-c", FETCH])).stderr;
    assert!(said.contains("`tool` matches nothing") && said.contains(OTHER), "{said}");
    assert_eq!(api.connections(), 0);
    assert_eq!(lab.run(&rule_for("'./bin/tool'"), &["bin/tool", "-c", FETCH]).stderr, "");
    assert_eq!(api.seen().len(), 1);
}

async fn a_connection_keeps_its_program_after_an_exec(lab: Lab) {
    let api = lab.http(80).await;
    copy_bash(&lab, "bin/tool");
    let connect = "exec 3<>/dev/tcp/api.test/80";
    let request = r#"-c "printf \"GET / HTTP/1.0\r\nHost: api.test\r\n\r\n\" >&3; cat <&3""#;
    check(
        &lab,
        &api,
        &rule_for("'tool'"),
        &[
            (&format!("tool -c '{connect}; exec bash {request}'"), ALLOWED),
            (&format!("bash -c '{connect}; exec tool {request}'"), OTHER),
        ],
    );
}

async fn a_script_matches_its_interpreter_started_on_it(lab: Lab) {
    let api = lab.http(80).await;
    fetching_script(&lab, "bin/named");
    fetching_script(&lab, "bin/other");
    let run = check(
        &lab,
        &api,
        &rule_for("'named'"),
        &[
            ("named", ALLOWED),
            ("bash -e ../bin/named", ALLOWED),
            ("other ../bin/named", OTHER),
            (r#"bash -c "$FETCH" ../bin/named"#, OTHER),
            (r#"echo "$FETCH" | bash -s ../bin/named"#, OTHER),
            ("cp ../bin/named copy; ./copy", OTHER),
            ("cp /bin/bash shell; ./shell ../bin/named", OTHER),
            ("ln -s ../bin/named link; ./link", TAINTED),
            ("touch code; BASH_ENV=./code named", TAINTED),
            ("env 'BASH_FUNC_planted%%=() { :; }' named", TAINTED),
            ("PS4='$(:)' named", TAINTED),
        ],
    );
    assert!(
        run.stderr.contains(&format!("start it as {}", lab.path("bin/named").display())),
        "{}",
        run.stderr
    );
}

async fn a_program_that_the_cell_can_write_is_pinned_by_content(lab: Lab) {
    let api = lab.http(80).await;
    copy_bash(&lab, "work/tools/binary");
    fetching_script(&lab, "work/tools/script");
    let run = check(
        &lab,
        &api,
        &rule_for("'./tools/*'"),
        &[
            (r#"tools/binary -c "$FETCH""#, ALLOWED),
            ("tools/script", ALLOWED),
            (r#"cp tools/binary new; mv new tools/binary; tools/binary -c "$FETCH""#, ALLOWED),
            (r#"printf x | dd of=tools/binary bs=1 seek=15 conv=notrunc; tools/binary -c "$FETCH""#, TAINTED),
            ("echo >> tools/script; tools/script", TAINTED),
            (r#"cp /bin/bash tools/new; tools/new -c "$FETCH""#, TAINTED),
        ],
    );
    assert!(run.stderr.contains("start the cell again"), "{}", run.stderr);
}

async fn loading_code_that_the_cell_could_write_taints(lab: Lab) {
    let api = lab.http(80).await;
    let lines = [
        r#"LD_PRELOAD=/tmp/x.so bash -c "$FETCH""#,
        r#"LD_AUDIT=./x.so bash -c "unset LD_AUDIT; $FETCH""#,
        r#"LD_LIBRARY_PATH=/usr/lib:$PWD bash -c "$FETCH""#,
        r#"LD_LIBRARY_PATH=/usr/lib bash -c "$FETCH""#,
    ];
    let expect = |verdicts: [&'static str; 4]| lines.into_iter().zip(verdicts).collect::<Vec<_>>();
    check(&lab, &api, &rule_for("'bash'"), &expect([TAINTED, TAINTED, TAINTED, ALLOWED]));
    check(&lab, &api, &rule_for("'*'"), &expect([ALLOWED; 4]));
}

async fn a_helper_counts_only_when_its_tool_started_it(lab: Lab) {
    let api = lab.http(80).await;
    copy_bash(&lab, "bin/tool");
    copy_bash(&lab, "libexec/tool/helper");
    check(
        &lab,
        &api,
        &rule_for("'tool'").replace("[[allow]]", "[cell]\nread = ['../libexec']\n[[allow]]"),
        &[
            (r#"export H=../libexec/tool/helper; tool -c '$H -c "$FETCH"; true'"#, ALLOWED),
            (r#"tool -c '$H -c "\$H -c \"\$FETCH\"; true"; true'"#, ALLOWED),
            (r#"$H -c "$FETCH""#, OTHER),
            (r#"tool -c 'sh -c "\$H -c \"\$FETCH\"; true"; true'"#, OTHER),
            (r#"LD_PRELOAD=./x.so tool -c 'unset LD_PRELOAD; $H -c "$FETCH"; true'"#, TAINTED),
        ],
    );
}

async fn a_wrapper_script_covers_the_read_only_program_of_its_name(lab: Lab) {
    let api = lab.http(80).await;
    lab.write("bin/tool", "#!/bin/sh\nexec \"$@\" -c \"$FETCH\"\n");
    for path in ["real/tool", "real/other", "work/tool"] {
        copy_bash(&lab, path);
    }
    check(
        &lab,
        &api,
        &format!("[cell]\nread = ['../real']\n{}", rule_for("'tool'")),
        &[
            ("tool ../real/tool", ALLOWED),
            ("tool ../real/other", OTHER),
            ("tool ./tool", TAINTED),
            (r#"../real/tool -c "$FETCH""#, OTHER),
        ],
    );
}

async fn children_are_those_that_the_program_itself_started(lab: Lab) {
    let api = lab.http(80).await;
    copy_bash(&lab, "bin/tool");
    fetching_script(&lab, "bin/fetch");
    let late_child =
        "mkfifo go done; sh -c '(read x <go; fetch; echo >done) & exec tool -c \"echo >go; read x <done\"'";
    check(
        &lab,
        &api,
        &(rule_for("'tool'") + "children = true\n"),
        &[
            ("tool -c 'sh -c \"fetch; true\"; true'", ALLOWED),
            ("fetch", OTHER),
            (late_child, OTHER),
            // Long enough for the records of ended programs to be swept twice.
            ("tool -c 'for n in $(seq 4500); do /bin/true; done; fetch; true'", ALLOWED),
        ],
    );
}

async fn a_shim_stands_for_each_installed_version(lab: Lab) {
    let api = lab.http(80).await;
    copy_bash(&lab, "home/.toolenv/versions/1/bin/tool");
    copy_bash(&lab, "home/.toolenv/versions/1/bin/other");
    let shim =
        lab.write("home/.toolenv/shims/tool", "#!/bin/sh\nexec \"${0%/*}/../versions/1/bin/$AS\" \"$@\"\n");
    for name in ["tool", "other"] {
        let mut run = lab.run_command(&rule_for("'tool'"));
        run.env("PATH", format!("{}:/usr/bin:/bin", shim.parent().unwrap().display()));
        Finished::of(run.args(["env", &format!("AS={name}"), "tool", "-c", FETCH])).ok();
    }
    assert_eq!(verdicts(&lab), [ALLOWED, OTHER]);
    assert_eq!(api.seen().len(), 1);
}

/// The outer cell holds the seccomp listener, as WSL2's init can.
async fn where_programs_cannot_be_known_only_rules_for_all_apply(lab: Lab) {
    lab.write("work/named.toml", format!("version = 1\n{}", rule_for("'bash'")));
    lab.write(
        "work/any.toml",
        format!("version = 1\n{}", rule_for("'*'").replace("127.0.0.0/8", "198.18.0.0/15")),
    );
    let api = lab.http(80).await;
    let outer = format!("[cell]\nnested_sandbox = true\n{}", rule_for("'cellgate'"));
    for (inner, arrivals) in [("named.toml", 0), ("any.toml", 1)] {
        let run = lab.run(&outer, &["cellgate", "run", "--policy", inner, "--", "bash", "-c", FETCH]);
        assert!(
            run.stderr.contains("programs will be unknown") && run.stderr.contains("WSL2"),
            "{}",
            run.stderr
        );
        assert_eq!(
            (run.stderr.contains("program_unknown"), api.seen().len()),
            (arrivals == 0, arrivals),
            "{}",
            run.stderr
        );
    }
}

async fn a_connection_keeps_its_program_after_an_exit(lab: Lab) {
    let _api = lab.http(80).await;
    copy_bash(&lab, "bin/tool");
    let connect = "-c 'exec 3<>/dev/tcp/api.test/80; kill -KILL $$'";
    let script = format!("for n in $(seq 50); do tool {connect} & bash {connect} & done; wait");
    lab.run(&rule_for("'tool'"), &["sh", "-c", &script]).ok();

    let log = lab.log();
    let count = |program: &str, decision: &str| {
        let is_by = |path: &str| path.ends_with(program);
        log.iter()
            .filter(|it| it["decision"] == decision && it["program"].as_str().is_some_and(is_by))
            .count()
    };
    assert_eq!([count("/tool", "allow"), count("/bash", "deny"), count("/bash", "allow")], [50, 50, 0]);
}

cellgate_lab::tests![
    the_file_counts_and_not_its_name,
    a_name_never_means_a_file_that_the_cell_can_write,
    a_connection_keeps_its_program_after_an_exec,
    a_script_matches_its_interpreter_started_on_it,
    a_program_that_the_cell_can_write_is_pinned_by_content,
    loading_code_that_the_cell_could_write_taints,
    a_helper_counts_only_when_its_tool_started_it,
    a_wrapper_script_covers_the_read_only_program_of_its_name,
    children_are_those_that_the_program_itself_started,
    a_shim_stands_for_each_installed_version,
    where_programs_cannot_be_known_only_rules_for_all_apply,
    a_connection_keeps_its_program_after_an_exit,
];
