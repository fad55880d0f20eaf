//! Keeps a cell from reading the owner's clipboard through their terminal.
//!
//! [`Queries`] spoils each request on its way to the screen. A request can also get there through a pipe, which is
//! never touched, so [`Replies`] empties each answer on its way to the cell. Neither keeps a terminal's whole state,
//! as a parser would: terminals differ on that, and a multiplexer passes on what it has wrapped. Every other byte
//! goes through as it is, and at once.

const BEL: u8 = 0x07;
const ESC: u8 = 0x1b;
/// One-byte forms of `ESC P`, `ESC \` and `ESC ]`.
const DCS: u8 = 0x90;
const ST: u8 = 0x9c;
const OSC: u8 = 0x9d;

/// The numbers of xterm's clipboard command, and of kitty's for the clipboard and for reading files.
const CLIPBOARD: u32 = 52;
const KITTY_CLIPBOARD: u32 = 5522;
const KITTY_FILES: u32 = 5113;
const GUARDED: [u32; 3] = [CLIPBOARD, KITTY_CLIPBOARD, KITTY_FILES];
/// After a DCS, kitty's remote control, which can fetch the clipboard too.
const KITTY_CONTROL: &[u8] = b"@kitty-";
const TMUX_WRAPPER: &[u8] = b"tmux;";
/// Makes a command one that no terminal has. Cancelling it would not do: some then clear the clipboard.
const SPOILER: &[u8] = b"9999";
const MAX_HELD: usize = 4096;

/// Finds where an operating system command's number ends.
#[derive(Default)]
struct Scanner {
    state: State,
    /// How many more bytes the present UTF-8 character has, unless it may be a control.
    continuation: u32,
}

#[derive(Clone, Default)]
enum State {
    #[default]
    Text,
    Escape,
    /// The first bytes of a device control string.
    Device(Vec<u8>),
    Number(u32),
}

enum Found {
    /// This byte is the first after the number.
    Number(u32),
    /// This byte completes [`KITTY_CONTROL`].
    KittyControl,
}

impl Scanner {
    fn scan(&mut self, byte: u8) -> Option<Found> {
        let is_in_character = self.continuation > 0 && matches!(byte, 0x80..=0xbf);
        self.continuation = match byte {
            _ if is_in_character => self.continuation - 1,
            0xc3..=0xf4 => byte.leading_ones() - 1,
            _ => 0,
        };
        let (mut next, mut found) = (State::Text, None);
        match (std::mem::take(&mut self.state), byte) {
            (state, _) if is_ignored(byte) => next = state,
            (State::Escape, b']') => next = State::Number(0),
            (State::Escape, b'P') => next = State::Device(Vec::new()),
            (State::Escape, BEL | 0x80..) => next = State::Escape,
            (State::Number(0), b' ' | b'+') => next = State::Number(0),
            // Wrapping, as a careless terminal's would.
            (State::Number(number), b'0'..=b'9') => {
                next = State::Number(number.wrapping_mul(10).wrapping_add((byte - b'0').into()));
            }
            (State::Number(number), _) => found = Some(Found::Number(number)),
            // The ESC before it may have ended the multiplexer's previous piece.
            (State::Device(start), b']') if start.is_empty() || start == TMUX_WRAPPER => {
                next = State::Number(0)
            }
            (State::Device(mut start), _) => {
                start.push(byte);
                if start == KITTY_CONTROL {
                    found = Some(Found::KittyControl);
                } else if KITTY_CONTROL.starts_with(&start) || TMUX_WRAPPER.starts_with(&start) {
                    next = State::Device(start);
                }
            }
            _ => {}
        }
        self.state = match byte {
            ESC => State::Escape,
            OSC if !is_in_character => State::Number(0),
            DCS if !is_in_character => State::Device(Vec::new()),
            _ => next,
        };
        found
    }
}

/// Terminals pass over most controls inside a sequence.
fn is_ignored(byte: u8) -> bool {
    byte.is_ascii_control() && !matches!(byte, BEL | ESC)
}

/// Whether more digits, in a multiplexer's next piece, could make it a guarded number.
fn could_become_guarded(number: u32) -> bool {
    GUARDED.iter().any(|guarded| (0..5).any(|digits| guarded / 10_u32.pow(digits) == number))
}

/// Filters what the cell draws.
#[derive(Default)]
pub(super) struct Queries {
    scanner: Scanner,
    /// A clipboard command's number, and what has followed it so far, until it shows whether it reads or writes.
    held: Option<(u32, Vec<u8>)>,
}

impl Queries {
    pub(super) fn filter(&mut self, drawn: &[u8]) -> Vec<u8> {
        let mut shown = Vec::with_capacity(drawn.len());
        for &byte in drawn {
            let found = self.scanner.scan(byte);
            if let Some((number, mut text)) = self.held.take() {
                let Some(only_writes) = only_writes(number, &text, byte) else {
                    text.push(byte);
                    self.held = Some((number, text));
                    continue;
                };
                shown.extend(if only_writes { &[] } else { SPOILER });
                shown.extend([b';'].into_iter().chain(text));
            }
            match found {
                Some(Found::Number(number @ (CLIPBOARD | KITTY_CLIPBOARD))) if byte == b';' => {
                    self.held = Some((number, Vec::new()));
                    continue;
                }
                Some(Found::Number(number)) if GUARDED.contains(&number) => shown.extend(SPOILER),
                Some(Found::Number(number)) if byte == ESC && could_become_guarded(number) => {
                    shown.extend(SPOILER)
                }
                Some(Found::KittyControl) => shown.extend(SPOILER),
                _ => {}
            }
            shown.push(byte);
        }
        shown
    }

    /// What ends a command that the cell has left open, so that nothing printed later completes it.
    pub(super) fn finish(&mut self) -> Vec<u8> {
        let is_open = self.held.is_some() || matches!(self.scanner.state, State::Number(_));
        *self = Self::default();
        if is_open { [SPOILER, &[BEL]].concat() } else { Vec::new() }
    }
}

/// Judges a command by the `text` after its number's `;`, and the `next` byte. `None` if it is too soon to say.
fn only_writes(number: u32, text: &[u8], next: u8) -> Option<bool> {
    let has_room = text.len() < MAX_HELD;
    if number == KITTY_CLIPBOARD {
        let mut types =
            text.split(|&byte| byte == b':').filter(|field| field.starts_with(b"type")).peekable();
        return match next {
            b';' | BEL | ESC | ST => {
                Some(types.peek().is_some() && types.all(|it| it.starts_with(b"type=w")))
            }
            _ => (!has_room || !next.is_ascii_graphic()).then_some(false),
        };
    }
    if text.ends_with(b";") {
        // Base64 sets it, and `!` or nothing clears it. An ESC may only end a multiplexer's piece.
        return Some(next.is_ascii_alphanumeric() || matches!(next, b'+' | b'/' | b'!' | BEL | ST));
    }
    (!has_room || !(next.is_ascii_alphanumeric() || next == b';')).then_some(false)
}

/// Filters what the owner's terminal sends. It holds nothing back, since a lone ESC is also a key.
#[derive(Default)]
pub(super) struct Replies {
    scanner: Scanner,
    field: Option<Field>,
}

/// Of a clipboard command's reply.
#[derive(Clone, Copy)]
enum Field {
    /// Which clipboard, or kitty's status.
    Header,
    Content,
}

impl Replies {
    pub(super) fn admits(&mut self, byte: u8) -> bool {
        let (found, before) = (self.scanner.scan(byte), self.field);
        self.field = match (found, before) {
            (Some(Found::Number(CLIPBOARD | KITTY_CLIPBOARD)), _) if byte == b';' => Some(Field::Header),
            (Some(Found::KittyControl | Found::Number(KITTY_FILES)), _) if byte != ESC => {
                Some(Field::Content)
            }
            // The reply's end. If that was lost, Enter or Ctrl-C gives the owner their keyboard back.
            _ if matches!(byte, ..b' ' | ST) => None,
            (_, Some(Field::Header)) if byte == b';' => Some(Field::Content),
            _ => before,
        };
        !matches!((before, self.field), (Some(Field::Content), Some(_)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The result must not depend on where the writes end.
    fn shown(drawn: &[u8]) -> Vec<u8> {
        let mut queries = Queries::default();
        let singly: Vec<u8> = drawn.iter().flat_map(|&byte| queries.filter(&[byte])).collect();
        assert_eq!(singly, Queries::default().filter(drawn));
        singly
    }

    #[test]
    fn every_spelling_of_a_query_is_spoiled() {
        for (before, after) in [
            (&b"\x1b]52"[..], &b";c;?\x07"[..]),
            (b"\x1b]52", b";;?\x1b\\"),
            (b"\x1b]52", b";?\x07"),
            (b"\x1b]52", b";c;\0?\x07"),
            (b"\x1b\n]0\x005\r2", b";cp0;?\x07"),
            (b"\x1b]4294967348", b";c;?\x07"),
            (b"\x9d52", b";c;?\x9c"),
            (b"\xc2\x9d52", b";c;?\xc2\x9c"),
            (b"\x1b]0;title\x1b]52", b";c;?\x07"),
            (b"\x1bPtmux;\x1b\x1b]52", b";c;?\x07\x1b\\"),
            (b"\x1bP\x1b]52", b";c;\x1b\\\x1bP?\x07\x1b\\"),
            (b"\x1bP\x1b]5", b"\x1b\\\x1bP2;c;?\x07\x1b\\"),
            (b"\x1bP\x1b\x1b\\\x1bP]52", b";c;?\x07\x1b\\"),
            (b"\x1b]5522", b";type=read;dGV4dC9wbGFpbg==\x1b\\"),
            (b"\x1b]5522", b";type=write:type=read;Lg==\x1b\\"),
            (b"\x1b]5113", b";ac=receive\x1b\\"),
            (b"\x1bP@kitty", b"-cmd{}\x1b\\"),
        ] {
            assert_eq!(
                shown(&[before, after].concat()),
                [before, SPOILER, after].concat(),
                "{}",
                before.escape_ascii()
            );
        }
    }

    #[test]
    fn all_else_is_drawn_as_it_is() {
        for drawn in [
            &b"\x1b]52;c;aGVsbG8=\x07"[..],
            b"\x1b]52;c;\x07",
            b"\x1bPtmux;\x1b\x1b]52;c;aGk=\x1b\x1b\\\x1b\\",
            b"\x1bP\x1b]52;c;aGVs\x1b\\\x1bPbG8=\x07\x1b\\",
            b"\x1b]5522;type=write\x1b\\\x1b]5522;type=wdata:mime=eA==;aGk=\x1b\\",
            b"\x1b]11;?\x07\x1b]4;52;?\x1b\\\x1b]104\x1b\\\x1b]8;;https://a.test/?\x1b\\",
            b"\x1b[?1049h\x1b[52;1H\x1b[6n\x1bP+q544e\x1b\\\x1b",
            "a[i]52;c;? \u{201d}52;c;? \u{1f61d}".as_bytes(),
        ] {
            assert_eq!(shown(drawn), drawn, "{}", drawn.escape_ascii());
        }
    }

    #[test]
    fn a_command_that_is_left_open_is_ended() {
        for (drawn, ending) in
            [(&b"\x1b]52;c;"[..], &b"9999\x07"[..]), (b"\x1b]5", b"9999\x07"), (b"text", b"")]
        {
            let mut queries = Queries::default();
            queries.filter(drawn);
            assert_eq!(queries.finish(), ending);
        }
    }

    #[test]
    fn a_reply_arrives_empty_and_keys_arrive_whole() {
        for (before, content, after) in [
            (&b"a\x1b]52;c;"[..], &b"c2VjcmV0"[..], &b"\x07b"[..]),
            (b"\x1b\x1b]52;;", b"c2VjcmV0", b"\x1b\\\x1b[A"),
            (b"\x9d52;p;", b"c2VjcmV0", b"\x9cb"),
            (b"\x1b]5522;type=read:status=DATA;", b"c2VjcmV0", b"\x1b\\"),
            (b"\x1bP@kitty-", b"cmd{\"data\":\"secret\"}", b"\x1b\\"),
            (b"\x1b]52;c;", b"cut short", b"\rtyped"),
            (b"\x1b]11;rgb:0000/0000/0000\x07\x1b[200~52;c;pasted\x1b[201~", b"", b""),
        ] {
            let (mut replies, mut typed) = (Replies::default(), [before, content, after].concat());
            typed.retain(|&byte| replies.admits(byte));
            assert_eq!(typed, [before, after].concat());
        }
    }
}
