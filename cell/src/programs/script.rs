//! Scripts: which interpreter runs one, and which script an interpreter was started on.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use super::file::{FileId, Found};
use super::lookup::Lookup;
use crate::executable::first_line;

/// What is known about one language's interpreters.
pub(super) struct Language {
    /// Without any version number.
    names: &'static [&'static str],
    extensions: &'static [&'static str],
    /// Options that may precede the script: they take no value and run no other code.
    plain_options: &'static [&'static str],
    /// Variables that list files or directories to load code from.
    pub(super) code_paths: &'static [&'static str],
    /// Variables that hold command-line options.
    pub(super) options: &'static [&'static str],
}

const LANGUAGES: &[Language] = &[
    Language {
        names: &["python3", "python", "pypy"],
        extensions: &["py"],
        plain_options: &["-u", "-B", "-E", "-I", "-O", "-OO", "-P", "-s", "-S"],
        code_paths: &["PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONPYCACHEPREFIX"],
        options: &[],
    },
    Language {
        names: &["node", "nodejs", "bun"],
        extensions: &["js", "mjs", "cjs"],
        plain_options: &["--no-warnings", "--no-deprecation", "--enable-source-maps"],
        code_paths: &["NODE_PATH"],
        options: &["NODE_OPTIONS", "BUN_OPTIONS"],
    },
    Language {
        names: &["sh", "bash", "dash", "zsh"],
        extensions: &["sh"],
        plain_options: &["-e", "-u", "-x", "-eu", "-ex"],
        code_paths: &["BASH_ENV", "ZDOTDIR"],
        options: &[],
    },
    Language {
        names: &["perl"],
        extensions: &["pl"],
        plain_options: &["-w", "-T"],
        code_paths: &["PERL5LIB", "PERLLIB"],
        options: &["PERL5OPT"],
    },
    Language {
        names: &["ruby"],
        extensions: &["rb"],
        plain_options: &["-w"],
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
        let is_plain = |argument: &OsString| self.plain_options.iter().any(|option| argument == option);
        arguments.iter().position(|argument| !is_plain(argument))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_option_that_could_run_other_code_is_never_skipped() {
        let position = |interpreter: &str, arguments: &[&str]| {
            let arguments: Vec<OsString> = arguments.iter().map(Into::into).collect();
            Language::of_interpreter(interpreter.as_ref()).unwrap().script_position(&arguments)
        };
        assert_eq!(position("/usr/bin/python3.11", &["-u", "-I", "a.py"]), Some(2));
        assert_eq!(position("/usr/bin/python3.11", &["-c", "a.py"]), Some(0));
        assert_eq!(position("/usr/bin/perl", &["-I", "a.pl", "b.pl"]), Some(0));
        assert_eq!(position("/usr/bin/bash", &["-s", "a.sh"]), Some(0));
        assert!(Language::of_interpreter("/usr/bin/curl".as_ref()).is_none());
    }
}
