//! Masking across the boundaries of chunks.

use std::sync::Arc;
use std::{fmt, mem};

use bytes::Bytes;

use super::{Scrubber, overwrite};

/// Masks content that arrives in pieces. However it is cut, the result is that of [`Scrubber::mask`].
pub struct ScrubStream {
    scrubber: Arc<Scrubber>,
    /// The tail that could begin a secret, as it arrived.
    held: Vec<u8>,
    /// The mask for the start of `held`, where a match that began earlier reaches into it.
    overhang: Vec<u8>,
    masked: u64,
}

impl ScrubStream {
    pub(super) fn new(scrubber: Arc<Scrubber>) -> Self {
        Self { scrubber, held: Vec::new(), overhang: Vec::new(), masked: 0 }
    }

    /// Returns all that is safe to release. Only a tail that could begin a secret is held back,
    /// and a clean chunk is not copied.
    pub fn push(&mut self, chunk: Bytes) -> Bytes {
        self.release(chunk, false)
    }

    /// As [`push`](Self::push) followed by [`finish`](Self::finish), in one piece.
    pub fn push_last(&mut self, chunk: Bytes) -> Bytes {
        self.release(chunk, true)
    }

    /// Returns the held tail. Call it only at a clean end, since a tail cut off by an error may be
    /// most of a secret. The stream may then be used again.
    pub fn finish(&mut self) -> Bytes {
        self.release(Bytes::new(), true)
    }

    /// How many occurrences have been masked so far.
    pub fn masked(&self) -> u64 {
        self.masked
    }

    fn release(&mut self, mut text: Bytes, is_last: bool) -> Bytes {
        if let Some(successor) = self.scrubber.successor() {
            self.scrubber = successor;
        }
        if !self.held.is_empty() {
            self.held.extend_from_slice(&text);
            text = mem::take(&mut self.held).into();
        }
        let safe = if is_last { text.len() } else { self.scrubber.start_of_suspect_tail(&text) };
        let mut matches = self.scrubber.matches(&text);
        // Later matches are found again, with the next chunk.
        matches.retain(|(range, _)| range.start < safe);
        self.held.extend(text.iter().skip(safe));

        if !matches.is_empty() || !self.overhang.is_empty() {
            let mut copy = text.to_vec();
            let mut covered = self.overhang.len();
            overwrite(&mut copy, 0..covered, self.overhang.drain(..));
            for (range, form) in matches {
                self.masked += u64::from(range.start >= covered);
                covered = covered.max(range.end);
                overwrite(&mut copy, range, form.mask());
            }
            self.overhang.extend(copy.iter().take(covered).skip(safe));
            text = copy.into();
        }
        text.truncate(safe);
        text
    }
}

impl fmt::Debug for ScrubStream {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("ScrubStream").field("masked", &self.masked).finish_non_exhaustive()
    }
}
