//! The seccomp filter: which system calls are watched, and which are refused.

mod bpf;

use std::io;
use std::os::fd::OwnedFd;

use libc::{EAFNOSUPPORT, EINVAL, ENOSYS, EOPNOTSUPP, EPERM, EPROTONOSUPPORT, c_int, c_long};

use self::bpf::Test::{HasAny, HasNone, Is, IsNoneOf};
use self::bpf::{Rule, compile};
use super::Blueprint;
use crate::sys::confine;
use crate::trajectory::{FileCall, Trigger};

// Newer than the libc crate's tables, and the same on every architecture.
const SYS_FCHMODAT2: c_long = 452;
const SYS_SETXATTRAT: c_long = 463;

/// The calls that wait for the supervisor, which learns from them who connects.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Watched {
    Connect,
    Exec,
    /// The C library's first act in a new program, before any of the program's own code.
    Start,
}

impl Watched {
    const ALL: [(c_long, Self); 4] = [
        (libc::SYS_connect, Self::Connect),
        (libc::SYS_execve, Self::Exec),
        (libc::SYS_execveat, Self::Exec),
        (libc::SYS_set_tid_address, Self::Start),
    ];

    pub(crate) fn from_number(number: c_int) -> Option<Self> {
        Self::ALL.iter().find(|(call, _)| *call == c_long::from(number)).map(|&(_, watched)| watched)
    }
}

/// Returns the listener, unless something around cellgate holds the only one a process can have.
pub(super) fn install(blueprint: &Blueprint) -> io::Result<Option<OwnedFd>> {
    let refusals = refusals(blueprint);
    let file_calls = FileCall::triggers(blueprint.recording).map(|(call, trigger)| match trigger {
        Trigger::Always => Rule::notify(call),
        Trigger::WithFlags { argument, any_of } => Rule::notify(call).when(argument, HasAny(any_of)),
    });
    let watched = Watched::ALL.into_iter().map(|(call, _)| Rule::notify(call)).chain(file_calls);
    // A call that is watched goes ahead, so the refusals come first.
    let rules: Vec<Rule> = refusals.iter().cloned().chain(watched).collect();
    match confine::install_filter_with_listener(&compile(&rules)?) {
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
            confine::install_filter(&compile(&refusals)?).map(|()| None)
        }
        listener => listener.map(Some),
    }
}

fn refusals(blueprint: &Blueprint) -> Vec<Rule> {
    let mut rules = [other_networks(), other_processes(), host_facilities(), never_needed()].concat();
    if !blueprint.nested_sandbox {
        rules.extend(user_namespaces());
        rules.extend(own_filters());
    }
    if blueprint.started_by_root {
        rules.extend(privileged_files(blueprint.nested_sandbox));
    }
    if blueprint.startable.is_some() {
        // Landlock does not see a file that is only in memory. Callers fall back to /dev/shm.
        let sealed = libc::MFD_NOEXEC_SEAL.cast_signed();
        rules.push(Rule::refuse(libc::SYS_memfd_create, ENOSYS).when(1, HasNone(sealed)));
    }
    if blueprint.limits.cpus.is_some() {
        rules.push(Rule::refuse(libc::SYS_sched_setaffinity, EPERM));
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
        Rule::refuse(libc::SYS_socket, EPROTONOSUPPORT).when(0, Is(family)).when(2, IsNoneOf(allowed))
    };
    let fast_open = |call, flags| Rule::refuse(call, EOPNOTSUPP).when(flags, HasAny(libc::MSG_FASTOPEN));
    vec![
        Rule::refuse(libc::SYS_socket, EAFNOSUPPORT).when(0, IsNoneOf(FAMILIES)),
        Rule::refuse(libc::SYS_socketpair, EAFNOSUPPORT).when(0, IsNoneOf(&[libc::AF_UNIX])),
        protocols(libc::AF_INET, IP),
        protocols(libc::AF_INET6, IP),
        protocols(libc::AF_NETLINK, NETLINK),
        fast_open(libc::SYS_sendto, 3),
        fast_open(libc::SYS_sendmsg, 2),
        fast_open(libc::SYS_sendmmsg, 3),
        Rule::refuse(libc::SYS_io_uring_setup, ENOSYS),
    ]
}

/// Ways to drive an allowed program, or to pass for one.
fn other_processes() -> Vec<Rule> {
    vec![
        Rule::refuse(libc::SYS_ptrace, EPERM),
        Rule::refuse(libc::SYS_process_vm_writev, EPERM),
        Rule::refuse(libc::SYS_pidfd_getfd, EPERM),
        Rule::refuse(libc::SYS_prctl, EPERM).when(0, Is(libc::PR_SET_MM)),
        // Runs of one program are told apart by their random addresses. All bits set is only a question.
        Rule::refuse(libc::SYS_personality, EPERM)
            .when(0, HasAny(libc::ADDR_NO_RANDOMIZE))
            .when(0, IsNoneOf(&[-1])),
    ]
}

/// The owner's keyrings, typing into a terminal, and parts of the kernel that no agent needs.
fn host_facilities() -> Vec<Rule> {
    const TIOCSTI: c_int = 0x5412;
    const TIOCLINUX: c_int = 0x541c;
    vec![
        Rule::refuse(libc::SYS_add_key, ENOSYS),
        Rule::refuse(libc::SYS_keyctl, ENOSYS),
        Rule::refuse(libc::SYS_request_key, ENOSYS),
        Rule::refuse(libc::SYS_ioctl, EPERM).when(1, Is(TIOCSTI)),
        Rule::refuse(libc::SYS_ioctl, EPERM).when(1, Is(TIOCLINUX)),
        Rule::refuse(libc::SYS_bpf, EPERM),
        Rule::refuse(libc::SYS_perf_event_open, EPERM),
        Rule::refuse(libc::SYS_syslog, EPERM),
        Rule::refuse(libc::SYS_userfaultfd, EPERM),
    ]
}

/// Each needs a capability that the cell lacks. Refused here, a flaw in that check is out of reach too.
fn never_needed() -> Vec<Rule> {
    let calls = [
        libc::SYS_acct,
        libc::SYS_clock_settime,
        libc::SYS_delete_module,
        libc::SYS_finit_module,
        libc::SYS_init_module,
        libc::SYS_kexec_load,
        libc::SYS_open_by_handle_at,
        libc::SYS_quotactl,
        libc::SYS_reboot,
        libc::SYS_settimeofday,
        libc::SYS_swapoff,
        libc::SYS_swapon,
    ];
    calls.map(|call| Rule::refuse(call, EPERM)).into()
}

/// A filter of the cell's own outranks this one's notifications, and passes to the programs that it starts.
/// It could hide their start, or fake what their calls return. This is how a kernel without filters answers.
fn own_filters() -> Vec<Rule> {
    vec![
        Rule::refuse(libc::SYS_seccomp, EINVAL),
        Rule::refuse(libc::SYS_prctl, EINVAL).when(0, Is(libc::PR_SET_SECCOMP)),
    ]
}

fn user_namespaces() -> Vec<Rule> {
    vec![
        Rule::refuse(libc::SYS_unshare, EPERM).when(0, HasAny(libc::CLONE_NEWUSER)),
        Rule::refuse(libc::SYS_clone, EPERM).when(0, HasAny(libc::CLONE_NEWUSER)),
        // Its flags lie in memory, which a filter cannot read. Callers fall back to `clone`.
        Rule::refuse(libc::SYS_clone3, ENOSYS),
    ]
}

/// What the cell writes belongs to root on the host, so such a file would be a way to root.
fn privileged_files(nested_sandbox: bool) -> Vec<Rule> {
    let mut rules = set_id_files();
    if nested_sandbox {
        // The root of a nested user namespace could give a file capabilities that hold on the host.
        let attributes = [libc::SYS_setxattr, libc::SYS_lsetxattr, libc::SYS_fsetxattr, SYS_SETXATTRAT];
        rules.extend(attributes.map(|call| Rule::refuse(call, EOPNOTSUPP)));
    } else {
        // Its mode lies in memory. Bubblewrap cannot do without it, and the set-id file that it can
        // make stays empty: the kernel clears the bits when a file grows.
        rules.push(Rule::refuse(libc::SYS_openat2, ENOSYS));
    }
    rules
}

fn set_id_files() -> Vec<Rule> {
    const SET_ID: c_int = 0o6000;
    const CREATES: c_int = libc::O_CREAT | (libc::O_TMPFILE & !libc::O_DIRECTORY);
    let with_mode = |call, mode| Rule::refuse(call, EPERM).when(mode, HasAny(SET_ID));
    vec![
        with_mode(libc::SYS_fchmod, 1),
        with_mode(libc::SYS_fchmodat, 2),
        with_mode(SYS_FCHMODAT2, 2),
        with_mode(libc::SYS_mknodat, 2),
        with_mode(libc::SYS_openat, 3).when(2, HasAny(CREATES)),
        #[cfg(target_arch = "x86_64")]
        with_mode(libc::SYS_chmod, 1),
        #[cfg(target_arch = "x86_64")]
        with_mode(libc::SYS_creat, 1),
        #[cfg(target_arch = "x86_64")]
        with_mode(libc::SYS_mknod, 1),
        #[cfg(target_arch = "x86_64")]
        with_mode(libc::SYS_open, 2).when(1, HasAny(CREATES)),
    ]
}
