//! Asks a gateway to take this machine on, and keeps the key that it is known by.

use cellgate_certs::PeerKey;
use cellgate_gateway::{CellName, MachineKey, Membership, Store, state_dir};

use super::connection::Dialler;
use crate::error::PairingError;
use crate::protocol::{self, PairingUrl};

/// How a request to join went.
#[non_exhaustive]
pub struct Pairing {
    /// What the gateway calls this machine.
    pub name: CellName,
    /// What its owner must approve. `None` if they already have.
    pub code: Option<String>,
}

/// Asks to join a gateway. A machine that is approved or waiting keeps its key; one that was revoked gets a new one.
pub fn pair(gateway: &PairingUrl, name: Option<CellName>) -> Result<Pairing, PairingError> {
    let store = Store::directory(&state_dir()?);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(PairingError::Threads)?;
    let kept = store.machine_key(&gateway.pin)?;
    let name = name.or_else(|| Some(kept.as_ref()?.name.clone())).unwrap_or_else(CellName::of_this_machine);

    let mut key = kept.map(|kept| kept.key);
    loop {
        let is_new = key.is_none();
        let credentials = MachineKey {
            name: name.clone(),
            key: key.take().map_or_else(|| PeerKey::generate().map(|key| key.save()), Ok)?,
        };
        let dialler = Dialler::new(std::slice::from_ref(gateway), &credentials, None)?;
        let code = match runtime.block_on(dialler.reach_patiently(protocol::JOIN, None))?.1 {
            Membership::Approved => None,
            Membership::AwaitingApproval { code } => Some(code),
            Membership::Revoked if !is_new => continue,
            membership => return Err(PairingError::Refused(membership)),
        };
        store.save_machine_key(&gateway.pin, &credentials)?;
        return Ok(Pairing { name, code });
    }
}
