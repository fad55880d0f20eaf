//! Cells as on RHEL 9 and Ubuntu 22.04. What their kernels lack is taken away from outside, by `as_linux_5.c`.

use std::os::unix::net::UnixListener;
use std::process::Command;

use cellgate_lab::{Finished, KEY, Lab, Owner, allow};

fn build_wrapper(lab: &Lab) {
    let source = lab.write("etc/as_linux_5.c", include_str!("fixtures/as_linux_5.c"));
    Finished::of(Command::new("gcc").arg(source).arg("-o").arg(lab.path("bin/as_linux_5"))).ok();
}

fn run(lab: &Lab, landlock: &str, policy: &str, script: &str) -> Finished {
    lab.policy(policy);
    let run = [landlock, "cellgate", "run", "--policy", "policy.toml", "--", "sh", "-c", script];
    Finished::of(lab.command("as_linux_5").args(run))
}

async fn a_cell_runs_and_tells_its_programs_apart(mut lab: Lab) {
    build_wrapper(&lab);
    let (api, rule) =
        (lab.https(443).await, allow("programs = ['node']\nhosts = ['api.test']\nsecret = 'key'"));
    let script = "node -e \"fetch('https://api.test/').then(it => console.log(it.status))\"; curl -s https://api.test/";
    for (owner, landlock) in [(Owner::Nobody, "absent"), (Owner::Root, "absent"), (Owner::Nobody, "1")] {
        lab.owner = owner;
        let printed = run(&lab, landlock, &rule, script).ok();
        assert!(printed.starts_with("200\n") && printed.contains("program_not_allowed"), "{printed}");
    }
    assert_eq!(api.seen().iter().filter(|seen| seen.header("authorization").ends_with(KEY)).count(), 3);
}

async fn a_signal_repeats_no_send_and_fails_no_connect_and_the_hosts_sockets_stay_closed(lab: Lab) {
    build_wrapper(&lab);
    lab.write("work/scene.py", include_str!("fixtures/under_signals.py"));
    let _hosts = UnixListener::bind(lab.path("work/hosts")).unwrap();

    assert_eq!(run(&lab, "absent", "", "python3 scene.py").ok(), "no datagrams\n".repeat(2));
}

async fn programs_that_talk_among_themselves_work_in_a_nested_sandbox_too(lab: Lab) {
    build_wrapper(&lab);
    lab.write("work/sockets.py", include_str!("fixtures/unix_sockets.py"));

    run(&lab, "absent", "", "python3 sockets.py programs with-a-thread").ok();
    run(
        &lab,
        "absent",
        "[cell]\nnested_sandbox = true",
        "bwrap --unshare-all --dev-bind / / python3 sockets.py programs",
    )
    .ok();
}

async fn doctor_states_each_loss_and_exec_holds_wherever_there_is_landlock(lab: Lab) {
    build_wrapper(&lab);
    for (landlock, about_exec, exit) in [
        ("absent", "CONFIG_SECURITY_LANDLOCK", 125),
        ("off", "`lsm=`", 125),
        ("1", "cannot rename or link a file into another folder", 126),
    ] {
        let report = Finished::of(lab.command("as_linux_5").args([landlock, "cellgate", "doctor"])).ok();
        for loss in ["Unix datagram sockets", "EINTR", "not with which status", about_exec, "Cells work"] {
            assert!(report.contains(loss), "{loss} in {report}");
        }
        assert_eq!(report.contains("`lsm=`"), landlock == "off");

        let limited = run(&lab, landlock, "[cell]\nexec = ['sh', 'ls']", "ls >/dev/null && cat /dev/null");
        assert!(limited.code == Some(exit) && limited.stderr.contains(about_exec), "{limited:?}");
    }
}

cellgate_lab::tests![
    a_cell_runs_and_tells_its_programs_apart,
    a_signal_repeats_no_send_and_fails_no_connect_and_the_hosts_sockets_stay_closed,
    programs_that_talk_among_themselves_work_in_a_nested_sandbox_too,
    doctor_states_each_loss_and_exec_holds_wherever_there_is_landlock,
];
