//! `store:NAME`

use std::path::PathBuf;
use std::sync::Arc;

use secrecy::ExposeSecret;

use super::{Store, Stored};
use crate::embedded::PASSPHRASE_VARIABLE;
use crate::error::Problem;
use crate::{BoxFuture, EmbeddedStore, StoreError};

pub(super) struct Entry<'a> {
    pub(super) embedded: &'a Arc<EmbeddedStore>,
    pub(super) name: &'a str,
}

impl Store for Entry<'_> {
    fn read(&self) -> BoxFuture<'_, Result<Stored, Problem>> {
        let name = self.name.to_owned();
        Box::pin(async {
            let value = self.embedded.off_thread(move |store| store.get(&name)).await?;
            let value = value.ok_or_else(|| Problem::NotStored(self.name.into()))?;
            #[expect(clippy::disallowed_methods, reason = "an earlier release stored it unchecked")]
            super::value(value.expose_secret()).map(Stored::from)
        })
    }

    fn private_paths(&self) -> Vec<PathBuf> {
        vec![self.embedded.directory().into()]
    }

    fn private_variables(&self) -> Vec<String> {
        vec![PASSPHRASE_VARIABLE.into()]
    }
}

impl EmbeddedStore {
    /// Runs `operation` where it may wait for a disk, a lock or a passphrase.
    pub(crate) async fn off_thread<T: Send + 'static>(
        self: &Arc<Self>,
        operation: impl FnOnce(&Self) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, Problem> {
        let store = Arc::clone(self);
        Ok(tokio::task::spawn_blocking(move || operation(&store))
            .await
            .map_err(|_| Problem::Interrupted)??)
    }
}
