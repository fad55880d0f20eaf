//! Text that is sent as it is written, where its author expected something to be filled in.

use crate::diagnostic::Mistake;

const SOURCES: [&str; 6] = ["env:", "file:", "dotenv:", "command:", "store:", "vault:"];

/// Refuses `{secret}`, `${NAME}`, `$NAME`, `env:NAME` and their like.
pub(super) fn check(text: &str, fix: &str) -> Result<(), Mistake> {
    let is_source = SOURCES.iter().any(|source| text.starts_with(source));
    if is_source || has_braced_name(text) || text.split([' ', '=', ':']).any(is_variable) {
        return Err(Mistake::new(
            format!("nothing is filled in here, so `{text}` would be sent as it is"),
            fix,
        ));
    }
    Ok(())
}

/// `$NAME` or `${NAME}`, in capitals. A lower-case `$token` is a real user name at some registries.
pub(super) fn is_variable(word: &str) -> bool {
    word.strip_prefix('$').map(|name| name.trim_matches(['{', '}'])).is_some_and(|name| {
        name.starts_with(|first: char| first.is_ascii_uppercase())
            && name.bytes().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit() || byte == b'_')
    })
}

/// JSON has quotes inside its braces, and a UUID has hyphens, so neither counts.
fn has_braced_name(text: &str) -> bool {
    let mut insides = text.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0.trim()));
    insides.any(|name| {
        !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.".contains(&byte))
    })
}
