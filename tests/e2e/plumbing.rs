//! Commands in a pipeline: whose input is read, and what becomes of output or state that is out of reach.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use cellgate_lab::{Finished, Lab, Owner};

use crate::attach::WITH_KEY;
use crate::gateway::{Gateway, Port, STATE, allow_any, order, shell, tests_for_both_owners};

async fn a_piped_policy_is_the_callers_and_outlasts_a_restart(lab: Lab) {
    let (api, gateway) = (lab.https(443).await, Gateway::start(&lab, &[]));
    lab.policy(&allow_any(WITH_KEY));
    lab.write("work/top.toml", "version = 1\ninclude = ['policy.toml']");
    let mut ports = Vec::new();
    for (number, (before, policy)) in [
        ("cat top.toml |", "/dev/stdin"),
        ("cat top.toml |", "-"),
        ("< top.toml", "/dev/stdin"),
        ("cat top.toml | 7<&0 < /dev/null", "/dev/fd/7"),
        ("mkfifo pipe; cat top.toml > pipe &", "pipe"),
    ]
    .into_iter()
    .enumerate()
    {
        let address = format!("127.0.0.1:310{number}");
        shell(&lab, &format!("{before} cellgate attach c{number} --policy {policy} --listen {address}"))
            .await
            .ok();
        ports.push(Port { address, ca: order(&lab, &format!("ca c{number}")).await.ok() });
    }
    let empty = order(&lab, "attach empty --policy - --listen 127.0.0.1:0").await;
    assert!(empty.code == Some(2) && empty.stderr.contains("it is empty"), "{empty:?}");

    fs::remove_file(lab.path("work/top.toml")).unwrap();
    drop(gateway);
    let _gateway = Gateway::start(&lab, &[]);
    order(&lab, "reload c0").await.ok();
    for port in &ports {
        assert_eq!(port.get("api.test").await.verdict(), "200");
    }
    assert_eq!(api.seen().len(), 5);
}

async fn a_state_directory_that_cannot_be_read_is_an_error(lab: Lab) {
    let (_gateway, state) = (Gateway::start(&lab, &[]), lab.path(STATE));
    let lines =
        ["pending", "pending --json", "status", "approve 1", "revoke a", "reload a", "ca a", "detach a"];
    let assert_fails = |finished: Finished| {
        let has_no_result = finished.stdout.is_empty() || finished.stdout.starts_with("{\"code\":");
        let is_error = finished.code == Some(2) && has_no_result;
        assert!(is_error && finished.stderr.contains("cannot read"), "{finished:?}");
    };
    assert_eq!(order(&lab, "pending").await.ok(), "Nothing awaits an answer.\n");

    for line in lines {
        assert_fails(shell(&lab, &format!("CELLGATE_HOME=/etc/passwd cellgate {line}")).await);
    }
    // No mode stops root.
    for closed in ["control/serve.sock", "control", ""].iter().filter(|_| lab.owner != Owner::Root) {
        fs::set_permissions(state.join(closed), fs::Permissions::from_mode(0o000)).unwrap();
        for line in lines {
            assert_fails(order(&lab, line).await);
        }
    }
}

async fn output_that_cannot_be_written_is_an_error_and_a_closed_pipe_is_not(lab: Lab) {
    let _gateway = Gateway::start(&lab, &[]);
    Port::attach(&lab, "one", &allow_any(WITH_KEY), "").await;
    shell(&lab, "echo a-long-enough-value | cellgate secret set key").await.ok();

    for line in [
        "--help",
        "--version",
        "status --help",
        "doctor",
        "demo",
        "status",
        "status --json",
        "pending",
        "ca one",
        "env one",
        "reload one",
        "secret list",
        "policy presets",
        "policy check one.toml",
        "policy schema",
        "log show",
        "log summary",
        "log verify ../home/.local/state/cellgate/logs/one.jsonl",
        "completions bash",
        "man",
    ] {
        let full = shell(&lab, &format!("cellgate {line} > /dev/full")).await;
        assert!(full.code != Some(0) && full.stderr.contains("No space left"), "{line}: {full:?}");

        let (usual, (reader, writer)) = (order(&lab, line).await, std::io::pipe().unwrap());
        drop(reader);
        let closed = Finished::of(lab.cellgate(&line.split(' ').collect::<Vec<_>>()).stdout(writer));
        assert!(closed.code == usual.code && !closed.stderr.contains("pipe"), "{line}: {closed:?}");
    }
}

tests_for_both_owners![
    a_piped_policy_is_the_callers_and_outlasts_a_restart,
    a_state_directory_that_cannot_be_read_is_an_error,
    output_that_cannot_be_written_is_an_error_and_a_closed_pipe_is_not,
];
