//! `file:PATH`

use std::path::{Path, PathBuf};

use secrecy::SecretString;

use super::{Reach, Store, Stored};
use crate::BoxFuture;
use crate::error::Problem;

pub(super) struct File<'a> {
    pub(super) path: &'a Path,
    pub(super) reach: &'a Reach,
}

impl Store for File<'_> {
    fn read(&self) -> BoxFuture<'_, Result<Stored, Problem>> {
        Box::pin(async { line_in(open(self.path, self.reach).await?).await.map(Stored::from) })
    }

    fn private_paths(&self) -> Vec<PathBuf> {
        vec![self.path.into()]
    }
}

/// Opens a file that holds a secret.
pub(super) async fn open(path: &Path, reach: &Reach) -> Result<tokio::fs::File, Problem> {
    match tokio::fs::File::open(path).await.map_err(Problem::Unreadable) {
        // Going on without it would let the cell create it, and choose the next run's credential.
        Err(problem) if problem.is_absence() && reach.covers(path) => Err(Problem::MissingWithinReach),
        other => other,
    }
}

pub(super) async fn read(path: &Path) -> Result<SecretString, Problem> {
    line_in(tokio::fs::File::open(path).await.map_err(Problem::Unreadable)?).await
}

async fn line_in(file: tokio::fs::File) -> Result<SecretString, Problem> {
    super::line(&super::read_bounded(file).await.map_err(Problem::Unreadable)?)
}
