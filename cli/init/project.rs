//! Finds and reads a project's files. One that cannot be read is left out, and the owner is told.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use cellgate_cell::Checkout;
use serde_json::Value;
use walkdir::{DirEntry, WalkDir};

/// Reaches `packages/GROUP/NAME/package.json`.
const MAX_DEPTH: usize = 4;
const MAX_ENTRIES: usize = 100_000;
const MAX_MIB: u64 = 64;
/// What is in these says nothing of the project itself.
const FOREIGN: &[&str] = &[
    "build",
    "dist",
    "fixtures",
    "node_modules",
    "site-packages",
    "target",
    "testdata",
    "third_party",
    "vendor",
    "venv",
];

pub(super) struct Project {
    pub(super) root: PathBuf,
    pub(super) checkout: Option<Checkout>,
    /// Relative to the root, those nearest to it first.
    files: Vec<String>,
    problems: RefCell<BTreeSet<String>>,
}

impl Project {
    pub(super) fn at(root: PathBuf, checkout: Option<Checkout>) -> io::Result<Self> {
        let root = root.canonicalize()?;
        let is_own = |entry: &DirEntry| {
            let name = entry.file_name().to_string_lossy();
            let is_foreign =
                name.starts_with('.') || FOREIGN.contains(&&*name) || entry.path().join(".git").exists();
            entry.depth() == 0 || !entry.file_type().is_dir() || !is_foreign
        };
        // A home directory holds many projects, and is none.
        let is_home = std::env::home_dir().is_some_and(|home| home.starts_with(&root));
        let walk = WalkDir::new(&root).max_depth(if is_home { 1 } else { MAX_DEPTH });
        let walk = walk.sort_by_key(|entry| (entry.file_type().is_dir(), entry.file_name().to_owned()));
        let entries: Vec<DirEntry> =
            walk.into_iter().filter_entry(is_own).flatten().take(MAX_ENTRIES).collect();
        let mut files: Vec<String> = (entries.iter().filter(|entry| !entry.file_type().is_dir()))
            .filter_map(|entry| Some(entry.path().strip_prefix(&root).ok()?.to_str()?.to_owned()))
            .collect();
        files.sort_by_key(|file| file.matches('/').count());
        let project = Self { checkout, root, files, problems: RefCell::default() };
        if entries.len() == MAX_ENTRIES {
            project.report("the rest of the project", format_args!("it has more than {MAX_ENTRIES} files"));
        }
        Ok(project)
    }

    /// Each file's path, and its name.
    pub(super) fn files(&self) -> impl Iterator<Item = (&str, &str)> {
        self.files.iter().map(|path| (path.as_str(), path.rsplit('/').next().unwrap_or(path)))
    }

    /// One of the project's files. A link cannot make it one of the owner's.
    pub(super) fn text(&self, file: &str) -> Option<String> {
        let real = self.root.join(file).canonicalize().ok()?;
        if !real.starts_with(&self.root) {
            self.report(file, "it is a link that leads out of the project");
            return None;
        }
        self.checked(file, read(&real))?
    }

    /// One of the owner's own.
    pub(super) fn owners_text(&self, file: &Path) -> Option<String> {
        self.checked(file.display(), read(file))?
    }

    pub(super) fn json(&self, file: &str) -> Option<Value> {
        let text = self.text(file).filter(|text| !text.trim().is_empty())?;
        self.checked(file, serde_json::from_str(&text).map_err(|error| format!("it is not JSON: {error}")))
    }

    /// The parser's own message would quote the line, which may hold a token.
    pub(super) fn toml(&self, file: impl Display, text: &str) -> Option<Value> {
        let line = |at: usize| text.bytes().take(at).filter(|byte| *byte == b'\n').count() + 1;
        let why = |error: toml::de::Error| {
            format!("line {} is not TOML", line(error.span().unwrap_or_default().start))
        };
        self.checked(file, toml::from_str(text).map_err(why))
    }

    /// If git cannot say, it counts as tracked.
    pub(super) fn is_tracked(&self, file: &str) -> bool {
        let Some(checkout) = &self.checkout else { return false };
        self.checked("git's index", checkout.tracked(&[&self.root.join(file)]))
            .is_none_or(|found| !found.is_empty())
    }

    pub(super) fn checked<T>(&self, file: impl Display, result: Result<T, impl Display>) -> Option<T> {
        result.map_err(|why| self.report(file, why)).ok()
    }

    fn report(&self, file: impl Display, why: impl Display) {
        self.problems.borrow_mut().insert(format!("left out {file}: {why}"));
    }

    pub(super) fn take_problems(&self) -> BTreeSet<String> {
        self.problems.take()
    }
}

fn read(file: &Path) -> io::Result<Option<String>> {
    let metadata = match file.metadata() {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        metadata => metadata?,
    };
    if !metadata.is_file() || metadata.len() > MAX_MIB << 20 {
        return Err(io::Error::other(format!("it is not a regular file of at most {MAX_MIB} MiB")));
    }
    let text = io::read_to_string(File::open(file)?.take(MAX_MIB << 20))?;
    if text.contains('\0') {
        return Err(io::Error::other("it is not UTF-8 text"));
    }
    Ok(Some(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")))
}
