//! Finds the program that a wrapper script hands its arguments to, without running the script.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::bytes::{Captures, Regex};

use crate::executable::is_executable;

/// A longer script is a program of its own.
const MAX_BYTES: u64 = 32 << 10;
const MAX_VALUE: usize = 4096;

/// The usual spellings of the script's own folder, and a variable, with or without a default.
#[expect(clippy::expect_used, reason = "the pattern is a constant")]
static EXPANSION: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?-u)(\$\((?:cd|dirname) .*\$\{?(?:0|BASH_SOURCE)[^/]*\)|`dirname .*\$0`|\$\{0%/\*\})|\$(\w+)|\$\{(\w+)(?::?[-=]([^}]*))?\}")
        .expect("a valid pattern")
});

/// Only lines that pass the arguments on count, and in them only programs: a wrapper may also name a file of keys.
pub(super) fn started_by(script: &Path, home: Option<&Path>) -> Vec<PathBuf> {
    let mut text = String::new();
    let is_read = File::open(script).is_ok_and(|file| file.take(MAX_BYTES).read_to_string(&mut text).is_ok());
    if !is_read || !(text.contains("$@") || text.contains("${@}")) {
        return Vec::new();
    }
    let (folder, home) = (script.parent().unwrap_or(script).to_string_lossy(), home.unwrap_or("/".as_ref()));
    let mut variables = HashMap::from([("HOME".to_owned(), home.to_string_lossy().into_owned())]);
    let mut started = Vec::new();
    for line in text.replace("\\\n", " ").lines().map(str::trim).filter(|line| !line.starts_with('#')) {
        let assignment = line.strip_prefix("export ").unwrap_or(line).split_once('=');
        let is_name = |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        if line.contains("$@") || line.contains("${@}") {
            let words = words(&expand(line, &variables, &folder, 1), home);
            started.extend(words.into_iter().map(PathBuf::from).filter(|path| is_program(path)));
        } else if let Some((name, value)) = assignment.filter(|(name, _)| is_name(name)) {
            let value = words(&expand(value, &variables, &folder, 1), home).into_iter().next();
            variables.extend(value.filter(|it| it.len() < MAX_VALUE).map(|value| (name.to_owned(), value)));
        }
    }
    started
}

fn expand(text: &str, variables: &HashMap<String, String>, folder: &str, depth: usize) -> String {
    // Most lines name no path, and compiling the pattern takes longer than reading a folder of shims.
    if !text.contains('/') && !text.contains("dirname") && variables.len() == 1 {
        return text.to_owned();
    }
    let value = |found: &Captures<'_>| {
        let part = |number: usize| str::from_utf8(found.get(number)?.as_bytes()).ok();
        let default = || part(4).filter(|_| depth > 0).map(|it| expand(it, variables, folder, 0));
        let variable = part(2).or(part(3)).and_then(|name| variables.get(name).cloned());
        part(1).map(|_| folder.to_owned()).or(variable).or_else(default).unwrap_or_else(|| "?".into())
    };
    String::from_utf8_lossy(&EXPANSION.replace_all(text.as_bytes(), value)).into_owned()
}

fn words(line: &str, home: &Path) -> Vec<String> {
    let mut quote = None;
    let ends_word = |letter: char| {
        if matches!(letter, '"' | '\'') && quote.is_none_or(|open| open == letter) {
            quote = quote.xor(Some(letter));
        }
        quote.is_none() && (letter.is_whitespace() || letter == ';')
    };
    let words =
        line.split(ends_word).filter(|word| !word.is_empty()).map(|word| word.replace(['"', '\''], ""));
    words
        .map(|word| word.strip_prefix("~/").map_or(word.clone(), |rest| format!("{}/{rest}", home.display())))
        .collect()
}

fn is_program(path: &Path) -> bool {
    let starts_as_one = || {
        let mut start = [0; 4];
        File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && (start.starts_with(b"#!") || start == *b"\x7fELF")
    };
    let is_given_to_one = || path.extension().is_some_and(|it| is_code(it) && it != "sh") && path.is_file();
    path.is_absolute() && (is_given_to_one() || (is_executable(path) && starts_as_one()))
}

pub(super) fn is_code(extension: &OsStr) -> bool {
    ["cjs", "jar", "js", "mjs", "phar", "pl", "py", "rb", "sh"].iter().any(|known| extension == *known)
}
