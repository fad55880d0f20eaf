//! Keeps secrets, logs and policies safe where they lie inside a shared directory.
//!
//! Covering a file is not enough: the cell could rename a folder above it, or repoint a link on
//! the way to it, and the owner's next run would read the cell's file. So every name on the way
//! is anchored too.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::aliases::{HostMounts, hard_links};
use super::{Layout, Mount, Trail};
use crate::account::Account;
use crate::{CellError, Declaration, init};

/// In order of strength.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub(crate) enum Guard {
    /// Cannot be renamed, removed or replaced.
    Anchor,
    /// Nor changed.
    Freeze,
    /// Nor read.
    Hide,
}

/// By path in the cell, so a folder comes before its content.
pub(crate) type Guards = BTreeMap<PathBuf, Guard>;

pub(crate) fn guards(
    layout: &Layout,
    declaration: &Declaration,
    account: &Account,
) -> Result<Guards, CellError> {
    let mut plan = Plan { layout, host: HostMounts::read()?, guards: Guards::new() };
    for path in &declaration.hidden {
        plan.protect(path, Guard::Hide)?;
    }
    for path in &declaration.frozen {
        plan.protect(path, Guard::Freeze)?;
    }
    // Or the next run would get as its home whatever folder the cell had linked there.
    let to_home = declaration.policy.cell().home().map(|home| Trail::of(home).steps).unwrap_or_default();
    to_home.iter().for_each(|step| plan.add(step, Guard::Anchor));
    if account.shares_root_id() || (account.started_by_root && layout.covering("/etc".as_ref()).1.is_owners())
    {
        roots_own_files("/etc".as_ref()).iter().for_each(|path| plan.add(path, Guard::Hide));
    }
    if declaration.policy.cell().nested_sandbox() || !init::can_refuse_host_sockets() {
        listening_sockets().iter().for_each(|path| plan.add(path, Guard::Hide));
    }
    Ok(plan.finish())
}

struct Plan<'a> {
    layout: &'a Layout,
    host: HostMounts,
    guards: Guards,
}

impl Plan<'_> {
    fn protect(&mut self, path: &Path, guard: Guard) -> Result<(), CellError> {
        let trail = Trail::of(path);
        trail.steps.iter().for_each(|step| self.add(step, Guard::Anchor));
        if !trail.exists {
            let why = "it does not exist, and the cell could create it";
            let unprotectable = CellError::Unprotectable { path: path.to_owned(), why };
            return if self.layout.is_writable(&trail.end) { Err(unprotectable) } else { Ok(()) };
        }
        // A log sent to /dev/null must not take that from the cell.
        if trail.end.metadata().is_ok_and(|file| file.file_type().is_char_device()) {
            return Ok(());
        }
        if guard == Guard::Hide {
            self.refuse_sharing_within(&trail.end)?;
        }
        let reaches =
            |mount: &Mount| if guard == Guard::Hide { mount.is_owners() } else { mount.is_writable() };
        let trees = self
            .layout
            .mounts()
            .filter(|(_, mount)| reaches(mount))
            .filter_map(|(top, mount)| mount.source(top));
        for name in hard_links(&trail.end, trees)? {
            self.add(&name, guard);
        }
        self.add(&trail.end, guard);
        Ok(())
    }

    fn refuse_sharing_within(&self, hidden: &Path) -> Result<(), CellError> {
        let sources = self.layout.mounts().filter_map(|(top, mount)| mount.source(top));
        match sources.filter(|source| source.starts_with(hidden)).find(|source| source.is_dir()) {
            Some(source) => Err(CellError::Unshareable {
                path: source.to_owned(),
                why: format!("all of {} is kept from cells", hidden.display()),
            }),
            None => Ok(()),
        }
    }

    /// Guards the host's `path` wherever it appears in the cell.
    fn add(&mut self, path: &Path, guard: Guard) {
        let mut names = self.host.other_paths_to(path);
        if guard != Guard::Anchor {
            names.extend(self.host.mounts_from_within(path));
        }
        names.push(path.to_owned());
        for place in names.iter().flat_map(|name| self.layout.places_of(name)) {
            if guard == Guard::Hide || self.layout.covering(&place).1.is_writable() {
                self.strengthen(place, guard);
            }
        }
    }

    fn strengthen(&mut self, place: PathBuf, guard: Guard) {
        let held = self.guards.entry(place).or_insert(guard);
        *held = guard.max(*held);
    }

    fn finish(mut self) -> Guards {
        let layout = self.layout;
        let held = self.guards.keys().map(PathBuf::as_path).chain(layout.fixtures());
        let names: BTreeSet<PathBuf> = held.flat_map(Path::ancestors).map(Path::to_owned).collect();
        for name in names {
            let mount = layout.covering(&name).1;
            if mount.is_writable() || *mount == Mount::Scratch {
                self.strengthen(name, Guard::Anchor);
            }
        }
        let hidden: Vec<PathBuf> = self
            .guards
            .iter()
            .filter(|(_, guard)| **guard == Guard::Hide)
            .map(|(path, _)| path.clone())
            .collect();
        self.guards.retain(|path, guard| {
            let is_mount_already = *guard == Guard::Anchor && layout.covering(path).0 == path;
            !is_mount_already && !hidden.iter().any(|above| path != above && path.starts_with(above))
        });
        self.guards
    }
}

/// What in /etc is closed to other users: password hashes, host keys and the like.
fn roots_own_files(directory: &Path) -> Vec<PathBuf> {
    let mut private = Vec::new();
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_symlink()) {
            continue;
        }
        match entry.metadata() {
            Ok(file) if file.mode() & libc::S_IROTH == 0 => private.push(entry.path()),
            Ok(file) if file.is_dir() => private.extend(roots_own_files(&entry.path())),
            _ => {}
        }
    }
    private
}

/// The socket files that the host's servers have bound by absolute path.
fn listening_sockets() -> BTreeSet<PathBuf> {
    let table = fs::read("/proc/net/unix").unwrap_or_default();
    let path = |line: &str| Path::new(line.get(line.find(" /")? + 1..)?).canonicalize().ok();
    let is_socket = |path: &PathBuf| path.metadata().is_ok_and(|file| file.file_type().is_socket());
    String::from_utf8_lossy(&table).lines().filter_map(path).filter(is_socket).collect()
}
