//! Finds the whole messages among the WebSocket frames that a client sends.

use std::io::Cursor;

use cellgate_policy_lang::Flaw;
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{Data, OpCode};

/// Reads frames as they arrive.
#[derive(Default)]
pub(crate) struct Messages {
    /// How much of the stream is whole frames that have been read.
    length: usize,
    /// Of the message under way, unmasked.
    payload: Option<Vec<u8>>,
}

/// The start of the stream, which may now go on.
pub(crate) struct Whole {
    pub(crate) length: usize,
    /// `None` for a ping, a pong or a close.
    pub(crate) message: Option<Vec<u8>>,
}

impl Messages {
    /// `start` is all that has arrived since the last [`Whole`].
    pub(crate) fn read(&mut self, start: &[u8]) -> Result<Option<Whole>, Flaw> {
        let malformed = || Flaw::ambiguous("A WebSocket frame is compressed, or out of order");
        loop {
            let mut cursor = Cursor::new(start.get(self.length..).unwrap_or_default());
            let Some((header, length)) = FrameHeader::parse(&mut cursor).map_err(|_| malformed())? else {
                return Ok(None);
            };
            if header.rsv1 || header.rsv2 || header.rsv3 {
                return Err(malformed());
            }
            let size = |number: u64| usize::try_from(number).unwrap_or(usize::MAX);
            let from = self.length + size(cursor.position());
            let Some(masked) = start.get(from..from.saturating_add(size(length))) else { return Ok(None) };
            self.length = from + masked.len();

            let key = header.mask.unwrap_or_default();
            let unmasked = masked.iter().zip(key.iter().cycle()).map(|(byte, key)| byte ^ key);
            match (header.opcode, &mut self.payload) {
                (OpCode::Control(_), Some(_)) => continue,
                (OpCode::Control(_), None) => {}
                (OpCode::Data(Data::Text | Data::Binary), None) => self.payload = Some(unmasked.collect()),
                (OpCode::Data(Data::Continue), Some(payload)) => payload.extend(unmasked),
                (OpCode::Data(_), _) => return Err(malformed()),
            }
            if header.is_final || self.payload.is_none() {
                let Self { length, payload } = std::mem::take(self);
                return Ok(Some(Whole { length, message: payload }));
            }
        }
    }
}
