//! Finds the obeyed files that a cell could change, and chooses for each a mount or a sweep.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, io};

use super::git::{GitFacts, has_beneath};
use super::{Inputs, Protection};
use crate::obeyed::{IN_GIT_FOLDER, IN_HOME};
use crate::project::hooks::GitFiles;
use crate::project::journal::Journal;
use crate::project::outcome::listed;
use crate::project::survey::Findings;
use crate::project::version::{Version, Versions, files_in, outermost, versions_under};
use crate::raw_path::RawPath;
use crate::view::{Trail, real_once_made};

/// An obeyed folder with more in it is made read-only, since keeping its content would slow the start.
const MAX_OBEYED_FILES: usize = 4096;
const MAX_OBEYED_BYTES: usize = 32 << 20;
/// One with more files is not copied, but swept.
const MAX_COPIED_FILES: usize = 256;

impl Protection {
    /// Every obeyed file and folder that the cell could change, with what it holds. `None` if that is too much.
    pub(super) fn note_obeyed(
        &mut self,
        found: &Findings,
        git_files: &GitFiles,
    ) -> BTreeMap<PathBuf, Option<Versions>> {
        let Journal { scope, named, writes_git_settings, .. } = &mut self.journal;
        let mut tops: BTreeSet<PathBuf> = found.obeyed.iter().cloned().collect();
        let mut asked: Vec<PathBuf> =
            env::home_dir().iter().flat_map(|home| IN_HOME.iter().map(|it| home.join(it))).collect();
        if !*writes_git_settings {
            tops.extend(
                found
                    .git_folders
                    .iter()
                    .filter(|folder| scope.is_writable(folder))
                    .flat_map(|folder| IN_GIT_FOLDER.map(|name| folder.join(name))),
            );
            tops.extend(found.git_entries.iter().filter(|entry| Version::of(entry).is_some()).cloned());
            tops.extend(
                git_files
                    .frozen
                    .iter()
                    .filter_map(|path| Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))),
            );
            asked.extend(git_files.named.iter().cloned());
        }
        let mut noted = BTreeMap::new();
        // What an obeyed link leads to is obeyed too, and may hold further links.
        for _ in 0..4 {
            for path in std::mem::take(&mut asked) {
                let links = Trail::of(&path).links.into_iter().map(|(link, _)| link);
                tops.extend(links.filter(|link| scope.is_writable(link)));
                let is_part = |real: &PathBuf| {
                    scope.is_writable(real) && !scope.writable_tops().any(|top| top.starts_with(real))
                };
                if let Some(real) = real_once_made(&path).filter(is_part) {
                    named.insert(real.as_path().into());
                    tops.insert(real);
                }
            }
            tops = outermost(tops);
            noted.retain(|top, _| tops.contains(top));
            for top in tops.iter().filter(|top| !noted.contains_key(*top)).cloned().collect::<Vec<_>>() {
                let versions = bounded(files_in(&top, &top));
                let links =
                    versions.iter().flatten().filter(|(_, version)| matches!(version, Version::Link(_)));
                asked.extend(links.map(|(link, _)| link.to_path_buf()));
                noted.insert(top, versions);
            }
        }
        noted
    }

    pub(super) fn protect_obeyed(
        &mut self,
        tops: &BTreeMap<PathBuf, Option<Versions>>,
        inputs: &Inputs<'_>,
        git_files: &GitFiles,
        facts: &GitFacts,
        running: &[Journal],
    ) -> io::Result<()> {
        for (top, versions) in tops {
            let journal = &mut self.journal;
            journal.tops.insert(top.into());
            if journal.allows(top, top) {
                continue;
            }
            let Some(versions) = versions else {
                let name = listed(&[top]);
                self.warnings.push(format!("{name} is too large to put back afterwards, so it is read-only; to let the cell change it, name it in `[cell] write`"));
                self.freeze(top, inputs);
                continue;
            };
            // What a running cell has planted is not the owner's.
            let knows = |other: &&Journal| {
                other.vouches_for(top) && (other.tops.contains(&**top) || !journal.named.contains(&**top))
            };
            let before = running
                .iter()
                .find(knows)
                .map_or_else(|| versions.clone(), |other| versions_under(&other.before, top));
            // A cell could reach a file beneath a mount by another of its names.
            let has_one_name = |path: &RawPath| path.symlink_metadata().is_ok_and(|it| it.nlink() == 1);
            let is_certain = before == *versions && versions.keys().all(has_one_name);
            journal.before.extend(before);

            let is_partly_allowed = journal.written.iter().any(|entry| entry.starts_with(top));
            let is_named_by_git = git_files.named.iter().any(|it| real_once_made(it).as_ref() == Some(top));
            let is_gits_own =
                git_files.frozen.contains(top) || (is_named_by_git && !has_beneath(&facts.tracked, top));
            if is_partly_allowed || !top.exists() {
                continue;
            } else if inputs.git.is_some() && git_files.are_own_settings(top) && !top.is_symlink() {
                self.link(top, inputs)?;
            } else if is_gits_own {
                self.freeze(top, inputs);
            } else if is_certain && versions.len() <= MAX_COPIED_FILES && self.can_copy(top, inputs, facts) {
                self.copy(top, inputs)?;
            }
            if !is_certain {
                self.journal.covered.remove(&**top);
            }
        }
        Ok(())
    }

    /// Where the owner's own tools are likely to write during the run, and git will not have to remove it.
    fn can_copy(&self, top: &Path, inputs: &Inputs<'_>, facts: &GitFacts) -> bool {
        let is_owners_desk = |folder: &Path| {
            folder == inputs.layout.start() || self.journal.scope.writable_tops().any(|it| it == folder)
        };
        let stays = match facts.repository_of.get(top) {
            Some(_) if has_beneath(&facts.tracked, top) => top.is_dir(),
            Some(_) => facts.ignored.contains(top),
            None => !top.iter().any(|name| name == ".git"),
        };
        let mut fixed =
            inputs.layout.mounts().map(|(path, _)| path).chain(inputs.programs.iter().map(PathBuf::as_path));
        top.parent().is_some_and(is_owners_desk)
            && stays
            && !top.is_symlink()
            && !inputs.policy.cell().nested_sandbox()
            && !fixed.any(|path| path.starts_with(top))
            && !self.protected.hidden.iter().chain(&self.protected.frozen).any(|path| path.starts_with(top))
    }
}

fn bounded(files: impl Iterator<Item = (RawPath, Version)>) -> Option<Versions> {
    let mut room = MAX_OBEYED_BYTES;
    let within_bounds = |(count, (path, version)): (usize, (RawPath, Version))| {
        room = room.checked_sub(version.content()?.len())?;
        (count < MAX_OBEYED_FILES).then_some((path, version))
    };
    files.enumerate().map(within_bounds).collect()
}
