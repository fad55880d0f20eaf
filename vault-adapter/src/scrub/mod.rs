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

use self::form::{Escape, Form, LONGEST_SPELLING};
pub(crate) use self::ledger::Ledger;
pub use self::stream::ScrubStream;

/// How many bytes at the start of a form are searched for. The rest is compared only after a hit.
const OPENING: usize = 8;

/// Finds a set of secrets, as they are or in base64, with any byte percent-encoded or JSON-escaped.
pub struct Scrubber {
    forms: Vec<Form>,
    /// The length of the shortest form. Most header values are shorter.
    shortest: usize,
    openings: AhoCorasick,
    /// The bytes that occur in some form's opening.
    in_opening: ByteSet,
    /// The bytes that a match can start with.
    first: ByteSet,
}

/// What one pass over some text found.
struct Scan<'a> {
    /// In order of their starts. They may overlap.
    matches: Vec<(Range<usize>, &'a Form)>,
    /// Where the earliest match that more text could complete starts.
    unfinished: Option<usize>,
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
        Self { forms, shortest, openings, in_opening, first }
    }

    /// A copy of `whole` with every secret masked, or `None` if it holds none.
    pub fn mask(&self, whole: &[u8]) -> Option<Vec<u8>> {
        let matches = self.scan(whole, true).matches;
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

    /// `is_last` says that no text follows, so that nothing is unfinished.
    fn scan(&self, text: &[u8], is_last: bool) -> Scan<'_> {
        let mut scan = Scan { matches: Vec::new(), unfinished: None };
        for start in self.candidates(text, is_last) {
            for form in &self.forms {
                let comparison = form.compare(text.get(start..).unwrap_or_default());
                scan.matches.extend(comparison.complete.map(|length| (start..start + length, form)));
                if comparison.unfinished && !is_last {
                    scan.unfinished.get_or_insert(start);
                }
            }
        }
        scan
    }

    /// Every place where a match could start, in order. A match's opening is either
    /// there in full, or has a first escape, or is cut off by the end of the text.
    fn candidates(&self, text: &[u8], is_last: bool) -> Vec<usize> {
        let mut starts = Vec::new();
        if is_last && text.len() < self.shortest {
            return starts;
        }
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

        if !is_last {
            starts.extend(
                (text.len().saturating_sub(OPENING + LONGEST_SPELLING)..text.len()).filter(could_start),
            );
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
}
