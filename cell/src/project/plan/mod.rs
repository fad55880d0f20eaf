//! Decides, before a cell starts, how each credential and each obeyed file in its shared folders is protected.

mod git;
mod obeyed;

use std::collections::BTreeSet;
use std::os::unix::fs::lchown;
use std::path::{Path, PathBuf};
use std::{io, panic, thread};

use cellgate_policy_lang::{Policy, SecretSource};

use self::git::{histories, top_repositories};
use super::authorship::Authorship;
use super::copies::Copy;
use super::credentials::Credentials;
use super::hooks::GitFiles;
use super::journal::{Folder, Journal};
use super::outcome::listed;
use super::survey::{Findings, Scope, Search};
use super::sweep::{Disturbance, sweep};
use super::unstageable::Unstageable;
use super::unswept::Unswept;
use super::version::{Version, make_folder};
use crate::error::{At, CellError, During};
use crate::git::{Git, OwnerSettings, Repository};
use crate::masking::{Format, Masker};
use crate::obeyed::work_trees_in;
use crate::raw_path::RawPath;
use crate::ssh::CellSsh;
use crate::step::Step;
use crate::tree::Watch;
use crate::view::{IsPlanted, LINKED_COPIES, Layout, Mount, Protected, Substitute};

pub(crate) struct Inputs<'a> {
    pub(crate) cell: &'a str,
    pub(crate) policy: &'a Policy,
    pub(crate) state: &'a Path,
    pub(crate) layout: &'a Layout,
    /// From [`shared_folders`].
    pub(crate) shared: Vec<(RawPath, bool)>,
    pub(crate) masker: Masker,
    pub(crate) git: Option<Git>,
    pub(crate) ssh: Option<&'a CellSsh<'a>>,
    /// What the declaration hides and freezes.
    pub(crate) protected: Protected,
    /// The programs that the policy names. They are known by inode, so no copy may stand in for one.
    pub(crate) programs: Vec<PathBuf>,
    pub(crate) is_planted: IsPlanted<'a>,
    /// The cell's user and group on the host, if they are not this process's.
    pub(crate) other_ids: Option<(u32, u32)>,
}

pub(crate) struct Protection {
    pub(super) journal: Journal,
    pub(super) folder: Folder,
    pub(super) credentials: Credentials,
    pub(super) unstageable: Unstageable,
    pub(super) watch: Option<Watch>,
    pub(crate) protected: Protected,
    /// Read-only files for the cell, and files for its home.
    pub(crate) files: Vec<(PathBuf, Vec<u8>)>,
    pub(crate) home_files: Vec<(PathBuf, Vec<u8>)>,
    /// For `~/.gitconfig`, if the owner has git.
    pub(crate) git_settings: Option<Vec<u8>>,
    pub(crate) warnings: Vec<String>,
}

/// The folders that the policy shares. Ask before the tools are added, which are far too large to search.
pub(crate) fn shared_folders(layout: &Layout) -> Vec<(RawPath, bool)> {
    let owners = layout.mounts().filter(|(_, mount)| mount.is_owners());
    let mut tops: Vec<(RawPath, bool)> =
        owners.filter_map(|(path, mount)| Some((mount.source(path)?.into(), mount.is_writable()))).collect();
    tops.sort();
    tops
}

impl Protection {
    pub(crate) fn draw(mut inputs: Inputs<'_>) -> Result<Self, CellError> {
        let folder = Folder::create(inputs.state, inputs.cell)
            .or_else(|cause| Folder::create_temporary(inputs.cell).map_err(|_| CellError::NoState(cause)))?;
        inputs.protected.hidden.push(folder.state().to_owned());
        let owned = inputs.other_ids.map(|(user, group)| lchown(folder.copies(), Some(user), Some(group)));
        owned.transpose().during(Step::Plan)?;
        let (scope, mut warnings) = (scope(&inputs), Vec::new());
        let running = settle_others(&folder, &scope, &mut warnings).during(Step::Plan)?;

        let (watch, git, repositories) =
            (Watch::new().ok(), inputs.git.as_ref(), top_repositories(&inputs, &scope));
        // Only after that sweep, since a cell that died may have left a file that the owner's settings include.
        let (mut found, owner, histories) = thread::scope(|threads| {
            let owner = threads.spawn(|| git.map(OwnerSettings::read).transpose());
            let histories = threads.spawn(|| histories(git, repositories.iter().cloned(), &scope));
            let found = survey(&scope, watch.as_ref());
            let owner = owner.join().unwrap_or_else(|cause| panic::resume_unwind(cause));
            (found, owner, histories.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
        });
        let owner = owner.during(Step::Plan)?.unwrap_or_default();
        let unswept = Unswept { scope: &scope, folder: &folder };
        unswept.note_owners_links(&found, inputs.is_planted).during(Step::Plan)?;
        let git_files = GitFiles::find(git, &owner, &repositories, &found, &scope).during(Step::Plan)?;

        let candidates = candidates(&inputs, &mut found, &owner, &git_files, &repositories);
        let is_seen = |path: &Path| !inputs.layout.places_of(path).is_empty();
        let mut credentials = Credentials::find(inputs.masker.clone(), candidates, &scope, is_seen);
        credentials.hidden.extend(found.hidden.iter().filter_map(|path| path.canonicalize().ok()));
        // Even without the variable: the cell could add it, and choose the next run's credential.
        credentials
            .masked
            .extend(dotenv_sources(inputs.policy).filter(|path| is_seen(path) && !scope.is_skipped(path)));

        let settings = inputs.policy.cell();
        let journal = Journal {
            written: inputs.layout.entries.named_for_writing.iter().map(Into::into).collect(),
            writes_git_settings: settings.write_git_settings(),
            work_trees: found.git_entries.iter().filter_map(|entry| Some(entry.parent()?.into())).collect(),
            relative_hooks: git_files.relative_hooks.iter().map(Into::into).collect(),
            git: inputs.git.clone(),
            histories,
            scope,
            ..Journal::default()
        };
        let protected = Protected { pipes: found.pipes.clone(), ..std::mem::take(&mut inputs.protected) };
        let (unstageable, files, home_files, git_settings) = Default::default();
        let mut plan = Self {
            journal,
            folder,
            credentials,
            unstageable,
            watch,
            protected,
            files,
            home_files,
            git_settings,
            warnings,
        };
        let tops = plan.note_obeyed(&found, &git_files);
        let facts = plan.ask_git(&tops, &repositories)?;
        plan.protect_obeyed(&tops, &inputs, &git_files, &facts, &running).during(Step::Plan)?;
        plan.note_policy(&inputs);
        plan.protected.frozen.extend(git_files.other_work_trees.iter().cloned());
        plan.protect_credentials(&inputs).during(Step::Plan)?;
        plan.furnish_git(&inputs, &owner, &git_files, &facts).during(Step::Plan)?;
        if plan.folder.is_temporary() {
            // Nothing would remember what this cell commits, nor does anything say what earlier ones did.
            plan.journal.histories.clear();
        }
        Authorship::new(&plan.journal, plan.folder.state()).note_adopted().during(Step::Plan)?;
        Ok(plan)
    }

    pub(crate) fn copies(&self) -> PathBuf {
        self.folder.copies()
    }

    /// The files that the cell sees masked or cannot read, in words.
    pub(crate) fn masked(&self) -> Option<String> {
        let mut paths: BTreeSet<&Path> = self.credentials.hidden.iter().map(PathBuf::as_path).collect();
        paths.extend(self.journal.copies.iter().flat_map(|copy| &copy.masked).map(|path| &**path));
        let mut paths = Vec::from_iter(paths);
        paths.sort_by_key(|path| path.iter().count());
        (!paths.is_empty()).then(|| listed(&paths))
    }

    fn freeze(&mut self, path: &Path, inputs: &Inputs<'_>) {
        self.protected.frozen.push(path.to_owned());
        self.note_covered(path, inputs);
    }

    fn copy(&mut self, path: &Path, inputs: &Inputs<'_>) -> io::Result<()> {
        let name = self.journal.copies.len().to_string();
        let kept = work_trees_in(path).filter(|_| path.is_dir());
        if let Some(missing) = kept.as_ref().filter(|it| it.symlink_metadata().is_err()) {
            make_folder(missing).at(missing)?;
            self.journal.scaffolding.push(missing.into());
        }
        let mask = |path: &Path, text: &[u8]| self.credentials.mask(&self.journal.scope, path, text);
        let copy = Copy::make(path, self.folder.copies().join(&name), &mask).at(path)?;
        self.journal.copies.push(copy);
        let kept = kept.filter(|it| !it.is_symlink()).and_then(|it| Some(it.file_name()?.into()));
        self.protected.copied.push((path.to_owned(), Substitute { name, kept }));
        self.note_covered(path, inputs);
        Ok(())
    }

    /// For git's settings, which git replaces by a rename: the cell sees a link to the copy.
    fn link(&mut self, path: &Path, inputs: &Inputs<'_>) -> io::Result<()> {
        let name = self.journal.copies.len().to_string();
        let inner = Path::new(LINKED_COPIES).join(&name).join("config");
        let mask = |path: &Path, text: &[u8]| self.credentials.mask(&self.journal.scope, path, text);
        let copy = Copy::make(path, self.folder.copies().join(&inner), &mask).at(path)?;
        Version::Link(Path::new("/run").join(inner).into()).write(&self.folder.copies().join(&name))?;
        self.journal.copies.push(copy);
        self.protected.copied.push((path.to_owned(), Substitute { name, kept: None }));
        self.note_covered(path, inputs);
        Ok(())
    }

    /// Those that are not frozen, because a checkout may have to replace them.
    fn note_policy(&mut self, inputs: &Inputs<'_>) {
        let frozen: Vec<PathBuf> =
            self.protected.frozen.iter().filter_map(|it| it.canonicalize().ok()).collect();
        for path in inputs.policy.paths().filter_map(|path| path.canonicalize().ok()) {
            if self.journal.scope.is_writable(&path) && !frozen.contains(&path) {
                self.journal.before.extend(Version::of(&path).map(|version| (path.into(), version)));
            }
        }
    }

    /// With `nested_sandbox`, a cell can get beneath a mount to replace what is there.
    fn note_covered(&mut self, path: &Path, inputs: &Inputs<'_>) {
        if !inputs.policy.cell().nested_sandbox() {
            self.journal.covered.insert(path.into());
        }
    }

    fn protect_credentials(&mut self, inputs: &Inputs<'_>) -> io::Result<()> {
        self.protected.found_hidden = self.credentials.hidden.iter().cloned().collect();
        for path in self.credentials.masked.clone() {
            let is_in = |copy: &Copy| copy.given.contains_key(path.as_path());
            if !self.journal.copies.iter().any(is_in) {
                self.copy(&path, inputs)?;
            }
        }
        Ok(())
    }
}

fn scope(inputs: &Inputs<'_>) -> Scope {
    let (layout, settings) = (inputs.layout, inputs.policy.cell());
    let own =
        layout.mounts().filter(|(path, mount)| mount.source(path) != Some(path) || **mount == Mount::System);
    let hidden = inputs.protected.hidden.iter().filter_map(|path| path.canonicalize().ok());
    let kept_home = layout
        .mounts()
        .find_map(|(_, mount)| if let Mount::KeptHome(path) = mount { Some(path.into()) } else { None });
    Scope {
        tops: inputs.shared.clone(),
        skipped: own.map(|(path, _)| path.into()).chain(hidden.map(Into::into)).collect(),
        kept_home,
        settings: Some(settings.clone()),
    }
}

/// Sweeps after each cell in these folders that ended unswept, and gives the journals of those that still run.
fn settle_others(own: &Folder, scope: &Scope, warnings: &mut Vec<String>) -> io::Result<Vec<Journal>> {
    let mut running = Vec::new();
    for path in own.others()? {
        let Some(journal) = Journal::load(&path)?.filter(|journal| journal.overlaps(scope)) else { continue };
        match Folder::take(path, false) {
            Ok(Some(folder)) if folder.path.exists() => {
                warnings.extend(sweep(&journal, folder, Disturbance::Unknown).lines())
            }
            Ok(None) => running.push(journal),
            // It has just been swept.
            Ok(Some(_)) | Err(_) => {}
        }
    }
    Ok(running)
}

fn survey(scope: &Scope, watch: Option<&Watch>) -> Findings {
    let (folders, files): (Vec<&Path>, Vec<&Path>) =
        scope.tops.iter().map(|(top, _)| &**top).partition(|top| top.is_dir());
    let mut found = scope
        .search(folders.into_iter().map(Path::to_owned).collect(), Search { watch, ..Search::default() });
    // A file that is shared by itself.
    for file in files {
        let format = file.parent().zip(file.file_name()).and_then(|(folder, name)| Format::of(folder, name));
        found.credentials.push((file.to_owned(), format.unwrap_or(Format::Key)));
        found.hidden.extend(scope.is_hidden(file).then(|| file.to_owned()));
    }
    found
}

fn candidates(
    inputs: &Inputs<'_>,
    found: &mut Findings,
    owner: &OwnerSettings,
    git_files: &GitFiles,
    repositories: &[Repository],
) -> Vec<(PathBuf, Format)> {
    let own = found.git_folders.iter().cloned().chain(repositories.iter().map(Repository::common_folder));
    let included = owner.files.iter().chain(&git_files.settings).map(|file| file.path.clone());
    let settings =
        own.flat_map(|folder| ["config", "config.worktree"].map(|name| folder.join(name))).chain(included);
    let settings = settings
        .filter_map(|path| path.canonicalize().ok())
        .filter(|it| !inputs.layout.places_of(it).is_empty());
    let mut candidates: Vec<(PathBuf, Format)> = settings.map(|path| (path, Format::GitSettings)).collect();
    candidates.extend(
        dotenv_sources(inputs.policy).filter(|it| inputs.layout.shows(it)).map(|path| (path, Format::Dotenv)),
    );
    candidates.append(&mut found.credentials);
    candidates
}

fn dotenv_sources(policy: &Policy) -> impl Iterator<Item = PathBuf> {
    policy.secrets().iter().flat_map(|secret| secret.all_sources()).filter_map(|source| match source {
        SecretSource::Dotenv { path, .. } => path.canonicalize().ok(),
        _ => None,
    })
}
