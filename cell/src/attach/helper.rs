//! The process that enters a namespace to wire it, and hands back the sockets.
//!
//! Only a process with one thread can enter a user namespace. This one is a fresh execution with no
//! environment, so whoever is privileged in that namespace finds no secret in it.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::io::Errno;
use rustix::process::DumpableBehavior;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde::{Deserialize, Serialize};

use super::OtherLinks;
use crate::channel::{Channel, Descriptors, Report};
use crate::error::During;
use crate::network::borrowed;
use crate::network::links::{Link, Links};
use crate::{CellError, Step, sys};

/// The name under which the binary becomes this helper.
pub(crate) const NAME: &str = "cellgate-wire";
pub(super) const OWN_NAMESPACE: &str = "/proc/self/ns/net";

#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) enum Task {
    Identify,
    /// Each of these is done only in the namespace with this cookie.
    Wire(OtherLinks, u64),
    Unwire(u64),
}

#[derive(Deserialize, Serialize)]
pub(super) enum Outcome {
    /// With any sockets that [`borrowed::wire`] returned.
    Done,
    /// The namespace's cookie, if that was the task or another was expected.
    Cookie(u64),
    NotANamespace,
    NotOwned,
    LeadsOut(Vec<String>),
}

pub(super) fn run(namespace: &File, task: Task) -> Result<(Outcome, Descriptors), CellError> {
    let (channel, theirs) = Channel::pair().during(Step::StartInit)?;
    let mut helper = Command::new("/proc/self/exe")
        .arg0(NAME)
        .env_clear()
        .stdin(theirs)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .during(Step::StartInit)?;
    let outcome = channel
        .send(&task, &[namespace.as_fd()])
        .during(Step::StartInit)
        .and_then(|()| channel.report(Step::StartInit))
        .and_then(|_| channel.receive().during(Step::Sockets));
    drop(channel);
    helper.wait().during(Step::StartInit)?;
    outcome
}

pub(crate) fn main() -> ! {
    let Ok(channel) = io::stdin().as_fd().try_clone_to_owned().map(Channel::from) else {
        std::process::exit(libc::EBADF)
    };
    // If this fails the gateway is gone, and the namespace stays closed.
    let _ = match enter_and_work(&channel) {
        Ok((outcome, sockets)) => {
            let sockets: Vec<_> = sockets.iter().map(AsFd::as_fd).collect();
            channel.send(&Report::Wired, &[]).and_then(|()| channel.send(&outcome, &sockets))
        }
        Err(error) => channel.send(&Report::failure(error), &[]),
    };
    std::process::exit(0)
}

fn enter_and_work(channel: &Channel) -> Result<(Outcome, Vec<OwnedFd>), CellError> {
    let (task, mut descriptors) = channel.receive::<Task>().during(Step::StartInit)?;
    let namespace = descriptors.required().during(Step::StartInit)?;
    let outer = Links::open().during(Step::Addresses)?;
    let outer_namespace = File::open(OWN_NAMESPACE).during(Step::Addresses)?;
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).during(Step::StartInit)?;
    match enter(namespace.as_fd()).map_err(|error| (Errno::from_io_error(&error), error)) {
        Err((Some(Errno::INVAL), _)) => return Ok((Outcome::NotANamespace, Vec::new())),
        Err((Some(Errno::PERM), _)) => return Ok((Outcome::NotOwned, Vec::new())),
        entered => entered.map_err(|(_, error)| error).during(Step::Addresses)?,
    }

    let inner = Links::open().during(Step::Addresses)?;
    let cookie = sys::socket::network_cookie(&inner).during(Step::Addresses)?;
    let other_links = match task {
        Task::Wire(other_links, expected) if expected == cookie => other_links,
        Task::Unwire(expected) if expected == cookie => {
            return borrowed::unwire().map(|()| (Outcome::Done, Vec::new()));
        }
        _ => return Ok((Outcome::Cookie(cookie), Vec::new())),
    };
    let mut exits = inner.all().during(Step::Addresses)?;
    exits.retain(Link::may_lead_out);
    if other_links == OtherLinks::Refuse && !exits.is_empty() {
        return Ok((Outcome::LeadsOut(exits.into_iter().map(|link| link.name).collect()), Vec::new()));
    }
    exits.iter().try_for_each(|link| inner.cut(link, &outer, &outer_namespace)).during(Step::Addresses)?;
    Ok((Outcome::Done, borrowed::wire(other_links == OtherLinks::Cut)?))
}

/// An ordinary user has the right to enter only from within the user namespace that owns it.
fn enter(namespace: BorrowedFd<'_>) -> io::Result<()> {
    let enter_network = || move_into_link_name_space(namespace, Some(LinkNameSpaceType::Network));
    match enter_network() {
        Err(Errno::PERM) => {
            let owner = sys::namespace::owner(namespace)?;
            // It is invalid to enter the user namespace that one is in, and being in it was not enough.
            move_into_link_name_space(owner.as_fd(), Some(LinkNameSpaceType::User))
                .map_err(|_| Errno::PERM)?;
            Ok(enter_network()?)
        }
        outcome => Ok(outcome?),
    }
}
