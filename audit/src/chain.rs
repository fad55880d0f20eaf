//! The hash that ties each line to the one before.

use aws_lc_rs::digest::{SHA256, digest};

/// A line's SHA-256 in lowercase hexadecimal, as the next line's `prev` holds it.
#[derive(Clone, Copy)]
pub(crate) struct Link([u8; 64]);

impl Link {
    pub(crate) const FIRST: Self = Self([b'0'; 64]);

    pub(crate) fn after(line: &[u8]) -> Self {
        let mut link = Self::FIRST;
        let filled = hex::encode_to_slice(digest(&SHA256, line), &mut link.0);
        debug_assert!(filled.is_ok(), "32 bytes are 64 digits");
        link
    }

    pub(crate) fn as_str(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default()
    }
}
