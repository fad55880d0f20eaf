//! Moves what a state directory has of a fleet's things into its database. It can be repeated after a failure.
//!
//! Each file is set aside once the database has it, or a gateway that was later started without `--database` would
//! serve machines and tokens that the fleet has revoked.

use std::fs;
use std::path::Path;

use cellgate_fleet::{CountChange, Enrolled};
use cellgate_proxy::Ledger;

use super::directory::{CELLS, GATEWAY_KEY, TOKENS};
use super::{Lookup, Result, Shared, Storage, StoredCell, Terms};
use crate::error::Problem;
use crate::files;
use crate::policy_source::{LastGood, fingerprint, load_roots};

const ASIDE: &str = "before-fleet";
const LIMITS: &str = "limits";

impl Shared {
    /// Gives a line for each thing that it has moved or left. Unless `takes_machines`, it refuses a directory that
    /// has any. It blocks.
    pub(crate) fn import(&self, takes_machines: bool) -> Result<Vec<String>> {
        let (state, mut said) = (&self.local.0, Vec::new());
        let (cells, unreadable): (Vec<_>, Vec<_>) = self.local.cells()?.into_iter().partition(Result::is_ok);
        let machines: Vec<_> =
            cells.into_iter().flatten().filter(|cell| cell.machine_key().is_some()).collect();
        if takes_machines {
            unreadable.into_iter().try_for_each(|cell| cell.map(drop))?;
            self.import_limits()?;
        } else if !machines.is_empty() {
            return Err(Problem::NotImported(state.clone()).into());
        }
        let key = self.local.gateway_key()?;
        let is_kept =
            key.as_ref().map(|key| self.save_gateway_key(key).map(|kept| kept == *key)).transpose()?;
        if is_kept == Some(false) && !machines.is_empty() {
            return Err(Problem::OtherPairingKey.into());
        }
        for machine in machines {
            said.push(self.import_machine(machine)?);
        }
        for token in self.local.tokens()? {
            let name = &token.token.name;
            let is_new = self.add_token(&token)?;
            self.set_aside(&self.local.file(TOKENS, name, "json"))?;
            said.push(if is_new {
                format!("token {name} is now the fleet's")
            } else {
                format!("token {name} was left out, since the fleet has one of that name")
            });
        }
        for invitation in self.local.invitations(Lookup::All)? {
            self.add_invitation(&invitation)?;
            self.set_aside(&self.local.invitation_file(&invitation.about.id))?;
            said.push(format!("invitation {} is now the fleet's", invitation.about.id));
        }
        if let Some(is_kept) = is_kept {
            self.set_aside(&state.join(GATEWAY_KEY))?;
            said.push(String::from(if is_kept {
                "the pairing key is now the fleet's"
            } else {
                "the pairing URL has changed, since the fleet has a key of its own"
            }));
        }
        let aside = format!(
            "the old files are in {}. They hold keys, so delete it once all is well",
            state.join(ASIDE).display()
        );
        said.extend((!said.is_empty()).then_some(aside));
        Ok(said)
    }

    fn import_machine(&self, mut machine: StoredCell) -> Result<String> {
        let (name, source) = (machine.attachment.name.clone(), &machine.attachment.policy);
        // Earlier formats have no copy of the policy's text.
        if let (None, Ok(policy)) = (&machine.last_good, source.load())
            && fingerprint(&policy, "") == machine.fingerprint
        {
            machine.last_good = LastGood::of(source, &policy, &load_roots(&policy)?);
        }
        let [limits, spent, rules, own] =
            [LIMITS, "spent", "toml", "json"].map(|it| self.local.file(CELLS, &name, it));
        let mut counts = counts_in(&limits)?;
        if spent.exists() {
            counts.push((Ledger::SHARED_KEY.to_owned(), text_of(&spent)?));
        }
        let counts = counts.into_iter().map(|(key, text)| (format!("{name}/{key}"), text)).collect();
        if self.add(&self.terms_of(&machine)?, None, counts)? != Enrolled::Done {
            let theirs = self.wait(self.database.machines::<Terms>(name.as_str(), None))?;
            if !theirs.iter().any(|it| Some(it.key.as_str()) == machine.machine_key()) {
                return Err(Problem::AlreadyAttached(name.to_string()).into());
            }
        }
        [own, limits, spent, rules]
            .iter()
            .filter(|path| path.exists())
            .try_for_each(|path| self.set_aside(path))?;
        Ok(format!("machine {name} is now the fleet's"))
    }

    /// These are copied, since `run` goes on counting in the files. A count that the fleet has already stays.
    fn import_limits(&self) -> Result<()> {
        for (key, text) in counts_in(&self.local.0.join(LIMITS))? {
            let fill: CountChange = Box::new(|theirs, _| theirs.extend(theirs.is_empty().then_some(text)));
            self.wait(self.database.change_count(&key, None, vec![fill]))?;
        }
        Ok(())
    }

    fn set_aside(&self, path: &Path) -> Result<()> {
        let place = self.local.0.join(ASIDE).join(path.strip_prefix(&self.local.0).unwrap_or(path));
        files::create_private(place.parent().unwrap_or(&place))?;
        Ok(fs::rename(path, &place).map_err(|cause| Problem::Unsaved { path: place, cause })?)
    }
}

/// The key and the text of each.
fn counts_in(folder: &Path) -> Result<Vec<(String, String)>> {
    let key = |path: &Path| path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    files::files_in(folder)?.iter().map(|path| Ok((key(path), text_of(path)?))).collect()
}

fn text_of(path: &Path) -> Result<String> {
    Ok(fs::read_to_string(path).map_err(|cause| Problem::Unrestored { path: path.to_owned(), cause })?)
}
