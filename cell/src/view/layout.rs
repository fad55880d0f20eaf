//! What is mounted where. Shared files keep the paths that they have on the host.

mod container;
mod declared;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::mount::MountAttrFlags;
use serde::{Deserialize, Serialize};

use self::declared::Entries;
use super::{READ_ONLY, Root, Trail, WRITABLE};

/// Shared read-only where they exist.
const SYSTEM: &[&str] = &[
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/etc",
    "/opt",
    "/nix/store",
    "/gnu/store",
    "/var/cache/fontconfig",
    "/var/lib/ca-certificates",
    "/var/lib/dpkg",
];
const DEVICES: &[&str] = &["/dev/full", "/dev/null", "/dev/random", "/dev/tty", "/dev/urandom", "/dev/zero"];
const SCRATCH: &[&str] = &["/dev/shm", "/run", "/tmp", "/var/tmp"];
/// The cell's home, when it cannot have the path of the owner's.
const SPARE_HOME: &str = "/run/home";

#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub(crate) enum Mount {
    /// In memory, and read-only once it holds its mount points, links and files.
    Skeleton,
    /// In memory, writable, and gone with the cell.
    Scratch,
    /// `/proc` or `/sys`, as the cell's namespaces show them.
    Kernel,
    Terminals,
    Device,
    /// The host's, with the rights that any user has.
    System,
    /// The host's, with the owner's right to read.
    Read,
    /// The host's, with the owner's right to write.
    Write,
    /// As `Write`, from another path.
    KeptHome(PathBuf),
}

impl Mount {
    /// What on the host is mounted at `path`, if anything.
    pub(crate) fn source<'a>(&'a self, path: &'a Path) -> Option<&'a Path> {
        match self {
            Self::Skeleton | Self::Scratch | Self::Kernel | Self::Terminals => None,
            Self::Device | Self::System | Self::Read | Self::Write => Some(path),
            Self::KeptHome(source) => Some(source),
        }
    }

    pub(crate) fn attributes(&self) -> MountAttrFlags {
        match self {
            // A device can still be written; its owner and mode cannot.
            Self::Device => READ_ONLY - MountAttrFlags::MOUNT_ATTR_NODEV,
            _ if self.is_writable() => WRITABLE,
            _ => READ_ONLY,
        }
    }

    /// Whether what the cell writes here reaches the host.
    pub(crate) fn is_writable(&self) -> bool {
        matches!(self, Self::Write | Self::KeptHome(_))
    }

    pub(crate) fn is_owners(&self) -> bool {
        self.is_writable() || *self == Self::Read
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Layout {
    /// In path order, so a mount comes before those beneath it.
    mounts: BTreeMap<PathBuf, Mount>,
    /// The host's links that lead to something shared.
    links: BTreeMap<PathBuf, PathBuf>,
    home: PathBuf,
    start: PathBuf,
    #[serde(skip)]
    root: Root,
    /// The outermost one around the working directory.
    #[serde(skip)]
    repository: Option<PathBuf>,
    #[serde(skip)]
    pub(crate) entries: Entries,
}

impl Layout {
    /// What every cell sees.
    pub(crate) fn system() -> Self {
        let own = [
            ("/", Mount::Skeleton),
            ("/dev", Mount::Skeleton),
            ("/dev/pts", Mount::Terminals),
            ("/proc", Mount::Kernel),
            ("/run/cellgate", Mount::Skeleton),
            ("/sys", Mount::Kernel),
        ];
        let scratch = SCRATCH.iter().map(|&path| (path, Mount::Scratch));
        let devices =
            DEVICES.iter().filter(|path| Path::new(path).exists()).map(|&path| (path, Mount::Device));
        let mut layout = Self {
            mounts: own
                .into_iter()
                .chain(scratch)
                .chain(devices)
                .map(|(path, mount)| (path.into(), mount))
                .collect(),
            links: BTreeMap::from([("/var/run".into(), "../run".into())]),
            home: SPARE_HOME.into(),
            start: SPARE_HOME.into(),
            root: Root::default(),
            repository: None,
            entries: Entries::default(),
        };
        for trail in SYSTEM.iter().map(|path| Trail::of(path.as_ref())).filter(|trail| trail.exists) {
            layout.share(&trail, Mount::System);
        }
        layout
    }

    /// Puts a home that would be gone with the cell in `folder`.
    pub(crate) fn keep_home_in(&mut self, folder: &Path) {
        if let Some(home @ Mount::Scratch) = self.mounts.get_mut(&self.home) {
            *home = Mount::KeptHome(Trail::of(folder).end);
        }
    }

    /// Mounts the trail's end, and keeps the links that lead there.
    pub(super) fn share(&mut self, trail: &Trail, mount: Mount) {
        self.keep_links(trail);
        // Sharing a system directory again would add the owner's rights to it.
        let is_shared = match mount {
            Mount::System => *self.covering(&trail.end).1 == Mount::System,
            Mount::Read => self.mounts.get(&trail.end) == Some(&Mount::System),
            _ => false,
        };
        if !is_shared {
            self.mounts.insert(trail.end.clone(), mount);
        }
    }

    /// Makes a program that the cell could write read-only, with the links that lead to it. False for any other.
    pub(crate) fn fix_in_place(&mut self, program: &Path) -> bool {
        let trail = Trail::of(program);
        let is_at_risk = trail.exists && *self.covering(&trail.end).1 == Mount::Write;
        if is_at_risk {
            self.share(&trail, Mount::Read);
        }
        is_at_risk
    }

    pub(super) fn keep_links(&mut self, trail: &Trail) {
        self.links.extend(trail.links.iter().cloned());
    }

    /// Replaces a read-only directory by a skeleton with the same entries, so that more can be added.
    pub(super) fn make_room_in(&mut self, directory: &Path) -> io::Result<()> {
        for entry in fs::read_dir(directory)? {
            let path = entry?.path();
            match fs::read_link(&path) {
                Ok(target) => _ = self.links.insert(path, target),
                Err(_) => _ = self.mounts.entry(path).or_insert(Mount::System),
            }
        }
        self.mounts.insert(directory.to_owned(), Mount::Skeleton);
        Ok(())
    }

    pub(crate) fn root(&self) -> &Root {
        &self.root
    }

    pub(super) fn repository(&self) -> Option<&Path> {
        self.repository.as_deref()
    }

    pub(crate) fn home(&self) -> &Path {
        &self.home
    }

    /// The command's working directory.
    pub(crate) fn start(&self) -> &Path {
        &self.start
    }

    pub(crate) fn mounts(&self) -> impl Iterator<Item = (&Path, &Mount)> {
        self.mounts.iter().map(|(path, mount)| (path.as_path(), mount))
    }

    /// The links that have to be made, because no shared directory holds them.
    pub(crate) fn links(&self) -> impl Iterator<Item = (&Path, &Path)> {
        let links = self.links.iter().map(|(link, target)| (link.as_path(), target.as_path()));
        links.filter(|(link, _)| {
            let (top, mount) = self.covering(link);
            let in_memory = matches!(mount, Mount::Skeleton | Mount::Scratch) && top != "/dev";
            let is_mounted_over = self.mounts.keys().any(|path| path.starts_with(link));
            (in_memory || matches!(mount, Mount::KeptHome(_))) && !is_mounted_over
        })
    }

    pub(super) fn writable_sources(&self) -> impl Iterator<Item = &Path> {
        self.mounts().filter(|(_, mount)| mount.is_writable()).filter_map(|(path, mount)| mount.source(path))
    }

    /// The mount that a path in the cell lies on.
    pub(crate) fn covering(&self, path: &Path) -> (&Path, &Mount) {
        let deepest = path.ancestors().find_map(|above| self.mounts.get_key_value(above));
        deepest.map_or((Path::new("/"), &Mount::Skeleton), |(top, mount)| (top, mount))
    }

    /// Every path in the cell at which the host's `path` appears.
    pub(crate) fn places_of(&self, path: &Path) -> Vec<PathBuf> {
        let through = |(top, mount): (&Path, &Mount)| {
            let mut place = top.to_owned();
            place.extend(path.strip_prefix(mount.source(top)?).ok()?);
            (self.covering(&place).0 == top).then_some(place)
        };
        self.mounts().filter_map(through).collect()
    }

    /// Which of the owner's files is at `place` in the cell, if it is one, and writable if asked.
    pub(crate) fn owners_file_at(&self, place: &Path, must_be_writable: bool) -> Option<PathBuf> {
        let (top, mount) = self.covering(place);
        let counts = if must_be_writable { mount.is_writable() } else { mount.is_owners() };
        Some(mount.source(top).filter(|_| counts)?.iter().chain(place.strip_prefix(top).ok()?).collect())
    }

    /// Whether the cell sees the host's `path` under that same path.
    pub(crate) fn shows(&self, path: &Path) -> bool {
        matches!(self.covering(path).1, Mount::System | Mount::Read | Mount::Write)
    }

    /// Whether the cell can write to the host's `path`.
    pub(crate) fn is_writable(&self, path: &Path) -> bool {
        self.places_of(path).iter().any(|place| self.covering(place).1.is_writable())
    }

    /// Whether the cell can decide what lies at `path` in its own view.
    pub(crate) fn is_changeable(&self, path: &Path) -> bool {
        // The links in /dev lead into /proc, and from there anywhere.
        let is_read_only = matches!(self.covering(path).1, Mount::Skeleton | Mount::System | Mount::Read);
        !is_read_only || path.starts_with("/dev") || self.is_writable(path)
    }

    /// Follows a path that the cell chose. It must learn nothing about the rest of the host from it.
    pub(crate) fn trail(&self, path: &Path) -> Trail {
        Trail::among(path, &|entry| {
            (self.shows(entry) || self.is_anchored(entry)).then(|| self.root.outside(entry))
        })
    }

    /// Whether the cell can make the trail lead somewhere else.
    pub(crate) fn can_divert(&self, trail: &Trail) -> bool {
        trail.detours().any(|step| self.is_changeable(step) && !self.is_anchored(step))
    }

    /// Whether `path` is a mount or a kept link, or lies above one.
    fn is_anchored(&self, path: &Path) -> bool {
        self.mounts.keys().chain(self.links.keys()).any(|fixture| fixture.starts_with(path))
    }

    /// The mounts and links on which [`Self::is_anchored`] relies.
    pub(super) fn fixtures(&self) -> impl Iterator<Item = &Path> {
        let shared_links = self.links.keys().map(PathBuf::as_path).filter(|link| self.shows(link));
        self.mounts().map(|(path, _)| path).chain(self.links().map(|(link, _)| link)).chain(shared_links)
    }
}
