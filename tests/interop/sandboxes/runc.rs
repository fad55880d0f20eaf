//! The OCI runtime by itself, on the configuration that `runc spec` writes.
//!
//! Under a seccomp listener, `runc exec` needs to be root, if only of a user namespace.

use std::fs;

use cellgate_lab::{Finished, Lab};
use serde_json::{Value, json};

use super::{
    Daemon, Host, SCENE, assert_nothing_is_left, assert_refused, assert_scene, policy_for_curl, prepare, sh,
};

const NOBODY: u32 = 65534;
const RUNTIME: &str = "cellgate-runtime --root runc";

/// Writes `work/config.json` for a container with a network namespace that runs `script`.
pub(super) fn configure(lab: &Lab, host_id: u32, script: &str, edit: impl FnOnce(&mut Value)) {
    let mut config: Value =
        serde_json::from_str(&sh(lab, "rm -f config.json; runc spec --rootless; cat config.json").ok())
            .unwrap();
    config["process"]["terminal"] = json!(false);
    config["process"]["args"] = json!(["sh", "-c", script]);
    config["annotations"] = json!({"cellgate.policy": lab.path("work/policy.toml")});
    push(&mut config["linux"]["namespaces"], json!({"type": "network"}));
    config["mounts"]
        .as_array_mut()
        .unwrap()
        .retain(|mount| !mount["destination"].as_str().unwrap().starts_with("/sys"));
    for mappings in ["uidMappings", "gidMappings"] {
        config["linux"][mappings][0]["hostID"] = json!(host_id);
    }
    edit(&mut config);
    lab.write("work/config.json", config.to_string());
}

fn push(list: &mut Value, item: Value) {
    list.as_array_mut().unwrap().push(item);
}

fn run(lab: &Lab, script: &str, edit: impl FnOnce(&mut Value)) -> Finished {
    configure(lab, NOBODY, script, edit);
    sh(lab, &format!("{RUNTIME} run one"))
}

fn start(lab: &Lab, host: &Host) {
    configure(lab, 0, "sleep 170", |_| ());
    host.sh(lab, &format!("{RUNTIME} create one >/dev/null 2>&1; {RUNTIME} start one")).ok();
}

async fn curl_gets_the_key_and_its_copy_is_refused(lab: Lab) {
    prepare(&lab);
    policy_for_curl(&lab);
    let (api, _gateway) = (lab.https(443).await, Daemon::gateway(&lab));

    assert_scene(&lab, &api, &run(&lab, SCENE, |_| ()).ok(), 1);
    let on_the_hosts_network =
        |config: &mut Value| _ = config["linux"]["namespaces"].as_array_mut().unwrap().pop();
    assert_scene(&lab, &api, &run(&lab, SCENE, on_the_hosts_network).ok(), 2);
    assert!(!fs::read_to_string(lab.path("work/config.json")).unwrap().contains("listenerPath"));
    assert_nothing_is_left(&lab);
}

async fn a_program_that_the_container_changed_or_preloads_is_not_trusted(lab: Lab) {
    prepare(&lab);
    policy_for_curl(&lab);
    let (api, _gateway) = (lab.https(443).await, Daemon::gateway(&lab));
    let writable = |config: &mut Value| config["root"]["readonly"] = json!(false);
    let fetch = "curl -s https://api.test/";

    assert_eq!(run(&lab, fetch, writable).ok(), "ok");
    for change in
        ["export LD_PRELOAD=/tmp/own.so", "cat /bin/stranger > /tools/curl", "mv /bin/stranger /tools/curl"]
    {
        let answer = run(&lab, &format!("{change}; {fetch}"), writable).ok();
        assert!(answer.contains("program_tainted"), "{change}: {answer}");
    }
    assert_eq!(api.seen().len(), 1);
}

async fn libraries_that_the_container_changed_do_not_pass_for_a_program(lab: Lab) {
    prepare(&lab);
    policy_for_curl(&lab);
    let (api, _gateway) = (lab.https(443).await, Daemon::gateway(&lab));
    let fetch = |change: &str| {
        let script = format!("z=$(find /lib* -name libz.so.1); {change}; curl -s https://api.test/");
        run(&lab, &script, |config| config["root"]["readonly"] = json!(false)).ok()
    };

    assert_eq!(fetch("touch /new /etc/new /tmp/new.so; mkdir /srv"), "ok");
    for change in [
        "cp $z /tmp/z; mv /tmp/z $z",
        "echo >> $z",
        "ln $z /tmp/other; echo >> /tmp/other; rm /tmp/other",
        "l=$(find /lib* -name 'ld-linux*'); cp $l /tmp/l; mv /tmp/l $l",
        "touch /lib/libnss_own.so.2; rm /lib/libnss_own.so.2",
        "cp $z /tmp/own.so; echo /tmp/own.so > /etc/ld.so.preload",
        "rm /etc/ld.so.preload; touch /etc/ld.so.cache",
    ] {
        let answer = fetch(change);
        assert!(
            answer.contains("program_tainted") && answer.contains("install it in the image"),
            "{change}: {answer}"
        );
    }
    // The image's own setting names a library outside the usual folders.
    lab.write("work/rootfs/etc/ld.so.preload", "/tmp/own.so");
    assert_eq!(fetch("true"), "ok");
    assert!(fetch("echo >> /tmp/own.so").contains("/tmp/own.so has changed"));
    assert_eq!(api.seen().len(), 2);
}

async fn pythons_site_files_in_a_writable_root_do_not_pass_for_a_script(lab: Lab) {
    prepare(&lab);
    let image = "python=$(readlink -f /usr/bin/python3); library=/usr/lib/${python##*/}
        cp -L --parents $python $(ldd $python | grep -o '/[^ ]*') rootfs; cp -rL --parents $library rootfs
        mkdir -p rootfs/usr/lib/python3/dist-packages; ln -s $python rootfs/bin/python3";
    sh(&lab, image).ok();
    let tool = "#!/bin/python3 -s\nimport socket\nsocket = socket.create_connection(('docs.test', 80))\n\
                socket.sendall(b'GET / HTTP/1.0\\r\\nHost: docs.test\\r\\n\\r\\n')\nprint(socket.makefile().read())";
    lab.write("work/rootfs/bin/tool", tool);
    lab.policy(&cellgate_lab::allow("programs = ['tool']\nhosts = ['docs.test']\nports = [80]"));
    let (origin, _gateway) = (lab.http(80).await, Daemon::gateway(&lab));
    let after = |change: &str| {
        run(&lab, &format!("{change}; tool"), |config| config["root"]["readonly"] = json!(false)).ok()
    };

    assert!(after("tool; touch /usr/lib/python3/dist-packages/installed.py").matches(" 200 ").count() == 2);
    for file in [
        "/usr/lib/python3/dist-packages/own.pth",
        "/usr/lib/python3.*/site.py",
        "/usr/lib/python3/dist-packages/sitecustomize.py",
    ] {
        assert!(after(&format!("echo 'import os' | tee -a {file}")).contains("program_tainted"), "{file}");
    }
    assert_eq!(origin.seen().len(), 2);
}

async fn a_policy_that_a_container_could_write_is_not_used_unseen(lab: Lab) {
    prepare(&lab);
    policy_for_curl(&lab);
    let (_gateway, policy) = (Daemon::gateway(&lab), lab.write("work/project/own.toml", "version = 1\n"));
    let mount =
        json!({"destination": "/tmp", "source": lab.path("work/project"), "options": ["rbind", "rw"]});
    let widen = r#"printf '[[allow]]\nprograms = ["*"]\nhosts = ["evil.test"]' >> /tmp/own.toml"#;
    run(&lab, widen, |config| push(&mut config["mounts"], mount)).ok();
    let under_it =
        || run(&lab, "echo started", |config| config["annotations"]["cellgate.policy"] = json!(policy));

    let refused = under_it();
    assert_refused(&refused, "evil.test");
    sh(&lab, refused.stderr.split_once("first run: ").unwrap().1).ok();
    assert_eq!(under_it().ok(), "started\n");
}

async fn a_container_that_nobody_deletes_loses_its_cell(lab: Lab) {
    prepare(&lab);
    policy_for_curl(&lab);
    let host = Host::new(&lab);
    let _gateway = host.gateway(&lab);
    start(&lab, &host);
    let cells = "cellgate status --json | jq '.cells | length' | grep -x";
    host.sh(&lab, &format!("sleep 1.5; {cells} 1; {RUNTIME} kill one KILL")).ok();
    host.until(&lab, &format!("{cells} 0"));
    host.sh(&lab, &format!("{RUNTIME} delete one")).ok();
    assert_nothing_is_left(&lab);
}

async fn a_container_that_cannot_be_confined_does_not_start(lab: Lab) {
    prepare(&lab);
    policy_for_curl(&lab);
    assert_refused(&run(&lab, "echo started", |_| ()), "cellgate serve");
    let _gateway = Daemon::gateway(&lab);
    assert_eq!(run(&lab, "echo started", |_| ()).ok(), "started\n");

    let share =
        |folder: &str| json!({"destination": "/tmp", "source": lab.path(folder), "options": ["rbind"]});
    type Edit<'a> = &'a dyn Fn(&mut Value);
    fs::create_dir(lab.path("engine")).unwrap();
    let _engine = std::os::unix::net::UnixListener::bind(lab.path("engine/docker.sock")).unwrap();
    let edits: [(&str, Edit); 11] = [
        ("no cell", &|config| push(&mut config["mounts"], share("engine"))),
        ("no cell", &|config| push(&mut config["mounts"], share("engine/docker.sock"))),
        ("names no policy", &|config| config["annotations"] = json!({})),
        ("absent.toml", &|config| config["annotations"]["cellgate.policy"] = json!("absent")),
        ("no policy's name", &|config| config["annotations"]["cellgate.policy"] = json!("../policy")),
        ("pid namespace", &|config| {
            let namespaces = config["linux"]["namespaces"].as_array_mut().unwrap();
            namespaces.iter_mut().find(|it| it["type"] == "pid").unwrap()["path"] = json!("/proc/1/ns/pid");
        }),
        ("control socket", &|config| {
            let options = [format!("lowerdir=/usr:{}", lab.path("home").display())];
            push(
                &mut config["mounts"],
                json!({"destination": "/tmp", "type": "overlay", "options": options}),
            );
        }),
        ("CAP_NET_ADMIN", &|config| {
            push(&mut config["process"]["capabilities"]["bounding"], json!("CAP_NET_ADMIN"))
        }),
        ("control socket", &|config| push(&mut config["mounts"], share("home"))),
        ("policy.toml", &|config| push(&mut config["mounts"], share("work"))),
        ("cannot read the container's image", &|config| {
            config["annotations"] = json!({});
            push(&mut config["process"]["env"], json!("CELLGATE_POLICY=any"));
        }),
    ];
    for (why, edit) in edits {
        assert_refused(&run(&lab, "echo started", edit), why);
        assert_nothing_is_left(&lab);
    }
}

async fn a_container_is_closed_without_a_gateway_and_goes_on_with_the_next(lab: Lab) {
    prepare(&lab);
    policy_for_curl(&lab);
    let (api, host) = (lab.https(443).await, Host::new(&lab));
    let gateway = host.gateway(&lab);
    let exec = || host.sh(&lab, &format!("{RUNTIME} exec one curl -s https://api.test/"));
    start(&lab, &host);
    assert_refused(&host.sh(&lab, &format!("{RUNTIME} create one")), "exists already");
    assert_eq!(exec().ok(), "ok");

    drop(gateway);
    assert_ne!(exec().code, Some(0));
    let gateway = host.gateway(&lab);
    assert_eq!(exec().ok(), "ok");

    // Only this test's processes are in its /proc.
    let watcher = "for process in /proc/[0-9]*; do ! grep -qs '^cellgate-identity' $process/cmdline || echo ${process#/proc/}; done";
    host.sh(&lab, &format!("kill -KILL $({watcher})")).ok();
    assert_ne!(exec().code, Some(0));
    drop(gateway);
    let gateway = host.gateway(&lab);
    assert!(host.sh(&lab, "cellgate status").ok().contains("Restart the container"));

    drop(gateway);
    host.sh(&lab, &format!("{RUNTIME} delete --force one")).ok();
    let _gateway = host.gateway(&lab);
    assert_nothing_is_left(&lab);
    start(&lab, &host);
    assert_eq!((exec().ok().as_str(), api.seen().len()), ("ok", 3));
    host.sh(&lab, &format!("{RUNTIME} delete --force one")).ok();
    host.until(&lab, &format!("test -z \"$({watcher})\""));
}

async fn what_is_known_of_a_containers_programs_outlasts_an_upgrade_and_a_crash(lab: Lab) {
    prepare(&lab);
    policy_for_curl(&lab);
    let (api, host) = (lab.https(443).await, Host::new(&lab));
    let gateway = host.gateway(&lab);
    let script = format!(
        "for round in 1 2 3; do until [ -e /go$round ]; do sleep 0.1; done; ({SCENE}) > /out; mv /out /done$round; done"
    );
    configure(&lab, 0, &script, |config| config["root"]["readonly"] = json!(false));
    host.sh(&lab, &format!("{RUNTIME} create one >/dev/null 2>&1; {RUNTIME} start one")).ok();
    let round = |number| host.until(&lab, &format!("touch rootfs/go{number}; cat rootfs/done{number}"));

    host.sh(&lab, "cellgate upgrade").ok();
    assert_scene(&lab, &api, &round(1), 1);
    drop(gateway);
    let gateway = host.gateway(&lab);
    assert_scene(&lab, &api, &round(2), 2);

    // No later gateway takes the files as it finds them for the image's own.
    drop(gateway);
    host.sh(&lab, "cat rootfs/bin/stranger > rootfs/tools/curl").ok();
    let _gateway = host.gateway(&lab);
    assert!(round(3).contains("program_tainted") && api.seen().len() == 2);
}

async fn a_container_that_could_replace_the_notifier_does_not_start(lab: Lab) {
    prepare(&lab);
    policy_for_curl(&lab);
    let notifier = lab.write("project/notify", "#!/bin/sh\n");
    let mut serve = lab.cellgate(&["serve", "--notify", notifier.to_str().unwrap()]);
    let _gateway = Daemon::start(&lab, "serve", &mut serve, || super::status(&lab)["serving"] == true);
    let sharing = |access: &str| {
        let mount =
            json!({"destination": "/tmp", "source": lab.path("project"), "options": ["rbind", access]});
        run(&lab, "echo started", |config| push(&mut config["mounts"], mount))
    };

    assert_refused(&sharing("rw"), "--notify");
    assert_eq!(sharing("ro").ok(), "started\n");
}

cellgate_lab::tests![
    curl_gets_the_key_and_its_copy_is_refused,
    a_program_that_the_container_changed_or_preloads_is_not_trusted,
    libraries_that_the_container_changed_do_not_pass_for_a_program,
    pythons_site_files_in_a_writable_root_do_not_pass_for_a_script,
    a_policy_that_a_container_could_write_is_not_used_unseen,
    a_container_that_nobody_deletes_loses_its_cell,
    a_container_that_cannot_be_confined_does_not_start,
    a_container_is_closed_without_a_gateway_and_goes_on_with_the_next,
    what_is_known_of_a_containers_programs_outlasts_an_upgrade_and_a_crash,
    a_container_that_could_replace_the_notifier_does_not_start,
];
