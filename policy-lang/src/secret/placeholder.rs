//! What a cell holds in place of a secret: the `placeholder` and `file` keys.

use std::path::{Component, Path, PathBuf};

use crate::diagnostic::Mistake;
use crate::syntax::document::Value;

const MARK: &str = "{placeholder}";
const SHORTEST: usize = 8;
const LONGEST: usize = 4096;

/// A file made in the cell's home, for a client that reads its credential from one.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct PlaceholderFile {
    path: PathBuf,
    contents: String,
}

impl PlaceholderFile {
    /// Relative to the cell's home, and within it.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The template, with the placeholder filled in.
    pub fn contents(&self) -> &str {
        &self.contents
    }
}

/// After a mistake, which is reported, this is the default.
pub(super) fn read(name: &str, written: Option<Value<'_>>) -> String {
    let chosen =
        written.and_then(|value| if value.is_table() { shaped(name, value) } else { literal(value) });
    let is_plain = |character: char| character.is_ascii_alphanumeric() || character == '_';
    chosen.unwrap_or_else(|| format!("cellgate-placeholder-{}", name.replace(|other| !is_plain(other), "-")))
}

fn literal(value: Value<'_>) -> Option<String> {
    let text = value.parse(token_text)?;
    if !(SHORTEST..=LONGEST).contains(&text.len()) {
        let fix = format!("use {SHORTEST} to {LONGEST} characters");
        return value.reject(Mistake::new("this placeholder is too short or too long", fix));
    }
    Some(text.to_owned())
}

/// After the prefix come only letters and digits, which every key format admits.
fn shaped(name: &str, value: Value<'_>) -> Option<String> {
    let mut table = value.table()?;
    let (prefix, length) = (table.take("prefix"), table.take("length"));
    table.finish();
    let prefix = prefix.map_or(Some(""), |prefix| prefix.parse(token_text))?;
    let name = name.chars().filter(char::is_ascii_alphanumeric);
    let text = prefix.chars().chain("cellgateplaceholder".chars()).chain(name);
    let Some(length) = length else { return Some(text.collect()) };

    let shortest = prefix.len() + SHORTEST;
    let length = length.parse_number(|digits| {
        digits.parse().ok().filter(|length| (shortest..=LONGEST).contains(length)).ok_or_else(|| {
            let fix = format!("count the prefix too, and give {shortest} to {LONGEST}");
            Mistake::new(format!("a placeholder cannot have {digits} characters"), fix)
        })
    })?;
    Some(text.chain(std::iter::repeat('0')).take(length).collect())
}

/// These need no quoting in a header, a shell word, JSON or TOML.
fn token_text(text: &str) -> Result<&str, Mistake> {
    if !text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._~:+/=".contains(&byte)) {
        return Err(Mistake::new("a placeholder cannot be made of this", "use letters, digits and -._~:+/="));
    }
    Ok(text)
}

pub(super) fn read_file(value: Value<'_>, placeholder: &str) -> Option<PlaceholderFile> {
    if !value.is_table() {
        return Some(PlaceholderFile {
            path: value.parse(path_in_home)?,
            contents: format!("{placeholder}\n"),
        });
    }
    let mut table = value.table()?;
    let path = table.require("path", r#"add path = ".config/TOOL/credentials""#);
    let template = table.require("template", "add the file's text, with {placeholder} where the key goes");
    table.finish();
    let path = path.and_then(|path| path.parse(path_in_home));
    let contents = template?.parse(|text| {
        if text.contains("{secret}") {
            return Err(Mistake::new(
                "the secret is never written into the cell",
                "write {placeholder} there",
            ));
        }
        if !text.contains(MARK) {
            return Err(Mistake::new("this template has no {placeholder}", "write that where the key goes"));
        }
        Ok(text.replace(MARK, placeholder))
    });
    Some(PlaceholderFile { path: path?, contents: contents? })
}

fn path_in_home(text: &str) -> Result<PathBuf, Mistake> {
    let path = Path::new(text.strip_prefix("~/").unwrap_or(text));
    let stays_inside = path.components().all(|part| matches!(part, Component::Normal(_)));
    if !stays_inside || path.file_name().is_none() || text.contains('\0') {
        let fix = r#"write a path relative to it, without "..", as in ".config/TOOL/credentials""#;
        return Err(Mistake::new(format!("`{text}` is not a file in the cell's home"), fix));
    }
    Ok(path.into())
}
