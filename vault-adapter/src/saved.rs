//! A credential as a person saved it: what an editor added is dropped, and what a paste added is named.

const QUOTES: [(char, char); 5] = [('"', '"'), ('\'', '\''), ('`', '`'), ('“', '”'), ('‘', '’')];

/// Why saved text is not taken for a credential. No message holds the text.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
pub enum Flaw {
    /// There is nothing but white space.
    #[error("the value is empty; put the credential there")]
    Empty,
    /// It is not UTF-8.
    #[error("the value is not UTF-8, so it cannot be read as text; save it as UTF-8, not UTF-16")]
    NotText,
    /// It begins and ends with a quote.
    #[error("the value has quotes around it, which would be sent as part of it; remove them")]
    Quoted,
    /// It begins or ends with something that cannot be seen.
    #[error(
        "the value begins or ends with a space or an invisible character, which would be sent as part of it; \
         remove that"
    )]
    Spaced,
}

/// The credential in `saved`, less a byte-order mark and the blank lines around it.
pub fn credential_in(saved: &[u8]) -> Result<&str, Flaw> {
    let text = without_blank_lines(str::from_utf8(saved).map_err(|_| Flaw::NotText)?);
    let visible = text.trim_matches(is_invisible);
    let is_within =
        |&(open, close): &(char, char)| visible.strip_prefix(open).is_some_and(|rest| rest.ends_with(close));
    // PEM and JSON are parsed, not sent, and their parsers skip white space.
    let is_document = visible.starts_with('{') || visible.starts_with("-----BEGIN");
    match visible {
        "" => Err(Flaw::Empty),
        _ if QUOTES.iter().any(is_within) => Err(Flaw::Quoted),
        _ if visible.len() < text.len() && !is_document => Err(Flaw::Spaced),
        _ => Ok(visible),
    }
}

/// Without a byte-order mark too. Spaces on the first and last lines that hold anything are kept.
pub(crate) fn without_blank_lines(text: &str) -> &str {
    let mut text = text.trim_start_matches('\u{feff}');
    while let Some((_, rest)) = text.split_once(['\r', '\n']).filter(|(line, _)| line.trim().is_empty()) {
        text = rest;
    }
    while let Some((rest, _)) = text.rsplit_once(['\r', '\n']).filter(|(_, line)| line.trim().is_empty()) {
        text = rest;
    }
    text
}

fn is_invisible(character: char) -> bool {
    character.is_whitespace() || matches!(character, '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}')
}
