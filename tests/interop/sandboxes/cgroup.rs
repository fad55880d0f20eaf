//! Limits held by a delegated cgroup. The machine's own cgroups are not a test's to divide, so cellgate runs
//! on Debian's kernel in QEMU, with no network.

use cellgate_lab::{Lab, Owner};

use super::qemu::boot;
use super::{prepare, sh};

/// In the order that they need each other.
const MODULES: &str = "libcrc32c nfnetlink nfnetlink_log nf_tables nf_log_syslog nft_log nf_defrag_ipv4 \
    nf_defrag_ipv6 nf_tproxy_ipv4 nf_tproxy_ipv6 nft_tproxy nf_reject_ipv4 nf_reject_ipv6 nft_reject \
    nft_reject_inet llc stp bridge";

/// `pivot_root` cannot leave the kernel's first file system.
const INIT: &str = "#!/bin/sh
mkdir /new && mount -t tmpfs -o mode=755 none /new
cp -a /bin /etc /lib* /scene /tools /new
for module in $(cat /modules/order); do insmod /modules/$module.ko; done
exec switch_root /new /scene
";

const SCENE: &str = r#"#!/bin/sh
mkdir -p /dev /proc /sys /tmp /home/owner/work
mount -t devtmpfs none /dev; mount -t proc none /proc; mount -t sysfs none /sys
mount -t cgroup2 none /sys/fs/cgroup
echo '+memory +pids +cpu' > /sys/fs/cgroup/cgroup.subtree_control
echo owner:x:1000:1000::/home/owner:/bin/sh > /etc/passwd
chown -R 1000:1000 /home/owner; cd /home/owner/work

# As a service manager does: a cgroup that the owner may divide, with one process in it.
delegated() {
    scope=/sys/fs/cgroup/$1; shift
    mkdir $scope; chown -R 1000 $scope
    HOME=/home/owner sh -c 'echo $$ > $0/cgroup.procs; exec start-stop-daemon -S -c 1000:1000 -n none -a "$@"' \
        $scope /bin/cellgate -- "$@"
}
limited() {
    printf 'version = 1\ncell.%s\n' "$2" > /etc/policy.toml
    delegated $1 run --policy /etc/policy.toml -- sh -o pipefail -c "$3"
    echo "$1 exited $?"
}
two_holding() { echo "dd if=/dev/zero bs=$1 count=1 | dd of=/dev/null bs=$1 count=1 iflag=fullblock"; }

delegated doctor doctor
limited small 'memory = "64 MiB"' "$(two_holding 16M)"
limited large 'memory = "64 MiB"' "$(two_holding 48M)"
limited few 'processes = 10' 'for n in 1 2 3 4 5 6 7 8 9; do sleep 600 & done'
limited many 'processes = 10' 'for n in 1 2 3 4 5 6 7 8 9 10 11 12; do sleep 600 & done'
limited slow 'cpus = 1' 'echo; until [ -e seen ]; do sleep 0.1; done' |
    { read _; echo "cpu.max $(cat /sys/fs/cgroup/slow/cell-*/cpu.max)"; touch seen; cat; }
echo "$(find /sys/fs/cgroup -name 'cell-*' | wc -l) cgroups left"
poweroff -f
"#;

async fn a_delegated_cgroup_holds_the_whole_cell(mut lab: Lab) {
    lab.owner = Owner::Root;
    prepare(&lab);
    lab.write("work/rootfs/init", INIT);
    lab.write("work/rootfs/scene", SCENE);
    lab.write("work/rootfs/modules/order", MODULES);
    let (cellgate, qemu) = (lab.path("bin/cellgate"), super::unpacked("qemu"));
    let furnish = format!(
        r#"strip -o rootfs/bin/cellgate {cellgate:?}
        cp -L --parents $(ldd {cellgate:?} | grep -o '/[^ ]*') rootfs
        cp /etc/ssl/certs/ca-certificates.crt rootfs/etc/ssl/certs
        for module in {MODULES}; do find {qemu:?} -name $module.ko -exec cp -t rootfs/modules {{}} +; done"#
    );
    sh(&lab, &furnish).ok();

    let console = sh(&lab, &boot("-m 768")).ok();

    for expected in [
        "ok      limit memory",
        "Cells work on this host.",
        "small exited 0",
        "the cell reached its `[cell] memory`",
        "few exited 0",
        "can't fork",
        "cpu.max 100000 100000",
        "slow exited 0",
        "\n0 cgroups left",
    ] {
        assert_eq!(console.matches(expected).count(), 1, "{expected:?} in:\n{console}");
    }
    assert!(!console.contains("large exited 0") && !console.contains("many exited 0"), "{console}");
}

cellgate_lab::tests![a_delegated_cgroup_holds_the_whole_cell];
