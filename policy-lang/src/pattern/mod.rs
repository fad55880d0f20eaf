//! The patterns that rules are made of.

mod host;
mod path;
mod port;
mod wildcard;

pub(crate) use host::{HostPattern, parents, parse_network};
pub(crate) use path::PathPattern;
pub(crate) use port::PortRange;
