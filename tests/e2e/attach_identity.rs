//! A cell is tied to the very namespace that was attached, whatever becomes of its name.

use std::fs;
use std::path::PathBuf;

use cellgate_lab::{Cell, KEY, Lab, Net};
use rustix::mount::{UnmountFlags, mount_bind, unmount};
use serde_json::{Value, json};

use crate::attach::{API, WITH_KEY, attach, refusal};
use crate::gateway::{Gateway, STATE, allow_any, json, order, records, tests_for_both_owners, until};

const SLOT: &str = "--netns ../etc/slot";

fn slot(lab: &Lab) -> PathBuf {
    lab.path("etc/slot")
}

/// A job in a new namespace, which is named as `ip netns add` does it.
fn job_in_slot(lab: &Lab, name: &str) -> Cell {
    let job = lab.guest(name, "nameserver 127.0.0.53\n");
    fs::write(slot(lab), "").unwrap();
    mount_bind(format!("/proc/{}/ns/net", job.pid()), slot(lab)).unwrap();
    job
}

fn delete_slot(lab: &Lab) {
    unmount(slot(lab), UnmountFlags::DETACH).unwrap();
}

async fn states(lab: &Lab) -> Vec<String> {
    let status = json(lab, "status --json").await;
    let state =
        |cell: &Value| format!("{} {}", cell["name"].as_str().unwrap(), cell["state"].as_str().unwrap());
    status["cells"].as_array().unwrap().iter().map(state).collect()
}

fn edit_saved(lab: &Lab, cell: &str, edit: impl FnOnce(&mut Value)) {
    let path = lab.path(&format!("{STATE}/cells/{cell}.json"));
    let mut saved = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    edit(&mut saved);
    fs::write(path, saved.to_string()).unwrap();
}

async fn a_cell_ends_with_its_namespace_and_lets_the_kernel_free_it(lab: Lab) {
    let (_api, _gateway) = (lab.https(443).await, Gateway::start(&lab, &[]));
    let job = job_in_slot(&lab, "a");
    attach(&lab, "a", &allow_any(WITH_KEY), SLOT).await;
    assert_eq!(job.fetch(API).await.verdict(), "200");
    // The kernel deletes this when it frees the namespace.
    Net::of_lab().add_veth("witness", job.pid());

    job.finish();
    order(&lab, "reload a").await.ok();
    delete_slot(&lab);
    until(&lab, "status --json", |status| status["cells"] == json!([])).await;
    while Net::of_lab().settings().contains("witness") {
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }

    assert_eq!(records(&lab, "a").last().unwrap()["event"], "stop");
    assert!(!lab.path(&format!("{STATE}/cells/a.json")).exists());
    let newcomer = job_in_slot(&lab, "b");
    assert!(order(&lab, "reload a").await.stderr.contains("cell a has ended"));
    assert!(newcomer.tcp("api.test:443").is_err());
    order(&lab, "detach a").await.ok();
    assert!(order(&lab, "detach a").await.stderr.contains("no cell is named"));
}

async fn no_restart_gives_a_newcomer_the_key_of_the_job_before(lab: Lab) {
    let (api, mut gateway) = (lab.https(443).await, Gateway::start(&lab, &[]));
    for round in 0..4 {
        let first = job_in_slot(&lab, "a");
        attach(&lab, "a", &allow_any(WITH_KEY), SLOT).await;
        let running = (round % 2 == 0).then_some(gateway);
        first.finish();
        delete_slot(&lab);
        let second = job_in_slot(&lab, "b");
        let running = running.unwrap_or_else(|| {
            // The kernel often gives the newcomer the same inode. Here it always has.
            let inode = std::os::unix::fs::MetadataExt::ino(&fs::metadata(slot(&lab)).unwrap());
            edit_saved(&lab, "a", |saved| saved["source_id"]["namespace"]["inode"] = json!(inode));
            Gateway::start(&lab, &[])
        });
        attach(&lab, "b", &allow_any("hosts = ['api.test']"), SLOT).await;

        drop(running);
        gateway = Gateway::start(&lab, &[]);
        assert_eq!(states(&lab).await, ["b running"]);
        assert_eq!(second.fetch(API).await.verdict(), "200");
        order(&lab, "detach b").await.ok();
        delete_slot(&lab);
    }
    assert_eq!(api.seen().iter().map(|seen| seen.header("authorization")).collect::<Vec<_>>(), [""; 4]);
}

async fn a_namespace_that_outlives_its_name_stays_the_same_cell(lab: Lab) {
    let (api, gateway) = (lab.https(443).await, Gateway::start(&lab, &[]));
    let first = job_in_slot(&lab, "a");
    attach(&lab, "a", &allow_any(WITH_KEY), SLOT).await;
    delete_slot(&lab);
    let second = job_in_slot(&lab, "b");
    attach(&lab, "b", &allow_any("hosts = ['api.test']"), SLOT).await;

    drop(gateway);
    let _gateway = Gateway::start(&lab, &[]);
    assert_eq!([first.fetch(API).await.verdict(), second.fetch(API).await.verdict()], ["200"; 2]);
    order(&lab, "detach a").await.ok();
    assert_eq!(second.fetch(API).await.verdict(), "200");
    let keys: Vec<String> = api.seen().iter().map(|seen| seen.header("authorization")).collect();
    assert_eq!(keys, [format!("Bearer {KEY}"), "".into(), "".into()]);
}

async fn a_closed_cell_keeps_its_namespace_and_loses_it_at_a_reboot(lab: Lab) {
    let gateway = Gateway::start(&lab, &[]);
    let job = job_in_slot(&lab, "a");
    attach(&lab, "a", "", SLOT).await;
    drop(gateway);
    lab.write("work/a.toml", "version = 1 # changed");
    edit_saved(&lab, "a", |saved| drop(saved.as_object_mut().unwrap().remove("last_good").unwrap()));

    let gateway = Gateway::start(&lab, &[]);
    assert_eq!(states(&lab).await, ["a closed"]);
    let said = refusal(&lab, &format!("--netns /proc/{}/ns/net", job.pid())).await;
    assert!(said.contains("already a cell's") && said.contains("cellgate detach a"), "{said}");

    drop(gateway);
    edit_saved(&lab, "a", |saved| saved["source_id"]["namespace"]["boot"] = json!("an earlier one"));
    assert!(Gateway::start(&lab, &[]).notices.contains("cell a has ended"));
}

async fn a_cell_stored_without_an_identity_is_closed_until_reload_confirms_it(lab: Lab) {
    let (api, gateway) = (lab.https(443).await, Gateway::start(&lab, &[]));
    let job = job_in_slot(&lab, "a");
    attach(&lab, "a", &allow_any(WITH_KEY), SLOT).await;
    drop(gateway);
    edit_saved(&lab, "a", |saved| {
        saved["v"] = json!(1);
        saved.as_object_mut().unwrap().remove("source_id").unwrap();
    });

    let gateway = Gateway::start(&lab, &[]);
    assert!(gateway.notices.contains("only the name") && gateway.notices.contains("`cellgate reload a`"));
    assert!(job.tcp("api.test:443").is_err() && api.connections() == 0);
    order(&lab, "reload a").await.ok();
    drop(gateway);
    let _gateway = Gateway::start(&lab, &[]);
    assert_eq!(job.fetch(API).await.verdict(), "200");
}

tests_for_both_owners![
    a_cell_ends_with_its_namespace_and_lets_the_kernel_free_it,
    no_restart_gives_a_newcomer_the_key_of_the_job_before,
    a_namespace_that_outlives_its_name_stays_the_same_cell,
    a_closed_cell_keeps_its_namespace_and_loses_it_at_a_reboot,
    a_cell_stored_without_an_identity_is_closed_until_reload_confirms_it,
];
