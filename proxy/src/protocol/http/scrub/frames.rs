//! Masks secrets in the WebSocket frames that an origin sends, also across the fragments of a message.
//! A mask is as long as what it covers, so every frame keeps its header.

use std::collections::VecDeque;
use std::io::{self, Cursor};
use std::sync::Arc;

use bytes::{Buf, Bytes, BytesMut};
use cellgate_vault_adapter::{ScrubStream, Scrubber};
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::OpCode;

/// RFC 6455, section 5.5.
const MAX_CONTROL_PAYLOAD: u64 = 125;
/// Far more than the fragments of any secret. Without a bound, empty frames could queue for ever.
const MAX_WAITING: usize = 1 << 16;

pub(crate) struct Frames {
    scrubber: Arc<Scrubber>,
    payloads: ScrubStream,
    masked_controls: u64,
    unparsed: BytesMut,
    /// What is left of the current data frame's payload, and whether its message ends with it.
    current: Option<(u64, bool)>,
    /// Headers and control frames, each with the offset in the payloads that it goes before.
    waiting: VecDeque<(u64, Bytes)>,
    payload_read: u64,
    payload_released: u64,
}

impl Frames {
    pub(crate) fn new(scrubber: Arc<Scrubber>) -> Self {
        Self {
            payloads: scrubber.stream(),
            scrubber,
            masked_controls: 0,
            unparsed: BytesMut::new(),
            current: None,
            waiting: VecDeque::new(),
            payload_read: 0,
            payload_released: 0,
        }
    }

    pub(crate) fn masked(&self) -> u64 {
        self.payloads.masked() + self.masked_controls
    }

    /// Takes bytes from the origin, and gives those that may go to the cell.
    pub(crate) fn push(&mut self, chunk: Bytes) -> io::Result<Bytes> {
        self.unparsed.extend_from_slice(&chunk);
        let mut out = BytesMut::with_capacity(self.unparsed.len());
        while if self.current.is_some() { self.read_payload(&mut out) } else { self.read_header()? } {}
        self.release(Bytes::new(), &mut out);
        if self.waiting.len() > MAX_WAITING {
            return Err(io::Error::other("too many frames inside what may be a secret"));
        }
        Ok(out.freeze())
    }

    /// False if more bytes are needed.
    fn read_header(&mut self) -> io::Result<bool> {
        let mut cursor = Cursor::new(&self.unparsed[..]);
        let Some((header, length)) = FrameHeader::parse(&mut cursor).map_err(io::Error::other)? else {
            return Ok(false);
        };
        let header_length = self.unparsed.len() - cursor.remaining();
        let is_control = matches!(header.opcode, OpCode::Control(_));
        if header.mask.is_some()
            || header.rsv1
            || header.rsv2
            || header.rsv3
            || (is_control && length > MAX_CONTROL_PAYLOAD)
        {
            return Err(io::Error::other("a masked, compressed or oversized frame cannot be scanned"));
        }
        if !is_control {
            self.waiting.push_back((self.payload_read, self.unparsed.split_to(header_length).freeze()));
            self.current = Some((length, header.is_final));
            return Ok(true);
        }

        let frame_length = header_length + usize::try_from(length).map_err(io::Error::other)?;
        if self.unparsed.len() < frame_length {
            return Ok(false);
        }
        let mut frame = self.unparsed.split_to(frame_length);
        let payload = frame.split_at_mut(header_length).1;
        if let Some(masked) = self.scrubber.mask(payload) {
            payload.copy_from_slice(&masked);
            self.masked_controls += 1;
        }
        self.waiting.push_back((self.payload_read, frame.freeze()));
        Ok(true)
    }

    /// False if more bytes are needed.
    fn read_payload(&mut self, out: &mut BytesMut) -> bool {
        let Some((left, is_final)) = self.current.take() else { return false };
        let length = usize::try_from(left).unwrap_or(usize::MAX).min(self.unparsed.len());
        self.payload_read += length as u64;
        let clean = self.payloads.push(self.unparsed.split_to(length).freeze());
        self.release(clean, out);
        if left > length as u64 {
            self.current = Some((left - length as u64, is_final));
            return false;
        }
        if is_final {
            let tail = self.payloads.finish();
            self.release(tail, out);
        }
        true
    }

    /// Appends scrubbed payload, with the headers and control frames back in their places.
    fn release(&mut self, mut payload: Bytes, out: &mut BytesMut) {
        let end = self.payload_released + payload.len() as u64;
        while let Some((offset, framing)) = self.waiting.pop_front_if(|(offset, _)| *offset <= end) {
            let after = usize::try_from(end - offset).unwrap_or(usize::MAX);
            out.extend_from_slice(&payload.split_to(payload.len().saturating_sub(after)));
            out.extend_from_slice(&framing);
        }
        out.extend_from_slice(&payload);
        self.payload_released = end;
    }
}
