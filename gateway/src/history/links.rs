//! Keeps a link that a cell or a commit left from choosing a file that cellgate reads or writes for the owner.

use std::path::{Path, PathBuf};

use cellgate_cell::{Checkout, Trail, is_planted_program, repository_around};
use cellgate_policy_lang::{Policy, SecretSource};

use super::{History, Suspects};
use crate::error::{GatewayError, Problem};

/// Where the owner means `path` to be written, with any link at its end followed.
pub fn output_path(state: &Path, path: &Path) -> Result<PathBuf, GatewayError> {
    let trail = Trail::of(path);
    History::of(state).admit_links(path, trail.links.iter().map(|(link, _)| link))?;
    Ok(trail.end_once_made().unwrap_or_else(|| path.to_owned()))
}

/// The repository around `folder`, read with a git that no cell left.
pub fn checkout_around(state: &Path, folder: &Path) -> Result<Option<Checkout>, GatewayError> {
    Ok(checkout(folder, &History::of(state).suspects()?))
}

fn checkout(folder: &Path, suspects: &Suspects) -> Option<Checkout> {
    Checkout::around(folder, |git| is_planted_program(git, &|entry| suspects.include_link(entry)))
}

impl History {
    /// Such a link could have any of the owner's files sent to a host as a key. One that stays in its project, as a
    /// package's `.env` often does, reaches nothing that its maker could not.
    pub(crate) fn admit_secret_files(&self, policy: &Policy) -> Result<(), GatewayError> {
        for source in policy.secrets().iter().flat_map(|secret| secret.all_sources()) {
            let (SecretSource::File(path)
            | SecretSource::Dotenv { path, .. }
            | SecretSource::Field { path, .. }) = source
            else {
                continue;
            };
            let Trail { links, end, .. } = Trail::of(path);
            let leaves = |link: &&PathBuf| {
                link.parent().is_some_and(|it| !end.starts_with(repository_around(it).unwrap_or(it)))
            };
            self.admit_links(path, links.iter().map(|(link, _)| link).filter(leaves))?;
        }
        Ok(())
    }

    fn admit_links<'a>(
        &self,
        path: &Path,
        links: impl Iterator<Item = &'a PathBuf>,
    ) -> Result<(), GatewayError> {
        for link in links {
            let suspects = self.suspects()?;
            if suspects.include_link(link) || is_committed(link, &suspects) {
                return Err(Problem::PlantedLink { path: path.to_owned(), link: link.clone() }.into());
            }
        }
        Ok(())
    }
}

/// If git cannot say, it counts as committed.
fn is_committed(link: &Path, suspects: &Suspects) -> bool {
    link.parent().filter(|folder| repository_around(folder).is_some()).is_some_and(|folder| {
        !checkout(folder, suspects)
            .is_some_and(|checkout| checkout.tracked(&[link]).is_ok_and(|it| it.is_empty()))
    })
}
