//! Masks secrets in what an origin sends back.
//!
//! A mask is as long as what it covers, so Content-Length, WebSocket and gRPC framing stay valid.

mod form;
mod ledger;
mod stream;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use aho_corasick::{AhoCorasick, Input, MatchKind};

use self::form::{Escape, Form, MAX_SPELLING};
pub(crate) use self::form::{has_base64_mask, is_mask};
use self::ledger::Edition;
pub(crate) use self::ledger::{KnownValues, Speaker};
pub use self::stream::ScrubStream;

/// How many bytes at the start of a form are searched for. The rest is compared only after a hit.
const OPENING: usize = 8;

/// How many bytes at the end of a word are tested at once. In compressed data, one of them is nearly always
/// outside the alphabet.
const GLANCE: usize = 4;

/// How much is searched at a time, once a word is long enough to be a secret.
const STRETCH: usize = 1024;
/// An opening that starts at the end of a stretch has shown itself, or its first escape, this far past it.
const OVERLAP: usize = OPENING + MAX_SPELLING;

/// Includes all that escapes are written with.
const TOKEN_BYTES: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_.+/=%\\";

/// Finds a set of secrets, as they are or in base64, with any byte percent-encoded or JSON-escaped.
pub struct Scrubber {
    forms: Vec<Form>,
    /// The length of the shortest form. Most header values are shorter.
    shortest: usize,
    longest: usize,
    openings: AhoCorasick,
    /// The bytes that occur in some form's opening.
    in_opening: ByteSet,
    /// The bytes that a match can start with.
    first: ByteSet,
    /// The bytes that can occur in a match, and all others that tokens are commonly made of.
    alphabet: ByteSet,
    edition: Option<Edition>,
}

impl Scrubber {
    pub(crate) fn new<'a>(values: impl IntoIterator<Item = &'a str>) -> Self {
        let forms: Vec<_> = values.into_iter().flat_map(Form::all_of).collect();
        let mut openings: Vec<_> = forms.iter().map(|form| form.opening(OPENING)).collect();
        openings.sort_unstable();
        openings.dedup();
        let in_opening = ByteSet::of(openings.iter().copied().flatten());
        let first = ByteSet::of(openings.iter().filter_map(|opening| opening.first()).chain(b"%\\"));
        // Only the leftmost kinds use the vectorised search.
        #[expect(clippy::expect_used, reason = "building fails only beyond two billion states")]
        let openings = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostFirst)
            .build(openings)
            .expect("a few short patterns");
        let shortest = forms.iter().map(Form::length).min().unwrap_or_default();
        let longest = forms.iter().map(Form::length).max().unwrap_or_default();
        let alphabet = ByteSet::of(forms.iter().flat_map(|form| form.opening(usize::MAX)).chain(TOKEN_BYTES));
        Self { forms, shortest, longest, openings, in_opening, first, alphabet, edition: None }
    }

    /// A copy of `whole` with every secret masked, or `None` if it holds none.
    pub fn mask(&self, whole: &[u8]) -> Option<Vec<u8>> {
        let successor = self.successor();
        let matches = successor.as_deref().unwrap_or(self).matches(whole);
        if matches.is_empty() {
            return None;
        }
        let mut masked = whole.to_vec();
        for (range, form) in matches {
            overwrite(&mut masked, range, form.mask());
        }
        Some(masked)
    }

    /// Starts masking content that arrives in pieces.
    pub fn stream(self: &Arc<Self>) -> ScrubStream {
        ScrubStream::new(Arc::clone(self))
    }

    /// Present once a value has been fetched that this one does not know.
    fn successor(&self) -> Option<Arc<Self>> {
        self.edition.as_ref()?.successor()
    }

    /// In order of their starts. They may overlap.
    fn matches(&self, text: &[u8]) -> Vec<(Range<usize>, &Form)> {
        let mut matches = Vec::new();
        for start in self.candidates(text) {
            for form in &self.forms {
                let length = form.compare(text.get(start..).unwrap_or_default()).complete;
                matches.extend(length.map(|length| (start..start + length, form)));
            }
        }
        matches
    }

    /// Where the tail starts that more text might complete to a secret, or else the end of the text.
    ///
    /// The cell can see what is held back. If that were only true prefixes of a secret, it could have
    /// a host echo its guesses and learn the secret a byte at a time. So past its first bytes a tail
    /// is held whether it matches or not, for as long as it has the length and alphabet of a secret.
    fn start_of_suspect_tail(&self, text: &[u8]) -> usize {
        let in_alphabet = |&&byte: &&u8| self.alphabet.contains(byte);
        let word = text.iter().rev().take(self.longest * MAX_SPELLING).take_while(in_alphabet).count();
        let is_suspect = |&start: &usize| {
            let tail = text.get(start..).unwrap_or_default();
            tail.first().is_some_and(|&byte| self.first.contains(byte))
                && self.forms.iter().any(|form| form.may_continue_after(tail))
        };
        (text.len() - word..text.len()).find(is_suspect).unwrap_or(text.len())
    }

    /// Every place where a match could start, in order.
    ///
    /// A match is at least `shortest` bytes, all in the alphabet. Most text has no such word, and looking
    /// backwards from where one would end skips nearly all of it unread.
    fn candidates(&self, text: &[u8]) -> Vec<usize> {
        let (mut starts, mut from) = (Vec::new(), 0);
        while let Some(word) = text.get(from..from + self.shortest.max(1)) {
            if word.last_chunk().is_some_and(|end| !self.alphabet.contains_all(end)) {
                from += word.len() - GLANCE + 1;
            } else if let Some(last_outside) = word.iter().rposition(|&byte| !self.alphabet.contains(byte)) {
                from += last_outside + 1;
            } else {
                let stretch = text.get(from..text.len().min(from + STRETCH + OVERLAP)).unwrap_or_default();
                let found = self.openings_in(stretch).into_iter().filter(|&start| start < STRETCH);
                starts.extend(found.map(|start| from + start));
                from += STRETCH;
            }
        }
        starts
    }

    /// In order. A match's opening is either there in full or has an escape.
    fn openings_in(&self, text: &[u8]) -> Vec<usize> {
        let mut starts = Vec::new();
        let mut from = 0;
        while let Some(found) = self.openings.find(Input::new(text).range(from..)) {
            starts.push(found.start());
            from = found.start() + 1;
        }

        let could_start = |&start: &usize| text.get(start).is_some_and(|&byte| self.first.contains(byte));
        for at in memchr::memchr2_iter(b'%', b'\\', text) {
            if let Escape::Of { byte, .. } = Escape::starting(text.get(at..).unwrap_or_default())
                && self.in_opening.contains(byte)
            {
                starts.extend((at.saturating_sub(OPENING - 1)..=at).filter(could_start));
            }
        }
        if self.in_opening.contains(b' ') {
            for at in memchr::memchr_iter(b'+', text) {
                starts.extend((at.saturating_sub(OPENING - 1)..at).filter(could_start));
            }
        }
        starts.sort_unstable();
        starts.dedup();
        starts
    }
}

impl fmt::Debug for Scrubber {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Scrubber").finish_non_exhaustive()
    }
}

fn overwrite(text: &mut [u8], range: Range<usize>, mask: impl Iterator<Item = u8>) {
    for (byte, replacement) in text.iter_mut().take(range.end).skip(range.start).zip(mask) {
        *byte = replacement;
    }
}

struct ByteSet([bool; 256]);

#[expect(clippy::indexing_slicing, reason = "a byte is below 256")]
impl ByteSet {
    fn of<'a>(bytes: impl Iterator<Item = &'a u8>) -> Self {
        let mut members = [false; 256];
        bytes.for_each(|&byte| members[usize::from(byte)] = true);
        Self(members)
    }

    fn contains(&self, byte: u8) -> bool {
        self.0[usize::from(byte)]
    }

    /// With no branch for each byte, which the processor could not predict.
    fn contains_all(&self, bytes: &[u8; GLANCE]) -> bool {
        bytes.iter().fold(true, |all, &byte| all & self.contains(byte))
    }
}
