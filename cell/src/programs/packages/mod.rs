//! Packages that a policy names, such as `npm:SERVER`.
//!
//! What `npx` or `uvx` installs in a cell, the cell can rewrite, so no rule could trust it. Instead each is
//! installed once where no cell can write, and the cell's `npx` and `uvx` start that copy.

mod install;
mod launchers;

use std::ffi::OsString;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use cellgate_policy_lang::{Package, Policy, Registry, SelectorKind, printable};

use super::lookup::{Lookup, ToolPaths};
use crate::view::{IsPlanted, Layout, Trail, real_once_made, share_folder};

/// Under the owner's home. The last name is the version of the layout.
const STORE: &str = ".local/share/cellgate/packages/1";

/// The packages of one cell.
#[derive(Default)]
pub(crate) struct Packages {
    /// To share, read-only.
    folders: Vec<PathBuf>,
    /// Holds the cell's `npx` and `uvx`.
    launchers: Option<PathBuf>,
    pub(crate) warnings: Vec<String>,
}

impl Packages {
    /// Installs those that are missing. One that fails matches nothing.
    pub(crate) fn provide(policy: &Policy, layout: &Layout, is_planted: IsPlanted<'_>) -> Self {
        let (mut packages, mut ready) = (Self::default(), Vec::new());
        for selector in policy.selectors() {
            let SelectorKind::Package(package) = selector.kind() else { continue };
            match provide(package, layout, is_planted) {
                Ok((folder, is_new)) => {
                    packages.warnings.extend(is_new.then(|| format!("installed `{selector}` in {}", folder.display())));
                    packages.folders.push(folder.clone());
                    ready.push((package, folder));
                }
                Err(cause) => packages.warnings.push(format!(
                    "`{selector}` matches nothing, because it could not be installed: {cause}. If it needs a build \
                     step, install it yourself and name its command"
                )),
            }
        }
        // They are shell scripts, which `exec` would not let start.
        if !ready.is_empty() && policy.cell().exec().is_none() {
            match store(layout).and_then(|store| launchers::write(&store, &ready)) {
                Ok(folder) => packages.launchers = Some(folder),
                Err(cause) => {
                    packages.warnings.push(format!("npx and uvx cannot start the named packages: {cause}"))
                }
            }
        }
        packages.warnings.iter_mut().for_each(|warning| *warning = printable(warning).into_owned());
        packages
    }

    pub(crate) fn share(&self, layout: &mut Layout) {
        self.folders.iter().chain(&self.launchers).for_each(|folder| share_folder(layout, folder));
    }

    /// Puts the launchers first on the cell's `PATH`, and the packages' commands last.
    pub(crate) fn extend_path(&self, variables: &mut [(OsString, OsString)]) {
        for (_, path) in variables.iter_mut().filter(|(name, _)| name == "PATH" && !self.folders.is_empty()) {
            let commands = self.folders.iter().map(|folder| folder.join("bin"));
            let folders = self.launchers.iter().cloned().chain(env::split_paths(path)).chain(commands);
            *path = env::join_paths(folders).unwrap_or_else(|_| path.clone());
        }
    }
}

/// The folder of a package's commands, if it has been installed.
pub(super) fn commands(store: &Path, package: Package<'_>) -> Option<PathBuf> {
    let folder = store.join(folder_name(package));
    marker(&folder).exists().then(|| folder.join("bin"))
}

/// Its folder, and whether it was installed just now.
fn provide(package: Package<'_>, layout: &Layout, is_planted: IsPlanted<'_>) -> io::Result<(PathBuf, bool)> {
    let store = store(layout)?;
    let folder = store.join(folder_name(package));
    let is_installed = || marker(&folder).exists() && folder.exists();
    if is_installed() {
        return Ok((folder, false));
    }
    fs::DirBuilder::new().recursive(true).mode(0o700).create(&store)?;
    let lock = fs::File::create(folder.with_added_extension("lock"))?;
    lock.lock()?;
    if is_installed() {
        return Ok((folder, false));
    }
    // An installation has its path written into it, so it cannot be made elsewhere and moved here.
    for removed in [fs::remove_file(marker(&folder)), fs::remove_dir_all(&folder)] {
        removed.or_else(|cause| if cause.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(cause) })?;
    }
    fs::create_dir(&folder)?;
    let lookup = Lookup::outside_writable(ToolPaths::of_owner(), layout);
    install::run(package, &folder, &lookup, layout, is_planted)?;
    if fs::read_dir(folder.join("bin")).map_or(0, Iterator::count) == 0 {
        return Err(io::Error::other("it has no command"));
    }
    rustix::fs::syncfs(&lock)?;
    fs::write(marker(&folder), "")?;
    Ok((folder, true))
}

/// Its real path. It may not exist yet.
pub(super) fn store(layout: &Layout) -> io::Result<PathBuf> {
    let store = env::home_dir().ok_or_else(|| io::Error::other("you have no home folder"))?.join(STORE);
    if Trail::of(&store).steps.iter().any(|step| layout.is_writable(step)) {
        return Err(io::Error::other(format!(
            "the cell can write to {}; narrow `[cell] write`",
            store.display()
        )));
    }
    real_once_made(&store).ok_or_else(|| io::ErrorKind::NotFound.into())
}

fn folder_name(Package { registry, name, version }: Package<'_>) -> String {
    let registry = match registry {
        Registry::Npm => "npm",
        Registry::Pypi => "pypi",
    };
    format!("{registry}+{}@{}", name.replace('/', "+"), version.unwrap_or("latest"))
}

/// Beside the folder, where nothing of the package's can be taken for it.
fn marker(folder: &Path) -> PathBuf {
    folder.with_added_extension("installed")
}
