//! Every way that an origin might read a request's path.
//!
//! The client's bytes are forwarded unchanged, and servers disagree about what they mean. A chain of
//! servers may apply its rewrites in any order and more than once, so all combinations are explored.

use std::borrow::Cow;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode, utf8_percent_encode};
use smallvec::{SmallVec, smallvec};

/// Real clients' paths have fewer than ten readings.
const MAX_READINGS: usize = 64;
/// Bounds the work that one request can cause.
const MAX_TOTAL_BYTES: usize = 128 << 10;

const NEVER_LITERAL: &AsciiSet = &CONTROLS.add(b' ');

type Rewrite = fn(&[u8]) -> Vec<u8>;

const REWRITES: [Rewrite; 11] = [
    |path| percent_decode(path).collect(),
    |path| decode_only(path, |byte| byte == b'.'),
    |path| decode_only(path, |byte| byte != b'/'),
    |path| path.iter().map(|&byte| if byte == b'\\' { b'/' } else { byte }).collect(),
    |path| map_segments(path, |segment| before(segment, b";")),
    |path| map_segments(path, <[u8]>::trim_ascii),
    |path| before(path, b";").to_vec(),
    |path| before(path, b"\0?#").to_vec(),
    merge_slashes,
    drop_authority,
    resolve_dot_segments,
];

pub(crate) type Readings<'a> = SmallVec<[Reading<'a>; 1]>;

#[derive(Clone, Debug)]
pub(crate) struct Reading<'a> {
    pub(crate) bytes: Cow<'a, [u8]>,
    /// False for the path as the client sent it.
    pub(crate) is_rewritten: bool,
}

/// The path as sent, then each other reading. `None` if there is no telling what an origin would do.
pub(crate) fn readings(path: &str) -> Option<Readings<'_>> {
    if !path.starts_with('/') {
        return None;
    }
    if has_one_reading(path) {
        return Some(smallvec![Reading { bytes: path.as_bytes().into(), is_rewritten: false }]);
    }
    let as_sent = spell_canonically(path).into_bytes();
    let mut found: Readings<'_> = smallvec![Reading { bytes: as_sent.into(), is_rewritten: false }];
    let mut explored = 0;
    while let Some(reading) = found.get(explored) {
        let total_bytes: usize = found.iter().map(|known| known.bytes.len()).sum();
        if found.len() > MAX_READINGS
            || total_bytes > MAX_TOTAL_BYTES
            || has_nonstandard_encoding(&reading.bytes)
        {
            return None;
        }
        for rewritten in REWRITES.map(|rewrite| rewrite(&reading.bytes)) {
            if found.iter().all(|known| *known.bytes != *rewritten) {
                found.push(Reading { bytes: rewritten.into(), is_rewritten: true });
            }
        }
        explored += 1;
    }
    Some(found)
}

/// Escapes what cannot stand in a request line, and puts the digits of each escape in upper case.
pub(crate) fn spell_canonically(path: &str) -> String {
    let mut spelled = utf8_percent_encode(path, NEVER_LITERAL).to_string();
    let escapes: Vec<_> = spelled.match_indices('%').map(|(at, _)| at + 1..at + 3).collect();
    for range in escapes {
        if let Some(digits) = spelled.get_mut(range).filter(|two| two.bytes().all(|b| b.is_ascii_hexdigit()))
        {
            digits.make_ascii_uppercase();
        }
    }
    spelled
}

fn has_one_reading(path: &str) -> bool {
    path.bytes().all(|byte| byte.is_ascii_graphic() && !matches!(byte, b'%' | b'\\' | b';' | b'?' | b'#'))
        && !path.contains("//")
        && !path.split('/').any(|segment| matches!(segment, "." | ".."))
}

/// `%u002e` and overlong UTF-8, which some servers turn into dots and slashes.
fn has_nonstandard_encoding(path: &[u8]) -> bool {
    path.windows(2).any(|pair| matches!(pair, [0xc0 | 0xc1, _] | [0xe0, 0x80..0xa0] | [0xf0, 0x80..0x90]))
        || path.windows(6).any(
            |run| matches!(run, [b'%', b'u' | b'U', digits @ ..] if digits.iter().all(u8::is_ascii_hexdigit)),
        )
}

fn decode_only(path: &[u8], wanted: fn(u8) -> bool) -> Vec<u8> {
    let mut decoded = Vec::with_capacity(path.len());
    let mut rest = path;
    while let Some((&first, after_first)) = rest.split_first() {
        let escape = rest.split_at_checked(3).filter(|_| first == b'%').and_then(|(escape, after)| {
            let mut bytes = percent_decode(escape);
            let byte = bytes.next().filter(|byte| wanted(*byte))?;
            bytes.next().is_none().then_some((byte, after))
        });
        let (byte, after) = escape.unwrap_or((first, after_first));
        decoded.push(byte);
        rest = after;
    }
    decoded
}

fn merge_slashes(path: &[u8]) -> Vec<u8> {
    let mut merged = path.to_vec();
    merged.dedup_by(|a, b| *a == b'/' && *b == b'/');
    merged
}

/// A URL parser takes the `a` of `//a/b` for a host.
fn drop_authority(path: &[u8]) -> Vec<u8> {
    match path.strip_prefix(b"//") {
        Some(rest) => [b"/", rest.splitn(2, |byte| *byte == b'/').nth(1).unwrap_or_default()].concat(),
        None => path.to_vec(),
    }
}

fn resolve_dot_segments(path: &[u8]) -> Vec<u8> {
    let mut kept: Vec<&[u8]> = Vec::new();
    let mut ends_in_dots = false;
    for segment in segments(path).skip(1) {
        ends_in_dots = matches!(segment, b"." | b"..");
        if segment == b".." {
            kept.pop();
        } else if !ends_in_dots {
            kept.push(segment);
        }
    }
    kept.extend(ends_in_dots.then_some(b"".as_slice()));
    [b"/".as_slice(), &kept.join(&b'/')].concat()
}

fn map_segments(path: &[u8], rewrite: fn(&[u8]) -> &[u8]) -> Vec<u8> {
    segments(path).map(rewrite).collect::<Vec<_>>().join(&b'/')
}

fn segments(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/')
}

fn before<'a>(text: &'a [u8], stops: &[u8]) -> &'a [u8] {
    text.split(|byte| stops.contains(byte)).next().unwrap_or(text)
}
