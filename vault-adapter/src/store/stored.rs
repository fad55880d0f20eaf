//! `store:NAME`

use std::path::PathBuf;
use std::sync::Arc;

use secrecy::SecretString;

use super::Store;
use crate::embedded::PASSPHRASE_VARIABLE;
use crate::error::Problem;
use crate::{BoxFuture, EmbeddedStore};

pub(super) struct Stored<'a> {
    pub(super) embedded: &'a Arc<EmbeddedStore>,
    pub(super) name: &'a str,
}

impl Store for Stored<'_> {
    fn read(&self) -> BoxFuture<'_, Result<SecretString, Problem>> {
        let name = self.name.to_owned();
        Box::pin(async {
            let value = self.embedded.off_thread(move |store| store.get(&name)).await?;
            value.ok_or_else(|| Problem::NotStored(self.name.into()))
        })
    }

    fn private_paths(&self) -> Vec<PathBuf> {
        vec![self.embedded.directory().into()]
    }

    fn private_variables(&self) -> Vec<String> {
        vec![PASSPHRASE_VARIABLE.into()]
    }
}
