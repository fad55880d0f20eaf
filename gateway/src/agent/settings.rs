//! The cell's version of one of the owner's settings files.

use std::path::Path;

use cellgate_cell::CopyMasker;
use cellgate_policy_lang::agent::Settings;
use cellgate_policy_lang::{Policy, document};
use cellgate_vault_adapter::Vault;
use serde_json::{Map, Value};

use super::originals;
use super::sign_in::SignIns;
use crate::error::GatewayError;
use crate::history::Suspects;

pub(super) struct Surroundings<'a> {
    pub(super) project: &'a Path,
    pub(super) policy: &'a Policy,
    pub(super) vault: &'a Vault,
    pub(super) masker: &'a CopyMasker,
    pub(super) suspects: &'a Suspects,
}

impl Surroundings<'_> {
    /// `None` if it would be empty. `masked` gets the names of credentials that nothing stands in for.
    pub(super) fn cells_version(
        &self,
        file: &Settings,
        sign_ins: &SignIns<'_>,
        masked: &mut Vec<String>,
    ) -> Result<Option<Value>, GatewayError> {
        let owners =
            file.from.locate().map(|path| originals::settings(&path, self.suspects)).transpose()?.flatten();
        let mut tree = owners.unwrap_or_else(|| Map::new().into());
        for pointer in &file.drop {
            document::remove(&mut tree, pointer);
        }
        if let Some(projects) = file.projects.as_ref().and_then(|at| tree.pointer_mut(at)?.as_object_mut()) {
            projects.retain(|folder, _| self.project.starts_with(folder));
        }
        for server in file.servers.as_ref().map(|servers| servers.remote(&tree)).unwrap_or_default() {
            server.use_placeholders(&mut tree, |name| self.placeholder(name));
        }
        let endings = self.take_key_endings(file, &mut tree);
        masked.extend(self.masker.settings(&mut tree));
        let set = endings.into_iter().chain(file.set.clone()).chain(sign_ins.settings_in(&file.to));
        set.for_each(|(pointer, value)| document::set(&mut tree, &pointer, value));
        Ok(Some(tree).filter(|tree| *tree != Value::from(Map::new())))
    }

    /// Gives each list with the endings of placeholders in place of those of keys.
    fn take_key_endings(&self, file: &Settings, tree: &mut Value) -> Vec<(String, Value)> {
        let translated = |pointer: &String| {
            let list = document::remove(tree, pointer)?;
            let endings =
                list.as_array()?.iter().filter_map(|it| self.vault.placeholder_ending(it.as_str()?));
            Some((pointer.clone(), endings.collect()))
        };
        file.key_endings.iter().filter_map(translated).collect()
    }

    fn placeholder(&self, name: &str) -> Option<String> {
        let secret = self.policy.secrets().iter().find(|secret| secret.name() == name)?;
        self.vault.holds(secret).then(|| secret.placeholder().to_owned())
    }
}
