//! `file:PATH`

use std::path::PathBuf;

use secrecy::SecretString;
use secrecy::zeroize::Zeroizing;
use tokio::io::AsyncReadExt;

use super::{LARGEST_VALUE, Store};
use crate::BoxFuture;
use crate::error::Problem;

pub(super) struct File(pub(super) PathBuf);

impl Store for File {
    fn read(&self) -> BoxFuture<'_, Result<SecretString, Problem>> {
        Box::pin(async {
            let file = tokio::fs::File::open(&self.0).await.map_err(Problem::Unreadable)?;
            let mut bytes = Zeroizing::new(Vec::new());
            file.take(LARGEST_VALUE + 1).read_to_end(&mut bytes).await.map_err(Problem::Unreadable)?;
            super::line(&bytes)
        })
    }
}
