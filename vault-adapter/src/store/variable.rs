//! `env:NAME`

use std::env::{self, VarError};

use secrecy::SecretString;

use super::Store;
use crate::BoxFuture;
use crate::error::Problem;

pub(super) struct Variable<'a>(pub(super) &'a str);

impl Store for Variable<'_> {
    fn read(&self) -> BoxFuture<'_, Result<SecretString, Problem>> {
        Box::pin(async {
            match env::var(self.0) {
                Ok(text) => super::value(&text),
                Err(VarError::NotPresent) => Err(Problem::Unset(self.0.into())),
                Err(VarError::NotUnicode(_)) => Err(Problem::NotText),
            }
        })
    }

    fn private_variables(&self) -> Vec<String> {
        vec![self.0.into()]
    }
}
