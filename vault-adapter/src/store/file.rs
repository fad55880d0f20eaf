//! `file:PATH`

use std::path::{Path, PathBuf};

use secrecy::SecretString;

use super::Store;
use crate::BoxFuture;
use crate::error::Problem;

pub(super) struct File<'a>(pub(super) &'a Path);

impl Store for File<'_> {
    fn read(&self) -> BoxFuture<'_, Result<SecretString, Problem>> {
        Box::pin(async {
            let unreadable = |cause| Problem::Unreadable { path: self.0.into(), cause };
            let file = tokio::fs::File::open(self.0).await.map_err(unreadable)?;
            super::line(&super::read_bounded(file).await.map_err(unreadable)?)
        })
    }

    fn private_paths(&self) -> Vec<PathBuf> {
        vec![self.0.into()]
    }
}
