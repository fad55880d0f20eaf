//! The store as files in the state directory.

use std::fs;
use std::path::PathBuf;

use aws_lc_rs::digest::{SHA256, digest};
use cellgate_fleet::Enrolled;
use cellgate_proxy::Ledger;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{EndedCell, Lookup, MachineKey, Result, Storage, StoredCell};
use crate::allow::SavedRules;
use crate::error::Problem;
use crate::files;
use crate::invitation::StoredInvitation;
use crate::name::CellName;
use crate::process::random;
use crate::token::StoredToken;

pub(super) const CELLS: &str = "cells";
const ENDED: &str = "ended";
pub(super) const GATEWAY_KEY: &str = "pairing-key.json";
pub(super) const TOKENS: &str = "tokens";
const INVITATIONS: &str = "invitations";
const SEALING_KEY: &str = "supplied-key.json";
/// Keeps that key out of the state directory, and so out of its backups.
const SEALING_VARIABLE: &str = "CELLGATE_SUPPLIED_KEY";
const MIN_SEALING_TEXT: usize = 32;
/// Version 1 has no `source_id`, and no piped policy. Version 2 has no tenant, lifetime or supplied secret.
const CELL_VERSION: u32 = 3;
/// Beyond this many, the oldest are forgotten.
const MAX_ENDED: usize = 1024;

/// Held from reading an invitation to writing it. Only the gateway takes uses, and a directory has one.
static INVITING: Mutex<()> = Mutex::new(());

pub(super) struct Directory(pub(super) PathBuf);

#[derive(Deserialize, Serialize)]
struct GatewayKey {
    key: String,
}

impl Directory {
    pub(super) fn file(&self, folder: &str, name: &CellName, extension: &str) -> PathBuf {
        self.0.join(folder).join(format!("{name}.{extension}"))
    }

    pub(super) fn invitation_file(&self, id: &str) -> PathBuf {
        self.0.join(INVITATIONS).join(format!("{id}.json"))
    }

    fn machine_key_file(&self, gateway: &str) -> PathBuf {
        self.0.join("gateways").join(gateway).join("machine.json")
    }
}

impl Directory {
    fn remove_ledger(&self, name: &CellName) -> Result<()> {
        Ledger::remove(&self.file(CELLS, name, "spent"))
            .map_err(crate::error::failed_to("remove a cell's counts"))
    }
}

impl Storage for Directory {
    fn cells(&self) -> Result<Vec<Result<StoredCell>>> {
        Ok(files::files_in(&self.0.join(CELLS))?
            .iter()
            .map(|path| files::read_up_to(path, CELL_VERSION))
            .collect())
    }

    fn save_cell(&self, cell: &StoredCell) -> Result<()> {
        files::write_version(&self.file(CELLS, &cell.attachment.name, "json"), CELL_VERSION, cell)
    }

    fn remove_cell(&self, name: &CellName) -> Result<()> {
        self.remove_ledger(name)?;
        ["json", "toml"].iter().try_for_each(|extension| files::remove(&self.file(CELLS, name, extension)))
    }

    fn saved_rules(&self, name: &CellName, is_resumed: bool) -> Result<SavedRules> {
        let path = self.file(CELLS, name, "toml");
        if !is_resumed {
            files::remove(&path)?;
        }
        Ok(SavedRules::of_cell(path, name.as_str()))
    }

    fn ledger(&self, name: &CellName, is_resumed: bool) -> Result<Ledger> {
        let path = self.file(CELLS, name, "spent");
        if !is_resumed {
            self.remove_ledger(name)?;
        }
        Ok(Ledger::open(path.clone()).map_err(|cause| Problem::Unrestored { path, cause })?)
    }

    fn ended(&self, name: &CellName) -> Result<Option<EndedCell>> {
        files::read_if_present(&self.file(ENDED, name, "json"))
    }

    fn save_ended(&self, name: &CellName, ended: &EndedCell) -> Result<()> {
        let mut earlier = files::files_in(&self.0.join(ENDED))?;
        if let Some(excess) = earlier.len().checked_sub(MAX_ENDED) {
            earlier.sort_by_cached_key(|path| fs::metadata(path).and_then(|file| file.modified()).ok());
            earlier.iter().take(excess + 1).try_for_each(|path| files::remove(path))?;
        }
        files::write(&self.file(ENDED, name, "json"), ended)
    }

    fn remove_ended(&self, name: &CellName) -> Result<()> {
        files::remove(&self.file(ENDED, name, "json"))
    }

    fn tokens(&self) -> Result<Vec<StoredToken>> {
        let read = |path: &PathBuf| files::read_if_present(path).transpose();
        files::files_in(&self.0.join(TOKENS))?.iter().filter_map(read).collect()
    }

    fn token(&self, name: &CellName) -> Result<Option<StoredToken>> {
        files::read_if_present(&self.file(TOKENS, name, "json"))
    }

    fn add_token(&self, token: &StoredToken) -> Result<bool> {
        files::write_new(&self.file(TOKENS, &token.token.name, "json"), token)
    }

    fn remove_token(&self, name: &CellName) -> Result<()> {
        files::remove(&self.file(TOKENS, name, "json"))
    }

    fn invitations(&self, lookup: Lookup<'_>) -> Result<Vec<StoredInvitation>> {
        let paths = match lookup {
            Lookup::Id(id) => vec![self.invitation_file(id)],
            Lookup::Issuer(_) | Lookup::All => files::files_in(&self.0.join(INVITATIONS))?,
        };
        let mut found = Vec::new();
        for path in paths {
            match files::read_if_present::<StoredInvitation>(&path)? {
                Some(spent) if !spent.is_usable() => files::remove(&path)?,
                usable => found.extend(usable),
            }
        }
        found.retain(|it| !matches!(lookup, Lookup::Issuer(issuer) if it.issuer() != Some(issuer)));
        Ok(found)
    }

    fn add_invitation(&self, invitation: &StoredInvitation) -> Result<()> {
        files::write(&self.invitation_file(&invitation.about.id), invitation)
    }

    fn remove_invitation(&self, id: &str) -> Result<()> {
        let _inviting = INVITING.lock();
        files::remove(&self.invitation_file(id))
    }

    /// A crash between the two writes wastes a use.
    fn add_machine(&self, machine: &StoredCell) -> Result<Enrolled> {
        if let Some(enrolment) = &machine.attachment.enrolment {
            let _inviting = INVITING.lock();
            let Some(mut invitation) = self.invitations(Lookup::Id(&enrolment.invitation))?.pop() else {
                return Ok(Enrolled::Uninvited);
            };
            if let Some(left) = &mut invitation.about.uses_left {
                *left -= 1;
                self.add_invitation(&invitation)?;
            }
        }
        self.save_cell(machine).map(|()| Enrolled::Done)
    }

    fn sealing_key(&self) -> Result<[u8; 32]> {
        let path = self.0.join(SEALING_KEY);
        let text = match std::env::var(SEALING_VARIABLE) {
            Ok(text) if text.trim().len() < MIN_SEALING_TEXT => return Err(Problem::ShortSealingKey.into()),
            Ok(text) => text,
            Err(_) => {
                if !path.exists() {
                    files::write_new(&path, &GatewayKey { key: hex::encode(random::<32>()?) })?;
                }
                files::read::<GatewayKey>(&path)?.key
            }
        };
        let mut key = [0; 32];
        key.copy_from_slice(digest(&SHA256, text.trim().as_bytes()).as_ref());
        Ok(key)
    }

    fn gateway_key(&self) -> Result<Option<String>> {
        Ok(files::read_if_present(&self.0.join(GATEWAY_KEY))?.map(|GatewayKey { key }| key))
    }

    fn save_gateway_key(&self, key: &str) -> Result<String> {
        files::write(&self.0.join(GATEWAY_KEY), &GatewayKey { key: key.to_owned() }).map(|()| key.to_owned())
    }

    fn machine_key(&self, gateway: &str) -> Result<Option<MachineKey>> {
        files::read_if_present(&self.machine_key_file(gateway))
    }

    fn save_machine_key(&self, gateway: &str, key: &MachineKey) -> Result<()> {
        files::write(&self.machine_key_file(gateway), key)
    }
}

#[cfg(test)]
mod tests {
    use cellgate_certs::{Authority, PeerKey};

    use super::*;
    use crate::source::SourceId;
    use crate::store::Store;

    /// Puts a sample where a gateway would have left it, and reads it through the store.
    fn read<T>(sample: &str, place: &str, read: impl FnOnce(Store) -> T) -> T {
        let state = tempfile::tempdir().unwrap();
        let path = state.path().join(place);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::copy(format!("{}/tests/samples/{sample}", env!("CARGO_MANIFEST_DIR")), path).unwrap();
        read(Store::directory(state.path()))
    }

    fn sample(name: &str) -> StoredCell {
        read(name, "cells/a.json", |store| store.0.cells().unwrap().remove(0).unwrap())
    }

    #[test]
    fn an_ended_cell_in_format_1_is_still_read() {
        let ended =
            read("ended-1/interface.json", "ended/a.b.json", |store| store.0.ended(&"a.b".parse().unwrap()));
        assert_eq!(ended.unwrap().unwrap().interface.unwrap().0, "tap0");
    }

    #[test]
    fn keys_saved_in_format_1_keep_their_fingerprints() {
        let key = read("format-1/pairing-key.json", "pairing-key.json", |store| store.gateway_key().unwrap());
        assert_eq!(key.fingerprint(), "c79e38a6d74784b06fa6f226c700ea54c5909ebc89eeef3d064bf557f6248735");

        let own = read("format-1/machine.json", "gateways/00/machine.json", |store| store.machine_key("00"));
        let MachineKey { name, key } = own.unwrap().unwrap();
        assert_eq!(name.as_str(), "runner-1");
        assert_eq!(
            PeerKey::restore(&key).unwrap().fingerprint(),
            "631cb82a01598883979f69e171da79e6e40f3d38c2a088a861c67f2aaae8a41e"
        );
    }

    #[test]
    fn a_cell_saved_in_format_1_still_opens() {
        let StoredCell { attachment, authority, revoked, source_id, .. } = sample("format-1/cell.json");

        assert_eq!((attachment.source.to_string().as_str(), source_id), ("listen 127.0.0.1:3128", None));
        assert_eq!(attachment.policy.to_string(), "/etc/cellgate/review.toml preset:pypi");
        assert!(
            revoked && attachment.source.variables(&attachment.name)[0].1.starts_with("http://review:0f")
        );
        assert!(Authority::restore("review", &authority.unwrap()).unwrap().server_for("api.test").is_ok());
    }

    #[test]
    fn a_tenants_cell_saved_in_format_3_still_has_its_secret() {
        let cell = sample("format-3/tenant.json");
        let supplied = read("format-3/supplied-key.json", SEALING_KEY, |store| store.unseal(&cell).unwrap());

        assert!(supplied == [("openai".to_owned(), "sample-key".to_owned())].into_iter().collect());
        assert!(cell.attachment.policy.is_tenants() && cell.attachment.expires.is_some());
        assert_eq!(cell.attachment.labels["tenant"], "acme");
    }

    #[test]
    fn a_token_saved_in_format_1_still_works() {
        let text = "cgt_platform_4ae8097a49a30b6df8c137c94b60e3c7a0d7334fa1b54f86b53ce1ebe0cbc5c3";
        let token = read("format-3/token.json", "tokens/platform.json", |store| store.authenticate(text));
        assert_eq!(token.unwrap().unwrap().role.as_str(), "admin");
    }

    #[test]
    fn cells_saved_in_format_2_still_open() {
        let (namespace, interface) = (sample("format-2/namespace.json"), sample("format-2/interface.json"));

        assert!(matches!(namespace.source_id, Some(SourceId::Namespace(_))));
        assert_eq!(
            namespace.attachment.policy.load().unwrap().sources().next().unwrap().text(),
            "version = 1\n"
        );
        assert!(matches!(interface.source_id, Some(SourceId::Interface(_))));
        assert_eq!(interface.attachment.source.to_string(), "interface tap0");
    }
}
