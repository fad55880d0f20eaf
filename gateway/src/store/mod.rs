//! What outlasts a gateway's process: attached cells and approved machines, ended cells, and pairing keys.
//! Nothing else reads or writes these.

mod directory;

use std::path::Path;
use std::sync::Arc;

use cellgate_cell::InterfaceId;
use cellgate_certs::PeerKey;
use cellgate_proxy::Ledger;
use serde::{Deserialize, Serialize};

use self::directory::Directory;
use crate::allow::SavedRules;
use crate::attachment::Attachment;
use crate::error::GatewayError;
use crate::name::CellName;
use crate::source::SourceId;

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

    fn gateway_key(&self) -> Result<Option<String>>;
    fn save_gateway_key(&self, key: &str) -> Result<()>;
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

    /// The key that machines know this gateway by. It is made on first use.
    pub fn gateway_key(&self) -> Result<PeerKey> {
        if let Some(key) = self.with(|store| store.gateway_key())? {
            return Ok(PeerKey::restore(&key)?);
        }
        let key = PeerKey::generate()?;
        self.with(|store| store.save_gateway_key(&key.save())).map(|()| key)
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
