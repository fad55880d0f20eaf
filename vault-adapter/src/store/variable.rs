//! `env:NAME`

use std::env::{self, VarError};

use secrecy::SecretString;

use super::Store;
use crate::BoxFuture;
use crate::error::Problem;

pub(super) struct Variable(pub(super) String);

impl Store for Variable {
    fn read(&self) -> BoxFuture<'_, Result<SecretString, Problem>> {
        Box::pin(async {
            match env::var(&self.0) {
                Ok(text) => super::value(&text),
                Err(VarError::NotPresent) => Err(Problem::Unset(self.0.clone())),
                Err(VarError::NotUnicode(_)) => Err(Problem::NotText),
            }
        })
    }
}
