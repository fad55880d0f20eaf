//! Rootless Podman, with its default seccomp profile.

use cellgate_lab::{Finished, Lab};

use super::{
    Daemon, SCENE, assert_nothing_is_left, assert_refused, assert_scene, policy_for_curl, prepare, sh,
};

/// Imports the image `plain`. The lab's user has one id, no systemd and no journal.
fn set_up(lab: &Lab) {
    prepare(lab);
    let runtime = lab.path("bin/cellgate-runtime");
    let settings = format!(
        "[containers]\nnetns = 'none'\ndefault_ulimits = []\nlog_driver = 'k8s-file'\n\
         [engine]\ncgroup_manager = 'cgroupfs'\nevents_logger = 'none'\nruntime = {runtime:?}\n"
    );
    lab.write("home/.config/containers/containers.conf", settings);
    lab.write("home/.config/containers/storage.conf", "[storage]\ndriver = 'vfs'\n");
    sh(lab, "mkdir -m 700 run; tar -C rootfs --owner 0 --group 0 -cf rootfs.tar .").ok();
    podman(lab, "import rootfs.tar plain").ok();
}

fn podman(lab: &Lab, line: &str) -> Finished {
    sh(lab, &format!("XDG_RUNTIME_DIR=$PWD/run podman {}", line.replacen("run ", "run --ulimit host ", 1)))
}

async fn an_annotation_or_a_variable_is_all_it_takes(lab: Lab) {
    set_up(&lab);
    let (api, policy, _gateway) = (lab.https(443).await, policy_for_curl(&lab), Daemon::gateway(&lab));

    let annotated =
        podman(&lab, &format!("run --rm --annotation cellgate.policy={policy} plain sh -c '{SCENE}'"));
    assert_scene(&lab, &api, &annotated.ok(), 1);

    podman(&lab, &format!("run -d --name one --user 0 -e CELLGATE_POLICY={policy} plain sleep 170")).ok();
    assert_scene(&lab, &api, &podman(&lab, &format!("exec one sh -c '{SCENE}'")).ok(), 2);
    let inside = podman(
        &lab,
        "exec one sh -c 'env; unshare --user true 2>&1; cmp /run/cellgate/ca-bundle.pem /etc/ssl/certs/*'",
    )
    .ok();
    assert!(inside.contains("not permitted") && !inside.contains("CELLGATE_POLICY"), "{inside}");
    assert_refused(&podman(&lab, "exec --privileged one echo started"), "capability");

    podman(&lab, "restart --time 0 one").ok();
    assert_scene(&lab, &api, &podman(&lab, &format!("exec one sh -c '{SCENE}'")).ok(), 3);
    podman(&lab, "rm --force --time 0 one").ok();
    assert_nothing_is_left(&lab);
}

async fn an_image_cannot_choose_its_policy(lab: Lab) {
    set_up(&lab);
    let (policy, _gateway) = (policy_for_curl(&lab), Daemon::gateway(&lab));
    podman(&lab, &format!("import --change 'ENV CELLGATE_POLICY={policy}' rootfs.tar by-variable")).ok();
    lab.write("work/context/Containerfile", "FROM plain\nENV A=1\n");
    podman(&lab, &format!("build --annotation cellgate.policy={policy} --tag by-annotation context")).ok();

    let named = format!("--annotation cellgate.policy={policy}");
    assert_eq!(podman(&lab, &format!("run --rm {named} plain echo started")).ok(), "started\n");
    for (arguments, why) in [
        ("by-variable".to_owned(), "an image cannot choose"),
        ("by-annotation".to_owned(), "an image cannot choose"),
        (format!("{named} by-variable"), "an image cannot choose"),
        (format!("{named} -e CELLGATE_POLICY=other plain"), "different policies"),
        ("plain".to_owned(), "names no policy"),
    ] {
        assert_refused(&podman(&lab, &format!("run --rm {arguments} echo started")), why);
    }
    assert_nothing_is_left(&lab);
}

cellgate_lab::tests![an_annotation_or_a_variable_is_all_it_takes, an_image_cannot_choose_its_policy];
