//! A disk that is full for a while.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cellgate_lab::{Cell, Finished, Http, Lab, allow};
use rustix::mount::{MountFlags, mount};

use crate::gateway::order;

const GET: &str = "GET https://api.test/";

fn small_disk(lab: &Lab) -> PathBuf {
    let disk = lab.path("home/small");
    fs::create_dir(&disk).unwrap();
    mount("tmpfs", &disk, "tmpfs", MountFlags::empty(), c"size=2m,nr_inodes=200").unwrap();
    disk
}

/// Takes every block and every inode.
fn fill(disk: &Path) {
    fs::create_dir(disk.join("filler")).unwrap();
    let mut file = fs::File::create(disk.join("filler/blocks")).unwrap();
    assert!(file.write_all(&vec![0; 2 << 20]).is_err());
    assert!((0..200).any(|name| fs::File::create(disk.join(format!("filler/{name}"))).is_err()));
}

fn cellgate(lab: &Lab, disk: &Path, line: &str) -> std::process::Command {
    let mut command = lab.cellgate(&line.split_whitespace().collect::<Vec<_>>());
    command.env("CELLGATE_HOME", disk.join("state"));
    command
}

async fn the_cell_goes_on_once_there_is_room_and_its_log_states_the_gap(lab: Lab) {
    let (api, disk) = (lab.https(443).await, small_disk(&lab));
    for (settings, flag, log) in [
        ("", "--name plain", "plain"),
        ("rotate_at = '4 KiB'", "--name rotated", "rotated"),
        ("sync = true", "--log ../home/small/own", "../home/small/own"),
    ] {
        lab.policy(&format!("{}[log]\n{settings}", allow("hosts = ['api.test']\nsecret = 'key'")));
        let cell = Cell::start(cellgate(&lab, &disk, &format!("run --policy policy.toml {flag} --")));
        let (mut connection, mut passed) =
            (cell.connect("https://api.test/", Http::V1).await, api.seen().len());
        for _ in 0..2 {
            fill(&disk);
            let mut verdicts = Vec::new();
            for _ in 0..30 {
                verdicts.push(cell.fetch(GET).await.verdict());
            }
            assert_eq!(verdicts[29], "503 log_unavailable", "{log}");
            passed += verdicts.iter().filter(|verdict| *verdict == "200").count();
            assert_eq!(api.seen().len(), passed);

            fs::remove_dir_all(disk.join("filler")).unwrap();

            assert_eq!([connection.fetch(GET).await.verdict(), cell.fetch(GET).await.verdict()], ["200"; 2]);
            passed += 2;
        }
        drop(connection);
        let run = cell.finish();
        assert!(run.code == Some(0) && run.stderr.matches("make room").count() >= 2, "{run:?}");
        let verified = Finished::of(&mut cellgate(&lab, &disk, &format!("log verify {log}"))).ok();
        assert!(verified.matches("The disk had no room").count() >= 2, "{verified}");
    }
}

async fn a_quiet_cell_catches_up_and_one_that_ends_meanwhile_leaves_whole_lines(lab: Lab) {
    let (_api, disk) = (lab.https(443).await, small_disk(&lab));
    lab.policy(&allow("hosts = ['api.test']"));
    let text = || fs::read_to_string(disk.join("log")).unwrap();
    let cell =
        Cell::start(lab.cellgate(&["run", "--policy", "policy.toml", "--log", "../home/small/log", "--"]));
    let exhaust = async || {
        fill(&disk);
        for _ in 0..30 {
            cell.fetch(GET).await;
        }
    };

    exhaust().await;
    fs::remove_dir_all(disk.join("filler")).unwrap();
    while !text().contains("The disk had no room") {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }

    exhaust().await;
    assert_eq!(cell.finish().code, Some(125));
    assert!(text().ends_with("}\n"));
}

async fn a_reload_that_cannot_be_recorded_changes_nothing_and_closes_nothing(lab: Lab) {
    let (_api, disk) = (lab.https(443).await, small_disk(&lab));
    lab.policy(&allow("hosts = ['api.test']"));
    let cell = Cell::start(lab.cellgate(&[
        "run",
        "--policy",
        "policy.toml",
        "--name",
        "lab",
        "--log",
        "../home/small/log",
        "--",
    ]));
    fill(&disk);
    for _ in 0..30 {
        cell.fetch(GET).await;
    }
    lab.policy("");

    let (reload, status) = (order(&lab, "reload lab").await, order(&lab, "status").await);

    assert!(reload.code != Some(0) && reload.stderr.contains("make room"), "{reload:?}");
    assert!(status.stdout.contains("make room"), "{status:?}");
    fs::remove_dir_all(disk.join("filler")).unwrap();
    assert_eq!(cell.fetch(GET).await.verdict(), "200");
    assert!(!order(&lab, "status").await.ok().contains("make room"));
    order(&lab, "reload lab").await.ok();
    assert_eq!(cell.fetch(GET).await.verdict(), "403 host_not_allowed");
}

cellgate_lab::tests![
    a_reload_that_cannot_be_recorded_changes_nothing_and_closes_nothing,
    the_cell_goes_on_once_there_is_room_and_its_log_states_the_gap,
    a_quiet_cell_catches_up_and_one_that_ends_meanwhile_leaves_whole_lines,
];
