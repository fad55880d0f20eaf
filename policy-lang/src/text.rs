//! Keeps text that a cell chose from acting on the terminal it is shown in.

use std::borrow::Cow;

/// Escapes control characters, and those that reorder or hide text.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_deceptive) {
        return Cow::Borrowed(text);
    }
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if is_deceptive(character) {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    Cow::Owned(shown)
}

pub(crate) fn is_deceptive(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            '\u{ad}' // soft hyphen
            | '\u{61c}' // Arabic letter mark
            | '\u{200b}'..='\u{200f}' // zero-width characters and direction marks
            | '\u{2028}'..='\u{202e}' // line separators, embeddings and overrides
            | '\u{2060}'..='\u{206f}' // invisible operators and isolates
            | '\u{feff}'
            | '\u{e0000}'..='\u{e007f}' // tags
        )
}

/// The known word that `typed` is most likely a misspelling of.
pub(crate) fn closest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    known
        .into_iter()
        .filter(|word| word.len().abs_diff(typed.len()) <= 3)
        .map(|word| (strsim::osa_distance(&typed, &word.to_lowercase()), word))
        .filter(|(distance, word)| *distance <= word.len().div_ceil(3))
        .min()
        .map(|(_, word)| word)
}

/// Joins the items with commas.
pub(crate) fn listed(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// A TOML basic string that reads back as `text`, and shows nothing but visible characters.
pub fn toml_string(text: &str) -> String {
    let mut quoted = String::from('"');
    for character in text.chars() {
        match character {
            '"' | '\\' => quoted.extend(['\\', character]),
            hidden if is_deceptive(hidden) => quoted += &format!("\\U{:08X}", u32::from(hidden)),
            visible => quoted.push(visible),
        }
    }
    quoted + "\""
}

/// A TOML array of strings. Two lists are equal exactly when these are.
pub fn toml_list(items: impl IntoIterator<Item = impl ToString>) -> String {
    format!("[{}]", listed(items.into_iter().map(|item| toml_string(&item.to_string()))))
}

/// One word that a shell reads as `text`.
pub fn shell_string(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
