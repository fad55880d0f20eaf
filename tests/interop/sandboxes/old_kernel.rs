//! cellgate on Debian's kernel in QEMU, with no network. That kernel's Landlock knows nothing of sockets, and its
//! cgroups, unlike this machine's, are a test's to divide.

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
cp -a /bin /etc /lib* /scene /tools /usr /new
for module in $(cat /modules/order); do insmod /modules/$module.ko; done
exec switch_root /new /scene
";

const SETUP: &str = r#"#!/bin/sh
mkdir -m 1777 /tmp
mkdir -p /dev /proc /sys /root /home/owner/work
mount -t devtmpfs none /dev; mount -t proc none /proc; mount -t sysfs none /sys
mount -t cgroup2 none /sys/fs/cgroup
echo '+memory +pids +cpu' > /sys/fs/cgroup/cgroup.subtree_control
echo owner:x:1000:1000::/home/owner:/bin/sh > /etc/passwd
chown -R 1000:1000 /home/owner; cd /home/owner/work
echo 'version = 1' > /etc/policy.toml
as_owner() { HOME=/home/owner start-stop-daemon -S -c 1000:1000 -n none -a "$@"; }
"#;

const LIMITS: &str = r#"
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
    { read _; echo "cpu.max $(cat /sys/fs/cgroup/slow/cellgate-*/cpu.max)"; touch seen; cat; }

# With no limit set: in a cgroup of its own, beside a shell's in the user's slice, and as root.
echo 'version = 1' > /etc/policy.toml
defaults() {
    read _; cell=$(echo /sys/fs/cgroup/$2/cellgate-*)
    share=$(( $(cat $cell/memory.max) / 1024 * 10 / $(awk '/MemTotal/ { print $2 }' /proc/meminfo) ))
    [ $share -ge 7 -a $share -le 8 -a $(cat $cell/pids.max) -le 16388 -a $(cat $cell/pids.current) -gt 0 ] &&
        echo "$1 has the defaults"
    touch seen; cat; rm seen
}
waits='echo; until [ -e seen ]; do sleep 0.1; done'
rm seen
delegated plain run --policy /etc/policy.toml -- sh -c "$waits" | defaults service plain
HOME=/root cellgate run --policy /etc/policy.toml -- sh -c "$waits" | defaults root .
mkdir -p /sys/fs/cgroup/slice/terminal; echo '+memory +pids' > /sys/fs/cgroup/slice/cgroup.subtree_control
chown -R 1000 /sys/fs/cgroup/slice; echo $$ > /sys/fs/cgroup/slice/terminal/cgroup.procs
as_owner /bin/cellgate -- run --policy /etc/policy.toml -- sh -c "$waits" | defaults desktop slice
# The sleep stands for a program that the supervisor started, and that outlasts the cell.
delegated helped run --policy /etc/policy.toml -- sh -c "$waits" | {
    read _; sleep 600 & echo $! > /sys/fs/cgroup/helped/supervisor/cgroup.procs && echo "a helper stays"
    touch seen; cat
}
find /sys/fs/cgroup -name 'cellgate-*' -o -name supervisor > /tmp/left
cat /tmp/left; echo "$(wc -l < /tmp/left) cgroups left"
"#;

/// The host binds its sockets once the cell has started, and then says whether anything arrived.
const SOCKETS: &str = r#"
cat > /tmp/host.py <<'END'
import os, select, socket, subprocess, sys
cell = subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
cell.stdout.readline()
servers = {"stream": socket.socket(1), "datagram": socket.socket(1, 2), "stale": socket.socket(1)}
for name, server in servers.items():
    server.bind(name)
    os.chmod(name, 0o777)
    os.chown(name, 1000, 1000)
servers["stream"].listen()
servers["stale"].close()
cell.communicate(b"\n")
print("exited", cell.returncode, "and reached", len(select.select([servers["stream"], servers["datagram"]], [], [], 0)[0]))
for name in servers:
    os.remove(name)
END
run='/bin/cellgate run --policy /etc/policy.toml -- /usr/bin/python3 /etc/sockets.py'
as_owner /usr/bin/python3 -- /tmp/host.py $run hosts
HOME=/root /usr/bin/python3 /tmp/host.py $run hosts with-a-thread
for scene in own blocking; do as_owner /bin/env -- $run $scene with-a-thread && echo "$scene works"; done
"#;

/// What the guest prints while it runs `scene`. `furnish` adds to its files, in `rootfs`.
fn console(mut lab: Lab, scene: &str, furnish: &str) -> String {
    lab.owner = Owner::Root;
    prepare(&lab);
    console_with(&lab, scene, furnish, "")
}

/// The same in a lab that is prepared, with more options for QEMU.
pub(super) fn console_with(lab: &Lab, scene: &str, furnish: &str, options: &str) -> String {
    lab.write("work/rootfs/init", INIT);
    lab.write("work/rootfs/scene", format!("{SETUP}{scene}poweroff -f\n"));
    lab.write("work/rootfs/etc/sockets.py", include_str!("../fixtures/unix_sockets.py"));
    lab.write("work/rootfs/modules/order", MODULES);
    let (cellgate, qemu) = (lab.path("bin/cellgate"), super::unpacked("qemu"));
    let furnish = format!(
        r#"strip -o rootfs/bin/cellgate {cellgate:?}
        cp -L --parents $(ldd {cellgate:?} | grep -o '/[^ ]*') rootfs
        sed '/END CERTIFICATE/q' /etc/ssl/certs/ca-certificates.crt > rootfs/etc/ssl/certs/ca-certificates.crt
        for module in {MODULES}; do find {qemu:?} -name $module.ko -exec cp -t rootfs/modules {{}} +; done
        {furnish}"#
    );
    sh(lab, &furnish).ok();
    sh(lab, &boot(&format!("-m 768 {options}"))).ok()
}

async fn no_socket_of_the_hosts_is_reached_and_the_cells_own_work(lab: Lab) {
    let python = r"library=$(/usr/bin/python3 -c 'import os; print(os.path.dirname(os.__file__))')
        cp -L --parents /usr/bin/python3 $(ldd /usr/bin/python3 $library/lib-dynload/_ctypes.* | grep -o '/lib[^ ]*so[.0-9]* ') rootfs
        tar -c --exclude=test --exclude='config-*' $library | tar -x -C rootfs";

    let console = console(lab, SOCKETS, python);

    assert_eq!(console.matches("exited 0 and reached 0").count(), 2, "{console}");
    assert!(console.contains("own works") && console.contains("blocking works"), "{console}");
}

async fn a_cgroup_holds_the_whole_cell(lab: Lab) {
    let console = console(lab, LIMITS, "");

    for expected in [
        "ok      limit memory",
        "Cells work on this host.",
        "small exited 0",
        "the cell reached its `[cell] memory`",
        "few exited 0",
        "can't fork",
        "cpu.max 100000 100000",
        "slow exited 0",
        "service has the defaults",
        "root has the defaults",
        "desktop has the defaults",
        "a helper stays",
        "\n0 cgroups left",
    ] {
        assert_eq!(console.matches(expected).count(), 1, "{expected:?} in:\n{console}");
    }
    assert!(!console.contains("large exited 0") && !console.contains("many exited 0"), "{console}");
}

cellgate_lab::tests![a_cgroup_holds_the_whole_cell, no_socket_of_the_hosts_is_reached_and_the_cells_own_work];
