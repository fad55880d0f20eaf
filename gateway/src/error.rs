//! Why a cell could not be started, or could not go on.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use cellgate_audit::LogError;
use cellgate_cell::{AttachError, CellError};
use cellgate_certs::CertError;
use cellgate_fleet::DatabaseError;
use cellgate_policy_lang::{Diagnostics, Overreach, printable};
use cellgate_vault_adapter::VaultError;
use serde::{Deserialize, Serialize};

use crate::unaccepted::Unaccepted;

/// A failure of cellgate itself, as opposed to the command that it runs.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct GatewayError(Box<Problem>);

impl<P: Into<Problem>> From<P> for GatewayError {
    fn from(problem: P) -> Self {
        Self(Box::new(problem.into()))
    }
}

/// The sorts of failure that callers act on. Each is the same on both sides of the API, where it is the `code`.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// No such cell, question, token or request to join.
    NotFound,
    /// The policy has mistakes. The message is their list, each with its own heading.
    InvalidPolicy,
    /// A tenant's policy asks for more than the operator allows.
    PolicyNotPermitted,
    /// A cell may have widened the policy, and the owner has yet to see it.
    PolicyNotAccepted,
    /// A secret is not to be had.
    SecretUnavailable,
    /// The namespace, interface or port cannot be used.
    SourceUnusable,
    /// What was asked for makes no sense.
    InvalidRequest,
    /// The name or the sandbox is taken, or the cell is not in a state for this.
    Conflict,
    /// The caller may not do this.
    Forbidden,
    /// No gateway is running, or it is shutting down.
    Unavailable,
    /// A process gave no answer at all, which says nothing about the others.
    NoAnswer,
    /// The old gateway carries on.
    UpgradeFailed,
    /// Anything else.
    #[serde(other)]
    Failed,
}

impl GatewayError {
    /// One that another process reported, or that the way to it caused.
    pub fn relayed(kind: ErrorKind, message: String, unaccepted: Option<Unaccepted>) -> Self {
        unaccepted.map_or(Problem::Relayed(kind, message), Problem::Unaccepted).into()
    }

    /// What sort of failure this is.
    pub fn kind(&self) -> ErrorKind {
        use Problem as P;
        match *self.0 {
            P::Relayed(kind, _) => kind,
            P::NoSuchCell(_)
            | P::NoSuchQuestion(_)
            | P::NoSuchMachineRequest(_)
            | P::NoSuchToken(_)
            | P::NoSuchInvitation(_)
            | P::NoSuchSupplied { .. } => ErrorKind::NotFound,
            P::Policy(_) => ErrorKind::InvalidPolicy,
            P::Overreach(_) => ErrorKind::PolicyNotPermitted,
            P::Unaccepted(_) => ErrorKind::PolicyNotAccepted,
            P::Secret(_) | P::WrongSealingKey => ErrorKind::SecretUnavailable,
            P::Attach(_) | P::ProcessGone(_) | P::Listen { .. } => ErrorKind::SourceUnusable,
            P::BadName
            | P::BadTokenName
            | P::BadLabel { .. }
            | P::BadSearchDomain(_)
            | P::BadLifetime
            | P::BadInvitation(_)
            | P::BadFleetOption(_)
            | P::Unwanted(_)
            | P::MachineNeedsPolicy(_)
            | P::Declaration { .. } => ErrorKind::InvalidRequest,
            P::AlreadyAttached(_)
            | P::AlreadyServing(_)
            | P::SourceTaken { .. }
            | P::OtherSandbox { .. }
            | P::TokenExists(_)
            | P::Namesakes { .. }
            | P::ChangedMeanwhile(_)
            | P::NotAttached(_)
            | P::NotMadeHere(_)
            | P::Ended(_)
            | P::Closed(_) => ErrorKind::Conflict,
            P::Upgrade(_) => ErrorKind::UpgradeFailed,
            P::Stopping | P::NotServing(_) => ErrorKind::Unavailable,
            P::Database(DatabaseError::Away | DatabaseError::Unreachable(..) | DatabaseError::Failed(_))
            | P::SilentGateway(_)
            | P::RevocationWaits(_)
            | P::RevokedOnlyHere(_) => ErrorKind::Unavailable,
            _ => ErrorKind::Failed,
        }
    }

    /// The policy that awaits the owner's acceptance, if that is what this is about.
    pub fn unaccepted(&self) -> Option<&Unaccepted> {
        if let Problem::Unaccepted(policy) = &*self.0 { Some(policy) } else { None }
    }

    /// Whether a cell that this has closed might open later, with nothing asked of the gateway.
    pub(crate) fn may_pass(&self) -> bool {
        use Problem as P;
        match &*self.0 {
            P::Attach(error) => !error.is_final(),
            problem => matches!(problem, P::Secret(_) | P::Listen { .. } | P::Log(_) | P::Unsaved { .. }),
        }
    }
}

impl From<Diagnostics> for Problem {
    fn from(mistakes: Diagnostics) -> Self {
        Self::Policy(mistakes.to_string())
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Problem {
    #[error(transparent)]
    Cell(#[from] CellError),
    #[error(transparent)]
    Attach(#[from] AttachError),
    #[error("the process behind {} has ended, so the path no longer leads to the cell", .0.display())]
    ProcessGone(PathBuf),
    #[error("cell {0} has ended, because its sandbox is gone. A new sandbox needs a new `cellgate attach`")]
    Ended(String),
    #[error(
        "an earlier cellgate stored only the name of its sandbox, which may be another's by now. Check that it is not"
    )]
    Unidentified,
    #[error("{source_name} is already a cell's. Use `{cell}`, or `cellgate detach {cell}` first")]
    SourceTaken { source_name: String, cell: String },
    #[error("the gateway is shutting down. Start `cellgate serve` again, then repeat this")]
    Stopping,
    #[error("cannot read {}: {cause}. Run this as the user who owns it, or set CELLGATE_HOME", path.display())]
    StateUnreadable { path: PathBuf, cause: io::Error },
    #[error("cannot read the policy from {}: {cause}", path.display())]
    PipedPolicy { path: PathBuf, cause: io::Error },
    #[error("the upgrade failed, and the gateway carries on as it was: {0}")]
    Upgrade(String),
    #[error(
        "{path:?} goes through the link {link:?}, which a cell or a commit could have made. If it leads where you \
         mean, name its target instead"
    )]
    PlantedLink { path: PathBuf, link: PathBuf },
    #[error("the container could {access} {}. Move that out of the folders that it is given", path.display())]
    SharedWithContainer { access: &'static str, path: PathBuf },
    #[error(transparent)]
    Certificates(#[from] CertError),
    #[error(transparent)]
    Log(#[from] LogError),
    #[error(transparent)]
    Secret(#[from] VaultError),
    #[error("a cell's name is 1 to 64 letters, digits, `-`, `_` or `.`, and begins with a letter or digit")]
    BadName,
    #[error("`{label}` cannot be a label: {why}")]
    BadLabel { label: String, why: &'static str },
    #[error("there is no home directory to keep state in. Set CELLGATE_HOME to a folder that you can write")]
    NoStateDirectory,
    #[error("cannot create {}: {cause}. Set CELLGATE_HOME to a folder that you can write, or give --log", path.display())]
    StateDirectory { path: PathBuf, cause: io::Error },
    #[error("the log {} is also the command's input or output, which the cell could change. Name another with --log", .0.display())]
    LogIsStdio(PathBuf),
    #[error("cannot use {}, the key that signs logs: {cause}", path.display())]
    LogKey { path: PathBuf, cause: io::Error },
    #[error("{0}")]
    Unshipped(String),
    #[error("cannot publish port {port}: {cause}. Name another port of the host, as in \"8080:80\"")]
    Publish { port: u16, cause: io::Error },
    #[error("`{0}` is a sandbox that cellgate did not make. Use the tool that made it")]
    NotMadeHere(String),
    #[error("{0}")]
    Policy(String),
    /// Another process's error, as its text.
    #[error("{1}")]
    Relayed(ErrorKind, String),
    #[error(transparent)]
    Overreach(#[from] Overreach),
    #[error("a value was supplied for `{}`, but no secret of the policy has from = \"supplied\" under that name", printable(.0))]
    Unwanted(String),
    #[error("cell {cell} has no secret with from = \"supplied\" under the name `{}`", printable(secret))]
    NoSuchSupplied { cell: String, secret: String },
    #[error(
        "its supplied secrets were encrypted under another key. Restore $CELLGATE_SUPPLIED_KEY or supplied-key.json, or supply them again"
    )]
    WrongSealingKey,
    #[error("$CELLGATE_SUPPLIED_KEY is too short. Give it 32 random characters or more")]
    ShortSealingKey,
    #[error(
        "cell {cell} is the way out of another sandbox ({source_name}). Remove it first, or choose another name"
    )]
    OtherSandbox { cell: String, source_name: String },
    #[error("a lifetime is from a second to ten years, as in 90, 15m, 2h or 7d")]
    BadLifetime,
    #[error("a token's name is 1 to 64 letters, digits, `-`, `_` or `.`, and begins with a letter or digit")]
    BadTokenName,
    #[error("a token is named `{0}` already. Choose another name, or `cellgate token revoke {0}`")]
    TokenExists(String),
    #[error("no token is named `{}`. `cellgate token list` lists them", printable(.0))]
    NoSuchToken(String),
    #[error("{}: {why}", path.display())]
    Declaration { path: PathBuf, why: String },
    #[error("`cellgate serve` is already running for {}. Use that one, or set CELLGATE_HOME to another folder", .0.display())]
    AlreadyServing(PathBuf),
    #[error("no gateway is running for {}. Start `cellgate serve` first, as this user and with the same CELLGATE_HOME", .0.display())]
    NotServing(PathBuf),
    #[error("no cell is named `{}`. `cellgate status` lists them", printable(.0))]
    NoSuchCell(String),
    #[error("no question has the id `{}`. `cellgate pending` lists them", printable(.0))]
    NoSuchQuestion(String),
    #[error("a cell named `{0}` is already attached. Choose another name, or `cellgate detach {0}`")]
    AlreadyAttached(String),
    #[error("`{0}` belongs to `cellgate run`, and ends with its command. `cellgate revoke {0}` cuts it off")]
    NotAttached(String),
    #[error("the cell is closed: {0}")]
    Closed(String),
    #[error("its policy has changed since it was put in force, and none is reloaded unasked")]
    PolicyChanged,
    #[error("{0}")]
    Unaccepted(Unaccepted),
    #[error("the running cell can see {}, so it cannot become a secret. Move it, or start the cell again", .0.display())]
    CellSeesSecret(PathBuf),
    #[error("--notify {} is not a program outside the cell's writable directories. Give the path of one", .0.display())]
    Notifier(PathBuf),
    #[error("--webhook: {0}")]
    Webhook(String),
    #[error("`{}` cannot be a search domain. Write a name such as corp.example", printable(.0))]
    BadSearchDomain(String),
    #[error("cannot listen on {address}: {cause}. Free it, or name another")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error("cannot write {}: {cause}. Without it, this would not outlast a restart", path.display())]
    Unsaved { path: PathBuf, cause: io::Error },
    #[error("cannot read {}: {cause}. It was left as it is; repair or remove it", path.display())]
    Unrestored { path: PathBuf, cause: io::Error },
    #[error("{0}")]
    Frontend(Box<dyn std::error::Error + Send + Sync>),
    #[error("{0}")]
    BadInvitation(String),
    #[error("no invitation has the id `{}`. `cellgate invite list` lists them", printable(.0))]
    NoSuchInvitation(String),
    #[error(transparent)]
    Database(#[from] DatabaseError),
    #[error("{0}")]
    BadFleetOption(&'static str),
    #[error("{} has machines of its own. `cellgate fleet import` moves them into the fleet", .0.display())]
    NotImported(PathBuf),
    #[error(
        "the fleet has another pairing key, which these machines would not trust. Import into a database that has none yet, or detach them and enrol them anew"
    )]
    OtherPairingKey,
    #[error("gateways {gateways} each have a cell named `{cell}`. Ask the one that you mean")]
    Namesakes { cell: String, gateways: String },
    #[error("machine {0} was changed at another gateway meanwhile, so this was undone. Repeat it")]
    ChangedMeanwhile(String),
    #[error(
        "gateway {0} did not answer, and may or may not have done this. `cellgate status` shows if it is in touch"
    )]
    SilentGateway(String),
    #[error(
        "gateway {0} did not answer. It revokes the cell when it is back, and closes its cells by itself meanwhile"
    )]
    RevocationWaits(String),
    #[error("it is cut off at this gateway only, which tells the others once it can: {0}")]
    RevokedOnlyHere(DatabaseError),
    #[error("`{0}` is a machine, and needs a policy. Add --policy FILE")]
    MachineNeedsPolicy(String),
    #[error("no machine is asking to join under the id `{}`, and only a machine is given a policy. `cellgate pending` lists what waits", printable(.0))]
    NoSuchMachineRequest(String),
    #[error(
        "{agent} has no sign-in or key. {advice}. For another provider, write its rules and use `cellgate run --preset {preset} -- {agent}`"
    )]
    NotSignedIn { agent: &'static str, preset: &'static str, advice: &'static str },
    #[error("cannot read {}: {cause}. Repair or remove it", printable(&path.to_string_lossy()))]
    AgentFileUnreadable { path: PathBuf, cause: io::Error },
    #[error("cannot write {}: {cause}. It is in the agent's home for this project; remove what is in the way", printable(&path.to_string_lossy()))]
    AgentHomeUnwritable { path: PathBuf, cause: io::Error },
    #[error("cannot {step}: {cause}")]
    System { step: &'static str, cause: io::Error },
}

/// For `map_err`: `step` completes "cannot".
pub(crate) fn failed_to<E: Into<io::Error>>(step: &'static str) -> impl FnOnce(E) -> GatewayError {
    move |cause| Problem::System { step, cause: cause.into() }.into()
}
