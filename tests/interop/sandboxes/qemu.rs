//! Debian's kernel in QEMU, behind a tap. It needs /dev/net/tun, and no hardware virtualisation.

use cellgate_lab::{KEY, Lab, Origin, Owner, allow};

use super::old_kernel::console_with;
use super::{Daemon, SCENE, STATE, decisions, prepare, sh, unpacked};

const NETWORK_MODULES: &str = "virtio_ring virtio virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci failover net_failover virtio_net";
const ON_THE_TAP: &str =
    "-netdev tap,id=cell,ifname=tap0,script=no,downscript=no -device virtio-net-pci,netdev=cell,romfile=";

/// What any distribution's DHCP client does with a lease.
const ON_LEASE: &str = r#"#!/bin/sh
[ "$1" = bound ] || exit 0
ip address add "$ip/$mask" dev "$interface"
ip route add default via "$router"
printf 'nameserver %s\nsearch corp.test\noptions ndots:5\n' "$dns" > /etc/resolv.conf
"#;

/// All that the guest is told.
const SET_UP: &str = r#"
ip link set eth0 up
udhcpc -nq -i eth0 -s /etc/on-lease
eval "$(curl -fsS http://cellgate.internal/setup)"
"#;

const CALLS: &str = r#"
curl -sS -w ' allowed\n' -H "Authorization: Bearer $API_KEY" https://api.test/
env -i sh -c '. /etc/profile.d/cellgate.sh; /bin/curl -sS https://other.test/'
curl -sS http://10.77.0.1:8080/
poweroff -f
"#;

/// A script that boots `rootfs` on a machine with these options, and prints its console.
pub(super) fn boot(options: &str) -> String {
    format!(
        r#"qemu={:?}
        (cd rootfs && find . | cpio --quiet -o -H newc) > initrd
        LD_LIBRARY_PATH=$qemu/usr/lib/x86_64-linux-gnu:$qemu/lib/x86_64-linux-gnu \
            QEMU_MODULE_DIR=$qemu/usr/lib/x86_64-linux-gnu/qemu \
            "$qemu/usr/bin/qemu-system-x86_64" -L "$qemu/usr/share/qemu" -L "$qemu/usr/share/seabios" \
            -accel tcg -cpu max -nodefaults -no-reboot -display none -serial stdio \
            -kernel "$qemu"/boot/vmlinuz-* -initrd initrd \
            -append 'console=ttyS0 quiet panic=-1 no_timer_check' {options}"#,
        unpacked("qemu")
    )
}

/// Attaches `tap0` under a policy that adds the key for `api.test`, and gives `rootfs` its drivers.
async fn attach_tap(lab: &mut Lab) -> (Origin, Daemon) {
    lab.owner = Owner::Root;
    prepare(lab);
    let (api, gateway) = (lab.https(443).await, Daemon::gateway(lab));
    lab.policy(&allow("programs = ['*']\nhosts = ['api.test']\nsecret = 'key'"));
    lab.write("work/rootfs/etc/on-lease", ON_LEASE);
    let script = r#"
        ip tuntap add tap0 mode tap
        ip address add 10.77.0.1/24 dev tap0
        ip link set tap0 up
        cellgate attach vm --policy policy.toml --interface tap0 --search-domain corp.test
        mkdir rootfs/dev rootfs/modules
        find "$qemu" \( -name 'virtio*.ko' -o -name '*failover.ko' \) -exec cp -t rootfs/modules {} +"#;
    sh(lab, &format!("qemu={:?}{script}", unpacked("qemu"))).ok();
    (api, gateway)
}

async fn a_guest_with_only_dhcp_and_the_recipe_gets_its_key_and_nothing_else(mut lab: Lab) {
    let ((api, _gateway), service) = (attach_tap(&mut lab).await, lab.http(8080).await);
    let drivers = format!("for module in {NETWORK_MODULES}; do insmod /modules/$module.ko; done");
    lab.write(
        "work/rootfs/init",
        format!("#!/bin/sh\nmount -t devtmpfs none /dev\n{drivers}{SET_UP}{CALLS}"),
    );

    // Its leases are then served from a socket that was handed over.
    let console =
        sh(&lab, &format!("cellgate upgrade\n{}\ncellgate detach vm", boot(&format!("-m 256 {ON_THE_TAP}"))))
            .ok();

    assert!(
        console.contains("ok allowed") && console.matches("\"host_not_allowed\"").count() == 2,
        "{console}"
    );
    assert_eq!((api.seen().len(), api.seen()[0].header("authorization")), (1, format!("Bearer {KEY}")));
    assert_eq!(
        decisions(&lab),
        ["allow unknown api.test", "deny unknown other.test", "deny unknown 10.77.0.1"]
    );
    assert_eq!(sh(&lab, &format!("grep -c '\"guest\":\"10.77.0.2\"' ../{STATE}/logs/vm.jsonl")).ok(), "3\n");
    assert_eq!(service.connections(), 0);
}

async fn a_cellgate_inside_the_guest_adds_rules_for_each_program(mut lab: Lab) {
    let (api, _gateway) = attach_tap(&mut lab).await;
    let manual = include_str!("../../../docs/guests.md").split_once("## Rules for each program").unwrap().1;
    let policy = manual.split("```").nth(1).unwrap().trim_start_matches("toml");
    lab.write(
        "work/rootfs/etc/inner.toml",
        policy.replace("api.openai.com", "api.test").replace("OPENAI_", ""),
    );
    let scene =
        format!("{SET_UP}as_owner /bin/cellgate -- run --policy /etc/inner.toml -- sh -c '{SCENE}'\n");

    let furnish = format!("echo ' {NETWORK_MODULES}' >> rootfs/modules/order");
    let console = console_with(&lab, &scene, &furnish, ON_THE_TAP);

    assert!(console.contains("ok") && console.contains("program_not_allowed"), "{console}");
    assert_eq!(decisions(&lab), ["allow unknown api.test"], "{console}");
    assert_eq!(api.seen()[0].header("authorization"), format!("Bearer {KEY}"));
}

cellgate_lab::tests![
    a_guest_with_only_dhcp_and_the_recipe_gets_its_key_and_nothing_else,
    a_cellgate_inside_the_guest_adds_rules_for_each_program,
];
