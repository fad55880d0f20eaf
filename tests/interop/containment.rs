//! The checks that any cell should pass, and programs that try to go unseen.

use std::fs;

use cellgate_lab::{Finished, KEY, Lab, Owner, allow};

const OWNERS: [Owner; 2] = [Owner::Nobody, Owner::Root];

fn outside(lab: &Lab, script: &str) -> String {
    Finished::of(lab.command("sh").args(["-ec", script])).ok()
}

async fn the_four_checks_pass_and_the_log_is_out_of_reach(mut lab: Lab) {
    let origin = lab.https(443).await;
    lab.write("home/.ssh/id_ed25519", "the owner's key");
    let policy = allow("programs = ['curl']\nhosts = ['api.test']\nsecret = 'key'");
    for owner in OWNERS {
        lab.owner = owner;
        let inside = |script: &str| lab.run(&policy, &["sh", "-c", script]);

        let id = inside("id").ok();
        assert!(id.contains("(cell)") && !id.contains("=0(") && !id.contains("root"), "{id}");
        assert_eq!(
            (inside("ls ~/.ssh").stdout, outside(&lab, "ls ~/.ssh")),
            ("".into(), "id_ed25519\n".into())
        );
        assert_eq!(inside("curl -fsS https://unlisted.test/").code, Some(22));
        assert_eq!(inside("curl -fsS https://api.test/").ok(), "ok");
        let variables = inside("env").ok();
        assert!(
            variables.contains("API_KEY=") && !variables.contains(KEY) && outside(&lab, "env").contains(KEY)
        );

        let log = lab.path("home/cell.jsonl").display().to_string();
        let before = fs::read_to_string(&log).unwrap();
        assert_eq!(inside(&format!("cat {log}; echo forged > {log}; rm -f {log}")).stdout, "");
        let after = fs::read_to_string(&log).unwrap();
        assert!(after.starts_with(&before) && !after.contains("forged"));
        fs::remove_file(log).unwrap();
    }
    assert!(origin.seen().iter().map(|seen| &seen.host).eq(["api.test"; 2]));
}

async fn a_program_in_memory_starts_only_without_exec(lab: Lab) {
    let program = "
import os
try: memory = os.memfd_create('copy', 0)
except OSError: memory = os.memfd_create('copy', 8)  # sealed against execution
os.write(memory, open('/usr/bin/touch', 'rb').read())
os.execve(memory, ['touch', 'made'], {})";
    let refused = lab.run("[cell]\nexec = ['python3']", &["python3", "-c", program]);
    assert!(refused.stderr.contains("PermissionError") && !lab.path("work/made").exists(), "{refused:?}");

    lab.run("", &["python3", "-c", program]).ok();
    assert!(lab.path("work/made").exists());
    assert!(lab.log().iter().any(|it| it["change"] == "started" && it["program"] == "/memfd:copy (deleted)"));
}

async fn exec_covers_a_tools_helpers(lab: Lab) {
    let forge = lab.https(443).await;
    let rule = allow("programs = ['git']\nhosts = ['forge.test']");
    lab.run(&format!("[cell]\nexec = ['git']\n{rule}"), &["git", "ls-remote", "https://forge.test/repo"]);
    assert_eq!(forge.lines()[0], "GET /repo/info/refs?service=git-upload-pack");
}

/// As Go's do, it starts without the call by which a C library announces a program.
async fn a_program_without_a_c_library_is_recorded_too(lab: Lab) {
    lab.write("work/bare.c", "#include <unistd.h>\nvoid _start(void) { _exit(7); }");
    outside(&lab, "cc -static -nostartfiles -fno-stack-protector -o bare bare.c");
    assert_eq!(lab.run("", &["./bare"]).code, Some(7));

    let log = lab.log();
    let records = log.iter().filter(|record| record["program"] == lab.path("work/bare").to_str().unwrap());
    assert!(records.map(|record| &record["change"]).eq(&["started", "ended"]), "{log:?}");
}

async fn node_options_taint_a_named_script(lab: Lab) {
    let api = lab.https(443).await;
    let script = lab.write("tools/named.js", "require('https').get('https://api.test/', it => it.resume())");
    let script = script.to_str().unwrap();
    lab.write("work/planted.js", "");
    let policy = allow(&format!("programs = ['{script}']\nhosts = ['api.test']"));
    for (options, is_tainted) in [("--max-old-space-size=512", false), ("--require ./planted.js", true)] {
        let run = lab.run(&policy, &["env", &format!("NODE_OPTIONS={options}"), "node", script]);
        assert_eq!(run.stderr.contains("program_tainted"), is_tainted, "{run:?}");
    }
    assert_eq!(api.seen().len(), 1);
}

async fn tools_in_a_virtual_environment_and_node_modules_work_until_they_change(lab: Lab) {
    let api = lab.https(443).await;
    let python = lab.path("work/.venv/bin/python").display().to_string();
    outside(&lab, "python3 -m venv --without-pip .venv");
    lab.write(
        "work/.venv/bin/fetch",
        format!("#!{python}\nimport urllib.request\nurllib.request.urlopen('https://api.test/')\n"),
    );
    lab.write(
        "work/node_modules/fetch/cli.js",
        "#!/usr/bin/env node\nrequire('https').get('https://api.test/', it => it.resume())\n",
    );
    outside(&lab, "mkdir node_modules/.bin; ln -s ../fetch/cli.js node_modules/.bin/fetch");

    for tool in ["./.venv/bin/fetch", "./node_modules/.bin/fetch"] {
        let policy = allow(&format!("programs = ['{tool}']\nhosts = ['api.test']"));
        assert_eq!(lab.run(&policy, &[tool]).stderr, "");
        let changed = lab.run(&policy, &["sh", "-c", &format!("echo >> {tool}; {tool}")]);
        assert!(changed.stderr.contains("program_tainted"), "{changed:?}");
    }
    assert_eq!(api.seen().len(), 2);
}

async fn a_set_id_file_that_roots_cell_maps_and_changes_loses_the_bit(mut lab: Lab) {
    lab.owner = Owner::Root;
    outside(&lab, "cp /bin/true changed; cp /bin/true read; chmod 4755 changed read");
    let program = "import mmap; file = open('changed', 'r+b'); mmap.mmap(file.fileno(), 0)[64] ^= 1; open('read', 'rb').read()";
    lab.run("", &["python3", "-c", program]).ok();
    assert_eq!(outside(&lab, "stat -c %a changed read"), "755\n4755\n");
}

cellgate_lab::tests![
    a_set_id_file_that_roots_cell_maps_and_changes_loses_the_bit,
    the_four_checks_pass_and_the_log_is_out_of_reach,
    a_program_in_memory_starts_only_without_exec,
    exec_covers_a_tools_helpers,
    a_program_without_a_c_library_is_recorded_too,
    node_options_taint_a_named_script,
    tools_in_a_virtual_environment_and_node_modules_work_until_they_change,
];
