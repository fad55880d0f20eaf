//! Keeps a cell's text from acting on whatever shows it.

use std::borrow::Cow;
use std::fmt::Write;

use cellgate_policy_lang::printable;

/// The same JSON, with escapes for the controls and invisible characters that JSON lets stand.
pub(crate) fn inert_json(line: &[u8]) -> Cow<'_, [u8]> {
    // A fold, since the compiler makes vector code of it and not of `all`.
    if line.iter().fold(true, |plain, byte| plain & matches!(byte, b' '..=b'~')) {
        return line.into();
    }
    let mut inert = String::with_capacity(line.len());
    for character in String::from_utf8_lossy(line).chars() {
        match printable(character.encode_utf8(&mut [0; 4])) {
            Cow::Borrowed(visible) => inert += visible,
            // In valid JSON these stand only between values.
            Cow::Owned(_) if character < ' ' => inert.push(' '),
            Cow::Owned(_) => {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    write!(inert, "\\u{unit:04x}").unwrap_or_default();
                }
            }
        }
    }
    inert.into_bytes().into()
}

/// `1 record`, `1,204 records`.
pub(crate) fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(count), if count == 1 { "" } else { "s" })
}

/// `1,204`.
pub(crate) fn grouped(count: u64) -> String {
    match count {
        ..1000 => count.to_string(),
        _ => format!("{},{:03}", grouped(count / 1000), count % 1000),
    }
}
