//! The store of a gateway in a fleet. Its own cells stay in its state directory, since they cannot move. Machines,
//! tokens, invitations and the pairing key are in the database.

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cellgate_fleet::{Admission, Database, DatabaseError, Enrolled, Machine, NewMachine};
use cellgate_proxy::Ledger;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

use super::directory::{CELLS, Directory};
use super::{EndedCell, Lookup, MachineKey, Result, Storage, Store, StoredCell, seal, unseal};
use crate::allow::SavedRules;
use crate::attachment::{Attachment, Expiry};
use crate::error::{Problem, failed_to};
use crate::files;
use crate::invitation::StoredInvitation;
use crate::name::CellName;
use crate::status::{CellState, CellStatus, MachineState, MachineStatus};
use crate::token::StoredToken;

/// A token that was revoked at another gateway works here for at most this long.
const TOKEN_LIFE: Duration = Duration::from_secs(1);

pub(crate) struct Shared {
    pub(super) local: Directory,
    pub(crate) database: Database,
    runtime: Handle,
    tokens: Mutex<HashMap<String, (Instant, StoredToken)>>,
}

/// What the database has of a machine.
#[derive(Deserialize, Serialize)]
pub(crate) struct Terms {
    cell: StoredCell,
    /// What `cellgate allow` has saved for it.
    rules: Option<String>,
}

impl Terms {
    pub(crate) fn attachment(&self) -> &Attachment {
        &self.cell.attachment
    }

    pub(crate) fn cell_and_rules(&self) -> (&StoredCell, Option<&str>) {
        (&self.cell, self.rules.as_deref())
    }
}

impl Shared {
    /// Call inside the runtime.
    pub(crate) fn new(state: &Path, database: Database) -> Arc<Self> {
        let (local, runtime) = (Directory(state.to_owned()), Handle::current());
        Arc::new(Self { local, database, runtime, tokens: Mutex::default() })
    }

    pub(crate) fn store(self: &Arc<Self>) -> Store {
        Store(Arc::clone(self) as _)
    }

    /// A machine, with the rules that it has here, as other gateways can open it. It blocks.
    pub(crate) fn terms_of(&self, machine: &StoredCell) -> Result<Terms> {
        let (mut cell, name) = (machine.clone(), &machine.attachment.name);
        self.for_fleet(&mut cell.supplied, name.as_str())?;
        Ok(Terms { cell, rules: self.local.saved_rules(name, true)?.read()? })
    }

    /// The reverse. It puts the machine's rules where its cell reads them, and blocks.
    pub(crate) fn take_up(&self, machine: Machine<Terms>) -> Result<StoredCell> {
        let Machine { is_revoked, terms: Terms { mut cell, rules }, .. } = machine;
        self.for_gateway(&mut cell.supplied, cell.attachment.name.as_str())?;
        let path = self.local.file(CELLS, &cell.attachment.name, "toml");
        match rules {
            Some(text) => {
                files::create_private(&self.local.0.join(CELLS))?;
                fs::write(&path, text).map_err(|cause| Problem::Unsaved { path, cause })?;
            }
            None => files::remove(&path)?,
        }
        Ok(StoredCell { revoked: is_revoked, ..cell })
    }

    pub(super) fn add(
        &self,
        terms: &Terms,
        invitation: Option<&str>,
        counts: Vec<(String, String)>,
    ) -> Result<Enrolled> {
        let Terms { cell, .. } = terms;
        let summary = serde_json::to_string(&cell.offline()).map_err(failed_to("describe the machine"))?;
        let machine = NewMachine {
            name: cell.attachment.name.as_str(),
            key: cell.machine_key().unwrap_or_default(),
            is_revoked: cell.revoked,
            is_ephemeral: cell.attachment.is_ephemeral(),
            labels: &cell.attachment.labels,
            summary,
            terms,
            counts,
        };
        self.wait(self.database.add_machine(&machine, invitation))
    }

    pub(super) fn wait<T>(
        &self,
        work: impl Future<Output = std::result::Result<T, DatabaseError>>,
    ) -> Result<T> {
        Ok(self.runtime.block_on(work)?)
    }

    /// Puts supplied secrets under the fleet's key, in place of this gateway's.
    fn for_fleet(&self, sealed: &mut Option<String>, owner: &str) -> Result<()> {
        if let Some(text) = sealed {
            *text =
                seal(&unseal(text, &self.sealing_key()?, owner)?, self.database.key_for_secrets(), owner)?;
        }
        Ok(())
    }

    fn for_gateway(&self, sealed: &mut Option<String>, owner: &str) -> Result<()> {
        if let Some(text) = sealed {
            *text =
                seal(&unseal(text, self.database.key_for_secrets(), owner)?, &self.sealing_key()?, owner)?;
        }
        Ok(())
    }
}

impl StoredCell {
    /// How a machine is shown that no gateway has heard from.
    pub(crate) fn offline(&self) -> MachineStatus {
        let Attachment { name, labels, policy, source, enrolment, .. } = &self.attachment;
        let traffic = CellStatus::closed(name, labels, source.to_string(), policy, String::new());
        MachineStatus {
            name: name.to_string(),
            state: MachineState::Offline,
            version: None,
            system: None,
            last_seen: None,
            cells: Vec::new(),
            invitation: enrolment.as_ref().map(|it| it.invitation.clone()),
            ephemeral: self.attachment.is_ephemeral(),
            traffic: Some(CellStatus { state: CellState::Running, message: None, ..traffic }),
        }
    }
}

impl Storage for Shared {
    fn cells(&self) -> Result<Vec<Result<StoredCell>>> {
        self.local.cells()
    }

    /// What is open here of a machine is a copy. The service changes the original, and tells its other holders.
    fn save_cell(&self, cell: &StoredCell) -> Result<()> {
        if cell.machine_key().is_some() { Ok(()) } else { self.local.save_cell(cell) }
    }

    fn remove_cell(&self, name: &CellName) -> Result<()> {
        self.local.remove_cell(name)
    }

    fn ledger(&self, name: &CellName, is_resumed: bool) -> Result<Ledger> {
        self.local.ledger(name, is_resumed)
    }

    fn saved_rules(&self, name: &CellName, is_resumed: bool) -> Result<SavedRules> {
        self.local.saved_rules(name, is_resumed)
    }

    fn ended(&self, name: &CellName) -> Result<Option<EndedCell>> {
        self.local.ended(name)
    }

    fn save_ended(&self, name: &CellName, ended: &EndedCell) -> Result<()> {
        self.local.save_ended(name, ended)
    }

    fn remove_ended(&self, name: &CellName) -> Result<()> {
        self.local.remove_ended(name)
    }

    fn tokens(&self) -> Result<Vec<StoredToken>> {
        self.wait(self.database.tokens(None))
    }

    fn token(&self, name: &CellName) -> Result<Option<StoredToken>> {
        {
            let mut recent = self.tokens.lock();
            recent.retain(|_, (read, _)| read.elapsed() < TOKEN_LIFE);
            if let Some((_, token)) = recent.get(name.as_str()) {
                return Ok(Some(token.clone()));
            }
        }
        let asked = Instant::now();
        let token: Option<StoredToken> = self.wait(self.database.tokens(Some(name.as_str())))?.pop();
        self.tokens.lock().extend(token.clone().map(|token| (name.to_string(), (asked, token))));
        Ok(token)
    }

    fn add_token(&self, token: &StoredToken) -> Result<bool> {
        self.wait(self.database.add_token(token.token.name.as_str(), token))
    }

    fn remove_token(&self, name: &CellName) -> Result<()> {
        let removed = self.wait(self.database.remove_token(name.as_str()));
        self.tokens.lock().remove(name.as_str());
        removed
    }

    fn invitations(&self, lookup: Lookup<'_>) -> Result<Vec<StoredInvitation>> {
        let (id, issuer) = match lookup {
            Lookup::Id(id) => (Some(id), None),
            Lookup::Issuer(issuer) => (None, Some(issuer)),
            Lookup::All => (None, None),
        };
        let found = self.wait(self.database.invitations::<StoredInvitation>(id, issuer))?;
        let take_up = |(mut invitation, uses_left): (StoredInvitation, _)| {
            let owner = invitation.sealed_for();
            invitation.about.uses_left = uses_left;
            self.for_gateway(&mut invitation.supplied, &owner).map(|()| invitation)
        };
        found.into_iter().filter(|(invitation, _)| invitation.is_usable()).map(take_up).collect()
    }

    fn add_invitation(&self, invitation: &StoredInvitation) -> Result<()> {
        let (mut shared, StoredInvitation { about, expires, .. }) = (invitation.clone(), invitation);
        self.for_fleet(&mut shared.supplied, &invitation.sealed_for())?;
        let (issuer, expires) = (invitation.issuer(), expires.map(Expiry::millisecond));
        self.wait(
            self.database.add_invitation(
                &Admission { id: &about.id, issuer, uses: about.uses_left, expires },
                &shared,
            ),
        )
    }

    fn remove_invitation(&self, id: &str) -> Result<()> {
        self.wait(self.database.remove_invitation(id))
    }

    fn add_machine(&self, machine: &StoredCell) -> Result<Enrolled> {
        // Any rules that lie here are an earlier namesake's.
        let terms = Terms { rules: None, ..self.terms_of(machine)? };
        self.add(&terms, machine.attachment.enrolment.as_ref().map(|it| it.invitation.as_str()), Vec::new())
    }

    fn sealing_key(&self) -> Result<[u8; 32]> {
        self.local.sealing_key()
    }

    fn gateway_key(&self) -> Result<Option<String>> {
        self.wait(self.database.pairing_key(None))
    }

    fn save_gateway_key(&self, key: &str) -> Result<String> {
        Ok(self.wait(self.database.pairing_key(Some(key)))?.unwrap_or_default())
    }

    fn machine_key(&self, gateway: &str) -> Result<Option<MachineKey>> {
        self.local.machine_key(gateway)
    }

    fn save_machine_key(&self, gateway: &str, key: &MachineKey) -> Result<()> {
        self.local.save_machine_key(gateway, key)
    }
}
