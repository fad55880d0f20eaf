//! Adds to a layout what the policy shares, and the cell's home.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use cellgate_policy_lang::{CellSettings, Policy};
use rustix::process::geteuid;

use super::{Layout, Mount};
use crate::git::Repository;
use crate::view::planted::repository_here;
use crate::view::shared::{Shared, by_link};
use crate::view::{Trail, real_once_made};
use crate::{CellError, obeyed};

/// What became of the policy's entries.
#[derive(Clone, Debug, Default)]
pub(crate) struct Entries {
    /// The links through which they were followed.
    pub(crate) links: Vec<PathBuf>,
    /// The real paths that `write` names, by which the owner lets a cell change an obeyed file.
    pub(crate) named_for_writing: Vec<PathBuf>,
    /// A line for each that was passed over.
    pub(crate) warnings: Vec<String>,
}

impl Layout {
    pub(crate) fn declared(policy: &Policy) -> Result<Self, CellError> {
        let (mut layout, settings) = (Self::system(), policy.cell());
        let owners_home = env::home_dir().map(|home| Trail::of(&home)).filter(|home| home.exists);
        let is_too_wide = |path: &Path| {
            path == "/"
                || owners_home.as_ref().is_some_and(|home| home.end == path)
                || is_registered_home(path)
        };
        let working_directory = env::current_dir().ok();

        let shared = Shared::of(settings)?;
        (layout.repository, layout.entries.warnings) = (repository_here(), shared.warnings);
        for (key, paths, mount) in
            [("devices", &shared.devices, Mount::Device), ("read", &shared.read, Mount::Read)]
        {
            for path in paths {
                let trail = layout.follow(path);
                layout.share(&shareable(key, path, trail)?, mount.clone());
            }
        }
        for path in &shared.write {
            let trail = layout.follow(path);
            let real = trail.end_once_made();
            layout.entries.named_for_writing.extend(real.clone().filter(|_| settings.write().contains(path)));
            if real.is_some_and(|real| layout.only_permits(&real)) {
                continue;
            }
            let trail = shareable("write", path, trail)?;
            let is_default = |default: &Path| Trail::of(default).end == trail.end;
            if settings.default_write().is_some_and(is_default) && is_too_wide(&trail.end) {
                return Err(CellError::WorkingDirectoryTooWide(trail.end));
            }
            layout.share(&trail, Mount::Write);
        }
        let home = match settings.home().map(|path| layout.kept_home(path)).transpose()? {
            Some(path) if is_too_wide(&path) => {
                return Err(CellError::Unshareable {
                    path,
                    why: "`[cell] home` gets files written into it".into(),
                });
            }
            Some(path) => Mount::KeptHome(path),
            None => Mount::Scratch,
        };
        layout.place_home(owners_home, home);
        layout.start = working_directory.filter(|path| layout.shows(path)).unwrap_or(layout.home.clone());
        layout.share_repository();
        layout.settle_diverted(settings, shared.diverted);
        Ok(layout)
    }

    /// Look at each entry only once, since a cell that is running could change it between two looks.
    fn follow(&mut self, path: &Path) -> Trail {
        let trail = Trail::of(path);
        self.entries.links.extend(trail.links.iter().map(|(link, _)| link.clone()));
        trail
    }

    fn kept_home(&mut self, path: &Path) -> Result<PathBuf, CellError> {
        let trail = self.follow(path);
        // It is made only when a cell starts.
        if trail.exists {
            Ok(shareable("home", path, trail)?.end)
        } else {
            Ok(trail.end_once_made().unwrap_or(path.into()))
        }
    }

    /// Such a path shares nothing new. But `read` of what is shared anyway can only take a right away, so it stands.
    fn settle_diverted(&mut self, settings: &CellSettings, [read, write]: [Vec<PathBuf>; 2]) {
        let left_out =
            |key, path: &Path| format!("`[cell] {key}` leaves out {}: {}", path.display(), by_link(path));
        for path in write {
            let real = real_once_made(&path).unwrap_or_default();
            let is_needless = self.entries.named_for_writing.contains(&real)
                || (self.is_writable(&real) && !settings.write().contains(&path));
            self.entries.warnings.extend((!is_needless).then(|| left_out("write", &path)));
        }
        for path in read {
            let trail = Trail::of(&path);
            if !trail.exists || !self.shows(&trail.end) {
                self.entries.warnings.push(left_out("read", &path));
            } else if self.is_writable(&trail.end) {
                self.share(&trail, Mount::Read);
            }
        }
    }

    /// A linked work tree, or a submodule's, has its repository elsewhere. That is shared as the work tree is.
    fn share_repository(&mut self) {
        let Some(repository) = Repository::around(&self.start) else { return };
        let mount = self.covering(&repository.work_tree).1.clone();
        if matches!(mount, Mount::Read | Mount::Write)
            && !self.shows(&repository.git_folder)
            && let Some(folder) = repository.confirmed_folder().filter(|it| !self.home.starts_with(it))
        {
            self.share(&Trail::of(&folder), mount);
        }
    }

    /// An entry of `write` that names an obeyed file in a writable folder needs no mount, and need not exist.
    fn only_permits(&self, real: &Path) -> bool {
        let (top, Mount::Write) = self.covering(real) else { return false };
        let inner = real.strip_prefix(top).unwrap_or(real);
        real.is_file()
            || obeyed::obeyed_part(inner).is_some()
            || (inner.iter().any(|name| name == ".git") && !real.ends_with(".git"))
    }

    /// At the owner's path if that is free, because installed tools have it written into them.
    fn place_home(&mut self, owners: Option<Trail>, home: Mount) {
        let is_free = |path: &Path| match self.covering(path) {
            (top, _) if top == path => false,
            // A person's home under /opt must be covered; the /usr/sbin of a daemon's account must not.
            (_, Mount::System) => {
                path.metadata().is_ok_and(|it| it.uid() != 0 && it.uid() == geteuid().as_raw())
            }
            (_, mount) => mount.is_owners() || matches!(mount, Mount::Skeleton | Mount::Scratch),
        };
        if let Some(owners) = owners.filter(|owners| owners.end.is_dir() && is_free(&owners.end)) {
            self.links.extend(owners.links);
            self.home = owners.end;
        }
        self.mounts.insert(self.home.clone(), home);
    }
}

/// Whether `path` is the home of this user, or of the one who ran `sudo`, whatever `HOME` says.
fn is_registered_home(path: &Path) -> bool {
    let users = [Some(geteuid().as_raw().to_string()), env::var("SUDO_UID").ok()];
    fs::read_to_string("/etc/passwd").unwrap_or_default().lines().any(|account| {
        let mut fields = account.split(':');
        users.contains(&Some(fields.nth(2).unwrap_or_default().to_owned()))
            && fields.nth(2).is_some_and(|home| Path::new(home).canonicalize().is_ok_and(|home| home == path))
    })
}

fn shareable(key: &'static str, path: &Path, trail: Trail) -> Result<Trail, CellError> {
    if !trail.exists {
        let cause = fs::metadata(path).err().unwrap_or_else(|| io::ErrorKind::NotFound.into());
        return Err(CellError::Unavailable { key, path: path.to_owned(), cause });
    }
    let is_cells_own = |path: &Path| {
        ["/proc", "/sys", "/dev/pts", "/run/cellgate"].iter().any(|own| path.starts_with(own))
            || ["/dev", "/run"].iter().any(|own| path == *own)
    };
    if is_cells_own(&trail.end) {
        return Err(CellError::Unshareable { path: trail.end, why: "the cell has its own".into() });
    }
    Ok(trail)
}
