//! Copies what a thread has passed to `connect` or to a send, so that it cannot change after it is checked.
//! The layouts are those of every 64-bit Linux, and the errors are the kernel's for the same mistakes.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;

use crate::identity::Thread;
use crate::sys;

const MAX_ADDRESS: u64 = 128;
pub(super) const MAX_VECTORS: u64 = 1024;
const MAX_CONTROL: u64 = 1 << 17;
const MAX_RIGHTS: usize = 253;
const CONTROL_HEADER: usize = 16;

#[derive(Default)]
pub(super) struct Message {
    pub(super) address: Vec<u8>,
    /// Where its data lies in the thread's memory: addresses and lengths.
    vectors: Vec<[u64; 2]>,
    /// The level, type and data of each control message that means the same from another sender.
    pub(super) control: Vec<(i32, i32, Vec<u8>)>,
    pub(super) rights: Vec<OwnedFd>,
}

impl Message {
    pub(super) fn of_connect(thread: Thread, [_, address, length, ..]: [u64; 6]) -> io::Result<Self> {
        Ok(Self { address: read_address(thread, address, length)?, ..Self::default() })
    }

    pub(super) fn of_sendto(
        thread: Thread,
        [_, data, size, _, address, length]: [u64; 6],
    ) -> io::Result<Self> {
        let address = read_address(thread, address, if address == 0 { 0 } else { length })?;
        Ok(Self { address, vectors: vec![[data, size]], ..Self::default() })
    }

    /// From the `msghdr` at `pointer`.
    pub(super) fn of_header(thread: Thread, pointer: u64) -> io::Result<Self> {
        let header = read_words(thread, pointer, 6)?;
        let &[name, name_length, vectors, count, control, control_length] = header.as_slice() else {
            return Err(Errno::FAULT.into());
        };
        if count > MAX_VECTORS {
            return Err(Errno::MSGSIZE.into());
        }
        if control_length > MAX_CONTROL {
            return Err(Errno::NOBUFS.into());
        }
        let name_length = if name == 0 { 0 } else { low_half(name_length).min(MAX_ADDRESS) };
        let vectors = read_words(thread, vectors, 2 * count)?.as_chunks().0.to_vec();
        let mut message = Self { address: read(thread, name, name_length)?, vectors, ..Self::default() };
        for (level, kind, data) in split_control(&read(thread, control, control_length)?)? {
            match (level, kind) {
                (libc::SOL_SOCKET, libc::SCM_RIGHTS) => message.take_rights(thread, data)?,
                // Only a process itself may state its id. The kernel supplies the broker's, with the same user.
                (libc::SOL_SOCKET, libc::SCM_CREDENTIALS) => {}
                _ => message.control.push((level, kind, data.to_vec())),
            }
        }
        Ok(message)
    }

    pub(super) fn length(&self) -> u64 {
        self.vectors.iter().fold(0, |sum, [_, length]| sum.saturating_add(*length))
    }

    /// At most `room` bytes, from `offset` on.
    pub(super) fn data(&self, thread: Thread, mut offset: u64, mut room: u64) -> io::Result<Vec<u8>> {
        let mut data = Vec::new();
        for &[start, length] in &self.vectors {
            let skipped = offset.min(length);
            let taken = room.min(length - skipped);
            data.append(&mut read(thread, start.wrapping_add(skipped), taken)?);
            (offset, room) = (offset - skipped, room - taken);
        }
        Ok(data)
    }

    fn take_rights(&mut self, thread: Thread, numbers: &[u8]) -> io::Result<()> {
        for &number in numbers.as_chunks().0 {
            if self.rights.len() == MAX_RIGHTS {
                return Err(Errno::INVAL.into());
            }
            self.rights.push(thread.descriptor(u32::from_ne_bytes(number).into())?);
        }
        Ok(())
    }
}

fn split_control(mut rest: &[u8]) -> io::Result<Vec<(i32, i32, &[u8])>> {
    let mut messages = Vec::new();
    while let Some(&[length @ .., l0, l1, l2, l3, k0, k1, k2, k3]) = rest.first_chunk::<CONTROL_HEADER>() {
        let length = usize::from_ne_bytes(length);
        let data = rest.get(CONTROL_HEADER..length).ok_or(Errno::INVAL)?;
        messages.push((i32::from_ne_bytes([l0, l1, l2, l3]), i32::from_ne_bytes([k0, k1, k2, k3]), data));
        rest = rest.get(length.next_multiple_of(8)..).unwrap_or_default();
    }
    Ok(messages)
}

/// All that the kernel reads of an `int`.
pub(super) fn low_half(argument: u64) -> u64 {
    argument & u64::from(u32::MAX)
}

fn read_address(thread: Thread, pointer: u64, length: u64) -> io::Result<Vec<u8>> {
    match low_half(length) {
        length @ ..=MAX_ADDRESS => read(thread, pointer, length),
        _ => Err(Errno::INVAL.into()),
    }
}

fn read_words(thread: Thread, pointer: u64, count: u64) -> io::Result<Vec<u64>> {
    Ok(read(thread, pointer, 8 * count)?.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)).collect())
}

fn read(thread: Thread, pointer: u64, length: u64) -> io::Result<Vec<u8>> {
    let size = |number| usize::try_from(number).or(Err(Errno::FAULT));
    let mut bytes = vec![0; size(length)?];
    if length > 0 && sys::process::read_memory(thread.0, size(pointer)?, &mut bytes)? < bytes.len() {
        return Err(Errno::FAULT.into());
    }
    Ok(bytes)
}
