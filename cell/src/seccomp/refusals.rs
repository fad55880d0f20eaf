//! The system calls that a cell may not make, and why.

use libc::{EACCES, EAFNOSUPPORT, EINVAL, ENOSYS, EOPNOTSUPP, EPERM, EPROTONOSUPPORT, c_int};

use super::Test::{HasAny, HasNone, Is, IsNoneOf};
use super::{Call, Rule, call};

// Newer than the libc crate's tables, and the same on every architecture.
const FCHMODAT2: Call = Call { constant: "SYS_fchmodat2", number: 452 };
const SETXATTRAT: Call = Call { constant: "SYS_setxattrat", number: 463 };

/// What the refusals depend on. A container has none of these.
#[derive(Clone, Copy, Default)]
pub(crate) struct Settings {
    pub(crate) nested_sandbox: bool,
    /// The files that the cell makes belong to the host's root.
    pub(crate) writes_as_root: bool,
    /// `[cell] exec`.
    pub(crate) limits_programs: bool,
    /// `[cell] cpus`, with no cgroup to hold it.
    pub(crate) limits_processors: bool,
    /// The supervisor keeps the cell from the host's Unix sockets.
    pub(crate) guards_sockets: bool,
}

pub(crate) fn refusals(settings: Settings) -> Vec<Rule> {
    let mut rules = [other_networks(), other_processes(), host_facilities(), never_needed()].concat();
    if !settings.nested_sandbox {
        rules.extend(user_namespaces());
        rules.extend(own_filters());
    }
    if settings.writes_as_root {
        rules.extend(privileged_files(settings.nested_sandbox));
    }
    if settings.limits_programs {
        // Landlock does not see a file that is only in memory. Callers fall back to /dev/shm.
        let sealed = libc::MFD_NOEXEC_SEAL.cast_signed();
        rules.push(Rule::refuse(call!(SYS_memfd_create), ENOSYS).when(1, HasNone(sealed)));
    }
    if settings.limits_processors {
        rules.push(Rule::refuse(call!(SYS_sched_setaffinity), EPERM));
    }
    if settings.guards_sockets {
        // The supervisor has to see each process that shares its descriptors with another.
        rules.push(unreadable_clone());
    }
    rules
}

/// Families that namespaces do not contain, such as vsock, and ways to connect without `connect`.
fn other_networks() -> Vec<Rule> {
    const FAMILIES: &[c_int] = &[libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];
    const IP: &[c_int] = &[0, libc::IPPROTO_TCP, libc::IPPROTO_UDP, libc::IPPROTO_ICMP, libc::IPPROTO_ICMPV6];
    const NETLINK: &[c_int] = &[
        libc::NETLINK_ROUTE,
        libc::NETLINK_SOCK_DIAG,
        libc::NETLINK_KOBJECT_UEVENT,
        libc::NETLINK_NETFILTER,
    ];
    let protocols = |family, allowed| {
        Rule::refuse(call!(SYS_socket), EPROTONOSUPPORT).when(0, Is(family)).when(2, IsNoneOf(allowed))
    };
    let fast_open = |call, flags| Rule::refuse(call, EOPNOTSUPP).when(flags, HasAny(libc::MSG_FASTOPEN));
    vec![
        Rule::refuse(call!(SYS_socket), EAFNOSUPPORT).when(0, IsNoneOf(FAMILIES)),
        Rule::refuse(call!(SYS_socketpair), EAFNOSUPPORT).when(0, IsNoneOf(&[libc::AF_UNIX])),
        protocols(libc::AF_INET, IP),
        protocols(libc::AF_INET6, IP),
        protocols(libc::AF_NETLINK, NETLINK),
        fast_open(call!(SYS_sendto), 3),
        fast_open(call!(SYS_sendmsg), 2),
        fast_open(call!(SYS_sendmmsg), 3),
        Rule::refuse(call!(SYS_io_uring_setup), ENOSYS),
    ]
}

/// Ways to drive an allowed program, or to pass for one.
fn other_processes() -> Vec<Rule> {
    // `PTRACE_CONT`, `GETREGS`, `ATTACH`, `DETACH` and `GETREGSET`, which change nothing in a program.
    // A leak checker stops its own threads with them, and reads their registers.
    const ONLY_LOOK: &[c_int] = &[7, 12, 16, 17, 0x4204];
    vec![
        Rule::refuse(call!(SYS_ptrace), EPERM).when(0, IsNoneOf(ONLY_LOOK)),
        Rule::refuse(call!(SYS_process_vm_writev), EPERM),
        Rule::refuse(call!(SYS_pidfd_getfd), EPERM),
        Rule::refuse(call!(SYS_prctl), EPERM).when(0, Is(libc::PR_SET_MM)),
    ]
}

/// The owner's keyrings, typing into a terminal, and parts of the kernel that no agent needs.
fn host_facilities() -> Vec<Rule> {
    const TIOCSTI: c_int = 0x5412;
    const TIOCLINUX: c_int = 0x541c;
    vec![
        Rule::refuse(call!(SYS_add_key), ENOSYS),
        Rule::refuse(call!(SYS_keyctl), ENOSYS),
        Rule::refuse(call!(SYS_request_key), ENOSYS),
        Rule::refuse(call!(SYS_ioctl), EPERM).when(1, Is(TIOCSTI)),
        Rule::refuse(call!(SYS_ioctl), EPERM).when(1, Is(TIOCLINUX)),
        Rule::refuse(call!(SYS_bpf), EPERM),
        Rule::refuse(call!(SYS_perf_event_open), EPERM),
        Rule::refuse(call!(SYS_syslog), EPERM),
        Rule::refuse(call!(SYS_userfaultfd), EPERM),
    ]
}

/// Each needs a capability that the cell lacks. Refused here, a flaw in that check is out of reach too.
fn never_needed() -> Vec<Rule> {
    let calls = [
        call!(SYS_acct),
        call!(SYS_clock_settime),
        call!(SYS_delete_module),
        call!(SYS_finit_module),
        call!(SYS_init_module),
        call!(SYS_kexec_load),
        call!(SYS_open_by_handle_at),
        call!(SYS_quotactl),
        call!(SYS_reboot),
        call!(SYS_settimeofday),
        call!(SYS_swapoff),
        call!(SYS_swapon),
    ];
    calls.map(|call| Rule::refuse(call, EPERM)).into()
}

/// A filter of the cell's own outranks this one's notifications, and passes to the programs that it starts.
/// It could hide their start, or fake what their calls return. This is how a kernel without filters answers.
fn own_filters() -> Vec<Rule> {
    vec![
        Rule::refuse(call!(SYS_seccomp), EINVAL),
        Rule::refuse(call!(SYS_prctl), EINVAL).when(0, Is(libc::PR_SET_SECCOMP)),
    ]
}

fn user_namespaces() -> Vec<Rule> {
    vec![
        Rule::refuse(call!(SYS_unshare), EPERM).when(0, HasAny(libc::CLONE_NEWUSER)),
        Rule::refuse(call!(SYS_clone), EPERM).when(0, HasAny(libc::CLONE_NEWUSER)),
        unreadable_clone(),
    ]
}

/// Its flags lie in memory, which a filter cannot read. Callers fall back to `clone`.
fn unreadable_clone() -> Rule {
    Rule::refuse(call!(SYS_clone3), ENOSYS)
}

/// For a cell that has neither Landlock nor a listener to keep it from the host's. Connected pairs remain.
pub(crate) fn unix_sockets() -> Vec<Rule> {
    [vec![Rule::refuse(call!(SYS_socket), EACCES).when(0, Is(libc::AF_UNIX))], unix_datagram_sockets()]
        .concat()
}

/// Without these, no send can name a socket file.
pub(crate) fn unix_datagram_sockets() -> Vec<Rule> {
    // `SOCK_DGRAM` and `SOCK_RAW` have this bit, and `SOCK_STREAM` and `SOCK_SEQPACKET` do not.
    let refuse =
        |call| Rule::refuse(call, EACCES).when(0, Is(libc::AF_UNIX)).when(1, HasAny(libc::SOCK_DGRAM));
    vec![refuse(call!(SYS_socket)), refuse(call!(SYS_socketpair))]
}

/// What the cell writes belongs to root on the host, so such a file would be a way to root.
fn privileged_files(nested_sandbox: bool) -> Vec<Rule> {
    let mut rules = set_id_files();
    if nested_sandbox {
        // The root of a nested user namespace could give a file capabilities that hold on the host.
        let attributes = [call!(SYS_setxattr), call!(SYS_lsetxattr), call!(SYS_fsetxattr), SETXATTRAT];
        rules.extend(attributes.map(|call| Rule::refuse(call, EOPNOTSUPP)));
    } else {
        // Its mode lies in memory. Bubblewrap cannot do without it, and the set-id file that it can
        // make stays empty: the kernel clears the bits when a file grows.
        rules.push(Rule::refuse(call!(SYS_openat2), ENOSYS));
    }
    rules
}

fn set_id_files() -> Vec<Rule> {
    const SET_ID: c_int = 0o6000;
    const CREATES: c_int = libc::O_CREAT | (libc::O_TMPFILE & !libc::O_DIRECTORY);
    let with_mode = |call, mode| Rule::refuse(call, EPERM).when(mode, HasAny(SET_ID));
    vec![
        with_mode(call!(SYS_fchmod), 1),
        with_mode(call!(SYS_fchmodat), 2),
        with_mode(FCHMODAT2, 2),
        with_mode(call!(SYS_mknodat), 2),
        with_mode(call!(SYS_openat), 3).when(2, HasAny(CREATES)),
        #[cfg(target_arch = "x86_64")]
        with_mode(call!(SYS_chmod), 1),
        #[cfg(target_arch = "x86_64")]
        with_mode(call!(SYS_creat), 1),
        #[cfg(target_arch = "x86_64")]
        with_mode(call!(SYS_mknod), 1),
        #[cfg(target_arch = "x86_64")]
        with_mode(call!(SYS_open), 2).when(1, HasAny(CREATES)),
    ]
}
