//! Text to policy, and policy to decision. No network, no async.
//!
//! `load` turns files into a [`Policy`]. `decide` answers an [`Action`] with a [`Permit`], a [`Question`] or
//! a [`Denial`], and is the only place that can make one. The rest serves a policy's author:
//! `lint` warns, `advice` explains, tests and proposes, and `diff` compares. None of it is on the data path.

#![forbid(unsafe_code)]

mod advice;
pub mod agent;
mod binding;
mod cell_part;
mod condition;
mod content;
mod decide;
mod diagnostic;
mod diff;
pub mod document;
mod grouping;
mod host;
mod limit;
mod lint;
mod load;
mod log;
mod operation;
mod overlap;
mod package;
mod path_index;
mod pattern;
mod policy;
mod preset;
mod program;
mod publication;
mod reason;
mod rule;
mod rule_id;
mod rule_set;
mod secret;
mod settings;
mod sign;
mod source;
mod special_addresses;
mod ssh;
mod syntax;
mod target;
mod tenant;
mod text;

pub use advice::{Addition, Attempt, Explanation, Identify, Proposal, TestOutcome, Verdict};
pub use binding::Binding;
pub use cell_part::CellPart;
pub use condition::{Flaw, Members, members};
pub use content::{Body, Content, Examined, Extent, Findings, McpCall, Wanted, is_push, mcp_calls};
pub use decide::{Action, Decision, Denial, Destination, Inspection, Permit, Question, Scope, Terms};
pub use diagnostic::Diagnostics;
pub use diff::Diff;
pub use host::{Address, DnsName, Host, InvalidHost, Origin};
pub use limit::{Limit, Rate, parse_duration, spelled};
pub use log::LogSettings;
pub use operation::{InvalidAction, Operation, Verb};
pub use package::{Package, Registry};
pub use pattern::PathGlob;
pub use policy::Policy;
pub use preset::Preset;
pub use program::{Caller, InvalidSelector, Program, Selector, SelectorKind};
pub use publication::Publication;
pub use reason::Reason;
pub use rule::UploadLimit;
pub use rule_id::RuleId;
pub use secret::{
    AwsSigning, ClientAuth, Foreign, GitHubApp, GoogleAccount, Grant, Inject, LoginProtocol, OAuth2,
    OAuth2Grant, PlaceholderFile, Renewal, Secret, SecretKind, SecretSource, SignIn,
};
pub use settings::{
    CellLimits, CellSettings, CommitKey, ParentProxy, Recording, SharedPaths, UpstreamSettings,
};
pub use sign::{Reaction, Sign};
pub use source::Source;
pub use ssh::{GIT_SIGNER, SshSetup};
pub use target::{InvalidTarget, Request, Target};
pub use tenant::Overreach;
pub use text::{printable, shell_string, toml_list, toml_string};

/// A JSON Schema of the policy file, for editors.
pub const JSON_SCHEMA: &str = include_str!("schema.json");
