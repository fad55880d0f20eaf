//! Replaces the credentials in a file's text, and leaves the rest as it is. Nothing here touches a file.
//!
//! A value that the policy declares becomes its placeholder, which works. Any other credential becomes
//! filler of the same length, so that git, which compares sizes first, sees no change.

mod copies;
mod formats;
mod names;
mod spans;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

use bstr::ByteSlice;

pub use self::copies::CopyMasker;
pub(crate) use self::formats::Format;
use self::spans::{Span, Treatment};

const FILLER: &[u8] = b"cellgate-masked-";

/// Gives a text with placeholders for the policy's secrets, or `None` if it holds none.
pub type WithPlaceholders = Arc<dyn Fn(&[u8]) -> Option<Vec<u8>> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Masker {
    /// Missing if this machine holds no secret.
    declared: Option<WithPlaceholders>,
    placeholders: Vec<String>,
}

impl Masker {
    pub(crate) fn new(declared: Option<WithPlaceholders>, placeholders: Vec<String>) -> Self {
        Self { declared, placeholders }
    }

    pub(crate) fn knows_secrets(&self) -> bool {
        self.declared.is_some()
    }

    /// Masks only what the policy declares.
    pub(crate) fn declared(&self, text: &[u8]) -> Option<Vec<u8>> {
        self.declared.as_ref()?(text)
    }

    /// Whether a secret of the policy is in `text`, however short it is.
    pub(crate) fn finds_declared(&self, format: Format, text: &[u8]) -> bool {
        let is_declared =
            |span: &Span| text.get(span.range.clone()).is_some_and(|it| self.declared(it).is_some());
        self.declared(text).is_some() || spans::find(format, text).iter().any(is_declared)
    }

    /// Whether a credential file has a token whose prefix names its issuer.
    pub(crate) fn finds_token(&self, format: Format, text: &[u8]) -> bool {
        format.is_for_credentials() && spans::tokens(text).any(|token| !self.is_placeholder(token))
    }

    /// `None` if there is nothing to mask.
    pub(crate) fn mask(&self, format: Format, text: &[u8]) -> Option<Vec<u8>> {
        // UTF-16, or an editor's swap file: its values cannot be told from the rest.
        if format == Format::Secret || (format.is_for_credentials() && text.contains(&0)) {
            return (!text.is_empty())
                .then(|| self.declared(text.trim_ascii()).unwrap_or_else(|| filler(text)));
        }
        let declared = self.declared(text);
        Some(self.mask_spans(format, declared.as_deref().unwrap_or(text))).filter(|masked| masked != text)
    }

    fn mask_spans(&self, format: Format, text: &[u8]) -> Vec<u8> {
        let placeholders =
            self.placeholders.iter().flat_map(|it| text.find_iter(it).map(|at| at..at + it.len()));
        let placeholders: Vec<Range<usize>> = placeholders.collect();
        let (mut masked, mut done) = (Vec::with_capacity(text.len()), 0);
        for Span { range, treatment } in spans::find(format, text) {
            let (Some(before), Some(value)) = (text.get(done..range.start), text.get(range.clone())) else {
                continue;
            };
            // A scheme such as `Bearer` may stand before a placeholder. Anything else could be another credential.
            let last_word = range.end - value.rsplit(u8::is_ascii_whitespace).next().unwrap_or(value).len();
            let is_placeholder = placeholders.iter().any(|it| it.start <= last_word && range.end <= it.end);
            let replacement = match treatment {
                Treatment::Removed => Some(Vec::new()),
                _ if is_placeholder => None,
                Treatment::MaskedIfDeclared => self.declared(value),
                Treatment::Masked => Some(self.declared(value).unwrap_or_else(|| filler(value))),
            };
            if let Some(replacement) = replacement {
                masked.extend_from_slice(before);
                masked.extend(replacement);
                done = range.end;
            }
        }
        masked.extend_from_slice(text.get(done..).unwrap_or_default());
        masked
    }

    pub(crate) fn has_placeholder(&self, text: &[u8]) -> bool {
        self.placeholders.iter().any(|placeholder| text.contains_str(placeholder))
    }

    fn is_placeholder(&self, value: &[u8]) -> bool {
        self.placeholders.iter().any(|placeholder| placeholder.as_bytes() == value)
    }
}

/// Keeps line breaks, written out or escaped, so that the file's shape stays.
fn filler(value: &[u8]) -> Vec<u8> {
    let opening = if value.len() >= FILLER.len() { FILLER } else { &[] };
    let mut letters = opening.iter().copied().chain(std::iter::repeat(b'x'));
    let is_break = |at: usize| matches!(value.get(at..), Some([b'\\', b'n', ..]));
    let fill = |(at, &byte): (usize, &u8)| {
        let is_kept =
            matches!(byte, b'\n' | b'\r') || is_break(at) || at.checked_sub(1).is_some_and(is_break);
        if is_kept { byte } else { letters.next().unwrap_or(b'x') }
    };
    value.iter().enumerate().map(fill).collect()
}

#[cfg(fuzzing)]
pub(crate) fn parse_any(input: &[u8]) {
    let masker = Masker::new(None, Vec::new());
    for format in [Format::Dotenv, Format::Settings, Format::Netrc, Format::Pgpass, Format::Key] {
        assert!(masker.mask(format, input).is_none_or(|masked| masked.len() == input.len()));
    }
    masker.mask(Format::GitSettings, input);
}
