//! The cell's pid 1: confines itself step by step, then runs the command.
//!
//! It is a fresh execution of the binary, with no environment, so it never held a secret.

mod command;
mod covers;
mod filter;
mod job;
mod mounts;
mod privileges;
mod shells;

use std::ffi::{CStr, OsString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use cellgate_policy_lang::{CellLimits, Recording};
use rustix::process::Signal;
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};

pub(crate) use self::privileges::{can_refuse_host_sockets, cost_of_limiting_programs};
use crate::account::Ids;
use crate::channel::{Channel, Report};
use crate::error::During;
use crate::session::Streams;
use crate::view::{Guards, Layout, OwnFile};
use crate::{CellError, Step, broker, limits, network};

/// The name under which the binary becomes pid 1.
pub(crate) const NAME: &CStr = c"cellgate-init";

/// What pid 1 holds until it has confined itself. They count only in the cell's namespaces.
pub(crate) const CAPABILITIES: CapabilitySet = CapabilitySet::SYS_ADMIN
    .union(CapabilitySet::NET_ADMIN)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETPCAP);

/// All that pid 1 is told. A frame follows for each of `prepared`, then for each of `files`.
#[derive(Deserialize, Serialize)]
pub(crate) struct InitConfig {
    pub(crate) host_name: String,
    pub(crate) ids: Ids,
    pub(crate) layout: Layout,
    /// Mounts that the supervisor has made, because only the host's root could.
    pub(crate) prepared: Vec<PathBuf>,
    pub(crate) guards: Guards,
    /// The host's folder of the private copies that `guards` name.
    pub(crate) copies: PathBuf,
    pub(crate) files: Vec<OwnFile>,
    pub(crate) nested_sandbox: bool,
    pub(crate) started_by_root: bool,
    /// With `[cell] exec`, all that may be executed.
    pub(crate) startable: Option<Vec<PathBuf>>,
    /// The limits that pid 1 must enforce itself, because no cgroup does.
    pub(crate) limits: CellLimits,
    pub(crate) recording: Recording,
    pub(crate) command: Vec<OsString>,
    pub(crate) environment: Vec<(OsString, OsString)>,
    pub(crate) streams: Streams,
}

pub(crate) fn main() -> ! {
    let Ok(channel) = io::stdin().as_fd().try_clone_to_owned().map(Channel::from) else {
        std::process::exit(libc::EBADF)
    };
    let report = confine_and_run(&channel).unwrap_or_else(Report::failure);
    // If this fails the supervisor is gone. Either way, leaving kills all else in the cell.
    let _ = channel.send(&report, &[]);
    std::process::exit(0)
}

fn confine_and_run(channel: &Channel) -> Result<Report, CellError> {
    // Leave the owner's terminal behind.
    rustix::process::setsid().during(Step::StartInit)?;

    let sockets = network::wire()?;
    channel.send(&Report::Wired, &borrowed(&sockets)).during(Step::Sockets)?;
    drop(sockets);

    let (mut config, prepared) = receive_config(channel).during(Step::StartInit)?;
    let (forward, _) = channel.receive::<Vec<u16>>().during(Step::StartInit)?;
    if !forward.is_empty() {
        let listeners = network::forward(&forward).during(Step::Sockets)?;
        channel.send(&Report::Forwarding, &borrowed(&listeners)).during(Step::Sockets)?;
    }
    rustix::system::sethostname(config.host_name.as_bytes()).during(Step::Addresses)?;
    // Opened as the owner, who can reach them; mounted as the cell's user, who will own the rest.
    let trees = mounts::open_host_trees(&config, prepared).during(Step::Mounts)?;
    privileges::become_user(config.ids).during(Step::MapIds)?;
    // After the change of user, which clears it. An earlier death shows as a closed channel.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).during(Step::StartInit)?;
    let (proc, mounter) = mounts::build_view(&config, trees)?;
    let (orders, orders_peer) = Channel::pair().during(Step::StartInit)?;
    mounter.serve(orders).during(Step::Mounts)?;

    privileges::drop_all().during(Step::DropPrivileges)?;
    // Before anything is recorded, since these are not the cell's doing.
    for folder in crate::programs::HOME_FOLDERS {
        // A home that will not take one must not stop the cell. Named scripts are watched either way.
        std::fs::create_dir_all(config.layout.home().join(folder)).ok();
    }
    // Landlock does it at no cost, where it can. Elsewhere the supervisor does.
    let guards_sockets = config.nested_sandbox || !can_refuse_host_sockets();
    if !guards_sockets {
        privileges::refuse_host_sockets().during(Step::DropPrivileges)?;
    }
    if let Some(places) = &config.startable {
        privileges::limit_programs(places).during(Step::DropPrivileges)?;
    }
    // With the cell's own rights, because a kept home may hold links that an earlier cell planted.
    for file in std::mem::take(&mut config.files) {
        file.write_if_in_home().during(Step::Files)?;
    }
    limits::bind_self(config.limits).during(Step::Limits)?;
    let (inbound, inbound_peer) = Channel::pair().during(Step::StartInit)?;
    let broker = guards_sockets.then(broker::start).transpose().during(Step::Filter)?;
    // Last, since the calls that it holds get no answer until the supervisor has its listener.
    filter::install(&config, guards_sockets, |listener| {
        let watching = listener.map(|listener| [listener].into_iter().chain(broker));
        let handles: Vec<OwnedFd> =
            [proc, inbound_peer, orders_peer].into_iter().chain(watching.into_iter().flatten()).collect();
        channel.send(&Report::Confined, &borrowed(&handles))
    })
    .during(Step::Filter)?;

    let ((), _) = channel.receive().during(Step::Supervise)?;
    command::run(&config, channel, &inbound)
}

fn receive_config(channel: &Channel) -> io::Result<(InitConfig, mounts::Trees)> {
    let (mut config, _) = channel.receive::<InitConfig>()?;
    let mut prepared = mounts::Trees::new();
    for path in &config.prepared {
        prepared.insert(path.clone(), channel.receive_frame()?.1.required()?);
    }
    for file in &mut config.files {
        file.content = channel.receive_frame()?.0;
    }
    Ok((config, prepared))
}

fn borrowed(descriptors: &[OwnedFd]) -> Vec<BorrowedFd<'_>> {
    descriptors.iter().map(AsFd::as_fd).collect()
}
