//! A Redis server's replies, in RESP2 or RESP3. Nesting does not matter here: each is lines and counted strings.

use bytes::{Buf, BytesMut};
use memchr::{memchr, memmem};

use super::commands::Markers;
use crate::database::{Replies, Scrubbed};

/// A longer line holds no count and no marker.
const MAX_LINE: usize = 512;

pub(crate) struct Reader {
    markers: Markers,
    place: Place,
}

#[derive(PartialEq)]
enum Place {
    Between,
    /// With so many bytes to go.
    String(usize),
    Line,
    /// In a dump for a replica, which has no count.
    Dump,
}

impl Reader {
    pub(crate) fn new(markers: Markers) -> Self {
        Self { markers, place: Place::Between }
    }
}

impl Replies for Reader {
    fn scan(&mut self, input: &mut BytesMut, out: &mut Scrubbed) -> bool {
        while !input.is_empty() {
            match &mut self.place {
                Place::String(left) => {
                    out.counted(input, left);
                    if *left == 0 {
                        self.place = Place::Between;
                    }
                }
                Place::Line => match memchr::memchr2(b'\r', b'\n', input) {
                    Some(end) => {
                        out.content(input, end, true);
                        self.place = Place::Between;
                    }
                    None => out.content(input, input.len(), false),
                },
                Place::Dump => out.content(input, input.len(), true),
                Place::Between => {
                    let end = memchr(b'\n', input.get(..MAX_LINE).unwrap_or(input));
                    let Some(line) =
                        end.map(|end| ..=end).map_or(input.get(..MAX_LINE), |line| input.get(line))
                    else {
                        break;
                    };
                    let (length, has) =
                        (line.len(), |marker: &str| memmem::find(line, marker.as_bytes()).is_some());
                    match line.trim_ascii_end() {
                        [b'-', ..] if end.is_some() && has(&self.markers.last) => return false,
                        [b'-', ..] if end.is_some() && has(&self.markers.accepted) => {
                            out.bytes.extend_from_slice(b"+OK\r\n");
                            input.advance(length);
                        }
                        [b'$', b'E', b'O', b'F', b':', ..] => self.place = Place::Dump,
                        [b'$' | b'!' | b'=' | b';', count @ ..] if end.is_some() => {
                            let count = str::from_utf8(count).ok().and_then(|count| count.parse().ok());
                            self.place =
                                count.filter(|&count| count > 0).map_or(Place::Between, Place::String);
                            out.frame(input, length);
                        }
                        [] | [b'*' | b'%' | b'~' | b'>' | b'|' | b':' | b',' | b'#' | b'_', ..]
                            if end.is_some() =>
                        {
                            out.frame(input, length);
                        }
                        _ => {
                            out.frame(input, 1);
                            self.place = Place::Line;
                        }
                    }
                }
            }
        }
        true
    }

    fn is_between(&self) -> bool {
        matches!(self.place, Place::Between | Place::Dump)
    }
}
