//! A kept home is never swept, nor is what was set aside. So a cell must leave no link in the project that leads the
//! owner's tools there.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::journal::Folder;
use super::survey::{Findings, Scope};
use crate::error::At;
use crate::raw_path::RawPath;
use crate::view::{IsPlanted, Trail};

/// In a run's folder, if any link led there at its start. It lists those that are the owner's.
const FILE: &str = "owners-links-1";

/// Each with its text.
type Links = BTreeSet<(RawPath, RawPath)>;

pub(super) struct Unswept<'a> {
    pub(super) scope: &'a Scope,
    pub(super) folder: &'a Folder,
}

impl Unswept<'_> {
    /// Before the cell starts. Age alone would prove nothing: an earlier cell's link can come to lead there when this
    /// one makes or moves a folder.
    pub(super) fn note_owners_links(&self, found: &Findings, is_planted: IsPlanted<'_>) -> io::Result<()> {
        let ways = Vec::from_iter(self.ways_among(found).map(|(_, way)| way));
        if ways.is_empty() {
            return Ok(());
        }
        let owners = ways.into_iter().filter(|way| !way.iter().any(|(link, _)| is_planted(link)));
        let links: Links = owners.flatten().collect();
        let file = self.folder.path.join(FILE);
        fs::write(&file, postcard::to_extend(&links, Vec::new()).map_err(io::Error::other)?).at(&file)
    }

    /// Then an earlier cell may have left one, so the sweep must look, whatever this cell did.
    pub(super) fn was_linked(&self) -> bool {
        self.folder.path.join(FILE).exists()
    }

    /// After it has ended. If the note cannot be read, none is the owner's.
    pub(super) fn cells_links<'a>(&self, found: &'a Findings) -> Vec<&'a PathBuf> {
        let noted = fs::read(self.folder.path.join(FILE)).ok();
        let owners: Links = noted.and_then(|bytes| postcard::from_bytes(&bytes).ok()).unwrap_or_default();
        self.ways_among(found).filter(|(_, way)| !way.is_subset(&owners)).map(|(link, _)| link).collect()
    }

    pub(super) fn is_on(&self, trail: &Trail) -> bool {
        let tops = || [self.folder.state()].into_iter().chain(self.scope.kept_home.as_deref());
        trail.steps.iter().any(|step| tops().any(|top| step.starts_with(top)))
    }

    /// Each link that leads there, with all the links that it passes. Package folders are not swept either.
    fn ways_among<'a>(&self, found: &'a Findings) -> impl Iterator<Item = (&'a PathBuf, Links)> {
        let is_packaged = |link: &Path| link.parent().is_some_and(|it| self.scope.is_package(it));
        found.links.iter().filter(move |link| !is_packaged(link)).filter_map(|link| {
            let trail = Some(Trail::of(link)).filter(|trail| self.is_on(trail))?;
            Some((link, trail.links.into_iter().map(|(link, text)| (link.into(), text.into())).collect()))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_note_of_version_1_opens() {
        let links: Links = postcard::from_bytes(b"\x01\0\x09/work/own\0\x07../kept").unwrap();
        assert_eq!(links, [(Path::new("/work/own").into(), Path::new("../kept").into())].into());
    }
}
