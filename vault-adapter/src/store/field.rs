//! `field:PATH#POINTER`

use std::path::{Path, PathBuf};

use cellgate_policy_lang::document;
use secrecy::SecretString;
use serde_json::Value;

use super::{Reach, Store, Stored};
use crate::BoxFuture;
use crate::error::Problem;

pub(crate) struct Field<'a> {
    pub(crate) path: &'a Path,
    pub(crate) pointer: &'a str,
    pub(super) reach: &'a Reach,
}

impl Field<'_> {
    /// The whole file. One that the cell can write is never read: the cell would choose the credential.
    pub(crate) async fn tree(&self) -> Result<Value, Problem> {
        if self.reach.covers(self.path) {
            return Err(Problem::FieldWithinReach);
        }
        let path = self.path.to_owned();
        let read = tokio::task::spawn_blocking(move || document::read(&path)).await;
        read.map_err(|_| Problem::Interrupted)?.map_err(Problem::Unreadable)
    }

    /// Settings often hold a whole `Authorization` header, of which only the token is the secret.
    pub(crate) fn value_in(&self, tree: &Value) -> Result<SecretString, Problem> {
        match tree.pointer(self.pointer) {
            None | Some(Value::Null) => Err(Problem::NoSuchField),
            Some(Value::String(text)) => super::value(text.strip_prefix("Bearer ").unwrap_or(text)),
            Some(other) => super::value(&other.to_string()),
        }
    }
}

impl Store for Field<'_> {
    fn read(&self) -> BoxFuture<'_, Result<Stored, Problem>> {
        Box::pin(async { self.value_in(&self.tree().await?).map(Stored::from) })
    }

    fn private_paths(&self) -> Vec<PathBuf> {
        let holds_value = || document::read(self.path).is_ok_and(|tree| self.value_in(&tree).is_ok());
        Vec::from_iter((!self.reach.covers(self.path) && holds_value()).then(|| self.path.into()))
    }
}
