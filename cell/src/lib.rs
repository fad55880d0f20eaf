//! A Linux cell: a sandbox whose only network route is a set of sockets held outside it.
//!
//! Two processes share the work. The *supervisor* calls [`Cell::create`]: it plans the files that
//! the cell sees (`view`, `project`), starts *pid 1* in new namespaces, and learns which program opens each
//! connection (`identity`, `programs`) and what else the cell does (`trajectory`).
//! Pid 1 (`init`) wires the network, builds the planned view,
//! gives up every privilege and starts the command. `cell.rs` and `init/mod.rs` list the steps of
//! each in order.

mod account;
mod addresses;
mod attach;
mod broker;
mod cell;
mod channel;
mod checkout;
mod declaration;
#[expect(clippy::disallowed_methods, reason = "its probe dials from inside a cell, which has no route out")]
mod doctor;
mod environment;
mod error;
mod executable;
#[cfg(fuzzing)]
mod fuzzing;
mod git;
mod identity;
mod init;
mod limits;
mod linkage;
mod masking;
mod neighbours;
mod network;
mod obeyed;
mod plan;
mod programs;
mod project;
mod raw_path;
mod remedy;
mod seccomp;
mod session;
mod ssh;
mod step;
#[expect(unsafe_code, reason = "the one home of system calls that have no safe wrapper")]
mod sys;
mod thread;
mod tool_settings;
mod trajectory;
mod tree;
mod view;

pub use addresses::OWN_ADDRESS;
pub use attach::{
    AttachError, Container, Earlier, Interface, InterfaceId, Namespace, NamespaceId, OciConfig, OciProcess,
    OtherLinks,
};
pub use cell::{Cell, Ending, Inbound};
pub use channel::{Channel, Descriptors};
pub use checkout::replaced_by_checkout;
pub use declaration::Declaration;
pub use doctor::{Check, Finding, examine_host};
pub use error::CellError;
#[cfg(fuzzing)]
pub use fuzzing::parse_as_everything;
pub use git::Checkout;
pub use identity::Identity;
pub use masking::{CopyMasker, WithPlaceholders};
pub use neighbours::{View, share_a_network};
pub use network::{
    Capture, DhcpSocket, DnsSocket, Network, RefusedDatagram, RefusedDatagrams, ReplyTo, local_user,
};
pub use programs::Programs;
pub use session::{Dialog, Exit, Notice, run_shell};
pub use step::Step;
pub use sys::process::release_free_memory;
pub use trajectory::{Activity, ActivityKind};
pub use tree::read as read_without_links;
pub use view::{
    IsPlanted, Trail, check_entries, is_planted_program, repository_around, writable_directories,
};

/// If this process was started as a cell's pid 1, to sweep after a cell, to wire a [`Namespace`], to watch a
/// [`Container`], or as [`examine_host`]'s probe, does that job and never returns.
///
/// A binary that creates cells must call this first in `main`.
pub fn run_helper_if_asked() {
    let mut arguments = std::env::args_os();
    match (arguments.next(), arguments.next()) {
        (Some(name), None) if name.as_encoded_bytes() == init::NAME.to_bytes() => init::main(),
        (Some(name), None) if name == attach::HELPER => attach::helper_main(),
        (Some(name), Some(folder)) if name == project::keeper::NAME => project::keeper::main(folder.into()),
        (Some(name), Some(socket)) if name == identity::remote::NAME => identity::remote::main(socket.into()),
        (_, Some(first)) if first == doctor::PROBE => doctor::probe(),
        _ => {}
    }
}
