//! The steps that make a cell, by which a failure is named.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A step in the life of a cell, in the order they are taken.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the Display implementation describes each step")]
pub enum Step {
    Plan,
    Namespaces,
    StartInit,
    Addresses,
    Capture,
    Sockets,
    MapIds,
    Proc,
    Mounts,
    Files,
    DropPrivileges,
    Limits,
    Filter,
    Identity,
    Streams,
    Supervise,
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Plan => "work out which files the cell sees",
            Self::Namespaces => "create the cell's namespaces",
            Self::StartInit => "start the cell's first process",
            Self::Addresses => "give the cell its addresses and routes",
            Self::Capture => "install the nftables rules that capture the cell's traffic",
            Self::Sockets => "open the sockets that receive the cell's traffic",
            Self::MapIds => "give the cell its user id",
            Self::Proc => "mount the cell's /proc",
            Self::Mounts => "build the cell's view of the files",
            Self::Files => "write the cell's own files",
            Self::DropPrivileges => "drop the cell's privileges",
            Self::Limits => "set the cell's limits",
            Self::Filter => "install the cell's system-call filter",
            Self::Identity => "watch the cell's programs",
            Self::Streams => "connect the cell's input and output",
            Self::Supervise => "follow the cell's command",
        })
    }
}
