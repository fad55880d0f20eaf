//! Finds the dynamic loader that a 64-bit, little-endian ELF program asks for.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const MAGIC: &[u8] = b"\x7fELF\x02\x01";
const TABLE_AT: usize = 32;
const ENTRY_COUNT_AT: usize = 56;
const ENTRY_LENGTH: usize = 56;
const PT_INTERP: u32 = 3;
/// Within an entry of the table.
const CONTENT_AT: usize = 8;

/// `start` is the beginning of the file.
pub(super) fn loader_of(start: &[u8]) -> Option<&Path> {
    let offset = |bytes: &[u8], at| usize::try_from(u64::from_le_bytes(field(bytes, at)?)).ok();
    start.strip_prefix(MAGIC)?;
    let count = u16::from_le_bytes(field(start, ENTRY_COUNT_AT)?);
    let mut entries = start.get(offset(start, TABLE_AT)?..)?.chunks_exact(ENTRY_LENGTH).take(count.into());
    let entry = entries.find(|entry| field(entry, 0) == Some(PT_INTERP.to_le_bytes()))?;
    let name = CStr::from_bytes_until_nul(start.get(offset(entry, CONTENT_AT)?..)?).ok()?;
    Some(Path::new(OsStr::from_bytes(name.to_bytes()))).filter(|path| path.is_absolute())
}

fn field<const LENGTH: usize>(bytes: &[u8], at: usize) -> Option<[u8; LENGTH]> {
    bytes.get(at..)?.first_chunk().copied()
}
