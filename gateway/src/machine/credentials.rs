//! The one thing that a machine keeps: the key that it is known by, for each gateway.

use std::path::{Path, PathBuf};

use cellgate_certs::PeerKey;
use serde::{Deserialize, Serialize};

use super::connection::{Connection, Dialler};
use crate::error::{GatewayError, Problem, failed_to};
use crate::pairing::{self, PairingUrl, Standing};
use crate::{CellName, state_dir, stored};

#[derive(Deserialize, Serialize)]
pub(super) struct Credentials {
    pub(super) name: CellName,
    pub(super) key: String,
}

/// How a request to join went.
#[non_exhaustive]
pub struct Pairing {
    /// What the gateway calls this machine.
    pub name: CellName,
    /// What its owner must approve. `None` if they already have.
    pub code: Option<String>,
}

impl Credentials {
    pub(super) fn folder(state: &Path, gateway: &PairingUrl) -> PathBuf {
        state.join("gateways").join(&gateway.pin)
    }

    pub(super) fn read(state: &Path, gateway: &PairingUrl) -> Result<Option<Self>, GatewayError> {
        let path = Self::folder(state, gateway).join("machine.json");
        stored::read_if_present(&path)
    }

    fn write(&self, state: &Path, gateway: &PairingUrl) -> Result<(), GatewayError> {
        stored::write(&Self::folder(state, gateway).join("machine.json"), self)
    }
}

/// Asks to join a gateway. A machine that is approved or waiting keeps its key; one that was revoked gets a new one.
pub fn pair(gateway: &PairingUrl, name: Option<CellName>) -> Result<Pairing, GatewayError> {
    let state = state_dir()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(failed_to("start the network"))?;
    let kept = Credentials::read(&state, gateway)?;
    let name = name.or_else(|| Some(kept.as_ref()?.name.clone())).unwrap_or_else(CellName::of_this_machine);

    let mut key = kept.map(|kept| kept.key);
    loop {
        let is_new = key.is_none();
        let credentials = Credentials {
            name: name.clone(),
            key: key.take().map_or_else(|| PeerKey::generate().map(|key| key.save()), Ok)?,
        };
        let code = match runtime.block_on(ask(&Dialler::new(gateway, &credentials, None)?))? {
            Standing::Approved => None,
            Standing::AwaitingApproval { code } => Some(code),
            Standing::Revoked if !is_new => continue,
            standing => return Err(Problem::Turned(standing).into()),
        };
        return credentials.write(&state, gateway).map(|()| Pairing { name, code });
    }
}

async fn ask(dialler: &Dialler) -> Result<Standing, GatewayError> {
    let connection: Connection = dialler.dial().await?;
    connection.ask(connection.request(pairing::JOIN), None).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machine_key_saved_in_format_1_still_opens() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/format-1/machine.json");
        let Credentials { name, key } = stored::read(&path).unwrap();
        assert_eq!(name.as_str(), "runner-1");
        assert_eq!(
            PeerKey::restore(&key).unwrap().fingerprint(),
            "631cb82a01598883979f69e171da79e6e40f3d38c2a088a861c67f2aaae8a41e"
        );
    }
}
