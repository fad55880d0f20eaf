//! Who this machine is for one run: the one that was paired, or the one that an invitation makes.

use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA256, digest};
use cellgate_certs::PeerKey;
use cellgate_gateway::{CellName, MachineKey, Membership, Store};

use super::connection::{Connection, Dialler, first_of};
use crate::error::PairingError;
use crate::protocol::{self, CellConfig, PairingUrl};

pub(super) const INVITE_VARIABLE: &str = "CELLGATE_INVITE";
const MAX_INVITATION: usize = 32 << 10;

/// A first connection, as a machine that the gateway serves.
pub(super) struct Admitted {
    pub(super) dialler: Dialler,
    pub(super) connection: Connection,
    pub(super) config: CellConfig,
    pub(super) is_ephemeral: bool,
    /// Where this machine's undelivered events wait.
    pub(super) unsent: PathBuf,
}

/// `stem` is what the name of a new machine starts with.
pub(super) async fn admit(
    gateways: &[PairingUrl],
    state: &Path,
    cell: &CellName,
    stem: CellName,
) -> Result<Admitted, PairingError> {
    let (store, pin, invitation) = (Store::directory(state), &first_of(gateways)?.pin, invitation()?);
    // Each invitation has a machine of its own, since each has its own policy.
    let place = invitation.as_ref().map_or_else(
        || pin.clone(),
        |text| {
            format!("{pin}/invited/{}", hex::encode(digest(&SHA256, text.as_bytes()).as_ref().split_at(8).0))
        },
    );
    let connect = async |own: &MachineKey, is_ephemeral| {
        let dialler = Dialler::new(gateways, own, Some(cell))?;
        let (connection, config) = dialler.reach_patiently(protocol::CELL, None).await?;
        Ok(Admitted {
            dialler,
            connection,
            config,
            is_ephemeral,
            unsent: state.join("gateways").join(&place).join("unsent"),
        })
    };
    let known = match store.machine_key(&place)? {
        Some(own) => connect(&own, false).await,
        None => Err(PairingError::Refused(Membership::Unknown)),
    };
    // One that was revoked is not enrolled again.
    let (Err(PairingError::Refused(Membership::Unknown)), Some(invitation)) = (&known, &invitation) else {
        return known;
    };

    let key = PeerKey::generate()?;
    let own = MachineKey { name: stem.for_key(key.fingerprint().as_ref()), key: key.save() };
    let is_ephemeral =
        match Dialler::new(gateways, &own, None)?.reach_patiently(protocol::ENROL, Some(invitation)).await?.1
        {
            Membership::Enrolled { ephemeral } => ephemeral,
            refusal => return Err(PairingError::Refused(refusal)),
        };
    if !is_ephemeral {
        store.save_machine_key(&place, &own)?;
        // So that later runs need no invitation.
        if store.machine_key(pin)?.is_none() {
            store.save_machine_key(pin, &own)?;
        }
    }
    connect(&own, is_ephemeral).await
}

fn invitation() -> Result<Option<String>, PairingError> {
    let text = std::env::var_os(INVITE_VARIABLE).unwrap_or_default();
    if text.len() > MAX_INVITATION {
        return Err(PairingError::Refused(Membership::NotInvited {
            why: "it is longer than 32 KiB".to_owned(),
        }));
    }
    Ok(Some(text.to_string_lossy().trim_start_matches('\u{feff}').trim().to_owned())
        .filter(|text| !text.is_empty()))
}
