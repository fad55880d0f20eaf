//! Numbered packets, to and from one end.

use std::io;

use bytes::Bytes;

use super::wire;
use crate::database::Peer;

pub(super) struct Link<'a> {
    pub(super) peer: Peer<'a>,
    /// The number of the next packet, whoever sends it.
    pub(super) sequence: u8,
}

impl Link<'_> {
    /// `None` if it is out of turn or too long, as the first bytes of another protocol are.
    pub(super) async fn receive(&mut self) -> io::Result<Option<Bytes>> {
        let header @ [.., sequence] = self.peer.take_array::<4>().await?;
        let (length, expected) = (wire::payload_length(header), self.next());
        if sequence != expected || length > wire::MAX_PACKET {
            return Ok(None);
        }
        self.peer.take(length).await.map(Some)
    }

    pub(super) async fn send(&mut self, payload: &[u8]) -> io::Result<()> {
        let packet = self.packet(payload);
        self.peer.send(&packet).await
    }

    pub(super) fn packet(&mut self, payload: &[u8]) -> Vec<u8> {
        wire::packet(self.next(), payload)
    }

    fn next(&mut self) -> u8 {
        let next = self.sequence.wrapping_add(1);
        std::mem::replace(&mut self.sequence, next)
    }
}
