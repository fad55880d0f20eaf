//! The seccomp policy, for `run` and for containers alike: which system calls are watched, and which are refused.
//!
//! `bpf` compiles it for pid 1, and `attach::oci` merges it into a container's profile.

mod bpf;
mod refusals;

use libc::{c_int, c_long};

pub(crate) use self::bpf::compile;
use self::refusals::unix_datagram_sockets;
pub(crate) use self::refusals::{Settings, refusals, unix_sockets};

/// A system call. A filter needs its number, and a profile its name.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) struct Call {
    constant: &'static str,
    number: c_long,
}

macro_rules! call {
    ($constant:ident) => {
        $crate::seccomp::Call { constant: stringify!($constant), number: libc::$constant }
    };
}
use call;

impl Call {
    pub(crate) fn name(self) -> &'static str {
        self.constant.trim_start_matches("SYS_")
    }
}

/// A test of an argument's low 32 bits, which are all that the kernel reads of those tested.
#[derive(Clone, Copy)]
pub(crate) enum Test {
    Is(c_int),
    IsNoneOf(&'static [c_int]),
    HasAny(c_int),
    HasNone(c_int),
}

/// What becomes of a call that passes all of `tests`. The first rule that matches decides.
#[derive(Clone)]
pub(crate) struct Rule {
    number: c_long,
    /// By argument.
    pub(crate) tests: Vec<(u32, Test)>,
    /// The call and its error number. Without them, it waits for the supervisor.
    pub(crate) refusal: Option<(Call, c_int)>,
}

impl Rule {
    pub(crate) fn notify(number: c_long) -> Self {
        Self { number, tests: Vec::new(), refusal: None }
    }

    fn refuse(call: Call, errno: c_int) -> Self {
        Self { number: call.number, tests: Vec::new(), refusal: Some((call, errno)) }
    }

    pub(crate) fn when(mut self, argument: u32, test: Test) -> Self {
        self.tests.push((argument, test));
        self
    }
}

/// The calls that wait for the supervisor, which learns from them who connects.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Watched {
    Connect,
    Exec,
    /// The C library's first act in a new program, before any of the program's own code.
    Start,
}

impl Watched {
    pub(crate) const ALL: [(Call, Self); 4] = [
        (call!(SYS_connect), Self::Connect),
        (call!(SYS_execve), Self::Exec),
        (call!(SYS_execveat), Self::Exec),
        (call!(SYS_set_tid_address), Self::Start),
    ];

    pub(crate) fn rules() -> [Rule; 4] {
        Self::ALL.map(|(call, _)| Rule::notify(call.number))
    }

    pub(crate) fn from_number(number: c_int) -> Option<Self> {
        Self::ALL.iter().find(|(call, _)| call.number == c_long::from(number)).map(|&(_, watched)| watched)
    }
}

/// The calls that can name a socket file. They wait only where the supervisor guards the host's sockets.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum SocketCall {
    Bind,
    Connect,
    SendTo,
    SendMsg,
    SendMmsg,
    /// A `clone` whose new process shares the caller's descriptors, and so can swap a socket that was checked.
    Share,
}

impl SocketCall {
    const ALL: [(c_long, Self); 6] = [
        (libc::SYS_clone, Self::Share),
        (libc::SYS_bind, Self::Bind),
        (libc::SYS_connect, Self::Connect),
        (libc::SYS_sendto, Self::SendTo),
        (libc::SYS_sendmsg, Self::SendMsg),
        (libc::SYS_sendmmsg, Self::SendMmsg),
    ];

    /// Where a signal can end the wait, a send that was made for its caller could be made again by the caller's
    /// retry. There no send is held, and the sockets on which one could name a file are refused instead.
    pub(crate) fn rules(holds_through_signals: bool) -> Vec<Rule> {
        let held = Self::ALL.into_iter().filter_map(|(number, call)| match call {
            Self::Bind | Self::Connect => Some(Rule::notify(number)),
            Self::Share => Some(
                Rule::notify(number)
                    .when(0, Test::HasAny(libc::CLONE_FILES))
                    .when(0, Test::HasNone(libc::CLONE_THREAD)),
            ),
            _ if !holds_through_signals => None,
            // A plain `send` is this call with an address of no length.
            Self::SendTo => Some(Rule::notify(number).when(5, Test::IsNoneOf(&[0]))),
            Self::SendMsg | Self::SendMmsg => Some(Rule::notify(number)),
        });
        held.chain(unix_datagram_sockets().into_iter().filter(|_| !holds_through_signals)).collect()
    }

    pub(crate) fn from_number(number: c_int) -> Option<Self> {
        Self::ALL.iter().find(|(known, _)| *known == c_long::from(number)).map(|&(_, call)| call)
    }
}
