//! Text to policy, and policy to decision. No network, no async.
//!
//! `load` turns files into a [`Policy`]. `decide` answers a connection or a request with a [`Permit`] or
//! a [`Denial`], and is the only place that can make a permit.

#![forbid(unsafe_code)]

mod decide;
mod diagnostic;
mod host;
mod load;
mod pattern;
mod policy;
mod program;
mod reason;
mod rule;
mod rule_set;
mod secret;
mod settings;
mod source;
mod special_addresses;
mod text;

pub use decide::{Denial, Destination, Permit, Request, Route, Scope, UploadLimit};
pub use diagnostic::Diagnostics;
pub use host::{Address, DnsName, Host, InvalidHost, Origin};
pub use policy::Policy;
pub use program::{Caller, InvalidSelector, Program, Selector, SelectorKind};
pub use reason::Reason;
pub use secret::{
    AwsSigning, ClientAuth, Foreign, GitHubApp, GoogleAccount, Grant, Inject, OAuth2, OAuth2Grant,
    PlaceholderFile, Secret, SecretKind, SecretSource,
};
pub use settings::{CellSettings, ParentProxy, UpstreamSettings};
pub use source::Source;
pub use text::printable;
