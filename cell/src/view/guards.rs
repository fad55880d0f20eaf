//! Keeps secrets, logs and policies safe where they lie inside a shared directory.
//!
//! Covering a file is not enough: the cell could rename a folder above it, or repoint a link on
//! the way to it, and the owner's next run would read the cell's file. So every name on the way
//! is anchored too.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use cellgate_policy_lang::{Policy, SecretSource};
use serde::{Deserialize, Serialize};

use super::User;
use super::aliases::{HostMounts, hard_links};
use super::{Layout, Mount, Trail};
use crate::CellError;
use crate::raw_path::RawPath;

/// A folder among the copies, which the cell can write, and sees under this name in `/run`.
pub(crate) const LINKED_COPIES: &str = "git-settings";

/// In order of strength.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub(crate) enum Guard {
    /// Cannot be changed, renamed, removed or replaced.
    Freeze,
    /// Nor read.
    Hide,
}

/// The host's files and folders that need a mount.
#[derive(Default)]
pub(crate) struct Protected {
    /// These two must exist, and are protected with every link on the way to them.
    pub(crate) hidden: Vec<PathBuf>,
    pub(crate) frozen: Vec<PathBuf>,
    /// The rest were found by a search, and have their real paths.
    pub(crate) found_hidden: Vec<PathBuf>,
    pub(crate) pipes: Vec<PathBuf>,
    pub(crate) copied: Vec<(PathBuf, Substitute)>,
    /// By their paths in the cell: its own read-only files that the supervisor adds to.
    pub(crate) substituted: Vec<(PathBuf, Substitute)>,
}

/// A private copy that the cell sees in place of a file or folder.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Substitute {
    /// In the folder of the copies.
    pub(crate) name: String,
    /// An entry of the folder that stays the owner's own.
    pub(crate) kept: Option<RawPath>,
}

/// One mount over a shared file or folder.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Cover {
    pub(crate) host: RawPath,
    /// In the cell.
    pub(crate) place: RawPath,
    pub(crate) copy: Option<Substitute>,
    pub(crate) guard: Option<Guard>,
    /// Whether a new file of that name is covered too.
    pub(crate) is_lasting: bool,
}

/// What became of a [`Cover`] that was asked for while the cell runs.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) enum CoverState {
    Held,
    Mounted,
    Missing,
}

/// Each in path order, so a folder comes before its content.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Guards {
    /// Names in the cell that cannot be renamed, removed or replaced.
    pub(crate) anchors: Vec<RawPath>,
    pub(crate) covers: Vec<Cover>,
}

pub(crate) fn guards(
    layout: &Layout,
    policy: &Policy,
    protected: &Protected,
    user: &User<'_>,
) -> Result<Guards, CellError> {
    let has_own_home = policy.cell().home().is_none();
    let mut builder = Builder {
        layout,
        has_own_home,
        host: HostMounts::read()?,
        anchors: BTreeSet::new(),
        covers: BTreeMap::new(),
    };
    for path in &protected.hidden {
        builder.protect(path, Guard::Hide)?;
    }
    for path in &protected.frozen {
        builder.protect(path, Guard::Freeze)?;
    }
    for path in &protected.found_hidden {
        builder.names_of(path, Guard::Hide)?.iter().for_each(|name| builder.add(name, Guard::Hide));
    }
    for (path, copy) in &protected.copied {
        builder.names_of(path, Guard::Hide)?.iter().for_each(|name| builder.substitute(name, copy));
    }
    for (place, copy) in &protected.substituted {
        let cover = builder.cover_at(place.clone());
        (cover.copy, cover.guard, cover.is_lasting) = (Some(copy.clone()), Some(Guard::Freeze), false);
    }
    for place in protected.pipes.iter().flat_map(|pipe| layout.places_of(pipe)) {
        let cover = builder.cover_at(place);
        (cover.guard, cover.is_lasting) = (Some(Guard::Hide), cover.guard.is_some());
    }
    // Or the next run would get as its home whatever folder the cell had linked there.
    let to_home = policy.cell().home().map(|home| Trail::of(home).steps).unwrap_or_default();
    to_home.iter().for_each(|step| builder.anchor(step));
    // Or it would take its credential from whatever file the cell had linked there.
    for source in policy.secrets().iter().flat_map(|secret| secret.all_sources()) {
        if let SecretSource::Dotenv { path, .. } = source {
            Trail::of(path).steps.iter().for_each(|step| builder.anchor(step));
        }
    }
    if user.has_roots_id || (user.started_by_root && layout.covering("/etc".as_ref()).1.is_owners()) {
        roots_own_files("/etc".as_ref()).iter().for_each(|path| builder.add(path, Guard::Hide));
    }
    Ok(builder.finish())
}

struct Builder<'a> {
    layout: &'a Layout,
    /// A kept home is then cellgate's choice, and lies in the state directory.
    has_own_home: bool,
    host: HostMounts,
    anchors: BTreeSet<PathBuf>,
    /// By path in the cell.
    covers: BTreeMap<PathBuf, Cover>,
}

impl Builder<'_> {
    fn protect(&mut self, path: &Path, guard: Guard) -> Result<(), CellError> {
        let trail = Trail::of(path);
        trail.steps.iter().for_each(|step| self.anchor(step));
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
        self.names_of(&trail.end, guard)?.iter().for_each(|name| self.add(name, guard));
        Ok(())
    }

    /// `path` and its hard links, as far as they matter for `guard`.
    fn names_of(&self, path: &Path, guard: Guard) -> Result<BTreeSet<PathBuf>, CellError> {
        let reaches =
            |mount: &Mount| if guard == Guard::Hide { mount.is_owners() } else { mount.is_writable() };
        let trees = self
            .layout
            .mounts()
            .filter(|(_, mount)| reaches(mount))
            .filter_map(|(top, mount)| mount.source(top));
        let mut names = hard_links(path, trees)?;
        names.insert(path.to_owned());
        Ok(names)
    }

    fn refuse_sharing_within(&self, hidden: &Path) -> Result<(), CellError> {
        let is_declared = |mount: &Mount| !(self.has_own_home && matches!(mount, Mount::KeptHome(_)));
        let declared = self.layout.mounts().filter(|(_, mount)| is_declared(mount));
        let sources = declared.filter_map(|(top, mount)| mount.source(top));
        match sources.filter(|source| source.starts_with(hidden)).find(|source| source.is_dir()) {
            Some(source) => Err(CellError::Unshareable {
                path: source.to_owned(),
                why: format!("all of {} is kept from cells", hidden.display()),
            }),
            None => Ok(()),
        }
    }

    /// Wherever the host's `path` appears in the cell.
    fn places(&self, path: &Path, with_content: bool) -> Vec<PathBuf> {
        let mut names = self.host.other_paths_to(path);
        if with_content {
            names.extend(self.host.mounts_from_within(path));
        }
        names.push(path.to_owned());
        names.iter().flat_map(|name| self.layout.places_of(name)).collect()
    }

    fn anchor(&mut self, path: &Path) {
        self.anchors.extend(self.places(path, false));
    }

    fn add(&mut self, path: &Path, guard: Guard) {
        for place in self.places(path, true) {
            if guard == Guard::Hide || self.layout.covering(&place).1.is_writable() {
                let cover = self.cover_at(place);
                cover.guard = cover.guard.max(Some(guard));
            }
        }
    }

    fn substitute(&mut self, path: &Path, copy: &Substitute) {
        for place in self.places(path, false) {
            let is_frozen = |above: &Path| self.covers.get(above).is_some_and(|cover| cover.guard.is_some());
            let is_read_only =
                !self.layout.covering(&place).1.is_writable() || place.ancestors().any(is_frozen);
            let cover = self.cover_at(place);
            (cover.copy, cover.guard) =
                (Some(copy.clone()), cover.guard.max(is_read_only.then_some(Guard::Freeze)));
        }
    }

    fn cover_at(&mut self, place: PathBuf) -> &mut Cover {
        let host = self.layout.owners_file_at(&place, false).unwrap_or(place.clone()).into();
        let cover = Cover { host, place: place.as_path().into(), copy: None, guard: None, is_lasting: true };
        self.covers.entry(place).or_insert(cover)
    }

    fn finish(self) -> Guards {
        let Self { layout, anchors, covers, .. } = self;
        let is_inside_hidden = |path: &Path| {
            path.ancestors()
                .skip(1)
                .any(|above| covers.get(above).is_some_and(|it| it.guard == Some(Guard::Hide)))
        };
        let needs_anchor = |name: &&Path| {
            let (top, mount) = layout.covering(name);
            (mount.is_writable() || *mount == Mount::Scratch)
                && top != *name
                && !covers.contains_key(*name)
                && !is_inside_hidden(name)
        };
        let lasting = covers.values().filter(|cover| cover.is_lasting).map(|cover| &*cover.place);
        let held = anchors.iter().map(PathBuf::as_path).chain(lasting).chain(layout.fixtures());
        let names: BTreeSet<&Path> = held.flat_map(Path::ancestors).collect();
        Guards {
            anchors: names.into_iter().filter(needs_anchor).map(Into::into).collect(),
            covers: covers.values().filter(|cover| !is_inside_hidden(&cover.place)).cloned().collect(),
        }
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
