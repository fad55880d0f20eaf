//! The forms a secret can take in a response, and the spellings of each byte of a form.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use secrecy::zeroize::Zeroizing;
use smallvec::{SmallVec, smallvec};

/// The longest spelling of one byte: `\u0073`.
pub(super) const MAX_SPELLING: usize = 6;

/// Shorter runs of base64 turn up by chance in ordinary text.
const MIN_BASE64: usize = 4;

/// Base64 for `***`, so that masked base64 still decodes.
const BASE64_MASK: &[u8] = b"Kioq";

/// How many bytes at the start of a form decide whether a tail is held back, and so are not kept secret.
const TELLING: usize = 3;

/// How far into the text each reading has come.
type Readings = SmallVec<[usize; 2]>;

/// One sequence of bytes that gives a secret away.
#[derive(PartialEq)]
pub(super) struct Form {
    bytes: Zeroizing<Vec<u8>>,
    /// Where the form starts within a group of four base64 characters, if it is base64.
    base64_phase: Option<usize>,
}

/// Whether `text` is what a secret is overwritten with. This goes by looks alone, so it tells nothing of one.
pub(crate) fn is_mask(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte == b'*')
}

/// Whether base64 has a mask in it. It may not decode, since the characters at a mask's ends are left over.
pub(crate) fn has_base64_mask(encoded: &str) -> bool {
    let stretch = BASE64_MASK.repeat(3);
    encoded
        .as_bytes()
        .windows(2 * BASE64_MASK.len())
        .any(|run| stretch.windows(run.len()).any(|it| it == run))
}

/// How a form compares with the start of some text. Both fields can be set at once.
#[derive(Default)]
pub(super) struct Comparison {
    /// The length of the longest complete match.
    pub(super) complete: Option<usize>,
    /// The text ended while it could still have become a match.
    pub(super) unfinished: bool,
}

impl Form {
    pub(super) fn all_of(value: &str) -> Vec<Self> {
        // A server strips the space around a header's value before it echoes it.
        let value = value.trim();
        let mut forms = vec![Self::plain(value.into()), Self::plain(with_unicode_escapes(value))];
        forms.extend((0..3).flat_map(|offset| Self::base64(value.as_bytes(), offset)));
        forms.retain(|form| !form.bytes.is_empty());
        forms.dedup();
        forms
    }

    fn plain(text: String) -> Self {
        Self { bytes: Zeroizing::new(text.into_bytes()), base64_phase: None }
    }

    /// The characters that depend on `value` alone, when it starts `offset` bytes into a group of three.
    fn base64(value: &[u8], offset: usize) -> impl Iterator<Item = Self> {
        let shifted = Zeroizing::new([&vec![0; offset], value].concat());
        let core = (offset * 8).div_ceil(6)..shifted.len() * 8 / 6;
        [STANDARD_NO_PAD, URL_SAFE_NO_PAD].into_iter().filter_map(move |alphabet| {
            let encoded = Zeroizing::new(alphabet.encode(&*shifted).into_bytes());
            let bytes = encoded.get(core.clone()).filter(|core| core.len() >= MIN_BASE64)?;
            Some(Self { bytes: Zeroizing::new(bytes.to_vec()), base64_phase: Some(core.start) })
        })
    }

    pub(super) fn length(&self) -> usize {
        self.bytes.len()
    }

    /// The first `length` bytes, or all of them.
    pub(super) fn opening(&self, length: usize) -> &[u8] {
        self.bytes.get(..length).unwrap_or(&self.bytes)
    }

    /// What a match is overwritten with; endless.
    pub(super) fn mask(&self) -> impl Iterator<Item = u8> {
        let (pattern, phase) = self.base64_phase.map_or((&b"*"[..], 0), |phase| (BASE64_MASK, phase));
        pattern.iter().copied().cycle().skip(phase)
    }

    /// False if `tail` does not begin as this form does, or holds all of it. What lies between is not told.
    pub(super) fn may_continue_after(&self, tail: &[u8]) -> bool {
        let (beginning, whole) = (compare(self.opening(TELLING), tail), || self.compare(tail));
        beginning.unfinished
            || (beginning.complete.is_some()
                && !matches!(whole(), Comparison { complete: Some(_), unfinished: false }))
    }

    pub(super) fn compare(&self, text: &[u8]) -> Comparison {
        compare(&self.bytes, text)
    }
}

fn compare(form: &[u8], text: &[u8]) -> Comparison {
    let mut comparison = Comparison::default();
    let first = text.first();
    if first != form.first() && !matches!(first, Some(b'%' | b'\\')) {
        return comparison;
    }
    // `%25` is one percent sign or three characters, so several readings can be alive at once.
    let mut readings: Readings = smallvec![0];
    for &wanted in form {
        let mut advanced = Readings::new();
        for at in readings {
            let rest = text.get(at..).unwrap_or_default();
            if rest.first().is_some_and(|&byte| byte == wanted || (byte, wanted) == (b'+', b' ')) {
                advanced.push(at + 1);
            }
            match Escape::starting(rest) {
                Escape::Of { byte, length } if byte == wanted => advanced.push(at + length),
                Escape::Unfinished => comparison.unfinished = true,
                Escape::Of { .. } | Escape::None => {}
            }
        }
        if advanced.is_empty() {
            return comparison;
        }
        advanced.sort_unstable();
        advanced.dedup();
        readings = advanced;
    }
    comparison.complete = readings.last().copied();
    comparison
}

/// A percent or JSON escape of one byte.
pub(super) enum Escape {
    Of {
        byte: u8,
        length: usize,
    },
    /// The text ends before it is clear.
    Unfinished,
    None,
}

impl Escape {
    pub(super) fn starting(text: &[u8]) -> Self {
        match text {
            [b'%', digits @ ..] => Self::hexadecimal(digits, 3),
            [b'\\', b'u', b'0', b'0', digits @ ..] => Self::hexadecimal(digits, MAX_SPELLING),
            [b'\\', byte @ (b'"' | b'\\' | b'/'), ..] => Self::Of { byte: *byte, length: 2 },
            [] | [b'\\'] | [b'\\', b'u'] | [b'\\', b'u', b'0'] => Self::Unfinished,
            _ => Self::None,
        }
    }

    fn hexadecimal(digits: &[u8], length: usize) -> Self {
        let mut byte = 0;
        for index in 0..2 {
            let Some(&digit) = digits.get(index) else { return Self::Unfinished };
            let value = char::from(digit).to_digit(16).and_then(|value| u8::try_from(value).ok());
            let Some(value) = value else { return Self::None };
            byte = byte << 4 | value;
        }
        Self::Of { byte, length }
    }
}

/// JSON escapes a character beyond ASCII as a whole, not byte by byte.
fn with_unicode_escapes(value: &str) -> String {
    value
        .encode_utf16()
        .map(|unit| match u8::try_from(unit) {
            Ok(byte) if byte.is_ascii() => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        })
        .collect()
}
