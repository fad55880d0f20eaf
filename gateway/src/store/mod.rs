//! What outlasts a gateway's process: attached cells and approved machines, ended cells, tokens, invitations
//! and keys. Nothing else reads or writes these.

mod directory;
mod import;
mod invitations;
mod shared;

use std::io;
use std::path::Path;
use std::sync::Arc;

use cellgate_cell::InterfaceId;
use cellgate_certs::PeerKey;
use cellgate_fleet::Enrolled;
use cellgate_proxy::Ledger;
use cellgate_vault_adapter::Supplied;
use serde::{Deserialize, Serialize};

use self::directory::Directory;
pub(crate) use self::invitations::Lookup;
pub(crate) use self::shared::{Shared, Terms};
use crate::allow::SavedRules;
use crate::attachment::Attachment;
use crate::error::{GatewayError, Problem, failed_to};
use crate::invitation::StoredInvitation;
use crate::name::CellName;
use crate::policy_source::LastGood;
use crate::source::SourceId;
use crate::token::{Role, StoredToken, Token};

type Result<T> = std::result::Result<T, GatewayError>;

/// What is saved is durable, and never half written. Methods may block.
pub(crate) trait Storage: Send + Sync {
    /// One that cannot be read does not hide the others.
    fn cells(&self) -> Result<Vec<Result<StoredCell>>>;
    fn save_cell(&self, cell: &StoredCell) -> Result<()>;
    /// Removes its ledger and its saved rules too.
    fn remove_cell(&self, name: &CellName) -> Result<()>;
    /// What the cell has spent of its upload limits. It starts empty unless the cell `is_resumed`.
    fn ledger(&self, name: &CellName, is_resumed: bool) -> Result<Ledger>;
    /// What `cellgate allow` has added to its policy. There is nothing unless the cell `is_resumed`.
    fn saved_rules(&self, name: &CellName, is_resumed: bool) -> Result<SavedRules>;

    fn ended(&self, name: &CellName) -> Result<Option<EndedCell>>;
    /// It may forget the oldest to make room.
    fn save_ended(&self, name: &CellName, ended: &EndedCell) -> Result<()>;
    fn remove_ended(&self, name: &CellName) -> Result<()>;

    fn tokens(&self) -> Result<Vec<StoredToken>>;
    fn token(&self, name: &CellName) -> Result<Option<StoredToken>>;
    /// False if there is one of that name.
    fn add_token(&self, token: &StoredToken) -> Result<bool>;
    fn remove_token(&self, name: &CellName) -> Result<()>;

    /// Only those that can still be used.
    fn invitations(&self, lookup: Lookup<'_>) -> Result<Vec<StoredInvitation>>;
    fn add_invitation(&self, invitation: &StoredInvitation) -> Result<()>;
    fn remove_invitation(&self, id: &str) -> Result<()>;
    /// Stores a new machine, if it can take a use of the invitation that its enrolment names.
    fn add_machine(&self, machine: &StoredCell) -> Result<Enrolled>;

    /// What supplied secrets are encrypted under. It is made on first use.
    fn sealing_key(&self) -> Result<[u8; 32]>;
    fn gateway_key(&self) -> Result<Option<String>>;
    /// Gives the key that it then has, which is another if that came first.
    fn save_gateway_key(&self, key: &str) -> Result<String>;
    fn machine_key(&self, gateway: &str) -> Result<Option<MachineKey>>;
    fn save_machine_key(&self, gateway: &str, key: &MachineKey) -> Result<()>;
}

/// The way to the stored state. It keeps every call off the threads that carry traffic.
#[derive(Clone)]
pub struct Store(Arc<dyn Storage>);

/// All that is needed to bring an attached cell, or an approved machine, back.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct StoredCell {
    pub(crate) attachment: Attachment,
    /// The certificate and key that the cell has been told to trust. Missing until it is first opened.
    pub(crate) authority: Option<String>,
    /// Of the policy that the owner last put in force.
    pub(crate) fingerprint: String,
    pub(crate) revoked: bool,
    /// Which namespace or device it is, if it is either.
    pub(crate) source_id: Option<SourceId>,
    /// The values of its `supplied` secrets, encrypted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) supplied: Option<String>,
    /// For a restart that finds the policy's files changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) last_good: Option<LastGood>,
}

/// What is kept of a cell whose sandbox has gone: enough for a late `detach` to succeed, and no key.
#[derive(Deserialize, Serialize)]
pub(crate) struct EndedCell {
    /// Its rules stay until `detach`, so that a new device of this name is closed, and not open.
    pub(crate) interface: Option<(String, InterfaceId)>,
}

/// How one gateway knows this machine.
#[derive(Deserialize, Serialize)]
pub struct MachineKey {
    /// What the gateway calls it.
    pub name: CellName,
    /// Its private key.
    pub key: String,
}

impl Store {
    /// Files in a state directory.
    pub fn directory(state: &Path) -> Self {
        Self(Arc::new(Directory(state.to_owned())))
    }

    pub(crate) fn with<T>(&self, work: impl FnOnce(&dyn Storage) -> T) -> T {
        tokio::task::block_in_place(|| work(&*self.0))
    }

    /// For a cell whose sandbox has gone while no gateway runs.
    pub fn forget_cell(&self, name: &CellName) -> Result<()> {
        self.with(|store| store.remove_cell(name))
    }

    /// Makes a token, and gives the text that its holder must show. It cannot be had again.
    pub fn create_token(&self, name: &str, role: Role) -> Result<String> {
        let (stored, text) = StoredToken::new(name, role)?;
        let is_new = self.with(|store| store.add_token(&stored))?;
        if is_new { Ok(text) } else { Err(Problem::TokenExists(name.to_owned()).into()) }
    }

    /// By name.
    pub fn tokens(&self) -> Result<Vec<Token>> {
        Ok(self.with(|store| store.tokens())?.into_iter().map(|stored| stored.token).collect())
    }

    /// It stops working at once.
    pub fn revoke_token(&self, name: &str) -> Result<Token> {
        let stored = name.parse().map_or(Ok(None), |name| self.with(|store| store.token(&name)))?;
        let token = stored.ok_or_else(|| Problem::NoSuchToken(name.to_owned()))?.token;
        self.with(|store| store.remove_token(&token.name)).map(|()| token)
    }

    /// The token that `text` is, if it is one.
    pub fn authenticate(&self, text: &str) -> Result<Option<Token>> {
        let Some(name) = StoredToken::name_in(text) else { return Ok(None) };
        Ok(self.with(|store| store.token(&name))?.filter(|stored| stored.is(text)).map(|stored| stored.token))
    }

    pub(crate) fn seal(&self, cell: &CellName, supplied: &Supplied) -> Result<Option<String>> {
        self.seal_for(cell.as_str(), supplied)
    }

    fn seal_for(&self, owner: &str, supplied: &Supplied) -> Result<Option<String>> {
        if supplied.names().next().is_none() {
            return Ok(None);
        }
        seal(supplied, &self.with(|store| store.sealing_key())?, owner).map(Some)
    }

    pub(crate) fn unseal(&self, cell: &StoredCell) -> Result<Supplied> {
        self.unseal_for(cell.attachment.name.as_str(), cell.supplied.as_deref())
    }

    fn unseal_for(&self, owner: &str, sealed: Option<&str>) -> Result<Supplied> {
        let Some(sealed) = sealed else { return Ok(Supplied::default()) };
        unseal(sealed, &self.with(|store| store.sealing_key())?, owner)
    }

    /// The key that machines know this gateway by. It is made on first use.
    pub fn gateway_key(&self) -> Result<PeerKey> {
        let key = match self.with(|store| store.gateway_key())? {
            Some(key) => key,
            None => self.with(|store| store.save_gateway_key(&PeerKey::generate()?.save()))?,
        };
        Ok(PeerKey::restore(&key)?)
    }

    /// This machine's key for the gateway whose key has this fingerprint.
    pub fn machine_key(&self, gateway: &str) -> Result<Option<MachineKey>> {
        self.with(|store| store.machine_key(gateway))
    }

    /// Replaces it.
    pub fn save_machine_key(&self, gateway: &str, key: &MachineKey) -> Result<()> {
        self.with(|store| store.save_machine_key(gateway, key))
    }
}

fn seal(supplied: &Supplied, key: &[u8; 32], owner: &str) -> Result<String> {
    supplied
        .seal(key, owner)
        .ok_or_else(|| failed_to("encrypt the secrets")(io::Error::other("no randomness")))
}

fn unseal(sealed: &str, key: &[u8; 32], owner: &str) -> Result<Supplied> {
    Ok(Supplied::unseal(sealed, key, owner).ok_or(Problem::WrongSealingKey)?)
}
