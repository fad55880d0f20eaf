//! The systemd units, as far as they can be tried without a service manager.

use cellgate_lab::Lab;

use super::runc::configure;
use super::{Host, SCENE, SERVING, assert_scene, copy_deploy, policy_for_curl, prepare, sh};

async fn systemd_finds_no_fault_in_the_units(lab: Lab) {
    copy_deploy(&lab);
    let script = format!(
        "sed -i s,/usr/local/bin,{:?}, deploy/*.service; systemd-analyze verify --man=no deploy/*.service 2>&1",
        lab.path("bin")
    );
    assert_eq!(sh(&lab, &script).ok(), "");
}

async fn the_units_capabilities_are_enough_for_a_container_and_an_interface(lab: Lab) {
    prepare(&lab);
    let (api, policy, host) = (lab.https(443).await, policy_for_curl(&lab), Host::new(&lab));
    let unit = include_str!("../../../deploy/cellgate.service");
    let kept = unit.lines().find_map(|line| line.strip_prefix("CapabilityBoundingSet=")).unwrap();
    let kept = kept.to_lowercase().replace("cap_", "+").replace(' ', ",");
    let _gateway =
        host.start(&lab, &format!("setpriv --nnp --bounding-set -all,{kept} cellgate serve"), SERVING);

    configure(&lab, 0, SCENE, |_| ());
    assert_scene(&lab, &api, &host.sh(&lab, "cellgate-runtime --root runc run one").ok(), 1);
    let script = format!(
        "ip link add guests type bridge; ip address add 10.77.0.1/24 dev guests
        cellgate attach guests --policy {policy} --interface guests; cellgate detach guests"
    );
    host.sh(&lab, &script).ok();
}

cellgate_lab::tests![
    systemd_finds_no_fault_in_the_units,
    the_units_capabilities_are_enough_for_a_container_and_an_interface,
];
