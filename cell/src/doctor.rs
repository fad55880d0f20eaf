//! Finds out whether cells work on this host, by making one and sending traffic from it.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use cellgate_policy_lang::{Caller, Policy};
use rustix::process::PidfdFlags;

use crate::error::During;
use crate::limits::{Cgroup, Controller, DELEGATE};
use crate::sys::confine;
use crate::sys::process::{ExitStatus, exit_status};
use crate::{Cell, CellError, Declaration, Network, OWN_ADDRESS, Step, init, remedy};

/// The argument that makes the binary send the trial traffic.
pub(crate) const PROBE: &str = "--cell-probe";
const HOST_NAME: &[u8] = b"cell-doctor";
const TARGET_V4: (Ipv4Addr, u16) = (Ipv4Addr::new(198, 18, 0, 2), 443);
const TARGET_V6: (Ipv6Addr, u16) = (Ipv6Addr::new(0xfd00, 0xce11, 0, 0, 0, 0, 0, 2), 443);
const PATIENCE: Duration = Duration::from_secs(2);

const RULES_BYPASSED: &str = "The kernel took the cell's nftables rules but did not apply them. \
    Use a Linux kernel with CONFIG_NFT_TPROXY and CONFIG_NFT_LOG; gVisor and WSL1 have neither.";

/// The parts of making a cell, each with the steps that belong to it.
const STAGES: [(&str, &[Step]); 4] = [
    ("create namespaces", &[Step::Namespaces, Step::StartInit]),
    ("wire the cell's network", &[Step::Addresses, Step::Capture, Step::Sockets]),
    (
        "build the cell's view of the files",
        &[Step::Plan, Step::MapIds, Step::Proc, Step::Mounts, Step::Files],
    ),
    ("confine the cell", &[Step::DropPrivileges, Step::Limits, Step::Filter, Step::Identity]),
];

/// One thing that was tried.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Check {
    /// What was tried.
    pub subject: &'static str,
    /// How it went.
    pub finding: Finding,
}

/// How a [`Check`] went.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Finding {
    /// Nothing to do.
    Works,
    /// Cells work, with this limit.
    Limited(String),
    /// Cells do not work as promised: the cause, and the remedy.
    Broken(String),
}

impl Check {
    /// For checks made outside this crate.
    pub fn new(subject: &'static str, finding: Finding) -> Self {
        Self { subject, finding }
    }

    fn that(subject: &'static str, works: bool, otherwise: Finding) -> Self {
        Self::new(subject, if works { Finding::Works } else { otherwise })
    }
}

/// Tries each operation that a cell depends on. Later ones are left out once one has failed.
pub fn examine_host() -> Vec<Check> {
    let trial =
        tempfile::tempdir().during(Step::Plan).and_then(|state| Ok((trial_cell(state.path())?, state)));
    let (_state, (cell, network)) = match trial {
        Ok((made, state)) => (state, made),
        Err(error) => {
            let is_at =
                |steps: &[Step]| matches!(&error, CellError::Failed { step, .. } if steps.contains(step));
            let failed = STAGES.iter().position(|(_, steps)| is_at(steps)).unwrap_or(0);
            let finding =
                |stage| if stage < failed { Finding::Works } else { Finding::Broken(error.to_string()) };
            return (0..=failed)
                .zip(STAGES)
                .map(|(stage, (subject, _))| Check::new(subject, finding(stage)))
                .collect();
        }
    };
    let mut checks: Vec<Check> = STAGES.map(|(subject, _)| Check::new(subject, Finding::Works)).into();
    let failure = match cell.run(None).exit {
        Ok(exit) if exit.code() == 0 => None,
        Ok(exit) => Some(exit.failure().map_or(format!("it exited with {}", exit.code()), str::to_owned)),
        Err(error) => Some(error.to_string()),
    };
    checks.push(Check::new("run a command", failure.clone().map_or(Finding::Works, Finding::Broken)));
    if failure.is_none() {
        checks.extend(traffic(&cell, network));
        checks.extend(losses());
        checks.push(user(&cell));
        checks.extend(rations(&cell));
    }
    checks
}

/// A cell as `run` would make it here, or without the working directory if `run` would refuse that.
fn trial_cell(state: &Path) -> Result<(Cell, Network), CellError> {
    let create = |policy: &str| {
        let policy =
            Policy::parse("doctor".as_ref(), policy).map_err(|error| io::Error::other(error.to_string()));
        let declaration = Declaration {
            home: None,
            name: "doctor".into(),
            command: vec![env::current_exe().during(Step::Plan)?.into(), PROBE.into()],
            policy: Arc::new(policy.during(Step::Plan)?),
            variables: Vec::new(),
            withheld_variables: Vec::new(),
            with_placeholders: None,
            placeholders: Vec::new(),
            state: state.to_owned(),
            hidden: Vec::new(),
            frozen: Vec::new(),
            files: Vec::new(),
            home_files: Vec::new(),
            ssh: None,
        };
        // Only the probe runs in it.
        Cell::create(declaration, &|_| false)
    };
    match create("version = 1") {
        Err(CellError::WorkingDirectoryTooWide(_) | CellError::Unshareable { .. }) => {
            create("version = 1\ncell.write = []")
        }
        made => made,
    }
}

/// What the probe sent is still waiting on the cell's sockets.
fn traffic(cell: &Cell, network: Network) -> [Check; 5] {
    let accepted: Vec<TcpStream> =
        network.listeners.iter().filter_map(|it| Some(it.accept().ok()?.0)).collect();
    let dialled =
        |target: SocketAddr| accepted.iter().find(|it| it.local_addr().is_ok_and(|to| to == target));
    let identity = match dialled(TARGET_V4.into()).map(|socket| cell.identity().caller(socket.as_fd())) {
        Some(Caller::Known(program)) if env::current_exe().is_ok_and(|own| own == program.path) => {
            Finding::Works
        }
        Some(Caller::Unknown) => Finding::Broken(remedy::LISTENER_TAKEN.into()),
        _ => Finding::Broken(remedy::CANNOT_INSPECT.into()),
    };
    let refused = network.refused.receive().unwrap_or_default();
    let bypassed = || Finding::Broken(RULES_BYPASSED.into());
    let no_ipv6 = Finding::Limited("this kernel has IPv6 turned off, so cells have IPv4 only".into());
    [
        Check::that("capture TCP over IPv4", dialled(TARGET_V4.into()).is_some(), bypassed()),
        Check::that("capture TCP over IPv6", dialled(TARGET_V6.into()).is_some(), no_ipv6),
        Check::that("receive DNS queries", network.dns.receive(&mut [0; 16]).is_ok(), bypassed()),
        Check::that(
            "refuse other datagrams",
            refused.iter().any(|it| it.destination == TARGET_V4.into()),
            bypassed(),
        ),
        Check::new("tell which program connects", identity),
    ]
}

/// What an older kernel lacks.
fn losses() -> [Check; 3] {
    let holds_calls = confine::holds_through_signals();
    let sockets = if holds_calls {
        "without Landlock 9 (Linux 7.1) cellgate checks socket calls itself, which makes `sendmsg` slower"
    } else {
        "before Linux 5.19 that takes refusing the cell's own Unix datagram sockets too; stream sockets work"
    };
    let signals = "before Linux 5.19 a signal can end the wait at any time, so `connect` and `execve` fail with \
        EINTR more often in a program whose handlers lack SA_RESTART";
    let tells_status = rustix::process::pidfd_open(rustix::process::getpid(), PidfdFlags::empty())
        .is_ok_and(|own| !matches!(exit_status(&own), ExitStatus::Untold));
    let status = "before Linux 6.15 the log says that a program ended, but not with which status";
    [
        Check::that(
            "refuse the host's Unix sockets",
            init::can_refuse_host_sockets(),
            Finding::Limited(sockets.into()),
        ),
        Check::that("hold a call through a signal", holds_calls, Finding::Limited(signals.into())),
        Check::that("record how programs end", tells_status, Finding::Limited(status.into())),
    ]
}

fn user(cell: &Cell) -> Check {
    let root = "the cell has root's user id, without its capabilities; start cellgate as an ordinary user, \
        or as the host's root in a directory on ext4 or xfs";
    Check::that("leave root's user id behind", !cell.shares_root_id, Finding::Limited(root.into()))
}

/// Which of the optional settings of `[cell]` would hold, and by what means.
fn rations(cell: &Cell) -> [Check; 5] {
    let delegated = Cgroup::controllers();
    let by_cgroup = |subject, controller, otherwise: &str| {
        Check::that(
            subject,
            delegated.contains(&controller),
            Finding::Limited(format!("{otherwise}; {DELEGATE}")),
        )
    };
    let processes = if cell.shares_root_id {
        by_cgroup(
            "limit processes",
            Controller::Processes,
            "`[cell] processes` is refused under root's user id",
        )
    } else {
        Check::new("limit processes", Finding::Works)
    };
    let programs = match init::cost_of_limiting_programs() {
        Ok(cost) => cost.map_or(Finding::Works, |cost| Finding::Limited(cost.into())),
        Err(why) => Finding::Limited(format!("`[cell] exec` is refused, because {why}")),
    };
    [
        by_cgroup(
            "limit memory",
            Controller::Memory,
            "an rlimit holds each process, and not the cell's total",
        ),
        processes,
        Check::new("limit processors", Finding::Works),
        Check::new("limit scratch space and lifetime", Finding::Works),
        Check::new("limit which programs start", programs),
    ]
}

/// Sends one of each kind of traffic. Whether it arrived is judged outside.
pub(crate) fn probe() -> ! {
    if rustix::system::uname().nodename().to_bytes() != HOST_NAME {
        eprintln!("cellgate: {PROBE} is a part of `cellgate doctor`; run that instead");
        std::process::exit(2);
    }
    let _connections =
        [TARGET_V4.into(), TARGET_V6.into()].map(|target| TcpStream::connect_timeout(&target, PATIENCE));
    if let Ok(socket) = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)) {
        let _sent = [(OWN_ADDRESS, 53), TARGET_V4].map(|target| socket.send_to(b"probe", target));
    }
    std::process::exit(0)
}
