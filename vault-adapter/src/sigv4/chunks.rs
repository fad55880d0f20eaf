//! Replaces the signatures in an `aws-chunked` body. Its length and its data stay as they are.
//!
//! ```text
//! SIZE;chunk-signature=SIGNATURE CRLF DATA CRLF    any number of times
//! 0;chunk-signature=SIGNATURE CRLF
//! NAME:VALUE CRLF                                  optional trailers,
//! x-amz-trailer-signature:SIGNATURE CRLF           with their signature
//! CRLF
//! ```

use bytes::{Bytes, BytesMut};

use super::Signer;

/// A chunk's signature precedes its data, so each chunk is held whole. SDKs send 64 or 128 KiB.
pub(super) const MAX_CHUNK: usize = 4 << 20;
const MAX_LINE: usize = 1024;
const MAX_TRAILERS: usize = 8 * 1024;

const CHUNK_SIGNATURE: &str = ";chunk-signature=";
const TRAILER_SIGNATURE: &[u8] = b"x-amz-trailer-signature:";
const SIGNATURE_LENGTH: usize = 64;

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum ChunkError {
    #[error("the request's aws-chunked body is malformed")]
    Malformed,
    #[error("the request's aws-chunked body has a chunk over 4 MiB; have the client send smaller ones")]
    TooLarge,
    #[error("the request's aws-chunked body ended early")]
    Truncated,
}

pub(crate) struct ChunkSigner {
    signer: Signer,
    pending: BytesMut,
    /// Present after the last chunk: the trailers so far, as they are signed.
    trailers: Option<Vec<u8>>,
}

impl ChunkSigner {
    pub(super) fn new(signer: Signer) -> Self {
        Self { signer, pending: BytesMut::new(), trailers: None }
    }

    /// Returns whatever `data` completes, signed.
    pub(crate) fn push(&mut self, data: &[u8]) -> Result<Bytes, ChunkError> {
        self.pending.extend_from_slice(data);
        let mut signed = BytesMut::new();
        while let Some(line_length) = self.line_length()? {
            let piece = match self.trailers {
                None => self.chunk(line_length)?,
                Some(_) => Some(self.trailer(line_length)?),
            };
            let Some(piece) = piece else { break };
            signed.unsplit(piece);
        }
        Ok(signed.freeze())
    }

    pub(crate) fn finish(&self) -> Result<(), ChunkError> {
        if self.trailers.is_some() && self.pending.is_empty() { Ok(()) } else { Err(ChunkError::Truncated) }
    }

    /// With its line break.
    fn line_length(&self) -> Result<Option<usize>, ChunkError> {
        match self.pending.iter().take(MAX_LINE).position(|&byte| byte == b'\n') {
            None if self.pending.len() >= MAX_LINE => Err(ChunkError::Malformed),
            end => Ok(end.map(|end| end + 1)),
        }
    }

    fn chunk(&mut self, line_length: usize) -> Result<Option<BytesMut>, ChunkError> {
        let line = self.pending.get(..line_length).and_then(|line| str::from_utf8(line).ok());
        let (digits, _) =
            line.and_then(|line| line.split_once(CHUNK_SIGNATURE)).ok_or(ChunkError::Malformed)?;
        let size = usize::from_str_radix(digits, 16).map_err(|_| ChunkError::Malformed)?;
        let signature_start = digits.len() + CHUNK_SIGNATURE.len();
        if size > MAX_CHUNK {
            return Err(ChunkError::TooLarge);
        }
        let length = if size == 0 { line_length } else { line_length + size + 2 };
        if self.pending.len() < length {
            return Ok(None);
        }

        let mut chunk = self.pending.split_to(length);
        let (line, rest) = chunk.split_at_mut(line_length);
        let data = if size == 0 { &[] } else { rest.strip_suffix(b"\r\n").ok_or(ChunkError::Malformed)? };
        replace_signature(line, signature_start, self.signer.sign_chunk(data))?;
        if size == 0 {
            self.trailers = Some(Vec::new());
        }
        Ok(Some(chunk))
    }

    fn trailer(&mut self, line_length: usize) -> Result<BytesMut, ChunkError> {
        let mut line = self.pending.split_to(line_length);
        let trailers = self.trailers.get_or_insert_default();
        if line.starts_with(TRAILER_SIGNATURE) {
            replace_signature(&mut line, TRAILER_SIGNATURE.len(), self.signer.sign_trailers(trailers))?;
        } else if !line.trim_ascii().is_empty() {
            trailers.extend(line.trim_ascii().iter().chain(b"\n"));
        }
        if trailers.len() > MAX_TRAILERS { Err(ChunkError::Malformed) } else { Ok(line) }
    }
}

/// The signature must be the last thing on its line.
fn replace_signature(line: &mut [u8], start: usize, signature: &str) -> Result<(), ChunkError> {
    match line.get_mut(start..).and_then(|rest| rest.split_at_mut_checked(SIGNATURE_LENGTH)) {
        Some((old, [b'\r', b'\n'])) => {
            old.copy_from_slice(signature.as_bytes());
            Ok(())
        }
        _ => Err(ChunkError::Malformed),
    }
}
