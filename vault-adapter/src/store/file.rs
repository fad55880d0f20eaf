//! `file:PATH`

use std::path::{Path, PathBuf};

use secrecy::SecretString;

use super::{Reach, Store};
use crate::BoxFuture;
use crate::error::Problem;

pub(super) struct File<'a> {
    pub(super) path: &'a Path,
    pub(super) reach: &'a Reach,
}

impl Store for File<'_> {
    fn read(&self) -> BoxFuture<'_, Result<SecretString, Problem>> {
        Box::pin(async {
            match read(self.path).await {
                // Going on without it would let the cell create it, and choose the next run's credential.
                Err(problem)
                    if problem.is_absence() && !self.path.exists() && self.reach.covers(self.path) =>
                {
                    Err(Problem::MissingWithinReach)
                }
                other => other,
            }
        })
    }

    fn private_paths(&self) -> Vec<PathBuf> {
        vec![self.path.into()]
    }
}

pub(super) async fn read(path: &Path) -> Result<SecretString, Problem> {
    let file = tokio::fs::File::open(path).await.map_err(Problem::Unreadable)?;
    super::line(&super::read_bounded(file).await.map_err(Problem::Unreadable)?)
}
