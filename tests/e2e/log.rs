//! The log of a real cell: signed, rotated out of the cell's reach, followed, and honest after a crash.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use cellgate_lab::{Cell, Finished, Http, Lab, allow};
use serde_json::Value;

const WITH_KEY: &str = "hosts = ['api.test']\nsecret = 'key'";
const LOG: &str = "../home/cell.jsonl";

fn log(lab: &Lab, arguments: &[&str]) -> Finished {
    Finished::of(lab.cellgate(&["log"]).args(arguments))
}

#[track_caller]
fn assert_says(run: &Finished, code: i32, text: &str) {
    assert!(run.code == Some(code) && run.stdout.contains(text), "expected {code} and {text:?}: {run:#?}");
}

async fn it_verifies_here_and_with_the_public_key_elsewhere(lab: Lab) {
    lab.https(443).await;
    let cell = lab.start(&(allow(WITH_KEY) + "[cell]\nread = ['~']"));
    assert_eq!(cell.fetch("GET https://api.test/").await.verdict(), "200");
    assert_eq!(cell.fetch("GET https://other.test/").await.verdict(), "403 host_not_allowed");
    let key_file = lab.path("home/.local/state/cellgate/log.key");
    assert!(key_file.exists() && cell.read(key_file.to_str().unwrap()).is_err());
    assert_says(&log(&lab, &["verify", LOG]), 1, "never closed: the cell is still running");
    cell.finish().ok();

    let key = log(&lab, &["key"]).ok();
    assert_says(&log(&lab, &["verify", LOG]), 0, &format!("signed by {}, this machine's key", key.trim()));
    let elsewhere = |flags: &[&str]| {
        Finished::of(
            lab.cellgate(&["log", "verify", LOG]).args(flags).env("CELLGATE_HOME", "another-machine"),
        )
    };
    assert_says(&elsewhere(&[]), 1, "not trusted here");
    assert_says(&elsewhere(&["--key", key.trim()]), 0, "given with --key");

    let summary: Value = serde_json::from_str(&log(&lab, &["summary", "--json", LOG]).ok()).unwrap();
    assert_eq!((summary["allowed"].as_u64(), summary["denied"].as_u64()), (Some(1), Some(1)));
    assert_eq!([&summary["secrets"][0]["secret"], &summary["secrets"][0]["host"]], ["key", "api.test"]);
}

async fn without_a_state_directory_it_is_unsigned_and_says_so(lab: Lab) {
    let run = Finished::of(lab.run_command("").arg("true").env("CELLGATE_HOME", "/proc/no-such-folder"));

    assert!(run.code == Some(0) && run.stderr.contains("the log will be unsigned"), "{run:?}");
    assert_says(&log(&lab, &["verify", LOG]), 1, "line 1 is unsigned");
    assert_says(&log(&lab, &["verify", "--unsigned", LOG]), 0, "unsigned: anyone");
}

async fn rotated_parts_are_as_far_from_the_cell_as_the_log(lab: Lab) {
    let api = lab.https(443).await;
    lab.policy(&(allow(WITH_KEY) + "[log]\nrotate_at = '4 KiB'\nkeep_parts = 2\n[cell]\nread = ['~']"));

    for (flags, name, file) in [
        (["--log", "named.jsonl"], "named.jsonl", "work/named.jsonl"),
        (["--name", "archived"], "archived", "home/.local/state/cellgate/logs/archived.jsonl"),
    ] {
        let cell = Cell::start(lab.cellgate(&["run", "--policy", "policy.toml", flags[0], flags[1], "--"]));
        let mut connection = cell.connect("https://api.test/", Http::V1).await;
        for _ in 0..50 {
            assert_eq!(connection.fetch("GET https://api.test/").await.verdict(), "200");
        }
        drop(connection);
        let meddling = cell.sh(&format!(
            "exec 2>/dev/null; L={}; cat $L $L.parts/*; ls $L.parts; echo x >>$L; echo x >$L.parts/000099.jsonl; \
             rm -rf $L $L.parts; mv $L.parts taken; cat taken/*",
            lab.path(file).display()
        ));
        cell.finish().ok();

        assert_eq!(meddling, "");
        assert_eq!(fs::read_dir(lab.path(&format!("{file}.parts"))).unwrap().count(), 2);
        assert_says(&log(&lab, &["verify", name]), 0, "retention removed records 1 to");
    }
    assert_eq!(api.seen().len(), 100);
}

async fn after_sigkill_every_injected_request_is_there_and_the_next_run_appends(lab: Lab) {
    let api = lab.https(443).await;
    let cell = lab.start(&allow(WITH_KEY));
    let mut connection = cell.connect("https://api.test/", Http::V2).await;
    for number in 0..30 {
        connection.fetch(&format!("GET https://api.test/{number}")).await;
    }
    let rival = lab.run(&allow(WITH_KEY), &["true"]);
    assert!(rival.code == Some(125) && rival.stderr.contains("in use by another cell"), "{rival:?}");
    cell.kill();
    assert_says(&log(&lab, &["verify", LOG]), 1, "the log was never closed");
    lab.run("", &["true"]).ok();

    let shown = log(&lab, &["show", "--json", "--secret", "key", "--event", "request", LOG]).ok();
    let path =
        |line| format!("GET {}", serde_json::from_str::<Value>(line).unwrap()["path"].as_str().unwrap());
    assert_eq!((shown.lines().map(path).collect::<Vec<_>>(), api.seen().len()), (api.lines(), 30));
    assert_eq!(lab.log().last().unwrap()["event"], "stop");
    assert_says(&log(&lab, &["verify", LOG]), 1, "ends a run that was never closed");
}

async fn the_owner_hears_of_a_full_disk_at_once(lab: Lab) {
    let api = lab.https(443).await;
    let disk = lab.path("home/small");
    fs::create_dir(&disk).unwrap();
    rustix::mount::mount("tmpfs", &disk, "tmpfs", rustix::mount::MountFlags::empty(), c"size=8k").unwrap();
    lab.policy(&allow(WITH_KEY));
    let script = r#"exec "$0" "$@" 2>../home/stderr"#;
    let mut run = lab.command("sh");
    run.args([
        "-c",
        script,
        "cellgate",
        "run",
        "--policy",
        "policy.toml",
        "--log",
        "../home/small/log",
        "--",
    ]);
    let cell = Cell::start(run);

    let mut connection = cell.connect("https://api.test/", Http::V1).await;
    for _ in 0..40 {
        connection.fetch("GET https://api.test/").await;
    }
    let passed = api.seen().len();
    assert_eq!(cell.fetch("GET https://api.test/").await.verdict(), "503 log_unavailable");

    let told = fs::read_to_string(lab.path("home/stderr")).unwrap();
    assert_eq!(told.matches("No space left on device").count(), 1, "{told}");
    assert!(
        told.contains("No traffic passes without its record") && passed > 0 && api.seen().len() == passed
    );
}

async fn following_picks_up_new_records_and_new_logs(lab: Lab) {
    lab.policy("[log]\nrotate_at = '4 KiB'\nkeep_parts = 100");
    let mut follower =
        lab.cellgate(&["log", "show", "-f", "--denied"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines().map(Result::unwrap);

    for name in ["first", "second"] {
        let cell = Cell::start(lab.cellgate(&["run", "--policy", "policy.toml", "--name", name, "--"]));
        for round in 0..2 {
            let hosts = (0..15).map(|number| format!("{name}-{round}-{number}.test"));
            for host in hosts.clone() {
                cell.fetch(&format!("GET http://{host}/")).await;
            }
            hosts.for_each(|host| assert!(lines.next().unwrap().contains(&host), "{host}"));
        }
        cell.finish();
    }
    follower.kill().unwrap();
    follower.wait().unwrap();
}

async fn a_flood_stops_the_traffic_and_erases_nothing(lab: Lab) {
    let api = lab.https(443).await;
    lab.policy(&(allow(WITH_KEY) + "[log]\nrotate_at = '4 KiB'\nmax_size = '128 KiB'"));
    let cell = Cell::start(lab.cellgate(&["run", "--policy", "policy.toml", "--name", "flood", "--"]));
    assert_eq!(cell.fetch("GET https://other.test/").await.verdict(), "403 host_not_allowed");

    let (mut connection, mut verdicts) = (cell.connect("https://api.test/", Http::V1).await, Vec::new());
    for _ in 0..300 {
        verdicts.push(connection.fetch("GET https://api.test/").await.verdict());
        if verdicts.last().unwrap() != "200" {
            break;
        }
    }
    drop(connection);
    let run = cell.finish();

    assert_eq!((verdicts.pop().unwrap().as_str(), api.seen().len()), ("503 log_unavailable", verdicts.len()));
    assert_eq!(run.stderr.matches("has reached [log] max_size").count(), 1, "{run:?}");
    assert_says(&log(&lab, &["summary", "flood"]), 0, &format!("{} allowed, 1 denied", verdicts.len()));
    assert_every_reader_says(&lab, "flood", "records are missing, as record");
}

async fn a_flood_of_files_leaves_the_traffic_alone(lab: Lab) {
    lab.https(443).await;
    lab.policy(&(allow(WITH_KEY) + "[log]\nmax_size = '16 KiB'\nmax_trajectory_size = '32 KiB'"));
    let cell = Cell::start(lab.cellgate(&["run", "--policy", "policy.toml", "--name", "files", "--"]));

    cell.sh("seq 1000 | xargs mkdir");

    assert_eq!(cell.fetch("GET https://api.test/").await.verdict(), "200");
    cell.finish().ok();
    assert_eq!(log(&lab, &["show", "files"]).stdout.matches("files have no record").count(), 1);
    assert_every_reader_says(&lab, "files", "files have no record");
}

async fn every_reader_says_that_parts_were_removed(lab: Lab) {
    lab.policy("[log]\nrotate_at = '4 KiB'\nkeep_parts = 1");
    let cell = Cell::start(lab.cellgate(&["run", "--policy", "policy.toml", "--name", "short", "--"]));
    for _ in 0..40 {
        cell.fetch("GET http://other.test/").await;
    }
    cell.finish();

    assert_every_reader_says(&lab, "short", "records 1 to ");
}

#[track_caller]
fn assert_every_reader_says(lab: &Lab, cell: &str, text: &str) {
    let file = format!("../home/.local/state/cellgate/logs/{cell}.jsonl");
    for command in [
        "log show --host unrelated.test",
        "log summary",
        "log summary --json",
        "log export --format csv --denied",
        "log export --format ocsf",
        "log verify",
        "policy suggest",
        "policy replay policy.toml",
    ] {
        let run = Finished::of(lab.cellgate(&command.split(' ').collect::<Vec<_>>()).arg(&file));
        assert!(run.stdout.contains(text) || run.stderr.contains(text), "{command}: {run:#?}");
    }
    log(lab, &["report", "--out", "report.html", "--denied", &file]).ok();
    assert!(fs::read_to_string(lab.path("work/report.html")).unwrap().contains(text));
}

cellgate_lab::tests![
    a_flood_stops_the_traffic_and_erases_nothing,
    a_flood_of_files_leaves_the_traffic_alone,
    every_reader_says_that_parts_were_removed,
    it_verifies_here_and_with_the_public_key_elsewhere,
    without_a_state_directory_it_is_unsigned_and_says_so,
    rotated_parts_are_as_far_from_the_cell_as_the_log,
    after_sigkill_every_injected_request_is_there_and_the_next_run_appends,
    the_owner_hears_of_a_full_disk_at_once,
    following_picks_up_new_records_and_new_logs,
];
