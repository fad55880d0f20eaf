//! Follows what the cell has done to the owner's terminal, as far as is needed to interrupt it and put it back.

use anstyle_parse::{Params, Parser, Perform};

const ALTERNATE_SCREENS: [u16; 3] = [47, 1047, 1049];
const CURSOR: u16 = 25;

#[derive(Default)]
pub(super) struct Display {
    parser: Parser,
    state: State,
}

#[derive(Default)]
struct State {
    /// The last byte left a sequence or a character unfinished.
    is_amid_sequence: bool,
    is_amid_line: bool,
    is_alternate: bool,
    hides_cursor: bool,
    /// It has asked for kitty's keyboard protocol.
    encodes_keys: bool,
    margins: Option<(u16, u16)>,
    has_set_title: bool,
}

impl Display {
    pub(super) fn follow(&mut self, drawn: &[u8]) {
        for &byte in drawn {
            let was_amid_sequence = std::mem::replace(&mut self.state.is_amid_sequence, true);
            self.parser.advance(&mut self.state, byte);
            match byte {
                // It ends a string only with the byte after it.
                0x1b => self.state.is_amid_sequence = true,
                // Other controls are obeyed within a sequence, and do not end it.
                ..0x20 | 0x7f if self.state.is_amid_sequence => {
                    self.state.is_amid_sequence = was_amid_sequence
                }
                _ => {}
            }
        }
    }

    /// Whether a sequence of cellgate's own can be written without spoiling one of the cell's.
    pub(super) fn is_at_rest(&self) -> bool {
        !self.state.is_amid_sequence
    }

    pub(super) fn is_at_start_of_line(&self) -> bool {
        !self.state.is_amid_line && !self.state.is_alternate
    }

    pub(super) fn is_alternate(&self) -> bool {
        self.state.is_alternate
    }

    pub(super) fn take_title_change(&mut self) -> bool {
        std::mem::take(&mut self.state.has_set_title)
    }

    /// Gives a clean screen, whatever the cell has left unfinished or switched on.
    pub(super) fn cover(&self) -> String {
        let save = if self.state.is_alternate { "\x1b7" } else { "\x1b[?1049h" };
        let plain_keys = if self.state.encodes_keys { "\x1b[>0u" } else { "" };
        format!("\x18\x1b\\\x1b[?2026l{save}{plain_keys}\x1b[r\x1b[m\x1b(B\x0f\x1b[?25l")
    }

    /// Undoes [`Self::cover`]. A program on the alternate screen must then draw it again.
    pub(super) fn uncover(&self) -> String {
        let State { is_alternate, hides_cursor, encodes_keys, margins, .. } = self.state;
        let margins = margins.map(|(top, bottom)| format!("\x1b[{top};{bottom}r"));
        [
            if encodes_keys { "\x1b[<u" } else { "" },
            "\x1b[2J",
            margins.as_deref().unwrap_or_default(),
            if is_alternate { "\x1b8" } else { "\x1b[?1049l" },
            if hides_cursor { "" } else { "\x1b[?25h" },
        ]
        .concat()
    }
}

impl Perform for State {
    fn print(&mut self, _: char) {
        (self.is_amid_sequence, self.is_amid_line) = (false, true);
    }

    fn execute(&mut self, byte: u8) {
        self.is_amid_line &= byte != b'\n';
    }

    fn osc_dispatch(&mut self, params: &[&[u8]], _: bool) {
        self.is_amid_sequence = false;
        self.has_set_title |= matches!(params.first(), Some(&(b"0" | b"2")));
    }

    fn esc_dispatch(&mut self, _: &[u8], _: bool, _: u8) {
        self.is_amid_sequence = false;
    }

    fn csi_dispatch(&mut self, params: &Params, intermediates: &[u8], _: bool, action: u8) {
        self.is_amid_sequence = false;
        let mut numbers = params.iter().filter_map(|param| param.first().copied());
        match (intermediates, action) {
            (b"?", b'h' | b'l') => {
                for mode in numbers {
                    match mode {
                        CURSOR => self.hides_cursor = action == b'l',
                        _ if ALTERNATE_SCREENS.contains(&mode) => self.is_alternate = action == b'h',
                        _ => {}
                    }
                }
            }
            (b">" | b"=", b'u') => self.encodes_keys = true,
            (b"", b'r') => self.margins = numbers.next().zip(numbers.next()),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_at_rest_only_between_sequences_and_characters() {
        for unit in [
            "a",
            "\n",
            "\x07",
            "é",
            "😀",
            "\x1b[1;\n31m",
            "\x1b]0;title\x07",
            "\x1b]8;;url\x1b\\",
            "\x1bPq#0\x1b\\",
            "\x1b7",
        ] {
            let mut display = Display::default();
            for (place, byte) in (1..).zip(unit.bytes()) {
                display.follow(&[byte]);
                assert_eq!(display.is_at_rest(), place == unit.len(), "{unit:?} at {place}");
            }
        }
    }
}
