//! The `exec` and `file` records: what a cell ran, and what it did to the owner's files.

use std::fs;

use cellgate_lab::{Finished, KEY, Lab, Owner, allow};
use serde_json::Value;

/// The last name in a path field.
fn name(path: &Value) -> &str {
    path.as_str().unwrap_or_default().rsplit('/').next().unwrap()
}

/// Runs a script, and takes the records of that event out of the log.
fn records_of(lab: &Lab, event: &str, policy: &str, script: &str) -> Vec<Value> {
    lab.run(policy, &["bash", "-c", script]).ok();
    let records = lab.log().into_iter().filter(|record| record["event"] == event).collect();
    fs::remove_file(lab.path("home/cell.jsonl")).unwrap();
    records
}

/// Each as `created notes by touch`.
fn file_stories(lab: &Lab, policy: &str, script: &str) -> Vec<String> {
    let story = |record: &Value| {
        format!("{} {} by {}", name(&record["change"]), name(&record["file"]), name(&record["program"]))
    };
    records_of(lab, "file", policy, script).iter().map(story).collect()
}

async fn each_program_has_its_start_its_launcher_and_its_end(mut lab: Lab) {
    lab.write("work/fails", "#!/bin/bash\nexit 3\n");
    for owner in [Owner::Nobody, Owner::Root] {
        lab.owner = owner;
        let script = "./fails private-word; absent 2>/dev/null; timeout --foreground -s KILL 2 tail -f /dev/null; true";
        let records = records_of(&lab, "exec", "", script);
        let story = |record: &Value| {
            let program = name(record.get("script").unwrap_or(&record["program"]));
            format!("{} {program} {}", name(&record["change"]), name(&record["launchers"][0]))
        };
        assert_eq!(
            records.iter().map(story).collect::<Vec<_>>(),
            [
                "started bash ",
                "started fails bash",
                "ended fails ",
                "started timeout bash",
                "started tail timeout",
                "ended tail ",
                "ended timeout ",
                "ended bash ",
            ]
        );
        let pids = [0, 7, 1, 2].map(|index| records[index]["pid"].as_u64().unwrap());
        assert!(pids[0] == pids[1] && pids[2] == pids[3] && pids[0] + 1 == pids[2], "{pids:?}");
        let exits: Vec<Option<u64>> = [2, 5, 7].map(|index| records[index]["exit"].as_u64()).into();
        assert_eq!(exits, if kernel_tells_exits() { [Some(3), Some(137), Some(0)] } else { [None; 3] });
        assert!(records.iter().all(|record| record.get("arguments").is_none()));
    }
}

fn kernel_tells_exits() -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    release.split(['.', '-']).take(2).map(|number| number.parse().unwrap()).collect::<Vec<u32>>()
        >= vec![6, 15]
}

async fn arguments_come_on_request_without_secrets_or_placeholders(lab: Lab) {
    let policy =
        format!("[cell]\nrecord_arguments = true\n{}", allow("hosts = ['api.test']\nsecret = 'key'"));
    let script =
        format!("/bin/echo plain \"Bearer $API_KEY\" 'key={KEY}' > \"$API_KEY\"; /bin/true $(seq 300); :");
    let placeholder = lab.run(&policy, &["bash", "-c", &format!("{script}; echo -n $API_KEY")]).ok();

    let log = lab.log();
    let started =
        |program| log.iter().find(|record| name(&record["program"]) == program && record["pid"].is_u64());
    let (echo, long) = (started("echo").unwrap(), started("true").unwrap());
    assert_eq!(
        (&echo["arguments"][0], &echo["arguments"][1]),
        (&"plain".into(), &"Bearer [secret.key]".into())
    );
    assert_eq!(long["arguments"].as_array().unwrap().len(), 256);
    assert!(long["detail"].as_str().unwrap().contains("left out"));
    let text = fs::read_to_string(lab.path("home/cell.jsonl")).unwrap();
    assert!(!text.contains(KEY) && !text.contains(&placeholder), "{text}");
}

async fn what_became_of_each_file_is_recorded_and_what_failed_is_not(mut lab: Lab) {
    let script = "echo a > new; echo b >> old; mkdir -p folder/inner; mv new folder/inner/moved; chmod +x old; : >> old
        mv folder renamed; (echo c; echo d) > renamed/inner/moved; rm -r renamed/inner/moved; rmdir renamed/inner renamed
        exec 2>/dev/null; rm absent; mkdir old; echo e >> policy.toml; touch /tmp/scratch";
    for owner in [Owner::Nobody, Owner::Root] {
        lab.owner = owner;
        fs::remove_file(lab.write("work/old", "")).unwrap();
        lab.write("work/old", "");
        let work = format!("{}/", lab.path("work").display());
        let story = |it: &Value| {
            format!("{} {}", name(&it["change"]), it["file"].as_str().unwrap().replace(&work, ""))
        };
        let mut stories: Vec<_> = records_of(&lab, "file", "", script).iter().map(story).collect();
        // A file that is filled a while after it was made has a record of each.
        stories.retain(|story| story != "changed new");
        assert_eq!(
            stories,
            [
                "created new",
                "changed old",
                "created folder",
                "created folder/inner",
                "removed new",
                "created folder/inner/moved",
                "changed old",
                "removed folder",
                "created renamed",
                "changed renamed/inner/moved",
                "removed renamed/inner/moved",
                "removed renamed/inner",
                "removed renamed",
            ]
        );
    }
}

/// A handler without `SA_RESTART`, as BusyBox's shell has, makes a call that is held fail with `EINTR`.
async fn no_file_call_is_interrupted(mut lab: Lab) {
    let script = "trap : CHLD; i=0; while [ $i -lt 1000 ]; do /bin/true & echo $i >> lines; i=$((i+1)); done; wait; wc -l < lines; rm lines";
    for owner in [Owner::Nobody, Owner::Root] {
        lab.owner = owner;
        assert_eq!(lab.run("", &["sh", "-c", script]).ok(), "1000\n");
    }
}

async fn on_request_each_change_has_the_program_that_made_it(mut lab: Lab) {
    let script = "echo a > new; echo b >> old; mkdir -p folder/inner; mv new folder/moved; ln -s old link; chmod +x old
        echo c > link; ln -s aim dangling; : > dangling; exec 3< old; echo d >> /dev/fd/3; rm -r folder
        exec 2>/dev/null; rm absent; mkdir old; : >> old; echo e >> policy.toml; touch /tmp/scratch; rm link dangling aim";
    for owner in [Owner::Nobody, Owner::Root] {
        lab.owner = owner;
        fs::remove_file(lab.write("work/old", "")).unwrap();
        lab.write("work/old", "");
        let mut stories = file_stories(&lab, "[cell]\nrecord_writers = true", script);
        // `rm` takes a folder's entries in the file system's order.
        stories[12..14].sort();
        assert_eq!(
            stories,
            [
                "created new by bash",
                "changed old by bash",
                "created folder by mkdir",
                "created inner by mkdir",
                "removed new by mv",
                "created moved by mv",
                "created link by ln",
                "changed old by chmod",
                "changed old by bash",
                "created dangling by ln",
                "created aim by bash",
                "changed old by bash",
                "removed inner by rm",
                "removed moved by rm",
                "removed folder by rm",
                "removed link by rm",
                "removed dangling by rm",
                "removed aim by rm",
            ]
        );
    }
    assert_eq!(file_stories(&lab, "[cell]\nrecord_changes = false", "touch unseen"), [""; 0]);
    assert_eq!(file_stories(&lab, "[cell]\nhome = '../home/kept'", "mkdir ~/kept"), ["created kept by "]);
}

async fn reads_come_on_request(lab: Lab) {
    lab.write("work/notes", "");
    let script = "cat notes notes /etc/passwd; cat absent; ls; true";
    assert_eq!(file_stories(&lab, "", script), [""; 0]);
    assert_eq!(file_stories(&lab, "[cell]\nrecord_reads = true", script), ["read notes by cat"]);
}

async fn programs_files_and_traffic_come_in_the_order_they_happened(lab: Lab) {
    let api = lab.http(80).await;
    let fetch = r"exec 3<>/dev/tcp/api.test/80; printf 'GET / HTTP/1.0\r\n\r\n' >&3; read <&3";
    let policy = allow("programs = ['bash']\nhosts = ['api.test']\nports = [80]");
    lab.run(&policy, &["bash", "-c", &format!(": > before; {fetch}; : > after")]).ok();

    let log = lab.log();
    let events = log.iter().map(|record| name(&record["event"]));
    let events: Vec<&str> = events.filter(|event| !["connection", "outcome"].contains(event)).collect();
    assert_eq!(events, ["start", "policy", "exec", "file", "request", "file", "exec", "stop"]);
    assert_eq!(api.seen().len(), 1);

    let shown = Finished::of(&mut lab.cellgate(&["log", "show", "../home/cell.jsonl"])).ok();
    let places =
        [" exec ", "/before", "GET api.test:80/", "/after", " ended "].map(|words| shown.find(words));
    assert!(places[0].is_some() && places.is_sorted(), "{shown}");
}

async fn a_flood_is_recorded_whole_or_owned_up_to(lab: Lab) {
    let records = records_of(&lab, "file", "", "for n in {1..5000}; do : > $n; done");
    assert_eq!(records.iter().filter(|record| record["change"] == "created").count(), 5000);

    let records =
        records_of(&lab, "file", "[cell]\nrecord_writers = true", "for n in {1..5000}; do : >> $n; done");
    assert_eq!((records.len(), name(&records[0]["change"])), (1, "missed"));
    assert!(records[0]["detail"].as_str().unwrap().starts_with("up to 4096 uses of files"), "{records:?}");
}

cellgate_lab::tests![
    each_program_has_its_start_its_launcher_and_its_end,
    arguments_come_on_request_without_secrets_or_placeholders,
    what_became_of_each_file_is_recorded_and_what_failed_is_not,
    on_request_each_change_has_the_program_that_made_it,
    no_file_call_is_interrupted,
    reads_come_on_request,
    programs_files_and_traffic_come_in_the_order_they_happened,
    a_flood_is_recorded_whole_or_owned_up_to,
];
