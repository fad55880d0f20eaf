//! Scripts: which interpreter runs one, and which script an interpreter was started on.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use super::file::{FileId, Found};
use super::lookup::Lookup;
use super::options::{self, PlainOptions};
use crate::executable::first_line;

/// What is known about one language's interpreters.
pub(super) struct Language {
    /// Without any version number.
    names: &'static [&'static str],
    extensions: &'static [&'static str],
    pub(super) plain_options: &'static PlainOptions,
    /// Variables that list files or directories to load code from.
    pub(super) code_paths: &'static [&'static str],
    /// Variables that hold command-line options.
    pub(super) options: &'static [&'static str],
}

const LANGUAGES: &[Language] = &[
    Language {
        names: &["python3", "python", "pypy"],
        extensions: &["py"],
        plain_options: &options::PYTHON,
        code_paths: &["PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONPYCACHEPREFIX"],
        options: &[],
    },
    Language {
        names: &["node", "nodejs", "bun"],
        extensions: &["js", "mjs", "cjs"],
        plain_options: &options::NODE,
        code_paths: &["NODE_PATH"],
        options: &["NODE_OPTIONS", "BUN_OPTIONS"],
    },
    Language {
        names: &["sh", "bash", "dash", "zsh"],
        extensions: &["sh"],
        plain_options: &options::SHELL,
        code_paths: &["BASH_ENV", "ZDOTDIR"],
        options: &[],
    },
    Language {
        names: &["perl"],
        extensions: &["pl"],
        plain_options: &options::PERL,
        code_paths: &["PERL5LIB", "PERLLIB"],
        options: &["PERL5OPT"],
    },
    Language {
        names: &["ruby"],
        extensions: &["rb"],
        plain_options: &options::RUBY,
        code_paths: &["RUBYLIB", "GEM_HOME", "GEM_PATH", "RUBYGEMS_GEMDEPS", "XDG_DATA_HOME"],
        options: &["RUBYOPT"],
    },
];

impl Language {
    pub(super) fn of_interpreter(path: &Path) -> Option<&'static Self> {
        let name = Self::plain_name(path)?;
        LANGUAGES.iter().find(|language| language.names.contains(&name))
    }

    /// Without any version number.
    pub(super) fn plain_name(interpreter: &Path) -> Option<&str> {
        Some(interpreter.file_name()?.to_str()?.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.'))
    }

    /// Where the script is among an interpreter's arguments, if only plain options precede it.
    pub(super) fn script_position(&self, arguments: &[OsString]) -> Option<usize> {
        Some(self.plain_options.leading(arguments).count).filter(|position| *position < arguments.len())
    }
}

/// What may run a named script.
pub(super) struct Interpreter {
    pub(super) files: Vec<Found>,
    /// What the `#!` line puts before the script.
    pub(super) options: Vec<OsString>,
}

impl Interpreter {
    /// `None` if the file is not a script.
    pub(super) fn of(script: &Found, lookup: &Lookup) -> Option<Self> {
        let with_versions = |file| lookup.with_versions(file);
        let by_name = |name: &str| lookup.every(name).flat_map(with_versions).collect::<Vec<_>>();
        let Some((program, argument)) = first_line(&script.outside) else {
            let extension = script.real.extension().and_then(OsStr::to_str)?;
            let language = LANGUAGES.iter().find(|language| language.extensions.contains(&extension))?;
            return Some(Self {
                files: language.names.iter().flat_map(|name| by_name(name)).collect(),
                options: Vec::new(),
            });
        };
        if program.ends_with("env") {
            let mut words =
                argument.split_whitespace().skip_while(|word| word.starts_with('-') || word.contains('='));
            let files = words.next().map(by_name).unwrap_or_default();
            return Some(Self { files, options: words.map(OsString::from).collect() });
        }
        let options = (!argument.is_empty()).then(|| argument.into()).into_iter().collect();
        Some(Self { files: lookup.file(&program).into_iter().flat_map(with_versions).collect(), options })
    }

    pub(super) fn is(&self, executable: FileId) -> bool {
        self.files.iter().any(|file| file.id == executable)
    }
}
