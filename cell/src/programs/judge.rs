//! Decides, when a program starts, which of the policy's programs it is.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cellgate_policy_lang::Program;

use super::claims::{Claims, Taint};
use super::file::{FileId, Found};
use super::script::Language;
use super::{ENV, Named, OpenFile, Programs, taint};
use crate::view::Layout;

/// How many launchers a record names. A rule's `children` reach any depth.
const LAUNCHERS_KEPT: usize = 16;

/// A program as it was before any of its own code ran.
pub(crate) struct Start<'a> {
    pub(crate) executable: OpenFile,
    /// Without the program's own name.
    pub(crate) arguments: Vec<OsString>,
    pub(crate) environment: Vec<OsString>,
    pub(crate) directory: PathBuf,
    /// Opens an absolute path as the process would.
    pub(crate) open: &'a dyn Fn(&Path) -> Option<OpenFile>,
    /// Why the above may not be the whole truth.
    pub(crate) doubt: Option<&'static str>,
}

/// A program, and what it hands down to those that it starts.
#[derive(Default, Eq, PartialEq)]
pub(crate) struct Identified {
    pub(crate) program: Arc<Program>,
    /// For its helpers.
    is: Claims,
    /// Those of `is` that do not depend on its script.
    as_executable: Claims,
    /// For rules with `children`.
    descends: Claims,
    /// Present if its executable is a copy of its launcher's.
    copy: Option<Copied>,
}

#[derive(Clone, Eq, PartialEq)]
struct Copied {
    id: FileId,
    original: PathBuf,
}

impl Identified {
    /// The same program, trusted for nothing.
    pub(crate) fn doubted(&self, why: &str) -> Self {
        let doubt = |claims: &Claims| claims.clone().checked(|| Some(why.to_owned()));
        let program = Program { tainted: Some(why.to_owned()), ..Program::clone(&self.program) };
        Self {
            program: Arc::new(program),
            is: doubt(&self.is),
            as_executable: doubt(&self.as_executable),
            descends: doubt(&self.descends),
            copy: self.copy.clone(),
        }
    }

    /// Its script, if a rule would take it for more than its interpreter.
    pub(crate) fn trusted_script(&self) -> Option<&Path> {
        self.program
            .script
            .as_deref()
            .filter(|_| self.is.selectors(false) != self.as_executable.selectors(false))
    }

    /// The same program, no longer trusted to be running only its script.
    pub(crate) fn with_script_doubted(&self, why: &str) -> Self {
        let is = self.is.clone().checked(|| Some(why.to_owned())).and(self.as_executable.clone());
        let tainted = is.shared_taint();
        let (matched, descends) =
            (is.selectors(tainted.is_some()), self.descends.selectors(tainted.is_some()));
        let program = Arc::new(Program { matched, descends, tainted, ..Program::clone(&self.program) });
        Self {
            program,
            is,
            as_executable: self.as_executable.clone(),
            descends: self.descends.clone(),
            copy: self.copy.clone(),
        }
    }

    /// The launchers of a program that this one starts.
    fn lineage(&self) -> Vec<PathBuf> {
        let own = self.program.script.as_ref().unwrap_or(&self.program.path);
        // Pid 1 has no path, and `env` would only pad the record.
        let own = (own.is_absolute() && !is_env(own)).then_some(own);
        own.into_iter().chain(&self.program.launchers).take(LAUNCHERS_KEPT).cloned().collect()
    }
}

impl Programs {
    pub(crate) fn judge(&self, start: &Start<'_>, launcher: &Identified, layout: &Layout) -> Identified {
        let language = Language::of_interpreter(&start.executable.path);
        let case = Case { programs: self, start, language, launcher, layout };
        let script = case.script();
        let own_taint = start.doubt.map(str::to_owned);
        let own_taint = own_taint.or_else(|| taint::by_environment(&start.environment, None, layout));

        let (as_executable, copy) = (case.executable_claims(), case.copy());
        let as_copy = launcher.as_executable.only(|_| copy.is_some()).checked(|| own_taint.clone());
        let is = as_executable
            .clone()
            .and(script.as_ref().map(|script| case.script_claims(script)).unwrap_or_default())
            .checked(|| own_taint.clone().or_else(|| case.changed(&start.executable)))
            .and(as_copy.clone());
        let as_executable = is.only(|selector| as_executable.has(selector) || as_copy.has(selector));
        let descends = launcher.descends.clone().and(launcher.is.clone());

        // Tainted claims only explain a refusal, so they are left out where a sound one exists.
        let tainted = own_taint.or_else(|| if is.is_empty() { &descends } else { &is }.shared_taint());
        let program = Program {
            path: start.executable.path.clone(),
            script: script.map(|script| script.file.path),
            launchers: launcher.lineage(),
            matched: is.selectors(tainted.is_some()),
            descends: descends.selectors(tainted.is_some()),
            tainted,
        };
        Identified { program: Arc::new(program), is, as_executable, descends, copy }
    }
}

/// One start of one program.
struct Case<'a> {
    programs: &'a Programs,
    start: &'a Start<'a>,
    /// Present if the executable has the name of an interpreter.
    language: Option<&'static Language>,
    launcher: &'a Identified,
    layout: &'a Layout,
}

/// The script that an interpreter was started on.
struct Script<'a> {
    file: OpenFile,
    /// As the interpreter was given it.
    argument: PathBuf,
    /// Present if a rule names the script, and this is its interpreter.
    named: Option<&'a Named>,
}

impl<'a> Case<'a> {
    fn executable_claims(&self) -> Claims {
        let file = &self.start.executable;
        let named = self.named(file).filter(|named| named.interpreter.is_none());
        let globs = self.programs.globs.iter();
        let globs =
            globs.filter(|glob| glob.matches_path(&file.path) && file.is_where_it_seems(self.layout.root()));
        Claims::sound(named.iter().flat_map(|named| &named.selectors).chain(globs))
            .and(self.helper_claims(file))
    }

    /// A program may install a copy of itself in its home, and start that. The kernel lets
    /// nobody write to a file that is running, so it stays what it is found to be here.
    fn copy(&self) -> Option<Copied> {
        let (file, launcher) = (&self.start.executable, self.launcher);
        let (home, project) = (self.layout.home(), self.layout.start());
        let is_in_home =
            file.path.starts_with(home) && (home.starts_with(project) || !file.path.starts_with(project));
        if launcher.as_executable.is_empty() || !is_in_home || !self.layout.is_changeable(&file.path) {
            return None;
        }
        if let Some(same) = launcher.copy.as_ref().filter(|copy| copy.id == file.id) {
            return Some(same.clone());
        }
        let original = launcher.copy.as_ref().map_or(&launcher.program.path, |copy| &copy.original);
        let is_identical = match self.programs.writable_pins.get(original) {
            Some(pin) => pin.holds_for(file),
            None if self.layout.is_changeable(original) => false,
            None => Found::at(self.layout.root(), original).is_some_and(|it| file.has_content_of(&it)),
        };
        (is_identical && file.is_the_same_anywhere())
            .then(|| Copied { id: file.id, original: original.clone() })
    }

    fn script_claims(&self, script: &Script<'_>) -> Claims {
        let mut claims = Claims::sound(script.named.iter().flat_map(|named| &named.selectors));
        if self.language.is_some() && self.start.executable.is_where_it_seems(self.layout.root()) {
            claims = claims.and(self.helper_claims(&script.file));
        }
        claims.checked(|| {
            self.divertible(script)
                .or_else(|| self.changed(&script.file))
                .or_else(|| taint::by_environment(&self.start.environment, self.language, self.layout))
        })
    }

    /// The launcher's claims, for each tool that `file` is a helper of.
    fn helper_claims(&self, file: &OpenFile) -> Claims {
        self.launcher.is.only(|selector| {
            let mut helpers = self.programs.helpers.iter().filter(|(tool, _)| tool == selector);
            helpers.any(|(_, helpers)| is_env(&file.path) || helpers.include(&file.path))
                && file.is_where_it_seems(self.layout.root())
        })
    }

    /// The script follows options that are known to be plain, or those on its own `#!` line.
    fn script(&self) -> Option<Script<'a>> {
        let (executable, arguments) = (self.start.executable.id, self.start.arguments.as_slice());
        let plain = self.language.and_then(|language| language.script_position(arguments));
        let interpreters = self.programs.named.values().filter_map(|named| named.interpreter.as_ref());
        let as_written = interpreters.filter(|it| it.is(executable) && arguments.starts_with(&it.options));
        let positions: BTreeSet<usize> = as_written.map(|it| it.options.len()).chain(plain).collect();

        positions.into_iter().find_map(|position| {
            let (options, rest) = arguments.split_at_checked(position)?;
            let argument = rest.first().filter(|argument| !argument.as_encoded_bytes().starts_with(b"-"))?;
            let argument = self.start.directory.join(argument);
            let file = (self.start.open)(&argument)?;
            let is_plain = plain == Some(position);
            let named = self.named(&file).filter(|named| {
                named
                    .interpreter
                    .as_ref()
                    .is_some_and(|it| it.is(executable) && (is_plain || it.options == options))
            });
            (named.is_some() || is_plain).then_some(Script { file, argument, named })
        })
    }

    /// The cell could swap the script between this look at it and the interpreter's.
    fn divertible(&self, script: &Script<'_>) -> Taint {
        let (path, trail) = (&script.file.path, self.layout.trail(&script.argument));
        // A script that the cell can write is open to that by any path, so its own would be no remedy.
        let is_at_risk =
            !self.layout.is_changeable(path) && (trail.end != *path || self.layout.can_divert(&trail));
        is_at_risk.then(|| {
            format!("it was started through a link that the cell can change; start it as {}", path.display())
        })
    }

    /// Why the file may not be the one that the owner named.
    fn changed(&self, file: &OpenFile) -> Taint {
        let path = file.path.display();
        match self.programs.writable_pins.get(&file.path).or_else(|| self.programs.pins.get(&file.id)) {
            Some(pin) if pin.holds_for(file) => None,
            Some(_) => Some(format!(
                "{path} has changed since the cell started; if you trust the change, start the cell again"
            )),
            None if self.layout.is_changeable(&file.path) => Some(format!(
                "the cell could have written {path}; if you trust it, start the cell again, \
                 or install it outside the cell's writable directories"
            )),
            None => None,
        }
    }

    fn named(&self, file: &OpenFile) -> Option<&'a Named> {
        let Programs { named, replaceable, .. } = self.programs;
        match replaceable.get(&file.path) {
            Some(original) => named.get(original),
            None => named.get(&file.id).filter(|named| !named.is_replaceable),
        }
    }
}

fn is_env(path: &Path) -> bool {
    ENV.iter().any(|env| path == *env)
}
