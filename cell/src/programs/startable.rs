//! `[cell] exec`: the files that may be executed.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use cellgate_policy_lang::{Selector, printable};

use super::elf::loader_of;
use super::file::{FileId, Found, OpenFile};
use super::helpers::Helpers;
use super::lookup::{Lookup, ToolPaths};
use super::script::Interpreter;
use crate::executable::{interpreter_path, is_executable};
use crate::view::{Layout, Root};

/// Linkers put a program's loader within its first page or two.
const HEADER_BYTES: u64 = 16 << 10;

#[derive(Default)]
pub(crate) struct Startable {
    /// The declared programs and their interpreters, by the paths that they were found by.
    found: BTreeSet<PathBuf>,
    /// Those of them that the cell must be shown.
    shared: BTreeSet<PathBuf>,
    files: HashSet<FileId>,
    /// The real paths of helpers, or of directories that hold only them.
    helpers: BTreeSet<PathBuf>,
    /// The kernel executes these for a program. Started alone, one would run any other.
    loaders: Vec<Found>,
    missing: Vec<Selector>,
}

impl Startable {
    pub(crate) fn resolve(declared: &[Selector], layout: &Layout) -> Self {
        let (mut startable, lookup) =
            (Self::default(), Lookup::outside_writable(ToolPaths::of_owner(), layout));
        for selector in declared {
            let found = lookup.selector(selector);
            if found.is_empty() {
                startable.missing.push(selector.clone());
            }
            found.iter().for_each(|program| startable.add_with_needs(program, &lookup, layout));
        }
        startable
    }

    fn add_with_needs(&mut self, program: &Found, lookup: &Lookup, layout: &Layout) {
        let interpreter = Interpreter::of(program, lookup);
        let helpers = Helpers::of(program, interpreter.is_some(), lookup).places;
        // What the `#!` line names may be `env`, which the interpreter's own files leave out.
        let first = interpreter_path(&program.real).and_then(|path| lookup.file(&path));
        for needed in interpreter.iter().flat_map(|interpreter| &interpreter.files).chain(&first) {
            // A `#!` line that a cell wrote could name any of the owner's files.
            self.add(needed, !layout.may_be_a_cells(&program.real));
        }
        self.add(program, true);
        self.loaders.extend(helpers.iter().filter_map(|helper| loader(helper)));
        self.helpers.extend(helpers);
    }

    fn add(&mut self, file: &Found, is_shared: bool) {
        self.found.insert(file.path.clone());
        self.shared.extend(is_shared.then(|| file.path.clone()));
        if self.files.insert(file.id) {
            let is_new = |new: &Found| !self.loaders.iter().any(|known| known.id == new.id);
            self.loaders.extend(loader(&file.real).filter(is_new));
        }
    }

    /// The programs that the cell's view must include.
    pub(crate) fn shared(&self) -> impl Iterator<Item = &Path> {
        self.shared.iter().map(PathBuf::as_path)
    }

    /// Every file that the kernel may execute, and every directory beneath which it may.
    pub(crate) fn paths(&self) -> impl Iterator<Item = &Path> {
        let loaders = self.loaders.iter().map(|loader| &loader.path);
        self.found.iter().chain(&self.helpers).chain(loaders).map(PathBuf::as_path)
    }

    /// A file that nobody may execute is left for the kernel to refuse.
    pub(crate) fn allows(&self, file: &OpenFile) -> bool {
        self.files.contains(&file.id)
            || self.helpers.iter().any(|place| file.path.starts_with(place))
            || (file.is_where_it_seems(&Root::default()) && !is_executable(&file.path))
    }

    pub(crate) fn is_loader(&self, executable: FileId) -> bool {
        !self.files.contains(&executable) && self.loaders.iter().any(|loader| loader.id == executable)
    }

    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        self.missing.iter().map(|selector| {
            let warning = format!(
                "`[cell] exec` lists `{selector}`, which is not installed, or is on PATH only where the cell \
                 can write; install it or give its path"
            );
            printable(&warning).into_owned()
        })
    }
}

fn loader(program: &Path) -> Option<Found> {
    let mut header = Vec::new();
    program.is_file().then(|| File::open(program))?.ok()?.take(HEADER_BYTES).read_to_end(&mut header).ok()?;
    Found::at(&Root::default(), loader_of(&header)?)
}
