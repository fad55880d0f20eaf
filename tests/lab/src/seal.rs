//! Makes the lab's namespaces, and shuts the machine's own name services out of them.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::{env, fs};

use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_bind, mount_change};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, recv, send, socket};
use rustix::process::{Signal, getegid, geteuid, set_parent_process_death_signal};

pub(crate) const AS_NOBODY: &str = "--as-nobody";
pub(crate) const NOBODY: u32 = 65534;

/// Runs this binary again with `arguments`, as pid 1 of new namespaces.
pub(crate) fn enter(arguments: &[&str]) -> ExitCode {
    if !geteuid().is_root() {
        become_in_new_user_namespace(0);
    }
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWPID)
        .expect("the lab needs namespaces: see `cellgate doctor`");
    let status = Command::new(env::current_exe().unwrap()).args(arguments).status().unwrap();
    if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// False when the tests were started without root, and the lab's root is only a namespace's.
pub(crate) fn has_every_uid() -> bool {
    let map = fs::read_to_string("/proc/self/uid_map").unwrap();
    map.split_whitespace().skip(2).step_by(3).map(|count| count.parse::<u64>().unwrap()).sum::<u64>()
        > NOBODY.into()
}

pub(crate) fn exec_as_nobody(words: &[&str]) -> ExitCode {
    let mut command = Command::new(words[0]);
    if has_every_uid() {
        command.uid(NOBODY).gid(NOBODY);
    } else {
        become_in_new_user_namespace(NOBODY);
    }
    panic!("cannot start {}: {}", words[0], command.args(&words[1..]).exec());
}

pub(crate) fn become_in_new_user_namespace(id: u32) {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    unshare(CloneFlags::CLONE_NEWUSER).expect("the lab needs user namespaces: see `cellgate doctor`");
    fs::write("/proc/self/setgroups", "deny").unwrap();
    fs::write("/proc/self/uid_map", format!("{id} {user} 1")).unwrap();
    fs::write("/proc/self/gid_map", format!("{id} {group} 1")).unwrap();
}

pub(crate) fn furnish(folder: &Path, cellgate: &Path) {
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
    mount("proc", "/proc", "proc", MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC, None)
        .unwrap();
    raise_loopback();

    fs::set_permissions(folder, fs::Permissions::from_mode(0o755)).unwrap();
    for name in ["bin", "etc", "home", "work"] {
        fs::create_dir(folder.join(name)).unwrap();
    }
    // The build directory may lie where uid 65534 cannot go.
    for (built, name) in [(cellgate, "bin/cellgate"), (&env::current_exe().unwrap(), "bin/client")] {
        fs::write(folder.join(name), "").unwrap();
        mount_bind(built, folder.join(name)).unwrap();
    }

    let hosts = "127.0.0.1 localhost\n::1 localhost\n";
    let services = "passwd: files\ngroup: files\nhosts: files dns\n";
    for (name, text) in
        [("hosts", hosts), ("nsswitch.conf", services), ("resolv.conf", "nameserver 127.0.0.1\n")]
    {
        let (own, systems) = (folder.join("etc").join(name), Path::new("/etc").join(name));
        fs::write(&own, text).unwrap();
        if systems.exists() {
            mount_bind(&own, &systems).unwrap();
        }
    }
    if Path::new("/var/run/nscd").exists() {
        mount("tmpfs", "/var/run/nscd", "tmpfs", MountFlags::empty(), None).unwrap();
    }
}

/// One rtnetlink message, so that the tests need no `ip` program.
fn raise_loopback() {
    const RTM_NEWLINK: u16 = 16;
    const REQUEST_WITH_ACK: u16 = 1 | 4;
    const LOOPBACK_INDEX: u32 = 1;
    const IFF_UP: u32 = 1;
    let header =
        [&32_u32.to_ne_bytes()[..], &RTM_NEWLINK.to_ne_bytes(), &REQUEST_WITH_ACK.to_ne_bytes(), &[0; 8]];
    let link = [0, LOOPBACK_INDEX, IFF_UP, IFF_UP].map(u32::to_ne_bytes);

    let netlink = socket(AddressFamily::NETLINK, SocketType::RAW, None).unwrap();
    send(&netlink, &[header.concat(), link.concat()].concat(), SendFlags::empty()).unwrap();
    let mut ack = [0; 64];
    recv(&netlink, &mut ack, RecvFlags::empty()).unwrap();
    assert_eq!(ack[16..20], [0; 4], "the kernel refused to raise the loopback");
}
