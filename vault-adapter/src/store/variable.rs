//! `env:NAME`

use std::env::{self, VarError};

use super::{Store, Stored};
use crate::error::Problem;
use crate::{BoxFuture, Flaw};

pub(super) struct Variable<'a>(pub(super) &'a str);

impl Store for Variable<'_> {
    fn read(&self) -> BoxFuture<'_, Result<Stored, Problem>> {
        Box::pin(async {
            match env::var(self.0) {
                Ok(text) => super::value(&text).map(Stored::from),
                Err(VarError::NotPresent) => Err(Problem::Unset(self.0.into())),
                Err(VarError::NotUnicode(_)) => Err(Flaw::NotText.into()),
            }
        })
    }

    fn private_variables(&self) -> Vec<String> {
        vec![self.0.into()]
    }
}
