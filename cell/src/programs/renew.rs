//! Takes in the programs that a new policy names, while the cell runs.
//!
//! The cell has had time to prepare for this, so nothing that it could have touched is believed.

use std::ffi::OsString;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use cellgate_policy_lang::{Program, Selector, SelectorKind, printable};

use super::file::Found;
use super::script::{Interpreter, Language};
use super::{Autoloads, Identified, OpenFile, Programs, Start, taint};
use crate::view::{Layout, Trail};

/// Enough for an interpreter's options and its script.
const ARGUMENTS_KEPT: usize = 16;
const MAX_ARGUMENT: usize = 4096;

impl Programs {
    /// Adds the selectors that are new, and says which of them cannot take effect. The rest keep their files.
    pub(crate) fn adopt(
        &mut self,
        selectors: &[Selector],
        layout: &Layout,
        started: SystemTime,
    ) -> Vec<String> {
        let named = self.named.values().flat_map(|named| &named.selectors);
        let known: Vec<Selector> = named.chain(&self.globs).cloned().collect();
        let writable_pins = std::mem::take(&mut self.writable_pins);
        let pins = std::mem::take(&mut self.pins);

        let mut warnings = Vec::new();
        self.missing.clear();
        for selector in selectors.iter().filter(|selector| !known.contains(selector)) {
            if matches!(selector.kind(), SelectorKind::Package(_)) {
                warnings.push(format!("`{selector}` is provided when a cell starts; start the cell again"));
                continue;
            }
            if matches!(selector.kind(), SelectorKind::Glob) {
                self.globs.push(selector.clone());
            }
            let found = self.lookup.selector(selector);
            if found.is_empty() {
                self.missing.push(selector.clone());
            }
            let doubtful = found.iter().filter(|file| !self.add_late(selector, file, layout, started));
            if let Some(file) = doubtful.last() {
                let warning = format!(
                    "`{selector}` does not match {}, because the cell could have changed it; \
                     if you trust it, start the cell again",
                    file.path.display()
                );
                warnings.push(printable(&warning).into_owned());
            }
        }

        self.writable_pins = writable_pins;
        self.pins.extend(pins);
        warnings
    }

    /// False if the file cannot be trusted.
    fn add_late(&mut self, selector: &Selector, file: &Found, layout: &Layout, started: SystemTime) -> bool {
        let is_direct =
            |path: &Path| !Trail::under(layout.root(), path).detours().any(|step| layout.is_writable(step));
        // Another name for a file that was pinned at the start.
        if let Some(named) = self.replaceable.get(&file.path).and_then(|id| self.named.get_mut(id)) {
            named.selectors.push(selector.clone());
            return true;
        }
        let is_sound = |file: &Found| {
            is_direct(&file.path)
                && !layout.is_writable(&file.real)
                && !was_rewritten(&file.metadata, started)
        };
        let has_sound_interpreter =
            || Interpreter::of(file, &self.lookup).is_none_or(|it| it.files.iter().all(is_sound));
        let is_trusted = is_sound(file) && has_sound_interpreter();
        if is_trusted {
            self.add(selector, file, layout);
        }
        is_trusted
    }
}

/// A read-only file may have a hard link where the cell can write. One that is new has none.
fn was_rewritten(file: &Metadata, started: SystemTime) -> bool {
    let changed = Duration::new(file.ctime().unsigned_abs(), file.ctime_nsec().try_into().unwrap_or(0));
    SystemTime::UNIX_EPOCH + changed >= started && !file.created().is_ok_and(|born| born >= started)
}

/// What is needed to judge a running program again, under a later policy.
pub(crate) struct Circumstances {
    /// Empty unless it was started on a script that could be trusted then and cannot have changed since.
    arguments: Vec<OsString>,
    directory: PathBuf,
    launcher: Arc<Identified>,
}

impl Circumstances {
    pub(crate) fn of(
        start: Start<'_>,
        verdict: &Program,
        launcher: Arc<Identified>,
        layout: &Layout,
        is_watched: bool,
    ) -> Self {
        let language = Language::of_interpreter(&start.executable.path);
        let has_fixed_script = verdict.script.as_ref().is_some_and(|script| !layout.is_changeable(script))
            && (is_watched || !Autoloads::apply_to(&start.executable.path))
            && taint::by_environment(&start.environment, language, layout).is_none();
        let kept = start.arguments.into_iter().take(if has_fixed_script { ARGUMENTS_KEPT } else { 0 });
        let arguments = kept.take_while(|argument| argument.len() <= MAX_ARGUMENT).collect();
        Self { arguments, directory: start.directory, launcher }
    }

    pub(crate) fn without_script(&self) -> Self {
        Self {
            arguments: Vec::new(),
            directory: self.directory.clone(),
            launcher: Arc::clone(&self.launcher),
        }
    }

    /// `None` if the earlier verdict stands. A taint is never lifted, and no claim is lost.
    pub(crate) fn judge_again(
        &self,
        earlier: &Program,
        executable: OpenFile,
        open: &dyn Fn(&Path) -> Option<OpenFile>,
        programs: &Programs,
        layout: &Layout,
    ) -> Option<Identified> {
        let (arguments, directory) = (self.arguments.clone(), self.directory.clone());
        let start = Start { executable, arguments, environment: Vec::new(), directory, open, doubt: None };
        let mut renewed = programs.judge(&start, &self.launcher, layout);
        let program = Arc::make_mut(&mut renewed.program);
        let is_sound = earlier.tainted.is_none()
            && program.path == earlier.path
            && (program.script.is_none() || program.script == earlier.script)
            && earlier.matched.iter().all(|selector| program.matched.contains(selector));
        program.script.clone_from(&earlier.script);
        is_sound.then_some(renewed)
    }
}
