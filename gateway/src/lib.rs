//! The life of cells: joins each to its proxy, its secrets and its log.
//!
//! | Module | Job |
//! |---|---|
//! | `run`, `serve` | The two kinds of process: one cell of its own making, or many that are attached |
//! | `agent` | Makes a known agent in a cell the owner's own: its home, settings and sign-in |
//! | `control`, `gate` | The Unix socket that the API is served on, and what every call comes through |
//! | `service` | Everything that can be done to cells, as typed methods. Start here. |
//! | `succession`, `heritage` | What one gateway says and hands to the next, in an upgrade |
//! | `events`, `alert`, `notify`, `webhook` | What has happened to cells, and telling the owner |
//! | `store` | Cells, machines, tokens and keys that outlast the process, in files or in a fleet's database |
//! | `invitation`, `oidc` | What lets a machine enrol itself |
//! | `source`, `intake`, `publish` | Where a cell's traffic comes from. All of it goes to an [`Outlet`]. |
//! | `live` | One cell's proxy and log: start, reload, revoke |
//! | `allow`, `rule_trial`, `desk` | Rules that the owner adds as they work, and the screen on which they do |
//! | `history`, `exposure` | Keep a cell from widening a policy |
//! | `record` | A cell's log, and shipping it |

#![forbid(unsafe_code)]

mod agent;
mod alert;
mod allow;
mod attachment;
mod control;
mod declared;
mod desk;
mod error;
mod events;
mod exposure;
pub mod files;
mod gate;
mod heritage;
mod history;
mod intake;
mod invitation;
mod labels;
mod live;
mod name;
mod notify;
mod oidc;
mod outlet;
mod policy_source;
pub mod port;
mod process;
mod publish;
mod record;
mod rule_trial;
mod run;
mod serve;
mod service;
mod source;
mod status;
mod store;
mod succession;
mod token;
mod trajectory;
mod unaccepted;
mod visitors;
mod webhook;

pub use agent::Introduction;
pub use allow::{Added, Allow, Allowed, Consent, SavedRules, project_of};
pub use attachment::{Attached, Attachment, Expiry};
pub use cellgate_proxy::Lasts;
pub use cellgate_vault_adapter::Supplied;
pub use control::{Call, Carrier, GATEWAY_SOCKET, SocketDir};
pub use declared::read_secret;
pub use error::{ErrorKind, GatewayError};
pub use events::{EndCause, Event, EventKind, Subscription};
pub use files::state_dir;
pub use gate::{Gate, Pass};
pub use heritage::inherit_or;
pub use history::{accept_policy, checkout_around, end_write_periods, output_path};
pub use invitation::{Invitation, InvitationRequest, Invited};
pub use labels::Labels;
pub use live::{LiveCell, may_allow_a_browser};
pub use name::CellName;
pub use notify::ApprovalOptions;
pub use oidc::OidcTrust;
pub use outlet::Outlet;
pub use policy_source::{PROJECT_POLICY, PolicySource, programs_digest};
pub use process::own_account;
pub use record::ship_logs;
pub use rule_trial::{RuleRequest, RuleTrial};
pub use run::{RemoteGateway, Run, RunOptions, RunReport};
pub use serve::{
    BoundFrontend, Frontend, Gateway, STAND_BY, ServeOptions, TAKE_OVER, move_into_fleet, stand_by,
};
pub use service::{FleetOptions, FleetWide, Greeting, MachineConnection, Membership, RecordStream, Service};
pub use source::{Container, Listen, Netns, Source};
pub use status::{
    CellState, CellStatus, GuestConfig, JoinRequest, MachineState, MachineStatus, PolicyOverview, Question,
    Reloaded, Status,
};
pub use store::{MachineKey, Store};
pub use succession::Upgraded;
pub use token::{Role, Token};
pub use unaccepted::Unaccepted;
pub use visitors::{VisitRefusal, VisitReport, require_owner};
