//! The patterns that rules are made of.

mod file;
mod host;
mod path;
mod port;
pub(crate) mod readings;
mod shared;
mod text;
mod wildcard;

pub use self::shared::PathGlob;
pub(crate) use file::FilePattern;
pub(crate) use host::{HostPattern, NamePattern, parents, parse_network};
pub(crate) use path::PathPattern;
pub(crate) use port::PortRange;
pub(crate) use text::TextPattern;
pub(crate) use wildcard::{Wildcard, samples};
