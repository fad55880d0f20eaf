//! Reads as much of a runc command line as cellgate acts on.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::error::Problem;

/// Commands that start no process.
const PASSED_ON: &[&str] = &[
    "delete", "events", "features", "help", "kill", "list", "pause", "ps", "resume", "spec", "start",
    "state", "update",
];
/// Options whose value may be the next word.
const WITH_VALUE: &[&str] = &[
    "additional-gids",
    "apparmor",
    "b",
    "bundle",
    "c",
    "cap",
    "cgroup",
    "console-socket",
    "criu",
    "cwd",
    "e",
    "env",
    "g",
    "log",
    "log-format",
    "p",
    "pid-file",
    "pidfd-socket",
    "preserve-fds",
    "process",
    "process-label",
    "root",
    "rootless",
    "u",
    "user",
];

#[derive(Debug, Eq, PartialEq)]
pub(crate) struct Invocation {
    /// The words before the command.
    pub(crate) global: Vec<OsString>,
    /// Where the engine looks for an error, if it wants it as JSON.
    pub(crate) json_log: Option<PathBuf>,
    pub(crate) action: Action,
}

#[derive(Debug, Eq, PartialEq)]
pub(crate) enum Action {
    /// `create` or `run`. `words` are the command and its options, less the bundle and the id.
    Create {
        id: String,
        bundle: PathBuf,
        words: Vec<OsString>,
    },
    Exec {
        id: String,
        process: Option<PathBuf>,
    },
    PassOn,
}

/// One option, and the words that spelled it.
struct Flag<'a> {
    name: &'a str,
    value: Option<&'a str>,
    words: &'a [OsString],
}

impl Invocation {
    /// What is not understood is refused: it might start a container unconfined.
    pub(crate) fn parse(words: &[OsString]) -> Result<Self, Problem> {
        let (flags, rest) = leading_flags(words)?;
        let wants_json = value(&flags, &["log-format"]) == Some("json");
        let json_log = value(&flags, &["log"]).filter(|_| wants_json).map(PathBuf::from);
        let action = match rest.split_first() {
            None => Action::PassOn,
            Some((command, _)) if PASSED_ON.iter().any(|known| command == known) => Action::PassOn,
            Some((command, rest)) if command == "create" || command == "run" => {
                Action::create(command, rest)?
            }
            Some((command, rest)) if command == "exec" => Action::exec(rest)?,
            Some((command, _)) => return Err(Problem::Unsupported(command.display().to_string())),
        };
        Ok(Self { global: flags.iter().flat_map(|flag| flag.words).cloned().collect(), json_log, action })
    }
}

impl Action {
    fn create(command: &OsString, words: &[OsString]) -> Result<Self, Problem> {
        const BUNDLE: &[&str] = &["b", "bundle"];
        let (mut flags, rest) = leading_flags(words)?;
        let (id, rest) = rest.split_first().ok_or(Problem::Usage)?;
        let (later, []) = leading_flags(rest)? else { return Err(Problem::Usage) };
        flags.extend(later);
        let kept = flags.iter().filter(|flag| !BUNDLE.contains(&flag.name)).flat_map(|flag| flag.words);
        Ok(Self::Create {
            id: id.to_str().ok_or(Problem::Usage)?.to_owned(),
            bundle: value(&flags, BUNDLE).unwrap_or(".").into(),
            words: [command].into_iter().chain(kept).cloned().collect(),
        })
    }

    fn exec(words: &[OsString]) -> Result<Self, Problem> {
        let (flags, rest) = leading_flags(words)?;
        if value(&flags, &["c", "cap"]).is_some() {
            return Err(Problem::Unsupported("exec --cap".into()));
        }
        let id = rest.first().and_then(|id| id.to_str()).ok_or(Problem::Usage)?;
        Ok(Self::Exec { id: id.to_owned(), process: value(&flags, &["p", "process"]).map(PathBuf::from) })
    }
}

fn leading_flags(mut words: &[OsString]) -> Result<(Vec<Flag<'_>>, &[OsString]), Problem> {
    let mut flags = Vec::new();
    while let Some(word) = words.first().filter(|word| word.as_encoded_bytes().starts_with(b"-")) {
        let word = word.to_str().ok_or(Problem::Usage)?.trim_start_matches('-');
        let (name, value, length) = match word.split_once('=') {
            Some((name, value)) => (name, Some(value), 1),
            None if WITH_VALUE.contains(&word) => {
                (word, Some(words.get(1).and_then(|value| value.to_str()).ok_or(Problem::Usage)?), 2)
            }
            None => (word, None, 1),
        };
        let (spelling, rest) = words.split_at(length);
        flags.push(Flag { name, value, words: spelling });
        words = rest;
    }
    Ok((flags, words))
}

fn value<'a>(flags: &[Flag<'a>], names: &[&str]) -> Option<&'a str> {
    flags.iter().rfind(|flag| names.contains(&flag.name))?.value
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<OsString> {
        line.split(' ').map(Into::into).collect()
    }

    #[test]
    fn the_bundle_is_found_however_it_is_spelled() {
        for line in ["-b /x --pid-file p one", "--bundle=/x --pid-file p one", "--pid-file p one -bundle /x"]
        {
            let parsed =
                Invocation::parse(&words(&format!("--root run --log l --log-format=json create {line}")));
            let expected = Invocation {
                global: words("--root run --log l --log-format=json"),
                json_log: Some("l".into()),
                action: Action::Create {
                    id: "one".into(),
                    bundle: "/x".into(),
                    words: words("create --pid-file p"),
                },
            };
            assert_eq!(parsed.unwrap(), expected, "{line}");
        }
    }

    #[test]
    fn what_could_start_a_process_unconfined_is_refused() {
        for line in
            ["restore one", "--new-option value create one", "create one two", "exec -c CAP_NET_RAW one sh"]
        {
            assert!(Invocation::parse(&words(line)).is_err(), "{line}");
        }
        for line in ["--version", "--root r delete --force one"] {
            assert_eq!(Invocation::parse(&words(line)).unwrap().action, Action::PassOn);
        }
    }
}
