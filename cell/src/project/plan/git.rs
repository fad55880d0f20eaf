//! Asks the owner's git about the files that matter, and gives the cell's git its settings.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use super::{Inputs, Protection};
use crate::error::{At, CellError};
use crate::git::{CellSettings, Git, History, OwnerSettings, Repository};
use crate::project::hooks::GitFiles;
use crate::project::survey::Scope;
use crate::project::unstageable::masked_file;
use crate::project::version::{MAX_FILE_BYTES, Version, Versions};
use crate::tree;
use crate::view::Substitute;

/// Noting a repository's branches starts git.
const MAX_HISTORIES: usize = 8;

/// What git says of the files that matter.
#[derive(Default)]
pub(super) struct GitFacts {
    pub(super) repository_of: BTreeMap<PathBuf, Repository>,
    pub(super) tracked: BTreeSet<PathBuf>,
    pub(super) ignored: BTreeSet<PathBuf>,
}

impl Protection {
    pub(super) fn ask_git(
        &mut self,
        tops: &BTreeMap<PathBuf, Option<Versions>>,
        repositories: &[Repository],
    ) -> Result<GitFacts, CellError> {
        let mut facts = GitFacts::default();
        let Some(git) = &self.journal.git else { return Ok(facts) };
        let is_in_work_tree = |path: &Path| {
            !path.iter().any(|name| name == ".git") && self.journal.scope.top_of(path).is_some()
        };
        let obeyed: Vec<&Path> =
            tops.keys().map(PathBuf::as_path).filter(|top| is_in_work_tree(top) && top.exists()).collect();
        let secret_files: Vec<PathBuf> =
            self.protected.hidden.iter().filter_map(|path| path.canonicalize().ok()).collect();
        let others = self
            .credentials
            .candidates()
            .chain(self.credentials.hidden.iter().chain(&secret_files).map(PathBuf::as_path));
        let mut asked: BTreeMap<Repository, Vec<PathBuf>> = BTreeMap::new();
        for path in others.filter(|path| is_in_work_tree(path)).chain(obeyed.iter().copied()) {
            if let Some(repository) = path.parent().and_then(Repository::around) {
                facts.repository_of.insert(path.to_owned(), repository.clone());
                asked.entry(repository).or_default().push(path.to_owned());
            }
        }
        for (repository, paths) in asked {
            let paths: Vec<&Path> = paths.iter().map(PathBuf::as_path).collect();
            // A repository that the owner's git cannot read gives the cell's git nothing either.
            let Ok(tracked) = repository.tracked(git, &paths) else { continue };
            self.credentials.review_tracked(git, &repository, &tracked, &secret_files)?;
            let (in_index, loose): (Vec<&Path>, Vec<&Path>) =
                paths.iter().filter(|path| obeyed.contains(path)).partition(|top| has_beneath(&tracked, top));
            if repositories.contains(&repository) {
                facts.ignored.extend(repository.ignored(git, &loose).into_iter().flatten());
            } else if !in_index.is_empty() && self.journal.histories.len() < MAX_HISTORIES {
                self.journal.histories.extend(histories(
                    Some(git),
                    [repository].into_iter(),
                    &self.journal.scope,
                ));
            }
            facts.tracked.extend(tracked);
        }
        Ok(facts)
    }

    pub(super) fn furnish_git(
        &mut self,
        inputs: &Inputs<'_>,
        owner: &OwnerSettings,
        git_files: &GitFiles,
        facts: &GitFacts,
    ) -> io::Result<()> {
        if inputs.git.is_none() {
            return Ok(());
        }
        let masks_tracked_files = self.credentials.masked.iter().any(|path| facts.tracked.contains(path));
        let read = |path: &Path| {
            tree::read(&inputs.layout.owners_trail(path, inputs.is_planted)?.end, MAX_FILE_BYTES).ok()
        };
        let mut settings =
            CellSettings::new(owner, &self.credentials.masker, inputs.ssh, &read, masks_tracked_files);
        settings.send_over_https(inputs.policy.cell().git_over_https());
        let mut all = owner.settings().chain(git_files.settings.iter().flat_map(|file| &file.settings));
        if inputs.policy.cell().sign_commits().is_some() {
            settings.sign_through_cellgate();
        } else if all.any(|it| it.key == "gpgsign" && !it.text().eq_ignore_ascii_case(b"false")) {
            settings.explain_signing();
        }
        // A repository's own settings may take the owner's identity from a file in the home.
        for file in git_files.settings.iter().filter(|file| !file.settings.is_empty()) {
            let is_unseen =
                file.path.canonicalize().is_ok_and(|real| inputs.layout.places_of(&real).is_empty());
            let in_home = file
                .path
                .strip_prefix(inputs.layout.home())
                .ok()
                .filter(|it| is_unseen && !it.iter().any(|name| name == ".."));
            self.home_files
                .extend(in_home.map(|path| (path.to_owned(), settings.text_of(file, &git_files.settings))));
        }
        for (place, content) in &settings.files {
            let copies = if settings.ignore_files.contains(place) {
                &mut self.unstageable.ignore_files
            } else if settings.attribute_files.contains(place) {
                &mut self.unstageable.attribute_files
            } else {
                continue;
            };
            let name = format!("git-{}", self.protected.substituted.len());
            copies.push(self.folder.copies().join(&name));
            Version::File { content: content.clone(), mode: 0o600 }
                .write(&self.folder.copies().join(&name))?;
            self.protected.substituted.push((place.clone(), Substitute { name, kept: None }));
        }
        self.files.extend(settings.files);
        self.git_settings = Some(settings.text);
        self.keep_from_git(facts)
    }

    fn keep_from_git(&mut self, facts: &GitFacts) -> io::Result<()> {
        let (scope, credentials) = (&self.journal.scope, &self.credentials);
        let hidden = self.protected.hidden.iter().filter_map(|path| path.canonicalize().ok());
        let mut attributes = BTreeMap::<PathBuf, Vec<u8>>::new();
        for path in hidden.chain(credentials.hidden.iter().chain(&credentials.masked).cloned()) {
            let repository = facts.repository_of.get(&path);
            let Some(file) = masked_file(&path, repository, scope) else { continue };
            self.unstageable.ignore(&file)?;
            // Of a repository's attributes files, this one has the last word.
            match repository.map(|it| it.common_folder().join("info/attributes")) {
                Some(info) if credentials.masked.contains(&path) && scope.is_writable(&info) => {
                    attributes.entry(info).or_default().extend(file.attribute_line());
                }
                Some(_) => {}
                None => self.unstageable.filter(&file)?,
            }
        }
        for (path, lines) in attributes {
            // Only what exists can be mounted on.
            if Version::of(&path).is_none() {
                Version::File { content: Vec::new(), mode: 0o644 }.write(&path).at(&path)?;
            }
            let own = tree::read(&path, MAX_FILE_BYTES).unwrap_or_default();
            self.files.push((path, [own, lines].concat()));
        }
        Ok(())
    }
}

/// Those at the top of a shared folder, and the one around the working directory.
pub(super) fn top_repositories(inputs: &Inputs<'_>, scope: &Scope) -> Vec<Repository> {
    let tops = scope.tops.iter().filter_map(|(top, _)| Repository::at(top));
    let around =
        Repository::around(inputs.layout.start()).filter(|_| scope.top_of(inputs.layout.start()).is_some());
    tops.chain(around).collect::<BTreeSet<_>>().into_iter().collect()
}

/// A repository that git cannot read has none, so nothing counts as checked out from it.
pub(super) fn histories(
    git: Option<&Git>,
    repositories: impl Iterator<Item = Repository>,
    scope: &Scope,
) -> Vec<History> {
    let writable = repositories.filter(|it| scope.is_writable(&it.git_folder)).take(MAX_HISTORIES);
    writable.filter_map(|repository| History::note(git?, repository).ok()).collect()
}

pub(super) fn has_beneath(paths: &BTreeSet<PathBuf>, top: &Path) -> bool {
    paths.range(top.to_owned()..).next().is_some_and(|path| path.starts_with(top))
}
