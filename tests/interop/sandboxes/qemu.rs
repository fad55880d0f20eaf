//! Debian's kernel in QEMU, behind a tap. It needs /dev/net/tun, and no hardware virtualisation.

use cellgate_lab::{KEY, Lab, Owner, allow};

use super::{Daemon, decisions, prepare, sh, unpacked};

const INIT: &str = r#"#!/bin/sh
mount -t devtmpfs none /dev
for module in virtio_ring virtio virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci failover net_failover virtio_net; do
    insmod /modules/$module.ko
done
ip link set eth0 up
ip address add 10.77.0.2/24 dev eth0
ip route add default via 10.77.0.1
printf 'nameserver 10.77.0.1\nsearch corp.test\noptions ndots:5\n' > /etc/resolv.conf
. /cellgate.env
curl -sS -w ' allowed\n' -H "Authorization: Bearer $API_KEY" https://api.test/
curl -sS https://other.test/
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
            -kernel "$qemu"/boot/vmlinuz-* -initrd initrd -append 'console=ttyS0 quiet panic=-1' {options}"#,
        unpacked("qemu")
    )
}

async fn a_linux_guest_gets_its_key_and_nothing_else(mut lab: Lab) {
    lab.owner = Owner::Root;
    prepare(&lab);
    let (api, service, _gateway) = (lab.https(443).await, lab.http(8080).await, Daemon::gateway(&lab));
    lab.policy(&allow("programs = ['*']\nhosts = ['api.test']\nsecret = 'key'"));
    lab.write("work/rootfs/init", INIT);
    let script = r#"
        ip tuntap add tap0 mode tap
        ip address add 10.77.0.1/24 dev tap0
        ip link set tap0 up
        cellgate attach vm --policy policy.toml --interface tap0 --search-domain corp.test
        cellgate ca vm > rootfs/ca.pem
        cellgate env vm --export --bundle /ca.pem > rootfs/cellgate.env

        mkdir rootfs/dev rootfs/modules
        find "$qemu" \( -name 'virtio*.ko' -o -name '*failover.ko' \) -exec cp -t rootfs/modules {} +"#;
    let guest = boot(
        "-m 256 -netdev tap,id=cell,ifname=tap0,script=no,downscript=no \
        -device virtio-net-pci,netdev=cell,romfile=",
    );

    let console = sh(&lab, &format!("qemu={:?}{script}\n{guest}\ncellgate detach vm", unpacked("qemu"))).ok();

    assert!(
        console.contains("ok allowed") && console.matches("\"host_not_allowed\"").count() == 2,
        "{console}"
    );
    assert_eq!((api.seen().len(), api.seen()[0].header("authorization")), (1, format!("Bearer {KEY}")));
    assert_eq!(
        decisions(&lab),
        ["allow unknown api.test", "deny unknown other.test", "deny unknown 10.77.0.1"]
    );
    assert_eq!(service.connections(), 0);
}

cellgate_lab::tests![a_linux_guest_gets_its_key_and_nothing_else];
