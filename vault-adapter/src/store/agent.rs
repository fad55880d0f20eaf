//! `ssh-agent`. It gives no value: `ssh` asks it to sign.

use std::path::PathBuf;

use super::{Store, Stored};
use crate::BoxFuture;
use crate::error::Problem;

pub(crate) const VARIABLE: &str = "SSH_AUTH_SOCK";

pub(super) struct Agent;

pub(crate) fn socket() -> Option<PathBuf> {
    super::setting(VARIABLE).map(Into::into)
}

impl Store for Agent {
    fn read(&self) -> BoxFuture<'_, Result<Stored, Problem>> {
        Box::pin(async { Err(Problem::WrongKind) })
    }

    fn private_paths(&self) -> Vec<PathBuf> {
        socket().into_iter().collect()
    }

    fn private_variables(&self) -> Vec<String> {
        vec![VARIABLE.into()]
    }
}
