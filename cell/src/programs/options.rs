//! The options that may stand between an interpreter and its script: those that make it load no other code.

use std::ffi::OsString;

/// Whether a value is plain.
type Check = fn(&str) -> bool;

pub(super) struct PlainOptions {
    /// Short options without a value, which may be run together.
    letters: &'static str,
    /// Options that are one argument. Each may have `=VALUE`.
    words: &'static [&'static str],
    /// Short options whose value is the rest of the argument, or else the next one.
    with_value: &'static [(char, Check)],
    /// Whether it can be the rest. A shell reads that as more options.
    joins_values: bool,
}

pub(super) const PYTHON: PlainOptions = PlainOptions {
    letters: "bBdEIOPqRsSuv",
    words: &[],
    joins_values: true,
    with_value: &[('W', imports_no_category), ('X', |value| PYTHON_SWITCHES.contains(&name_of(value)))],
};

const PYTHON_SWITCHES: &[&str] = &[
    "cpu_count",
    "dev",
    "faulthandler",
    "frozen_modules",
    "gil",
    "importtime",
    "int_max_str_digits",
    "no_debug_ranges",
    "tracemalloc",
    "utf8",
    "warn_default_encoding",
];

pub(super) const NODE: PlainOptions = PlainOptions {
    letters: "",
    words: &[
        "--disable-proto",
        "--disable-warning",
        "--disallow-code-generation-from-strings",
        "--dns-result-order",
        "--enable-source-maps",
        "--experimental-fetch",
        "--experimental-sqlite",
        "--experimental-strip-types",
        "--experimental-vm-modules",
        "--experimental-websocket",
        "--expose-gc",
        "--frozen-intrinsics",
        "--initial-old-space-size",
        "--jitless",
        "--max-heap-size",
        "--max-http-header-size",
        "--max-old-space-size",
        "--max-old-space-size-percentage",
        "--max-semi-space-size",
        "--no-addons",
        "--no-deprecation",
        "--no-experimental-fetch",
        "--no-network-family-autoselection",
        "--no-node-snapshot",
        "--no-warnings",
        "--pending-deprecation",
        "--stack-size",
        "--stack-trace-limit",
        "--throw-deprecation",
        "--title",
        "--trace-deprecation",
        "--trace-uncaught",
        "--trace-warnings",
        "--unhandled-rejections",
        "--use-bundled-ca",
        "--use-openssl-ca",
        "--use-system-ca",
        "--v8-pool-size",
    ],
    joins_values: false,
    with_value: &[],
};

/// Without `=`, each of these takes the next argument, which only looks like the script.
const NEED_A_VALUE: &[&str] = &[
    "--disable-proto",
    "--disable-warning",
    "--dns-result-order",
    "--max-http-header-size",
    "--max-old-space-size-percentage",
    "--stack-trace-limit",
    "--title",
    "--unhandled-rejections",
    "--v8-pool-size",
    "--initial-old-space-size",
    "--max-heap-size",
    "--max-old-space-size",
    "--max-semi-space-size",
    "--stack-size",
];

pub(super) const SHELL: PlainOptions = PlainOptions {
    letters: "efuvx",
    words: &["--noprofile", "--norc"],
    joins_values: false,
    with_value: &[('o', |value| ["errexit", "nounset", "pipefail"].contains(&value))],
};

pub(super) const PERL: PlainOptions =
    PlainOptions { letters: "tTwWX", words: &[], joins_values: false, with_value: &[] };

pub(super) const RUBY: PlainOptions = PlainOptions {
    letters: "w",
    words: &["-W0", "-W1", "-W2", "--disable-gems", "--enable-frozen-string-literal", "--yjit"],
    joins_values: false,
    with_value: &[],
};

/// What precedes a script.
#[derive(Default)]
pub(super) struct Leading {
    /// In arguments.
    pub(super) count: usize,
    /// The short options among them.
    pub(super) letters: String,
}

impl PlainOptions {
    /// The plain options that `arguments` begin with.
    pub(super) fn leading(&self, arguments: &[OsString]) -> Leading {
        let text = |position: usize| arguments.get(position)?.to_str();
        let mut leading = Leading::default();
        while let Some((taken, letters)) =
            text(leading.count).and_then(|it| self.one(it, text(leading.count + 1)))
        {
            leading.count += taken;
            leading.letters.push_str(letters);
        }
        leading
    }

    /// How many arguments a plain option takes up, and its letters.
    fn one<'a>(&self, option: &'a str, next: Option<&str>) -> Option<(usize, &'a str)> {
        // Node takes either spelling.
        let name = name_of(option).replace('_', "-");
        if self.words.contains(&name.as_str()) {
            let has_value = option.split_once('=').is_some_and(|(_, value)| !value.is_empty());
            let is_whole = if option.contains('=') {
                has_value && name.starts_with("--")
            } else {
                !NEED_A_VALUE.contains(&name.as_str())
            };
            return is_whole.then_some((1, ""));
        }
        let bundle = option.strip_prefix('-').filter(|bundle| !bundle.is_empty())?;
        let rest = bundle.trim_start_matches(|letter| self.letters.contains(letter));
        let letters = bundle.strip_suffix(rest)?;
        if rest.is_empty() {
            return Some((1, letters));
        }
        let (value, is_plain) =
            self.with_value.iter().find_map(|(letter, check)| Some((rest.strip_prefix(*letter)?, check)))?;
        match value {
            "" => is_plain(next?).then_some((2, letters)),
            _ => (self.joins_values && is_plain(value)).then_some((1, letters)),
        }
    }
}

fn name_of(option: &str) -> &str {
    option.split_once('=').map_or(option, |(name, _)| name)
}

/// Python imports the module of a warning filter's category.
pub(super) fn imports_no_category(filter: &str) -> bool {
    filter.split(':').nth(2).is_none_or(|category| !category.contains('.'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_option_that_could_run_other_code_is_never_skipped() {
        for (options, line, count) in [
            (&PYTHON, "-u -I a.py", 2),
            (&PYTHON, "-uE -X utf8 -Wignore -BW error::UserWarning a.py", 6),
            (&PYTHON, "-c a.py", 0),
            (&PYTHON, "-um a.py", 0),
            (&PYTHON, "-ui a.py", 0),
            (&PYTHON, "- a.py", 0),
            (&PYTHON, "-X pycache_prefix=/tmp a.py", 0),
            (&PYTHON, "-W ignore::planted.Warning a.py", 0),
            (&NODE, "--max-old-space-size=4096 --no-warnings=DEP0040 --max_semi_space_size=8 a.js", 3),
            (&NODE, "--title a.js b.js", 0),
            (&NODE, "--title= a.js b.js", 0),
            (&NODE, "--no-warnings --require=./b.js a.js", 1),
            (&NODE, "--preserve-symlinks a.js", 0),
            (&PERL, "-I a.pl b.pl", 0),
            (&SHELL, "-euo pipefail -x a.sh", 3),
            (&SHELL, "-onounset a.sh", 0),
            (&SHELL, "-es a.sh", 0),
        ] {
            let arguments: Vec<OsString> = line.split(' ').map(Into::into).collect();
            assert_eq!(options.leading(&arguments).count, count, "{line}");
        }
    }
}
