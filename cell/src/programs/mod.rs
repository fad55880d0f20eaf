//! Which files a policy's `programs` stand for, and which of them a running process is.
//!
//! Everything is resolved once, before the cell starts, and remembered by device and inode.

mod autoload;
mod claims;
mod elf;
mod file;
mod helpers;
mod hooks;
mod judge;
mod lookup;
mod options;
mod packages;
mod renew;
mod script;
mod startable;
mod taint;

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use cellgate_policy_lang::{Policy, Program, Selector, SelectorKind, printable};

pub(crate) use self::autoload::{Autoloads, HOME_FOLDERS};
pub(crate) use self::file::{FileId, OpenFile};
use self::file::{Found, Pin};
use self::helpers::Helpers;
pub(crate) use self::judge::{Identified, Start};
use self::lookup::Lookup;
pub(crate) use self::lookup::ToolPaths;
pub(crate) use self::packages::Packages;
pub(crate) use self::renew::Circumstances;
use self::script::Interpreter;
pub(crate) use self::startable::Startable;
use crate::executable::first_line;
use crate::view::Layout;

/// `#!/usr/bin/env` puts this program between a tool and its helper scripts.
const ENV: [&str; 2] = ["/usr/bin/env", "/bin/env"];

/// The programs that a policy names, as installed on this host.
#[derive(Default)]
pub struct Programs {
    named: HashMap<FileId, Named>,
    /// Named files that the cell can write. They go by path and content, since it can replace
    /// them and have their inode numbers given to other files.
    replaceable: HashMap<PathBuf, FileId>,
    /// How each named file, interpreter and writable helper was when the cell started: by path if
    /// the cell can write it, and otherwise by identity.
    writable_pins: HashMap<PathBuf, Pin>,
    pins: HashMap<FileId, Pin>,
    helpers: Vec<(Selector, Helpers)>,
    globs: Vec<Selector>,
    /// The paths by which the named files and their interpreters were found.
    files: BTreeSet<PathBuf>,
    missing: Vec<Selector>,
    lookup: Lookup,
}

struct Named {
    selectors: Vec<Selector>,
    /// Present if the file is a script.
    interpreter: Option<Interpreter>,
    is_replaceable: bool,
}

impl Programs {
    /// Resolves the policy's programs as a cell started here would.
    pub fn resolve(policy: &Policy) -> Self {
        Self::within(policy, &Layout::declared(policy).unwrap_or_else(|_| Layout::system()))
    }

    pub(crate) fn within(policy: &Policy, layout: &Layout) -> Self {
        Self::find(policy.selectors(), ToolPaths::of_owner(), layout)
    }

    /// In the container's own files, before any of its code has run.
    pub(crate) fn in_container(selectors: &[Selector], paths: ToolPaths, layout: &Layout) -> Self {
        let mut programs = Self::find(selectors, paths, layout);
        for env in ENV.iter().filter_map(|env| Found::at(layout.root(), env.as_ref())) {
            programs.pin(&env, layout);
        }
        programs
    }

    fn find(selectors: &[Selector], paths: ToolPaths, layout: &Layout) -> Self {
        let mut programs = Self { lookup: Lookup::outside_writable(paths, layout), ..Self::default() };
        for selector in selectors {
            let found = programs.lookup.selector(selector);
            if matches!(selector.kind(), SelectorKind::Glob) {
                programs.globs.push(selector.clone());
            }
            // A package is installed when a cell starts, which says why if that fails.
            if found.is_empty() && !matches!(selector.kind(), SelectorKind::Package(_)) {
                programs.missing.push(selector.clone());
            }
            for file in found {
                programs.add(selector, &file, layout);
            }
        }
        programs
    }

    fn add(&mut self, selector: &Selector, file: &Found, layout: &Layout) {
        // Each of mise's shims is a link to mise itself, which must not count as every program that it manages.
        if lookup::version_manager(&file.path).is_some()
            && file.real.file_name() != file.path.file_name()
            && first_line(&file.outside).is_none()
        {
            self.files.insert(file.path.clone());
            let name = file.path.file_name().unwrap_or_default().to_string_lossy();
            let fallback =
                self.lookup.every(&name).find(|other| lookup::version_manager(&other.path).is_none());
            return fallback.into_iter().for_each(|other| self.add(selector, &other, layout));
        }
        let interpreter = Interpreter::of(file, &self.lookup);
        let helpers = Helpers::of(file, interpreter.is_some(), &self.lookup);
        let interpreters = interpreter.iter().flat_map(|interpreter| &interpreter.files);
        let is_replaceable = layout.is_writable(&file.real);
        // A `#!` line that a cell wrote could name any of the owner's files.
        let is_owners = !layout.may_be_a_cells(&file.real);
        self.files.extend(interpreters.clone().filter(|_| is_owners).chain([file]).map(|it| it.path.clone()));
        interpreters.chain([file]).for_each(|needed| self.pin(needed, layout));
        helpers.writable_files(layout).iter().for_each(|helper| self.pin(helper, layout));
        if !helpers.is_empty() {
            self.helpers.push((selector.clone(), helpers));
        }
        if is_replaceable {
            self.replaceable.insert(file.real.clone(), file.id);
        }
        let named =
            self.named.entry(file.id).or_insert(Named { selectors: Vec::new(), interpreter, is_replaceable });
        if !named.selectors.contains(selector) {
            named.selectors.push(selector.clone());
        }
    }

    fn pin(&mut self, file: &Found, layout: &Layout) {
        if layout.is_writable(&file.real) {
            let pin = if layout.root().is_the_hosts() { Pin::content } else { Pin::untouched };
            self.writable_pins.entry(file.real.clone()).or_insert_with(|| pin(file));
        } else {
            self.pins.insert(file.id, Pin::change_time(file));
        }
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(PathBuf::as_path)
    }

    /// A preset names tools that few hosts have all of, so only the owner's own lines are reported.
    pub(crate) fn warnings(&self, policy: &Policy) -> impl Iterator<Item = String> {
        Self::warnings_about(&self.missing, policy)
    }

    pub(crate) fn warnings_about(missing: &[Selector], policy: &Policy) -> impl Iterator<Item = String> {
        missing.iter().filter_map(|selector| {
            let place = policy.mentions_of(selector).into_iter().next()?;
            let fix = match selector.kind() {
                SelectorKind::Name(_) => {
                    "is not on PATH outside the cell's writable directories; install it or give its path"
                }
                _ => "names no program; install it or correct the path",
            };
            Some(printable(&format!("{place}: `{selector}` matches nothing, because it {fix}")).into_owned())
        })
    }

    /// The selectors that name nothing installed.
    pub fn missing(&self) -> &[Selector] {
        &self.missing
    }

    /// How a cell would see this program if it were started directly. `None` if it is not installed.
    pub fn identify(&self, name_or_path: &str) -> Option<Program> {
        let file = if name_or_path.contains('/') {
            self.lookup.file(name_or_path.as_ref())?
        } else {
            self.lookup.every(name_or_path).next()?
        };
        let matched = self.named.get(&file.id).map(|named| named.selectors.clone()).unwrap_or_default();
        let interpreter = Interpreter::of(&file, &self.lookup).and_then(|it| it.files.into_iter().next());
        Some(match interpreter {
            Some(interpreter) => {
                // A rule that names the interpreter covers every script.
                let general =
                    self.named.get(&interpreter.id).into_iter().flat_map(|named| named.selectors.clone());
                let matched = matched.into_iter().chain(general).collect();
                Program { path: interpreter.real, script: Some(file.real), matched, ..Program::default() }
            }
            None => Program { path: file.real, matched, ..Program::default() },
        })
    }
}

#[cfg(fuzzing)]
pub(crate) fn parse_any(input: &[u8]) {
    elf::loader_of(input);
    let variable = std::os::unix::ffi::OsStringExt::from_vec(input.to_vec());
    taint::by_environment(&[variable], script::Language::of_interpreter("node".as_ref()), &Layout::system());
}
