//! Shares the tools installed outside the system directories, and nothing that lies beside them.
//!
//! Parts of an installation are shared by name, so `~/.cargo/bin` is seen and
//! `~/.cargo/credentials.toml` is not.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::{Layout, Mount, Trail, wrapper};
use crate::executable::{interpreter_path, is_executable};
use crate::linkage::Linkage;

pub(crate) const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// What a program in `PREFIX/bin` needs from `PREFIX`. Settings, and so tokens, are in `etc`.
const PREFIX_PARTS: &[&str] = &["lib", "lib64", "libexec", "include", "share", "pyvenv.cfg"];
/// What conda, a JDK and Go need besides. The first entry shows which of them it is.
const SPECIAL_PARTS: [&[&str]; 3] =
    [&["conda-meta", "ssl"], &["release", "conf"], &["go.env", "VERSION", "pkg", "src"]];
/// What a version manager needs from the directory that holds its `shims`.
const MANAGER_PARTS: &[&str] = &[
    "bin", "lib", "libexec", "plugins", "pyenv.d", "rbenv.d", "nodenv.d", "version", "versions", "installs",
    "tools",
];
/// Version managers look for these in every folder above the working directory. They hold only versions.
const VERSION_FILES: &[&str] = &[
    ".go-version",
    ".java-version",
    ".node-version",
    ".nvmrc",
    ".python-version",
    ".ruby-version",
    ".tool-versions",
    "rust-toolchain",
    "rust-toolchain.toml",
];
/// What is installed there needs nothing from elsewhere.
const SELF_CONTAINED: &[&str] = &["/usr", "/bin", "/sbin", "/lib", "/lib64", "/nix/store", "/gnu/store"];
const RUSTUP_PARTS: &[&str] = &["toolchains", "settings.toml"];
/// Where, under the owner's home, a virtual environment's interpreter may lie.
const INTERPRETER_STORES: &[&str] = &[
    ".pyenv/versions",
    ".local/share/uv/python",
    ".local/share/mise/installs",
    ".asdf/installs",
    ".nvm/versions",
];

/// The absolute directories on the owner's `PATH`.
pub(crate) fn search_path() -> Vec<PathBuf> {
    let path = env::var_os("PATH").unwrap_or(DEFAULT_PATH.into());
    let mut seen = HashSet::new();
    env::split_paths(&path)
        .filter(|directory| directory.is_absolute() && seen.insert(directory.clone()))
        .collect()
}

/// The absolute directories on the owner's `LD_LIBRARY_PATH`.
pub(crate) fn library_path() -> Vec<PathBuf> {
    env::split_paths(&env::var_os("LD_LIBRARY_PATH").unwrap_or_default())
        .filter(|it| it.is_absolute())
        .collect()
}

pub(crate) fn rustup_home() -> Option<PathBuf> {
    env::var_os("RUSTUP_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".rustup")))
}

/// Shares what `PATH`, the command and the programs that rules name lead to.
pub(crate) fn share_tools<'a>(
    layout: &mut Layout,
    command: Option<&OsString>,
    named: impl Iterator<Item = &'a Path>,
) {
    let owners_home = env::home_dir().and_then(|home| home.canonicalize().ok());
    let data =
        [env::home_dir().map(|home| home.join(".local/share")), env::var_os("XDG_DATA_HOME").map(Into::into)];
    let owners_data = data.into_iter().flatten().flat_map(fs::canonicalize).collect();
    let mut tools =
        Tools { layout, owners_home, owners_data, visited: HashSet::new(), examined: HashSet::new() };
    let search_path = search_path();
    search_path.iter().for_each(|directory| tools.directory(directory));
    let command = command.and_then(|command| {
        let on_path =
            || search_path.iter().map(|directory| directory.join(command)).find(|it| is_executable(it));
        if command.as_encoded_bytes().contains(&b'/') { Some(command.into()) } else { on_path() }
    });
    if let Some(command) = command {
        tools.program(&command);
        let is_owners = !tools.layout.may_be_a_cells(&Trail::of(&command).end);
        interpreter_path(&command).filter(|_| is_owners).inspect(|interpreter| tools.program(interpreter));
    }
    named.for_each(|program| tools.program(program));
    // A project's environment is often used without being on PATH.
    let environment = tools.layout.start().join(".venv/bin/python");
    tools.program(&environment);
    library_path().iter().for_each(|folder| tools.libraries(folder));
    tools.version_files();
}

/// Shares a folder that cellgate itself has filled with tools.
pub(crate) fn share_folder(layout: &mut Layout, folder: &Path) {
    if !layout.shows(folder) {
        layout.share(&Trail::of(folder), Mount::Read);
    }
}

struct Tools<'a> {
    layout: &'a mut Layout,
    owners_home: Option<PathBuf>,
    /// Where applications keep their data, keyrings included.
    owners_data: Vec<PathBuf>,
    visited: HashSet<PathBuf>,
    /// Programs and libraries whose needs have been shared, and the folders that they name.
    examined: HashSet<PathBuf>,
}

impl Tools<'_> {
    /// A directory of programs, with its installation and whatever its links lead to.
    fn directory(&mut self, directory: &Path) {
        let trail = Trail::of(directory);
        if !trail.exists || !self.may_follow(&trail) || self.holds_more_than_tools(&trail.end) {
            return;
        }
        self.layout.keep_links(&trail);
        let is_system = *self.layout.covering(&trail.end).1 == Mount::System;
        if (is_system && !trail.end.starts_with("/usr/local")) || !self.visited.insert(trail.end.clone()) {
            return;
        }
        if !self.layout.shows(&trail.end) {
            self.share(&trail);
            self.installation(&trail.end);
        }
        let (are_alike, mut has_examined_one) = (trail.end.ends_with("shims"), false);
        for entry in fs::read_dir(&trail.end).into_iter().flatten().flatten() {
            // A link to a file that cannot be executed may be to a script that the others read in.
            let is_link = entry.file_type().is_ok_and(|kind| kind.is_symlink());
            if is_link
                && (is_executable(&entry.path()) || entry.path().extension().is_some_and(wrapper::is_code))
            {
                self.program(&entry.path());
            } else if !(is_link || (are_alike && has_examined_one)) && is_executable(&entry.path()) {
                self.needs(&entry.path());
                has_examined_one = true;
            }
        }
    }

    fn installation(&mut self, programs: &Path) {
        let Some(prefix) = programs.parent().filter(|prefix| !self.holds_more_than_tools(prefix)) else {
            return;
        };
        if programs.ends_with("shims") {
            self.parts(prefix, MANAGER_PARTS);
        } else if prefix.ends_with(".local") {
            self.parts(prefix, &["lib"]);
        } else if programs.ends_with("bin") {
            self.parts(prefix, PREFIX_PARTS);
            for parts in
                SPECIAL_PARTS.iter().filter(|parts| parts.first().is_some_and(|it| prefix.join(it).exists()))
            {
                self.parts(prefix, parts);
            }
        }
        if let Some(rustup) = rustup_home().filter(|_| programs.join("rustup").exists()) {
            self.parts(&rustup, RUSTUP_PARTS);
        }
    }

    fn parts(&mut self, top: &Path, names: &[&str]) {
        for part in names.iter().map(|name| top.join(name)).filter(|part| part.exists()) {
            let trail = Trail::of(&part);
            let is_private = self.holds_more_than_tools(&trail.end) || self.owners_data.contains(&trail.end);
            if self.may_follow(&trail) && !is_private {
                // `lib64` is often a link to `lib`, which is shared by now.
                self.layout.keep_links(&trail);
                self.share(&trail);
            }
        }
    }

    /// One program, with the package or installation that it is part of.
    fn program(&mut self, path: &Path) {
        let trail = Trail::of(path);
        if !trail.exists || !self.may_follow(&trail) || !trail.end.is_file() {
            return;
        }
        self.layout.keep_links(&trail);
        if !self.layout.shows(&trail.end) {
            let packages = trail.end.ancestors().filter(|above| above.ends_with("node_modules")).last();
            let installed = |bin: &&Path| {
                bin.ends_with("bin")
                    && ["lib", "libexec", "share"].iter().any(|it| bin.with_file_name(it).is_dir())
            };
            if let Some(packages) = packages {
                self.share(&Trail::of(packages));
            } else if let Some(bin) = trail.end.parent().filter(installed) {
                self.directory(bin);
            }
            self.share(&trail);
        }
        self.needs(&trail.end);
    }

    /// What the file at a real path says that it starts or loads. One that a cell may have made says nothing.
    fn needs(&mut self, file: &Path) {
        let is_self_contained =
            SELF_CONTAINED.iter().any(|top| file.starts_with(top)) && !file.starts_with("/usr/local");
        if is_self_contained || !self.examined.insert(file.to_owned()) || self.layout.may_be_a_cells(file) {
            return;
        }
        if let Some(interpreter) = interpreter_path(file) {
            let started = wrapper::started_by(file, self.owners_home.as_deref());
            started
                .iter()
                .chain([&interpreter])
                .filter(|it| it.is_absolute())
                .for_each(|it| self.program(it));
        } else if let Some(linkage) = Linkage::of(file) {
            linkage.loader.iter().for_each(|loader| self.library(loader));
            let folders: Vec<PathBuf> = linkage.folders(file).chain(library_path()).collect();
            folders.iter().for_each(|folder| self.libraries(folder));
            for name in &linkage.libraries {
                let mut places = folders.iter().map(|folder| folder.join(name)).chain([name.into()]);
                places
                    .find(|place| place.is_absolute() && place.is_file())
                    .inspect(|place| self.library(place));
            }
        }
    }

    fn library(&mut self, path: &Path) {
        let trail = Trail::of(path);
        let is_known = || self.examined.contains(&trail.end) || self.layout.shows(&trail.end);
        if trail.exists && self.may_follow(&trail) && (is_known() || Linkage::of(&trail.end).is_some()) {
            self.layout.keep_links(&trail);
            trail.end.parent().inspect(|folder| self.libraries(folder));
            self.share(&trail);
            self.needs(&trail.end);
        }
    }

    /// A folder that is searched for libraries, which may also be loaded later. Unless its name says that it
    /// is for them, only the files that are asked for are shared.
    fn libraries(&mut self, folder: &Path) {
        if !self.examined.insert(folder.to_owned()) {
            return;
        }
        let trail = Trail::of(folder);
        let is_for_libraries = |folder: &&Path| folder.ends_with("lib") || folder.ends_with("lib64");
        let Some(top) = trail.end.ancestors().take(2).find(is_for_libraries) else { return };
        if !trail.exists || !self.may_follow(&trail) || self.holds_more_than_tools(top) {
            return;
        }
        self.layout.keep_links(&trail);
        if !self.layout.shows(&trail.end) {
            self.share(&trail);
            // A library has its data and its helpers beside it.
            if let Some(prefix) =
                top.parent().filter(|it| !self.holds_more_than_tools(it) && !it.ends_with(".local"))
            {
                self.parts(prefix, &["libexec", "share"]);
            }
        }
    }

    fn version_files(&mut self) {
        let above: Vec<PathBuf> = self.layout.start().ancestors().skip(1).map(Path::to_owned).collect();
        for folder in above.iter().chain(&self.owners_home.clone()) {
            // A cell that had this folder could have left a link here.
            let is_plain = |path: &PathBuf| path.symlink_metadata().is_ok_and(|file| file.is_file());
            VERSION_FILES
                .iter()
                .map(|it| folder.join(it))
                .filter(is_plain)
                .for_each(|it| self.share(&Trail::of(&it)));
        }
    }

    fn share(&mut self, trail: &Trail) {
        if matches!(self.layout.covering(&trail.end).1, Mount::Skeleton | Mount::Scratch | Mount::KeptHome(_))
        {
            self.layout.share(trail, Mount::Read);
        }
    }

    /// An earlier cell may have planted a link, to see more next time. It could write where this one can,
    /// and may have had more of the project, or another project.
    fn may_follow(&self, trail: &Trail) -> bool {
        // Beside its programs, an installation has settings, and so tokens.
        let is_interpreter = |home: &PathBuf| {
            INTERPRETER_STORES.iter().any(|store| trail.end.starts_with(home.join(store)))
                && trail.end.ancestors().take(2).any(|folder| folder.ends_with("bin"))
        };
        let leaves = |project: &Path| !trail.end.starts_with(project) && !self.layout.shows(&trail.end);
        let is_suspect =
            |link: &Path| self.layout.is_writable(link) || self.layout.project_of(link).is_some_and(leaves);
        !trail.links.iter().any(|(link, _)| is_suspect(link))
            || self.owners_home.as_ref().is_some_and(is_interpreter)
    }

    /// The owner's home, /tmp and the like are never shared just because `PATH` leads there.
    fn holds_more_than_tools(&self, directory: &Path) -> bool {
        let is_cells_own =
            |(top, mount): (&Path, &Mount)| mount.source(top) != Some(top) && top.starts_with(directory);
        self.layout.mounts().any(is_cells_own)
            || self.owners_home.as_ref().is_some_and(|home| home.starts_with(directory))
    }
}
