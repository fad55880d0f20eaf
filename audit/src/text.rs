//! Text for people, in which nothing that a cell chose can act on whatever shows it.

use std::borrow::Cow;

use cellgate_policy_lang::printable;
use unicode_width::UnicodeWidthStr;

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
                    inert.push_str(&format!("\\u{unit:04x}"));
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

pub(crate) fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

/// `a.example:443`, `[::1]:443`.
pub(crate) fn endpoint(host: &str, port: Option<u16>) -> String {
    match port {
        Some(port) if host.contains(':') => format!("[{host}]:{port}"),
        Some(port) => format!("{host}:{port}"),
        None => host.to_owned(),
    }
}

/// At most `bytes` of `text`, and `…` if there was more.
pub(crate) fn clipped(text: &str, bytes: usize) -> Cow<'_, str> {
    match text.split_at(text.floor_char_boundary(bytes)) {
        (whole, "") => whole.into(),
        (start, _) => format!("{start}…").into(),
    }
}

/// Columns as wide as their widest text so far. One long text does not widen its column for the rest.
#[derive(Default)]
pub(crate) struct Columns(Vec<usize>);

impl Columns {
    const WIDEST: usize = 48;

    pub(crate) fn fit(&mut self, row: &[String]) {
        self.0.resize(self.0.len().max(row.len()), 0);
        for (width, text) in self.0.iter_mut().zip(row) {
            let needed = printable(text).width();
            *width = if needed > Self::WIDEST { *width } else { needed.max(*width) };
        }
    }

    /// Escaped, padded, and without the columns that have always been empty.
    pub(crate) fn line(&self, row: &[String]) -> String {
        let mut line = String::new();
        for (&width, text) in self.0.iter().zip(row).filter(|(width, text)| **width > 0 || !text.is_empty()) {
            let text = printable(text);
            line += &text;
            line.extend(std::iter::repeat_n(' ', width.saturating_sub(text.width()) + 2));
        }
        line.truncate(line.trim_end().len());
        line
    }
}
