//! Shows an agent that it is signed in, with placeholders for the tokens.

use std::path::Path;

use cellgate_cell::Declaration;
use cellgate_policy_lang::agent::{Habits, SignInFile, SignInHabits};
use cellgate_policy_lang::{Policy, Secret, SecretKind, SecretSource, document};
use cellgate_vault_adapter::Vault;
use serde_json::{Map, Value};

use super::originals;
use crate::error::{GatewayError, failed_to};
use crate::history::Suspects;

/// How many of a key's last characters an agent remembers it by.
const ENDING: usize = 20;
/// "unsigned", in base64.
const NO_SIGNATURE: &str = "dW5zaWduZWQ";

/// The ways to sign in that the vault has a secret for.
pub(super) struct SignIns<'a>(Vec<(&'static SignInHabits, &'a Secret)>);

impl<'a> SignIns<'a> {
    pub(super) fn held(habits: &'static Habits, policy: &'a Policy, vault: &Vault) -> Self {
        let held = habits.sign_ins.iter().filter_map(|sign_in| {
            let secret = policy.secrets().iter().find(|secret| secret.name() == sign_in.secret)?;
            vault.holds(secret).then_some((sign_in, &**secret))
        });
        Self(held.collect())
    }

    pub(super) fn titles(&self) -> Vec<&'static str> {
        self.0.iter().map(|(sign_in, _)| sign_in.title.as_str()).collect()
    }

    /// Adds their variables and files to the cell.
    pub(super) fn show(&self, cell: &mut Declaration, suspects: &Suspects) -> Result<(), GatewayError> {
        self.keep_projects_key_from_agent(cell);
        for (sign_in, secret) in &self.0 {
            let path = sign_in.from.as_ref().and_then(|from| from.locate());
            let owners = path
                .map(|path| originals::settings(&path, suspects))
                .transpose()?
                .flatten()
                .unwrap_or_default();
            cell.variables.extend(sign_in.variables.clone());
            for (name, pointer) in &sign_in.variables_from {
                let text = owners.pointer(pointer).and_then(Value::as_str);
                cell.variables.extend(text.map(|text| (name.clone(), text.to_owned())));
            }
            if let Some(file) = &sign_in.file {
                let text =
                    document::render(&without_credentials(file, &owners, secret.placeholder()), &file.to);
                cell.home_files.push((file.to.clone(), text.map_err(failed_to("write a sign-in"))?.into()));
            }
        }
        Ok(())
    }

    /// A key in a dotenv file is the project's, which finds it there. Exported, it would displace a subscription.
    fn keep_projects_key_from_agent(&self, cell: &mut Declaration) {
        let secrets = || self.0.iter().map(|(_, secret)| secret);
        if secrets().any(|secret| matches!(secret.kind(), SecretKind::SignIn(_))) {
            for key in secrets().filter(|secret| matches!(secret.source(), SecretSource::Dotenv { .. })) {
                cell.variables.retain(|(name, _)| !key.env().contains(name));
            }
        }
    }

    /// What to set in the settings file `to`, so that the agent does not ask about the only way that it has.
    pub(super) fn settings_in(&self, to: &Path) -> Vec<(String, Value)> {
        let [(sign_in, secret)] = self.0.as_slice() else { return Vec::new() };
        let set = sign_in.if_alone.get(to).into_iter().flatten();
        set.map(|(pointer, value)| (pointer.clone(), filled(value, secret.placeholder()))).collect()
    }
}

fn without_credentials(file: &SignInFile, owners: &Value, placeholder: &str) -> Value {
    let kept = file.keep.iter().filter_map(|pointer| Some((pointer, owners.pointer(pointer)?.clone())));
    let unsigned = file.unsigned.iter().filter_map(|pointer| {
        let (claims, _signature) = owners.pointer(pointer)?.as_str()?.rsplit_once('.')?;
        Some((pointer, format!("{claims}.{NO_SIGNATURE}").into()))
    });
    let set = file.set.iter().map(|(pointer, value)| (pointer, filled(value, placeholder)));
    let mut tree = Map::new().into();
    kept.chain(unsigned).chain(set).for_each(|(pointer, value)| document::set(&mut tree, pointer, value));
    tree
}

fn filled(value: &Value, placeholder: &str) -> Value {
    match value {
        Value::String(text) => {
            let ending = placeholder.get(placeholder.len().saturating_sub(ENDING)..).unwrap_or_default();
            text.replace("{placeholder}", placeholder).replace("{ending}", ending).into()
        }
        Value::Array(items) => items.iter().map(|item| filled(item, placeholder)).collect(),
        Value::Object(table) => {
            table.iter().map(|(key, item)| (key.clone(), filled(item, placeholder))).collect()
        }
        other => other.clone(),
    }
}
