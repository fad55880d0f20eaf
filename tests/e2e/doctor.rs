//! `cellgate doctor`, and the same remedies from `run`.

use cellgate_lab::{Finished, Lab, Owner};

async fn a_working_host_passes_every_check(mut lab: Lab) {
    for (owner, directory) in [(Owner::Nobody, "work"), (Owner::Root, "work"), (Owner::Root, "home")] {
        lab.owner = owner;
        let report = Finished::of(lab.cellgate(&["doctor"]).current_dir(lab.path(directory))).ok();
        for subject in [
            "capture TCP over IPv4",
            "receive DNS queries",
            "refuse other datagrams",
            "tell which program connects",
        ] {
            assert!(report.contains(&format!("ok      {subject}\n")), "{report}");
        }
    }
}

/// A cell is a place where user namespaces are forbidden.
async fn doctor_and_run_give_one_remedy_and_run_starts_nothing(lab: Lab) {
    lab.write("work/inner.toml", "version = 1");
    let doctor = lab.run("", &["cellgate", "doctor"]);
    let run = lab.run("", &["cellgate", "run", "--policy", "inner.toml", "--", "touch", "started"]);
    assert_eq!((doctor.code, run.code), (Some(1), Some(125)));
    let remedy = run.stderr.trim().strip_prefix("cellgate: ").unwrap();
    assert!(
        remedy.starts_with("could not create the cell's namespaces") && remedy.lines().count() > 1,
        "{remedy}"
    );
    assert!(
        doctor.stdout.contains("FAILED  create namespaces") && doctor.stdout.contains(remedy),
        "{}",
        doctor.stdout
    );
    assert!(!lab.path("work/started").exists());
}

async fn a_taken_listener_and_an_unwritable_state_directory_are_failures(lab: Lab) {
    let doctor =
        lab.run("[cell]\nnested_sandbox = true", &["env", "CELLGATE_HOME=/usr/state", "cellgate", "doctor"]);
    assert_eq!(doctor.code, Some(1));
    for text in [
        "ok      capture TCP over IPv4",
        "FAILED  tell which program",
        "networkingMode=nat",
        "Set CELLGATE_HOME",
    ] {
        assert!(doctor.stdout.contains(text), "{doctor:?}");
    }
}

cellgate_lab::tests![
    a_working_host_passes_every_check,
    doctor_and_run_give_one_remedy_and_run_starts_nothing,
    a_taken_listener_and_an_unwritable_state_directory_are_failures,
];
