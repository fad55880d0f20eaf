//! Shares the tools installed outside the system directories, and nothing that lies beside them.
//!
//! Parts of an installation are shared by name, so `~/.cargo/bin` is seen and
//! `~/.cargo/credentials.toml` is not.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::{Layout, Mount, Trail};
use crate::executable::{interpreter_path, is_executable};

pub(crate) const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// What a program in `PREFIX/bin` needs from `PREFIX`. Settings, and so tokens, are in `etc`.
const PREFIX_PARTS: &[&str] = &["lib", "lib64", "libexec", "include", "share", "pyvenv.cfg"];
/// What conda, a JDK and Go need besides. The first entry shows which of them it is.
const SPECIAL_PARTS: [&[&str]; 3] =
    [&["conda-meta", "ssl"], &["release", "conf"], &["go.env", "VERSION", "pkg", "src"]];
/// What a version manager needs from the directory that holds its `shims`.
const MANAGER_PARTS: &[&str] = &[
    "bin", "lib", "libexec", "plugins", "pyenv.d", "rbenv.d", "nodenv.d", "version", "versions", "installs",
];
const RUSTUP_PARTS: &[&str] = &["toolchains", "settings.toml"];
/// Where a project keeps tools of its own. npm keeps the global ones in `lib/node_modules`.
const PROJECT_TOOLS: &[&str] = &[".venv", "venv", ".direnv", "node_modules"];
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
    let is_below_home = |top: &&Path| !owners_home.as_ref().is_some_and(|home| home.starts_with(top));
    let repositories =
        layout.start().ancestors().filter(is_below_home).filter(|top| top.join(".git").exists());
    let repository = repositories.last().map(Path::to_owned);
    let mut tools = Tools { layout, owners_home, owners_data, repository, visited: HashSet::new() };
    let search_path = search_path();
    search_path.iter().for_each(|directory| tools.directory(directory));
    let command = command.and_then(|command| {
        let on_path =
            || search_path.iter().map(|directory| directory.join(command)).find(|it| is_executable(it));
        if command.as_encoded_bytes().contains(&b'/') { Some(command.into()) } else { on_path() }
    });
    if let Some(command) = command {
        tools.program(&command);
        // A cell could have written the `#!` line of a script in a writable directory.
        let is_owners = !tools.layout.is_writable(&Trail::of(&command).end);
        interpreter_path(&command).filter(|_| is_owners).inspect(|interpreter| tools.program(interpreter));
    }
    named.for_each(|program| tools.program(program));
    // A project's environment is often used without being on PATH.
    let environment = tools.layout.start().join(".venv/bin/python");
    tools.program(&environment);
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
    /// The outermost one around the working directory.
    repository: Option<PathBuf>,
    visited: HashSet<PathBuf>,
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
        for entry in fs::read_dir(&trail.end).into_iter().flatten().flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_symlink()) && is_executable(&entry.path()) {
                self.program(&entry.path());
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
        if self.layout.shows(&trail.end) {
            return;
        }
        let packages = trail.end.ancestors().filter(|above| above.ends_with("node_modules")).last();
        let installed = |bin: &&Path| bin.ends_with("bin") && bin.with_file_name("lib").is_dir();
        if let Some(packages) = packages {
            self.share(&Trail::of(packages));
        } else if let Some(bin) = trail.end.parent().filter(installed) {
            self.directory(bin);
        }
        self.share(&trail);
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
        let is_interpreter =
            |home: &PathBuf| INTERPRETER_STORES.iter().any(|store| trail.end.starts_with(home.join(store)));
        let leaves = |project: &Path| !trail.end.starts_with(project) && !self.layout.shows(&trail.end);
        let is_suspect =
            |link: &Path| self.layout.is_writable(link) || self.project_of(link).is_some_and(leaves);
        !trail.links.iter().any(|(link, _)| is_suspect(link))
            || self.owners_home.as_ref().is_some_and(is_interpreter)
    }

    /// The repository, or the project's own tools, that `link` lies in.
    fn project_of<'a>(&'a self, link: &'a Path) -> Option<&'a Path> {
        let is_projects_own = |folder: &&Path| {
            PROJECT_TOOLS.iter().any(|name| folder.ends_with(name))
                && !folder.ancestors().any(|above| above.ends_with("lib/node_modules"))
        };
        let repository = self.repository.as_deref().filter(|top| link.starts_with(top));
        repository.or_else(|| link.ancestors().filter(is_projects_own).last())
    }

    /// The owner's home, /tmp and the like are never shared just because `PATH` leads there.
    fn holds_more_than_tools(&self, directory: &Path) -> bool {
        let is_cells_own =
            |(top, mount): (&Path, &Mount)| mount.source(top) != Some(top) && top.starts_with(directory);
        self.layout.mounts().any(is_cells_own)
            || self.owners_home.as_ref().is_some_and(|home| home.starts_with(directory))
    }
}
