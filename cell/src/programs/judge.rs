//! Decides, when a program starts, which of the policy's programs it is.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cellgate_policy_lang::{Program, Selector};

use super::script::Language;
use super::{Named, OpenFile, Programs, taint};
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

/// Selectors, each with the reason why it cannot be trusted, if there is one.
type Claims = BTreeMap<Selector, Option<String>>;

/// A program, and what it hands down to those that it starts.
#[derive(Default, Eq, PartialEq)]
pub(crate) struct Identified {
    pub(crate) program: Arc<Program>,
    /// For its helpers.
    is: Claims,
    /// For rules with `children`.
    descends: Claims,
}

impl Identified {
    /// The same program, trusted for nothing.
    pub(crate) fn doubted(&self, why: &str) -> Self {
        let doubt = |claims: &Claims| {
            claims.keys().map(|selector| (selector.clone(), Some(why.to_owned()))).collect()
        };
        let program = Program { tainted: Some(why.to_owned()), ..Program::clone(&self.program) };
        Self { program: Arc::new(program), is: doubt(&self.is), descends: doubt(&self.descends) }
    }
}

/// The script that an interpreter was started on.
struct Script<'a> {
    file: OpenFile,
    /// Present if a rule names the script, and this is its interpreter.
    named: Option<&'a Named>,
    /// The cell could swap the file between this look at it and the interpreter's.
    divertible: bool,
}

impl Programs {
    pub(crate) fn judge(&self, start: &Start<'_>, launcher: &Identified, layout: &Layout) -> Identified {
        let script = self.script(start, layout);
        let is = self.claims(start, script.as_ref(), launcher, layout);
        let mut descends = launcher.descends.clone();
        launcher.is.iter().for_each(|(selector, taint)| claim(&mut descends, selector, taint.clone()));

        // Tainted claims only explain a refusal: they are dropped where a sound one exists.
        let strongest = if is.is_empty() { &descends } else { &is };
        let all_tainted = strongest.values().cloned().reduce(|first, next| next.and(first)).flatten();
        let tainted = start.doubt.map(str::to_owned);
        let tainted =
            tainted.or_else(|| taint::by_environment(&start.environment, None, layout)).or(all_tainted);
        let kept = |claims: &Claims| {
            claims
                .iter()
                .filter(|(_, taint)| taint.is_none() || tainted.is_some())
                .map(|(it, _)| it.clone())
                .collect()
        };
        let parent = launcher.program.script.as_ref().unwrap_or(&launcher.program.path);
        // Pid 1 has no path, and `env` would only pad the record.
        let parent = (parent.is_absolute() && !is_env(parent)).then_some(parent);
        let launchers = parent.into_iter().chain(&launcher.program.launchers);
        let program = Program {
            path: start.executable.path.clone(),
            script: script.map(|script| script.file.path),
            launchers: launchers.take(LAUNCHERS_KEPT).cloned().collect(),
            matched: kept(&is),
            descends: kept(&descends),
            tainted: tainted.clone(),
        };
        let identified = Identified { program: Arc::new(program), is, descends };
        match tainted {
            Some(why) => Identified { descends: identified.descends.clone(), ..identified.doubted(&why) },
            None => identified,
        }
    }

    /// The selectors that the program is: by its executable, by its script, or as a helper.
    fn claims(
        &self,
        start: &Start<'_>,
        script: Option<&Script<'_>>,
        launcher: &Identified,
        layout: &Layout,
    ) -> Claims {
        let mut claims = Claims::new();
        let executable = &start.executable;
        let named = self.named(executable).filter(|named| named.interpreter.is_none());
        let by_glob = self
            .globs
            .iter()
            .filter(|glob| glob.matches_path(&executable.path) && executable.is_where_it_seems());
        let own =
            named.iter().flat_map(|named| &named.selectors).chain(by_glob).map(|selector| (selector, None));
        let as_executable: Vec<_> = own.chain(self.as_helper(executable, launcher)).collect();
        let as_script: Vec<_> =
            script.map(|script| self.as_script(script, start, launcher)).unwrap_or_default();
        if as_executable.is_empty() && as_script.is_empty() {
            return claims;
        }

        let executable_taint = self.changed(executable, layout);
        for (selector, inherited) in as_executable {
            claim(&mut claims, selector, executable_taint.clone().or(inherited));
        }
        if let Some(script) = script.filter(|_| !as_script.is_empty()) {
            let script_taint = executable_taint.or_else(|| self.script_taint(script, start, layout));
            for (selector, inherited) in as_script {
                claim(&mut claims, selector, script_taint.clone().or(inherited));
            }
        }
        claims
    }

    fn as_script<'a>(
        &'a self,
        script: &Script<'a>,
        start: &Start<'_>,
        launcher: &'a Identified,
    ) -> Vec<(&'a Selector, Option<String>)> {
        let own = script.named.iter().flat_map(|named| &named.selectors).map(|selector| (selector, None));
        let is_interpreter = Language::of_interpreter(&start.executable.path).is_some()
            && start.executable.is_where_it_seems();
        own.chain(self.as_helper(&script.file, launcher).into_iter().filter(|_| is_interpreter)).collect()
    }

    fn as_helper<'a>(
        &self,
        file: &OpenFile,
        launcher: &'a Identified,
    ) -> Vec<(&'a Selector, Option<String>)> {
        let helps = |selector: &Selector| {
            let mut helpers = self.helpers.iter().filter(|(tool, _)| tool == selector);
            helpers.any(|(_, helpers)| is_env(&file.path) || helpers.include(&file.path))
                && file.is_where_it_seems()
        };
        launcher
            .is
            .iter()
            .filter(|(selector, _)| helps(selector))
            .map(|(it, taint)| (it, taint.clone()))
            .collect()
    }

    fn script(&self, start: &Start<'_>, layout: &Layout) -> Option<Script<'_>> {
        let (executable, arguments) = (start.executable.id, start.arguments.as_slice());
        let plain =
            Language::of_interpreter(&start.executable.path).and_then(|it| it.script_position(arguments));
        let interpreters = self.named.values().filter_map(|named| named.interpreter.as_ref());
        let as_written = interpreters.filter(|it| it.is(executable) && arguments.starts_with(&it.options));
        let mut positions: Vec<usize> = as_written.map(|it| it.options.len()).chain(plain).collect();
        positions.sort_unstable();
        positions.dedup();

        positions.into_iter().find_map(|position| {
            let (options, rest) = arguments.split_at_checked(position)?;
            let argument = rest.first().filter(|argument| !argument.as_encoded_bytes().starts_with(b"-"))?;
            let path = start.directory.join(argument);
            let file = (start.open)(&path)?;
            let runs = |named: &&Named| {
                named
                    .interpreter
                    .as_ref()
                    .is_some_and(|it| it.is(executable) && (plain == Some(position) || it.options == options))
            };
            let named = self.named(&file).filter(runs);
            let trail = layout.trail(&path);
            let divertible = trail.end != file.path || layout.can_divert(&trail);
            (named.is_some() || plain == Some(position)).then_some(Script { file, named, divertible })
        })
    }

    fn script_taint(&self, script: &Script<'_>, start: &Start<'_>, layout: &Layout) -> Option<String> {
        // A script that the cell can write is open to the same swap by any path, so it gains nothing.
        if script.divertible && !layout.is_changeable(&script.file.path) {
            let path = script.file.path.display();
            return Some(format!(
                "it was started through a link that the cell can change; start it as {path}"
            ));
        }
        self.changed(&script.file, layout).or_else(|| {
            taint::by_environment(
                &start.environment,
                Language::of_interpreter(&start.executable.path),
                layout,
            )
        })
    }

    fn named(&self, file: &OpenFile) -> Option<&Named> {
        match self.replaceable.get(&file.path) {
            Some(original) => self.named.get(original),
            None => self.named.get(&file.id).filter(|named| !named.is_replaceable),
        }
    }

    /// Why the file may not be the one that the owner named.
    fn changed(&self, file: &OpenFile, layout: &Layout) -> Option<String> {
        let path = file.path.display();
        match self.writable_pins.get(&file.path).or_else(|| self.pins.get(&file.id)) {
            Some(pin) if pin.holds_for(file) => None,
            Some(_) => Some(format!(
                "{path} has changed since the cell started; if you trust the change, start the cell again"
            )),
            None if layout.is_changeable(&file.path) => Some(format!(
                "the cell can write {path}; install it outside the cell's writable directories, or name it before the cell starts"
            )),
            None => None,
        }
    }
}

/// `#!/usr/bin/env` puts this program between a tool and its helper scripts.
fn is_env(path: &Path) -> bool {
    path == "/usr/bin/env" || path == "/bin/env"
}

/// A sound claim to a selector outranks a tainted one.
fn claim(claims: &mut Claims, selector: &Selector, taint: Option<String>) {
    let held = claims.entry(selector.clone()).or_insert_with(|| taint.clone());
    if taint.is_none() {
        *held = None;
    }
}
