//! The host's services and devices in a cell, and the owner's ways into one.

use std::process::Stdio;

use cellgate_lab::{Cell, Finished, KEY, Lab, Owner, allow};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::cell_terminal::Person;
use crate::gateway::{json, order, shell};
use crate::owner_only::{dial_as, server_in};

const OWNERS: [Owner; 2] = [Owner::Nobody, Owner::Root];

async fn a_forwarded_port_is_the_hosts_and_needs_a_rule_for_its_program(mut lab: Lab) {
    let (origin, other) = (lab.http(80).await, lab.http(8001).await);
    let stranger = lab.copy_client("bin/stranger");
    let rule = allow("hosts = ['host.cellgate.internal']\nports = [80]\nsecret = 'key'\nplaintext = true");
    for owner in OWNERS {
        lab.owner = owner;
        let cell = lab.start(&format!("{rule}[cell]\nforward = [80, 8001]"));
        for host in ["localhost", "127.0.0.1", "[::1]"] {
            assert_eq!(cell.fetch(&format!("GET http://{host}/")).await.text(), "ok");
        }
        let as_stranger = cell.as_program(&stranger, cell.fetch("GET http://localhost/")).await;
        assert_eq!(as_stranger.verdict(), "403 program_not_allowed");
        assert_eq!(cell.fetch("GET http://localhost:8001/").await.verdict(), "403 port_not_allowed");
        assert!(cell.tcp("127.0.0.2:80").is_err());
        assert!(!cell.finish().stderr.contains("localhost of its own"));
    }
    assert!(origin.seen().iter().all(|seen| seen.header("authorization") == format!("Bearer {KEY}")));
    assert_eq!((origin.seen().len(), other.connections()), (6, 0));
    assert_eq!(lab.decisions()[0], "allow host.cellgate.internal:80");
}

async fn a_refusal_on_localhost_is_explained_where_the_host_listens(lab: Lab) {
    let hosts = (lab.http(5432).await, lab.http(3000).await);
    let cell = lab.start("");
    let _own = server_in(&cell);
    assert!(cell.tcp("127.0.0.1:5432").is_err() && cell.tcp("127.0.0.1:5433").is_err());
    cell.tcp("127.0.0.1:3000").unwrap();

    let said = cell.finish().stderr;

    assert!(said.contains("forward = [5432]") && !said.contains("5433") && !said.contains("3000"), "{said}");
    assert_eq!(hosts.0.connections(), 0);
}

/// Whether a visitor to this port of the host meets the server on port 3000 of the cell.
async fn assert_leads_to(port: &serde_json::Value, server: &tokio::net::TcpListener) {
    let mut visitor = dial_as(0, &format!("127.0.0.1:{}", port["host"])).await.unwrap();
    server.accept().await.unwrap().0.write_u8(7).await.unwrap();
    assert_eq!(visitor.read_u8().await.unwrap(), 7);
}

async fn two_cells_publish_one_port_and_each_says_where(lab: Lab) {
    lab.policy("[cell]\npublish = ['5174:3000']");
    let start = |name| Cell::start(lab.cellgate(&["run", "--policy", "policy.toml", "--name", name, "--"]));
    let cells = [start("a"), start("b")];
    let status = json(&lab, "status --json").await;
    let ports = [0, 1].map(|number| status["cells"][number]["published"][0].clone());
    assert!(ports[0]["host"] == 5174 && ports[1]["host"] != 5174, "{status}");
    assert!(order(&lab, "publish 3000").await.stderr.contains("Name one of: a, b"));
    for (cell, port) in cells.into_iter().zip(ports) {
        assert_leads_to(&port, &server_in(&cell)).await;
        let said = cell.finish().stderr;
        assert!(
            said.contains(&format!("port 3000 of the cell is at localhost:{}\n", port["host"])),
            "{said}"
        );
    }
}

async fn a_running_cell_gets_a_port_until_it_is_revoked(lab: Lab) {
    let cell = lab.start("[cell]\nforward = [5432]");
    let server = server_in(&cell);
    for _ in 0..2 {
        assert_eq!(
            order(&lab, "publish 4000:3000").await.ok(),
            "port 3000 of the cell is at localhost:4000\n"
        );
    }
    assert_leads_to(&serde_json::json!({"host": 4000}), &server).await;
    assert!(lab.log().iter().any(|record| record["event"] == "inbound" && record["port"] == 3000));
    for (line, status, cause) in
        [("5432", 2, "forward"), ("3000 --cell other", 4, "no cell is named"), ("a:b", 2, "HOST:CELL")]
    {
        let refused = order(&lab, &format!("publish {line}")).await;
        assert!(refused.code == Some(status) && refused.stderr.contains(cause), "{refused:?}");
    }
    order(&lab, "revoke lab").await.ok();
    assert!(order(&lab, "publish 3001").await.stderr.contains("revoked"));
}

async fn a_shell_has_the_cells_files_confinement_identity_and_record(mut lab: Lab) {
    let _origin = lab.http(80).await;
    lab.write("home/private", "private");
    let rule =
        allow("programs = ['bash']\nhosts = ['api.test']\nports = [80]\nsecret = 'key'\nplaintext = true");
    let state = "cat /tmp/note ~/private 2>/dev/null; grep -E 'Cap|Seccomp|NoNewPrivs' /proc/self/status; cat /proc/self/cgroup
                 readlink /proc/self/ns/*; ls /proc/self/fd; echo $API_KEY $LAB_KEY";
    let get = "exec 3<>/dev/tcp/api.test/80; printf 'GET / HTTP/1.0\\r\\nHost: api.test\\r\\n\\r\\n' >&3; head -1 <&3";
    for (owner, nested) in [(Owner::Nobody, false), (Owner::Nobody, true), (Owner::Root, false)] {
        lab.owner = owner;
        let cell = lab.start(&format!("{rule}[cell]\nnested_sandbox = {nested}"));
        cell.sh("echo note > /tmp/note; cp /bin/bash /tmp/copy");
        let inside = async |words: &[&str]| {
            let mut command = lab.cellgate(&["shell", "--"]);
            command.args(words);
            crate::gateway::finish(command).await
        };
        let seen = inside(&["sh", "-c", state]).await.ok();
        assert!(seen.starts_with("note\n") && seen.contains("Seccomp:\t2") && !seen.contains(KEY), "{seen}");
        assert_eq!(seen.trim(), cell.sh(&format!("set +e; {state}")).trim());
        assert!(inside(&["bash", "-c", get]).await.ok().contains(" 200 "));
        assert!(inside(&["/tmp/copy", "-c", get]).await.ok().contains(" 403 "));
        assert_eq!(
            shell(&lab, "echo 'echo piped; exit 3' | cellgate shell lab || echo $?").await.ok(),
            "piped\n3\n"
        );
        assert_eq!(inside(&["no-such-program"]).await.code, Some(127));
        cell.finish().ok();
    }
    assert!(lab.log().iter().any(|record| record["event"] == "exec" && record["program"] == "/tmp/copy"));
    assert_eq!(order(&lab, "shell").await.code, Some(125));
}

async fn a_shell_keeps_to_exec_and_neither_outlives_the_cell_nor_ends_it(lab: Lab) {
    let cell = lab.start("[cell]\nexec = ['client', 'cat']");
    assert_eq!(order(&lab, "shell").await.code, Some(126));
    let [mut killed, mut left] = [(); 2].map(|()| {
        use std::io::{Read, Write};
        let mut cat = lab
            .cellgate(&["shell", "--", "cat"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        cat.stdin.as_mut().unwrap().write_all(b"x").unwrap();
        cat.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        cat
    });
    killed.kill().unwrap();
    killed.wait().unwrap();
    order(&lab, "shell -- cat").await.ok();

    let _open = left.stdin.take();
    cell.finish().ok();
    assert_eq!(left.wait().unwrap().code(), Some(137));
}

async fn a_shell_has_a_terminal_of_its_own_with_job_control(lab: Lab) {
    let mut person = Person::at_shell(&lab);
    let cell = lab.start("");
    person.types("cellgate shell -- env PS1=cell'> ' bash --norc --noediting\n").sees("cell> ");
    person.types("stty size\n").sees("30 100");
    person.types("sh -c 'echo rea\"\"dy; exec sleep 600'\n").sees("ready");
    person.types("\x1a").sees("Stopped");
    person.types("disown %1; exit 5\n").sees("owner> ");
    assert_eq!(person.asks("echo $?"), "5");
    cell.finish().ok();
}

async fn set_gives_values_and_a_listed_device_opens(mut lab: Lab) {
    let device = lab.write("etc/dri/card0", "");
    rustix::mount::mount_bind("/dev/zero", &device).unwrap();
    let read = format!("head -c 3 {} | wc -c", device.display());
    for owner in OWNERS {
        lab.owner = owner;
        let policy = "[cell]\nset = { URL = 'a b', PORT = 3000 }\ndevices = ['../etc/dri', '/dev/absent*']";
        assert_eq!(lab.run(policy, &["sh", "-c", &format!("echo $URL $PORT; {read}")]).ok(), "a b 3000\n3\n");
        assert_eq!(lab.run("", &["sh", "-c", &read]).ok(), "0\n");
    }
    // A terminal of the test's own.
    let terminal =
        rustix::pty::openpt(rustix::pty::OpenptFlags::RDWR | rustix::pty::OpenptFlags::NOCTTY).unwrap();
    let name = rustix::pty::ptsname(&terminal, Vec::new()).unwrap();
    rustix::mount::mount_bind(name, lab.write("etc/terminal", "")).unwrap();
    for (entry, cause) in [("../etc/lab-ca.pem", "not a device"), ("../etc/terminal", "type for you")] {
        let run = lab.run(&format!("[cell]\ndevices = ['{entry}']"), &["true"]);
        assert!(run.code == Some(125) && run.stderr.contains(cause), "{run:?}");
    }
}

async fn read_and_write_take_globs_and_absent_paths_but_no_planted_link(lab: Lab) {
    for file in ["data/a.csv", "data/.b.csv", "data/c.txt", "deep/er/out/old", "private/key"] {
        lab.write(&format!("home/{file}"), "");
    }
    lab.write("work/locked/a/file", "");
    let policy = "[cell]\nread = ['~/data/*.csv', '~/absent', './locked/*']\nwrite = ['.', '~/deep/**/out', '~/none*']";
    let script = "ls -A ~/data; touch ~/deep/er/out/new; touch locked/a/new || echo locked; ls ~/private || ln -sf ~/private locked/b";

    let first = lab.run(policy, &["sh", "-c", script]);
    assert!(first.stderr.contains("absent, which does not exist"), "{first:?}");
    assert_eq!(first.ok(), "a.csv\nlocked\n");
    assert!(lab.path("home/deep/er/out/new").exists());

    let second = lab.run(policy, &["ls", "locked/b/"]);
    assert!(
        second.stdout.is_empty() && second.stderr.contains("a link that a cell could have made"),
        "{second:?}"
    );
    let within_reach = lab.run("[cell]\nread = ['./absent']", &["true"]);
    assert!(within_reach.code == Some(125) && within_reach.stderr.contains("create it"), "{within_reach:?}");
}

async fn diff_counts_what_each_key_widens(lab: Lab) {
    for (old, new, line) in [
        ("", "forward = [5432]", "+ [cell] forward = 5432"),
        ("publish = [3000]", "publish = ['3001:3000']", "+ [cell] publish = 3001:3000"),
        ("", "devices = ['/dev/dri']", "+ [cell] devices = /dev/dri"),
        ("read = ['/srv/a*']", "read = ['/srv/*']", "+ [cell] read = /srv/*"),
        ("set = { A = 1 }", "set = { A = 2 }", "may widen: now [cell] set.A = \"2\""),
        ("read = ['./locked/*']", "", "/locked/*, which `read` kept read-only"),
    ] {
        lab.write("work/old.toml", format!("[cell]\n{old}"));
        lab.write("work/new.toml", format!("[cell]\n{new}"));
        let diff = Finished::of(&mut lab.cellgate(&["policy", "diff", "old.toml", "new.toml"]));
        assert!(diff.code == Some(1) && diff.stdout.contains(line), "{diff:?}");
    }
    for (keys, cause) in [
        ("forward = [53]", "cellgate's own"),
        ("forward = [3000]\npublish = ['1234:3000']", "both ways"),
        ("forward = ['8000-8100']", "at most 64"),
        ("publish = ['1:2:3']", "HOST:CELL"),
        ("set = { HOME = '/' }", "has its own"),
        ("set = { A = 'b' }\nenv = ['A']", "both passed in and set"),
        ("read = ['~/*/../a']", "follows a wildcard"),
    ] {
        let run = lab.run(&format!("[cell]\n{keys}"), &["true"]);
        assert!(run.code == Some(125) && run.stderr.contains(cause), "{run:?}");
    }
}

cellgate_lab::tests![
    a_forwarded_port_is_the_hosts_and_needs_a_rule_for_its_program,
    a_refusal_on_localhost_is_explained_where_the_host_listens,
    two_cells_publish_one_port_and_each_says_where,
    a_running_cell_gets_a_port_until_it_is_revoked,
    a_shell_has_the_cells_files_confinement_identity_and_record,
    a_shell_keeps_to_exec_and_neither_outlives_the_cell_nor_ends_it,
    a_shell_has_a_terminal_of_its_own_with_job_control,
    set_gives_values_and_a_listed_device_opens,
    read_and_write_take_globs_and_absent_paths_but_no_planted_link,
    diff_counts_what_each_key_widens,
];
