//! The programs that a tool starts to do its own work. They count as the tool when it started them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::file::Found;
use super::lookup::{Lookup, version_manager};
use crate::view::{Layout, Root};

/// An image can make a helpers' directory of any size. Files past this many are not trusted.
const HELPER_LIMIT: usize = 200_000;

pub(super) struct Helpers {
    /// The real paths of helpers, or of directories that hold only them.
    pub(super) places: Vec<PathBuf>,
    /// A script may be a wrapper, as Debian's `psql` is, around a program of its own name.
    wrapped: Option<OsString>,
}

impl Helpers {
    pub(super) fn of(tool: &Found, is_script: bool, lookup: &Lookup) -> Self {
        let name = tool.path.file_name().unwrap_or_default().to_string_lossy();
        let mut places = private_directories(&tool.real);
        places.extend(npm_package(&tool.real, &lookup.root));
        if tool.real.ends_with("git") {
            places.extend(
                ["ssh", "git-lfs"].iter().filter_map(|name| lookup.every(name).next()).map(|it| it.real),
            );
        }
        if ["rsync", "scp", "sftp"].iter().any(|name| tool.real.ends_with(name)) {
            // scp and sftp start the ssh beside them, and rsync the first on PATH.
            places.extend(
                [tool.real.with_file_name("ssh")]
                    .into_iter()
                    .chain(lookup.every("ssh").next().map(|it| it.real)),
            );
        }
        if name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.') == "pip" {
            places.extend(pip_package(&tool.real, &lookup.root));
        }
        if let Some(manager) = version_manager(&tool.path) {
            places.extend(["bin", "libexec"].map(|part| manager.join(part)));
            // What a shim runs when the chosen version is "system".
            places.extend(
                lookup.every(&name).find(|other| version_manager(&other.path).is_none()).map(|it| it.real),
            );
        }
        if lookup.file(&tool.path.with_file_name("rustup")).is_some_and(|rustup| rustup.id == tool.id) {
            places.extend(behind_rustup(&name, lookup));
        }
        Self {
            places: places.iter().filter_map(|place| lookup.root.real(place)).collect(),
            wrapped: tool.path.file_name().filter(|_| is_script).map(OsString::from),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.places.is_empty() && self.wrapped.is_none()
    }

    pub(super) fn include(&self, real_path: &Path) -> bool {
        self.places.iter().any(|place| real_path.starts_with(place))
            || self.wrapped.as_ref().is_some_and(|name| real_path.ends_with(name))
    }

    /// The helpers that the cell could overwrite.
    pub(super) fn writable_files(&self, layout: &Layout) -> Vec<Found> {
        let (root, places) = (layout.root(), self.places.iter().filter(|place| layout.is_writable(place)));
        let entries = places.flat_map(|place| root.walk(place, usize::MAX)).take(HELPER_LIMIT);
        entries.filter_map(|path| Found::executable_at(root, &path)).collect()
    }
}

/// `PREFIX/lib/NAME` and its like, or the whole of an application's folder in /opt.
fn private_directories(tool: &Path) -> Vec<PathBuf> {
    let (Some(directory), Some(name)) = (tool.parent(), tool.file_name().and_then(|name| name.to_str()))
    else {
        return Vec::new();
    };
    if !directory.ends_with("bin") && !directory.ends_with("sbin") {
        let is_named_after =
            directory.file_name().is_some_and(|folder| name.contains(&*folder.to_string_lossy()));
        let is_application =
            directory.parent().is_some_and(|above| above.starts_with("/opt")) && is_named_after;
        return is_application.then(|| directory.to_owned()).into_iter().collect();
    }
    let name = match name {
        "git" => "git-core",
        "apt" | "apt-get" => "apt/methods",
        other => other,
    };
    ["lib", "lib64", "libexec"].map(|part| directory.with_file_name(part).join(name)).into()
}

/// The package that a command comes from, and the packages that hold its binary for each platform.
fn npm_package(tool: &Path, root: &Root) -> Vec<PathBuf> {
    let is_package = |directory: &&Path| {
        let mut above = directory.iter().rev().skip(1).map(|name| name.as_encoded_bytes());
        let parent = above.next().unwrap_or_default();
        parent == b"node_modules" || (parent.starts_with(b"@") && above.next() == Some(b"node_modules"))
    };
    let Some(package) = tool.ancestors().skip(1).find(is_package) else { return Vec::new() };
    let platform = format!("{}-linux", package.file_name().unwrap_or_default().display());
    let mut packages = entries_starting_with(root, package.parent().unwrap_or(package), &platform);
    packages.push(package.to_owned());
    packages
}

/// To fetch what a build needs, pip runs a script in its own package.
fn pip_package(pip: &Path, root: &Root) -> Vec<PathBuf> {
    let pythons = entries_starting_with(root, &pip.parent().unwrap_or(pip).with_file_name("lib"), "python");
    pythons
        .iter()
        .flat_map(|python| ["site-packages/pip", "dist-packages/pip"].map(|it| python.join(it)))
        .collect()
}

/// `cargo`, `cargo-clippy` and so on, in every toolchain.
fn behind_rustup(name: &str, Lookup { root, paths, .. }: &Lookup) -> Vec<PathBuf> {
    let toolchains = paths.rustup_home.iter().flat_map(|home| root.entries(&home.join("toolchains")));
    toolchains.flat_map(|toolchain| entries_starting_with(root, &toolchain.join("bin"), name)).collect()
}

fn entries_starting_with(root: &Root, directory: &Path, prefix: &str) -> Vec<PathBuf> {
    let mut entries = root.entries(directory);
    entries.retain(|entry| entry.file_name().unwrap_or_default().to_string_lossy().starts_with(prefix));
    entries
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn helpers_are_sought_only_in_the_tools_own_places() {
        let places = |tool: &str| {
            [private_directories(tool.as_ref()), npm_package(tool.as_ref(), &Root::default())].concat()
        };
        assert!(places("/usr/bin/git").contains(&"/usr/lib/git-core".into()));
        assert!(places("/usr/bin/apt-get").contains(&"/usr/lib/apt/methods".into()));
        assert!(
            places("/x/node_modules/@maker/agent/bin/cli.js")
                .contains(&"/x/node_modules/@maker/agent".into())
        );
        assert_eq!(places("/opt/google/chrome/google-chrome"), [Path::new("/opt/google/chrome")]);
        assert!(places("/opt/scripts/deploy").is_empty());
    }
}
