//! For a cell that has ended: moves its versions of obeyed files aside, and puts the owner's back.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use super::authorship::Authorship;
use super::copies::Copy;
use super::hooks::hooks_in;
use super::journal::{Folder, Journal};
use super::outcome::Outcome;
use super::settings;
use super::survey::{Findings, Scope, Search, set_mode, unlock};
use super::unswept::Unswept;
use super::version::{Version, Versions, differences, files_in, outermost, versions_under};
use crate::git::{self, Setting};
use crate::obeyed::IN_GIT_FOLDER;
use crate::tree::{self, Pinned};
use crate::view::{Trail, real_once_made};

/// What is known of the cell's doings, which saves searching.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Disturbance {
    None,
    /// No folder or link appeared, and no name that a tool obeys.
    OrdinaryFiles,
    Unknown,
}

struct Sweep<'a> {
    journal: &'a Journal,
    authorship: Authorship<'a>,
    outcome: Outcome,
    /// Folders that the cell had closed to the owner, with their modes.
    unlocked: Vec<(PathBuf, u32)>,
}

pub(super) fn sweep(journal: &Journal, folder: Folder, disturbance: Disturbance) -> Outcome {
    let aside = folder.state().join("aside").join(folder.path.file_name().unwrap_or_default());
    let authorship = Authorship::new(journal, folder.state());
    let mut sweep = Sweep { journal, authorship, outcome: Outcome::new(aside), unlocked: Vec::new() };
    let unswept = Unswept { scope: &journal.scope, folder: &folder };
    let disturbance = if unswept.was_linked() { Disturbance::Unknown } else { disturbance };
    if disturbance > Disturbance::None {
        let found = if disturbance == Disturbance::Unknown { sweep.search() } else { Findings::default() };
        sweep.tops(&found).iter().for_each(|top| sweep.restore(top));
        sweep.cut_ways_to(&unswept, &found);
        sweep.restore_policy();
        sweep.note_lost_work_trees(&found);
        if let Err(error) = sweep.authorship.note_commits() {
            sweep.outcome.fail("could not see what the cell committed", &error);
        }
    }
    for copy in &journal.copies {
        if copy.is_linked() { sweep.merge_settings(copy, &folder.path) } else { sweep.review(copy) }
    }
    // These fail if the cell has put something there, which is ordinary work.
    journal.scaffolding.iter().for_each(|made| drop(Pinned::at(made).and_then(|it| fs::remove_dir(&*it))));
    sweep.unlocked.iter().rev().for_each(|(path, mode)| drop(set_mode(path, *mode)));
    if let Err(error) = folder.remove()
        && error.kind() != io::ErrorKind::NotFound
    {
        sweep.outcome.fail("could not remove the cell's copies", &error);
    }
    sweep.outcome
}

impl Sweep<'_> {
    fn search(&mut self) -> Findings {
        let scope = Scope { settings: None, ..self.journal.scope.clone() };
        let tops = scope.writable_tops().map(Path::to_owned).collect();
        let mut found = scope.search(tops, Search { unlocks: true, ..Search::default() });
        self.unlocked.append(&mut found.unlocked);
        found
    }

    /// Every obeyed file and folder, old or new, with none inside another.
    fn tops(&self, found: &Findings) -> BTreeSet<PathBuf> {
        let journal = self.journal;
        let mut tops: BTreeSet<PathBuf> = journal.tops.iter().map(|top| top.to_path_buf()).collect();
        tops.extend(found.obeyed.iter().cloned());
        let mut named: Vec<PathBuf> = journal.named.iter().map(|path| path.to_path_buf()).collect();
        if !journal.writes_git_settings {
            tops.extend(
                found.git_folders.iter().flat_map(|folder| IN_GIT_FOLDER.map(|name| folder.join(name))),
            );
            tops.extend(found.git_entries.iter().filter(|entry| Version::of(entry).is_some()).cloned());
            let work_trees = found.git_entries.iter().filter_map(|entry| entry.parent());
            for new in work_trees.filter(|top| !journal.work_trees.contains(*top)) {
                named.extend(journal.relative_hooks.iter().flat_map(|hooks| hooks_in(new, hooks)));
            }
        }
        // A link on the way to a named file is the cell's, and would make the tool read another.
        for path in named {
            let link = Trail::of(&path).links.into_iter().next().map(|(link, _)| link);
            tops.extend(link.or_else(|| real_once_made(&path)).filter(|it| journal.scope.is_writable(it)));
        }
        outermost(tops)
    }

    fn restore(&mut self, top: &Path) {
        let journal = self.journal;
        let is_covered = journal.covered.contains(top);
        if is_covered && !is_git_settings(top) {
            return;
        }
        let before: Versions = versions_under(&journal.before, top);
        let mut now: Versions = files_in(top, top).collect();
        if now.values().any(|version| matches!(version, Version::Opaque)) {
            self.unlock_all(top);
            now = files_in(top, top).collect();
        }
        let changed = differences(&before, &now).filter(|path| !journal.allows(top, path));
        let changed = changed.filter(|path| is_covered || !journal.covered.contains(*path));
        // What the cell made comes first, since it may be a link where the owner had a folder.
        for path in changed {
            let (before, now) = (before.get(path), now.get(path));
            let result = match now {
                Some(Version::File { content, .. }) if is_git_settings(path) => {
                    self.restore_settings(path, content, is_covered)
                }
                Some(now) if before.is_none() && self.is_harmless(path, now) => Ok(()),
                // It went with the folder that it was about.
                None if Pinned::at(top).is_err_and(|error| tree::is_absence(&error)) => Ok(()),
                _ if self.authorship.is_owners(path, now) => Ok(()),
                _ => self.put_back(top, path, before, now.is_some()),
            };
            if let Err(error) = result {
                self.outcome.fail(&format!("{} may still be as the cell left it", path.display()), &error);
            }
        }
    }

    fn put_back(
        &mut self,
        top: &Path,
        path: &Path,
        before: Option<&Version>,
        exists: bool,
    ) -> io::Result<()> {
        self.unlock_above(path);
        if exists {
            self.move_aside(path, path)?;
        } else {
            self.outcome.restored.push(path.to_owned());
        }
        match before {
            Some(before) => before.write(path),
            None => {
                let emptied = path.ancestors().skip(1).take_while(|above| above.starts_with(top));
                emptied.for_each(|folder| drop(Pinned::at(folder).and_then(|it| fs::remove_dir(&*it))));
                Ok(())
            }
        }
    }

    /// By a link, or by a `.git` file.
    fn cut_ways_to(&mut self, unswept: &Unswept<'_>, found: &Findings) {
        let leads_there = |entry: &&PathBuf| match Version::of(entry) {
            Some(Version::File { content, .. }) => {
                unswept.is_on(&Trail::of(&git_folder_named(entry, &content)))
            }
            other => other.is_some() && unswept.is_on(&Trail::of(entry)),
        };
        let entries = found.git_entries.iter().filter(leads_there);
        for entry in BTreeSet::from_iter(entries.chain(unswept.cells_links(found))) {
            if let Err(error) = self.put_back(entry, entry, None, true) {
                self.outcome.fail(&format!("{} leads to files that a cell chose", entry.display()), &error);
            }
        }
    }

    /// Keeps each setting that was there before or can start no program. While a mount covered the file,
    /// only the owner can have moved a remote.
    fn restore_settings(&mut self, path: &Path, content: &[u8], was_covered: bool) -> io::Result<()> {
        let before = self.journal.before.get(path);
        let parse = |text: &[u8]| self.journal.git.as_ref().and_then(|git| git.parse(text).ok());
        let (Some(now), Some(old)) =
            (parse(content), parse(before.and_then(Version::content).unwrap_or_default()))
        else {
            return self.put_back(path, path, before, true);
        };
        let git =
            self.journal.git.as_ref().filter(|_| !was_covered && now.iter().any(|it| !old.contains(it)));
        let Ok(known) = git.map(|git| settings::in_force(git, path, &old)).transpose() else {
            return self.put_back(path, path, before, true);
        };
        let known = known.unwrap_or_default();
        let is_kept =
            |it: &Setting| old.contains(it) || settings::may_add(&self.authorship, path, it, &known);
        let (mut kept, dropped): (Vec<Setting>, Vec<Setting>) = now.into_iter().partition(is_kept);
        // All of a repository that the cell made is its own work, and what is under a mount is the owner's.
        if before.is_some() && !was_covered {
            self.authorship.note_groundwork(path, &old, &kept)?;
        }
        if dropped.is_empty() {
            return Ok(());
        }
        let was_replaced = |it: &&Setting| {
            dropped.iter().any(|new| new.name() == it.name() && new.subsection == it.subsection)
        };
        let replaced: Vec<Setting> =
            old.iter().filter(was_replaced).filter(|it| !kept.contains(it)).cloned().collect();
        kept.extend(replaced);
        let mode = if let Some(Version::File { mode, .. }) = before { *mode } else { 0o644 };
        self.put_back(path, path, Some(&Version::File { content: git::to_text(&kept), mode }), true)
    }

    /// What git itself makes with a repository, a submodule or a linked work tree.
    fn is_harmless(&self, path: &Path, now: &Version) -> bool {
        let (Some(content), Some(folder)) = (now.content(), path.parent()) else { return false };
        if path.ends_with(".git") {
            let target = git_folder_named(path, content).canonicalize();
            // Such a folder is swept too.
            return target.is_ok_and(|it| self.journal.scope.is_writable(&it) && it.join("HEAD").is_file());
        }
        let is_linked = path.ends_with("commondir") && folder.with_file_name("").ends_with("worktrees");
        let is_sample = folder.ends_with("hooks") && path.extension().is_some_and(|it| it == "sample");
        (is_linked && content.trim_ascii() == b"../.." && !folder.ends_with(".git")) || is_sample
    }

    fn merge_settings(&mut self, copy: &Copy, scratch: &Path) {
        let path = &*copy.original;
        // The folder of all such copies is the cell's to close.
        copy.stored.ancestors().nth(2).inspect(|folder| self.unlock_all(folder));
        let now = Version::of(&copy.stored);
        let Some(Version::File { content, .. }) =
            now.as_ref().filter(|now| Some(*now) != copy.given.get(path))
        else {
            return;
        };
        match settings::merge(&self.authorship, copy, content, scratch) {
            Ok(dropped) if dropped.is_empty() => return,
            Ok(dropped) => self.outcome.dropped_settings.extend(dropped),
            Err(error) => self
                .outcome
                .fail(&format!("the cell's settings for {} were not kept", path.display()), &error),
        }
        if let Err(error) = self.move_aside(&copy.stored, path) {
            self.outcome.fail(&format!("the cell's version of {} is lost", path.display()), &error);
        }
    }

    /// A policy file that was left for git to replace is noted, and belongs to no obeyed top. A change to it has to
    /// be accepted before it is used, but nothing would ask about one that is gone.
    fn restore_policy(&mut self) {
        let journal = self.journal;
        let is_policy = |path: &Path| !path.ancestors().any(|above| journal.tops.contains(above));
        for (path, before) in journal.before.iter().filter(|(path, _)| is_policy(path)) {
            if Version::of(path).is_none()
                && !self.authorship.is_owners(path, None)
                && let Err(error) = self.put_back(path, path, Some(before), false)
            {
                self.outcome.fail(&format!("{} is gone", path.display()), &error);
            }
        }
    }

    /// A work tree that was added outside the shared folders was in the cell's memory.
    fn note_lost_work_trees(&mut self, found: &Findings) {
        let is_new = |folder: &&PathBuf| !self.journal.before.contains_key(&*folder.join("commondir"));
        let links = found.git_folders.iter().filter(is_new).filter_map(|folder| git::work_tree_link(folder));
        let lost = links.filter(|link| !link.exists() && !self.journal.scope.is_writable(link));
        self.outcome.lost_work_trees.extend(lost.filter_map(|link| Some(link.parent()?.to_owned())));
    }

    fn review(&mut self, copy: &Copy) {
        self.unlock_all(&copy.stored);
        let now = copy.current();
        for path in differences(&copy.given, &now) {
            let is_untouched = Version::of(path).as_ref() == copy.given.get(path);
            let is_owners =
                !copy.masked.contains(path) && is_untouched && self.authorship.is_owners(path, now.get(path));
            let result = match now.get(path) {
                Some(version) if is_owners => version.write(path),
                Some(_) => self.move_aside(&copy.stored_path(path), path),
                None if is_owners => Pinned::at(path).and_then(|it| fs::remove_file(&*it)),
                None => {
                    self.outcome.restored.push(path.to_owned());
                    Ok(())
                }
            };
            if let Err(error) = result {
                self.outcome.fail(&format!("the cell's version of {} is lost", path.display()), &error);
            }
        }
        if copy.original.is_dir() && now.is_empty() && !copy.given.is_empty() {
            // A checkout removed it. This fails if anything stayed.
            let _ = fs::remove_dir(&copy.original);
        }
    }

    /// Moves the cell's version of `path` from `source`. If that fails, it is renamed where it is.
    fn move_aside(&mut self, source: &Path, path: &Path) -> io::Result<()> {
        let (entry, mut aside) = (Pinned::at(source)?, self.outcome.aside_path(path));
        if move_file(&entry, &aside).is_err() {
            aside = source.with_added_extension("from-cell");
            fs::rename(&*entry, &*Pinned::at(&aside)?)?;
            self.outcome.stranded.push(aside);
        }
        self.outcome.set_aside.push(path.to_owned());
        Ok(())
    }

    fn unlock_above(&mut self, path: &Path) {
        let folders: Vec<&Path> =
            path.ancestors().skip(1).filter(|it| self.journal.scope.is_writable(it)).collect();
        for folder in folders.into_iter().rev() {
            if folder
                .symlink_metadata()
                .is_ok_and(|it| it.is_dir() && it.permissions().mode() & 0o700 != 0o700)
            {
                self.unlocked.extend(unlock(folder).ok().map(|mode| (folder.to_owned(), mode)));
            }
        }
    }

    fn unlock_all(&mut self, top: &Path) {
        self.unlock_above(top);
        tree::walk::<()>(vec![top.to_owned()], |path, below, ()| {
            // What stays closed is set aside whole.
            let _ = unlock(path);
            below.extend(tree::list(path).into_iter().flatten().map(|entry| path.join(entry.name)));
        });
    }
}

/// What the `.git` file at `path` points to.
fn git_folder_named(path: &Path, content: &[u8]) -> PathBuf {
    let target = content.strip_prefix(b"gitdir:").unwrap_or(content).trim_ascii();
    path.with_file_name(std::ffi::OsStr::from_bytes(target))
}

fn is_git_settings(path: &Path) -> bool {
    let is_in_git_folder = ["HEAD", "objects"].iter().any(|part| path.with_file_name(part).exists());
    (path.ends_with("config") || path.ends_with("config.worktree")) && is_in_git_folder
}

/// A link that was set aside earlier is never followed: the folders are made one by one.
fn move_file(from: &Path, to: &Path) -> io::Result<()> {
    let folder = to.parent().unwrap_or(to);
    if Trail::of(folder).links.is_empty() {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    }
    let to = Pinned::at(to)?;
    match fs::rename(from, &*to) {
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {
            match fs::read_link(from) {
                Ok(target) => symlink(target, &*to)?,
                Err(_) if from.is_file() => drop(fs::copy(from, &*to)?),
                Err(_) => return Err(error),
            }
            fs::remove_file(from)
        }
        moved => moved,
    }
}
