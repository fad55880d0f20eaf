//! Bytes that are held back, within the cell's memory budget.

use bytes::Bytes;

use crate::checkpoint::{Checkpoint, Fault, Reservation};

/// The most of a body, or of one message, that is examined.
const MAX_EXAMINED: usize = 32 << 20;

#[derive(Default)]
pub(super) struct Buffer {
    pub(super) bytes: Vec<u8>,
    reserved: Option<Reservation>,
}

/// What a cell can hold of one body. A small budget holds less.
pub(super) fn max_examined(checkpoint: &Checkpoint) -> usize {
    MAX_EXAMINED.min(checkpoint.largest_reservation())
}

impl Buffer {
    /// Waits for memory for `total` bytes in all.
    pub(super) async fn reserve(&mut self, total: usize, checkpoint: &Checkpoint) -> Result<(), Fault> {
        if total > self.bytes.capacity() {
            self.reserved = Some(checkpoint.reserve_memory(total).await?);
            self.bytes.reserve_exact(total - self.bytes.len());
        }
        Ok(())
    }

    pub(super) async fn push(&mut self, chunk: &[u8], checkpoint: &Checkpoint) -> Result<(), Fault> {
        let needed = self.bytes.len() + chunk.len();
        if needed > self.bytes.capacity() {
            self.reserve(needed.next_power_of_two().min(max_examined(checkpoint)).max(needed), checkpoint)
                .await?;
        }
        self.bytes.extend_from_slice(chunk);
        Ok(())
    }

    /// The memory stays reserved until the last of the bytes has been written.
    pub(super) fn freeze(&mut self) -> Bytes {
        Bytes::from_owner(std::mem::take(self))
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Memory for part of a response that is read on the side. It never waits, since that would stall the response.
#[derive(Default)]
pub(super) struct Spare(usize, Option<Reservation>);

impl Spare {
    /// A transfer's own buffers have room for this much.
    const FREE: usize = 16 << 10;

    pub(super) fn covers(&mut self, bytes: usize, checkpoint: &Checkpoint) -> bool {
        if bytes <= Self::FREE {
            *self = Self::default();
        } else if bytes > self.0 {
            let size = bytes.next_power_of_two();
            *self = Self::default();
            self.1 = (size <= MAX_EXAMINED).then(|| checkpoint.spare_memory(size)).flatten();
            self.0 = if self.1.is_some() { size } else { 0 };
        }
        bytes <= self.0.max(Self::FREE)
    }
}
