//! Docker, on its default bridge and on a network with its own resolver.

use cellgate_lab::Lab;

use super::{
    Host, SCENE, assert_nothing_is_left, assert_refused, assert_scene, policy_for_curl, prepare, unpacked,
    write_runc_for_one_id,
};

async fn a_variable_is_all_it_takes_and_the_image_cannot_set_it(lab: Lab) {
    prepare(&lab);
    write_runc_for_one_id(&lab);
    let (api, policy, host) = (lab.https(443).await, policy_for_curl(&lab), Host::new(&lab));
    let _gateway = host.gateway(&lab);
    // A rootless daemon wants this even though it publishes no port.
    host.sh(&lab, "mkdir /run/bin; ln -s $(command -v docker-proxy) /run/bin/rootlesskit-docker-proxy").ok();
    let daemon = format!(
        "env PATH=$PATH:/run/bin XDG_RUNTIME_DIR=/run ROOTLESSKIT_STATE_DIR=/run dockerd --rootless -H unix:///run/docker.sock \
         --group root --storage-driver vfs --iptables=false --userland-proxy=false --add-runtime cellgate={}",
        lab.path("bin/cellgate-runtime").display()
    );
    let _docker = host.start(&lab, &daemon, "docker ps");
    let images = format!(
        "tar -C rootfs -cf rootfs.tar .; docker import rootfs.tar plain; docker network create own
        docker import --change 'ENV CELLGATE_POLICY={policy}' rootfs.tar choosing"
    );
    host.sh(&lab, &images).ok();
    let run = |line: &str| host.sh(&lab, &format!("docker run --runtime cellgate {line}"));
    let named = format!("-e CELLGATE_POLICY={policy}");

    assert_scene(&lab, &api, &run(&format!("--rm {named} plain sh -c '{SCENE}'")).ok(), 1);
    // Docker would copy the host's own hosts file, where the lab has api.test on loopback.
    let on_the_host = format!("--rm --network host -v /dev/null:/etc/hosts {named} plain sh -c '{SCENE}'");
    assert_scene(&lab, &api, &run(&on_the_host).ok(), 2);

    run(&format!("-d --name one --network own --read-only {named} plain sleep 170")).ok();
    assert_scene(&lab, &api, &host.sh(&lab, &format!("docker exec one sh -c '{SCENE}'")).ok(), 3);
    let device = host.sh(&lab, "docker exec one ip link show eth0").ok();
    assert!(device.contains("NO-CARRIER"), "{device}");
    let lookup = "nslookup -type=a -timeout=1 one 127.0.0.11";
    assert_ne!(host.sh(&lab, &format!("docker exec one {lookup}")).code, Some(0));
    host.sh(&lab, &format!("docker run --rm --network own plain {lookup}")).ok();
    host.sh(&lab, "docker rm --force one").ok();

    assert_refused(&run("--rm choosing echo started"), "an image cannot choose");
    assert_refused(&run("--rm plain echo started"), "names no policy");
    assert_refused(&run(&format!("--rm --pid host {named} plain echo started")), "pid namespace");
    assert_nothing_is_left(&lab);
}

async fn the_same_with_images_in_containerd_wherever_it_keeps_them(lab: Lab) {
    prepare(&lab);
    write_runc_for_one_id(&lab);
    let (api, policy, host) = (lab.https(443).await, policy_for_curl(&lab), Host::new(&lab));
    let _gateway = host.gateway(&lab);
    let path = format!("PATH={0:?}/bin:{0:?}/sbin:$PATH:/run/bin", unpacked("newer-docker").join("usr"));
    let sh = |script: &str| host.sh(&lab, &format!("{path}; {script}"));
    sh("mkdir /run/bin; ln -s $(command -v docker-proxy) /run/bin/rootlesskit-docker-proxy; tar -C rootfs -cf rootfs.tar .").ok();
    lab.write("work/daemon.json", r#"{"features": {"containerd-snapshotter": true}}"#);
    lab.write("work/containerd.toml", "version = 2\ndisabled_plugins = ['io.containerd.grpc.v1.cri']\n");
    let containerd =
        format!("env {path} containerd -c containerd.toml --root /var/lib/elsewhere --address /run/own.sock");
    let _containerd = host.start(&lab, &containerd, "test -S /run/own.sock");

    for (times, flags) in [(1, "--containerd /run/own.sock"), (2, "")] {
        let socket = format!("-H unix:///run/docker{times}.sock");
        let daemon = format!(
            "env {path} XDG_RUNTIME_DIR=/run ROOTLESSKIT_STATE_DIR=/run dockerd --rootless {socket} {flags} \
             --config-file daemon.json --data-root /var/lib/docker{times} --exec-root /run/docker{times} \
             --pidfile /run/docker{times}.pid --group root --iptables=false --add-runtime cellgate={}",
            lab.path("bin/cellgate-runtime").display()
        );
        let _docker = host.start(&lab, &daemon, &format!("{path}; docker {socket} ps"));
        let docker = |line: &str| sh(&format!("docker {socket} {line}"));
        assert!(docker("info").ok().contains("io.containerd.snapshotter.v1"));
        docker("import rootfs.tar plain").ok();
        docker(&format!("import --change 'ENV CELLGATE_POLICY={policy}' rootfs.tar choosing")).ok();

        let scene =
            docker(&format!("run --rm --runtime cellgate -e CELLGATE_POLICY={policy} plain sh -c '{SCENE}'"));

        assert_scene(&lab, &api, &scene.ok(), times);
        assert_refused(
            &docker("run --rm --runtime cellgate choosing echo started"),
            "an image cannot choose",
        );
    }
}

cellgate_lab::tests![
    a_variable_is_all_it_takes_and_the_image_cannot_set_it,
    the_same_with_images_in_containerd_wherever_it_keeps_them,
];
