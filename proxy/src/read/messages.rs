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
    is_amid_message: bool,
}

/// The start of the stream, which may now go on.
pub(crate) struct Whole {
    pub(crate) length: usize,
    /// `None` for a ping, a pong or a close.
    pub(crate) message: Option<Vec<u8>>,
}

struct Frame<'a> {
    header: FrameHeader,
    masked: &'a [u8],
    /// With the header.
    length: usize,
}

impl Messages {
    /// `start` is all that has arrived since the last [`Whole`]. No copy is kept of a message that is not yet whole,
    /// since the cell's memory budget would not count it.
    pub(crate) fn read(&mut self, start: &[u8]) -> Result<Option<Whole>, Flaw> {
        while let Some(Frame { header, length, .. }) =
            first_frame(start.get(self.length..).unwrap_or_default())?
        {
            self.length += length;
            match (header.opcode, self.is_amid_message) {
                (OpCode::Control(_), true) => continue,
                (OpCode::Control(_), false) => {}
                (OpCode::Data(Data::Text | Data::Binary), false) | (OpCode::Data(Data::Continue), true) => {
                    self.is_amid_message = true;
                }
                (OpCode::Data(_), _) => return Err(malformed()),
            }
            if header.is_final || !self.is_amid_message {
                let Self { length, is_amid_message } = std::mem::take(self);
                let message = is_amid_message.then(|| unmasked(start.get(..length).unwrap_or_default()));
                return Ok(Some(Whole { length, message: message.transpose()? }));
            }
        }
        Ok(None)
    }
}

/// `None` until all of it has arrived.
fn first_frame(bytes: &[u8]) -> Result<Option<Frame<'_>>, Flaw> {
    let mut cursor = Cursor::new(bytes);
    let Some((header, length)) = FrameHeader::parse(&mut cursor).map_err(|_| malformed())? else {
        return Ok(None);
    };
    if header.rsv1 || header.rsv2 || header.rsv3 {
        return Err(malformed());
    }
    let size = |number: u64| usize::try_from(number).unwrap_or(usize::MAX);
    let from = size(cursor.position());
    let length = from.saturating_add(size(length));
    Ok(bytes.get(from..length).map(|masked| Frame { header, masked, length }))
}

/// The message that `frames` carry.
fn unmasked(mut frames: &[u8]) -> Result<Vec<u8>, Flaw> {
    let mut message = Vec::with_capacity(frames.len());
    while let Some(Frame { header, masked, length }) = first_frame(frames)? {
        if matches!(header.opcode, OpCode::Data(_)) {
            let key = header.mask.unwrap_or_default();
            message.extend(masked.iter().zip(key.iter().cycle()).map(|(byte, key)| byte ^ key));
        }
        frames = frames.get(length..).unwrap_or_default();
    }
    Ok(message)
}

fn malformed() -> Flaw {
    Flaw::ambiguous("A WebSocket frame is compressed, or out of order")
}
