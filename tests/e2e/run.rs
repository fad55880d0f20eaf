//! `cellgate run` as a command: its statuses, its messages and where it keeps the log.

use std::fs;

use cellgate_lab::{Finished, KEY, Lab, allow};
use tokio::io::AsyncWriteExt;

use crate::wire::read_head;

async fn it_exits_as_its_command_did_and_says_nothing_of_its_own(lab: Lab) {
    lab.write("work/data.txt", "not a program");

    for (command, code) in [
        (["sh", "-c", "exit 7"].as_slice(), 7),
        (&["sh", "-c", "kill -KILL $$"], 128 + 9),
        (&["./data.txt"], 126),
        (&["no-such-program"], 127),
    ] {
        let run = lab.run("", command);

        assert_eq!((run.code, run.stdout.as_str()), (Some(code), ""), "{run:?}");
        assert_eq!(run.stderr.contains(command[0]), matches!(code, 126 | 127), "{run:?}");
        assert_eq!(lab.log().last().unwrap()["exit"], code);
    }
    let events: Vec<_> = lab.log().iter().map(|record| record["event"].clone()).collect();
    let (ran, could_not_start) = (["start", "policy", "exec", "exec", "stop"], ["start", "policy", "stop"]);
    assert_eq!(events, [ran.repeat(2), could_not_start.repeat(2)].concat());
}

async fn a_mistake_stops_it_before_the_command_starts_and_is_named(lab: Lab) {
    let keyed = |from: &str| {
        allow("hosts = ['api.test']\nsecret = 'key'")
            + &format!("[secret.key]\nfrom = '{from}'\ninject = 'bearer'")
    };
    lab.write("work/two-lines.key", format!("{KEY}\nsecond line\n"));

    for (policy, arguments, named) in [
        (keyed("env:UNSET_KEY"), [].as_slice(), "UNSET_KEY"),
        (keyed("file:absent.key"), &[], "absent.key"),
        (keyed("file:two-lines.key"), &[], "two-lines.key"),
        ("\n[[allow]]\nprograms = ['client']\nhost = ['api.test']".to_owned(), &[], "policy.toml:5"),
        (String::new(), &["--log", "policy.toml"], "something other than cellgate's records"),
        (String::new(), &["--log", "absent/cell.jsonl"], "absent/cell.jsonl"),
        (String::new(), &["--name", "../escape"], "letters, digits"),
        (String::new(), &["--no-such-flag"], "--no-such-flag"),
    ] {
        lab.policy(&policy);

        let run = Finished::of(
            lab.cellgate(&["run", "--policy", "policy.toml"])
                .args(arguments)
                .args(["--", "touch", "started"]),
        );

        assert!(run.code == Some(125) && run.stderr.contains(named) && !run.stderr.contains(KEY), "{run:?}");
        assert!(!lab.path("work/started").exists());
    }
}

async fn the_log_is_in_the_state_directory_which_no_cell_sees(lab: Lab) {
    lab.policy("");

    for (variable, value, logs) in [
        ("UNRELATED", "", "home/.local/state/cellgate/logs"),
        ("XDG_STATE_HOME", "home/xdg", "home/xdg/cellgate/logs"),
        ("CELLGATE_HOME", "work/state", "work/state/logs"),
    ] {
        let peek = format!("cat {}/* 2>/dev/null; echo ran", lab.path(logs).display());
        for _ in 0..2 {
            let mut run = lab.cellgate(&["run", "--policy", "policy.toml", "--", "sh", "-c", &peek]);
            assert_eq!(Finished::of(run.env(variable, lab.path(value))).ok(), "ran\n");
        }

        let names: Vec<_> =
            fs::read_dir(lab.path(logs)).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        assert!(
            names.len() == 2 && names.iter().all(|name| name.to_str().unwrap().starts_with("sh-20")),
            "{names:?}"
        );
    }
}

async fn repeated_denials_are_counted_and_a_cells_text_stays_text(lab: Lab) {
    let stranger = lab.copy_client("work/\x1b[2Jstranger");
    let cell = lab.start("");

    for _ in 0..3 {
        let mut stream = cell.as_program(&stranger, async { cell.tcp("paste.test:80").unwrap() }).await;
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n").await.unwrap();
        read_head(&mut stream).await;
    }
    let stderr = cell.finish().stderr;

    assert!(
        stderr.contains("stranger -> paste.test:80: host_not_allowed (3 times)") && !stderr.contains('\x1b'),
        "{stderr}"
    );
    assert!(!fs::read(lab.path("home/cell.jsonl")).unwrap().contains(&0x1b));
}

async fn the_systems_bundle_is_extended_and_each_cell_has_its_own_authority(lab: Lab) {
    let bundles =
        ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];
    let bundle = bundles.into_iter().find(|path| fs::exists(path).unwrap()).unwrap();
    let system = fs::read_to_string(bundle).unwrap();

    let [first, second] = [(); 2].map(|()| lab.run("", &["cat", bundle]).ok());

    let added = first.strip_prefix(&system).unwrap();
    assert_eq!(added.matches("BEGIN CERTIFICATE").count(), 2, "the cell's, and the one in ca_files");
    assert!(first != second && !added.contains("KEY-----"));
}

cellgate_lab::tests![
    it_exits_as_its_command_did_and_says_nothing_of_its_own,
    a_mistake_stops_it_before_the_command_starts_and_is_named,
    the_log_is_in_the_state_directory_which_no_cell_sees,
    repeated_denials_are_counted_and_a_cells_text_stays_text,
    the_systems_bundle_is_extended_and_each_cell_has_its_own_authority,
];
