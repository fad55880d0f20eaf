//! A compressed part: ordinary Zstandard, which `zstd -d` opens, laid out so that any offset is one read away.
//!
//! Each frame holds [`FRAME`] bytes of the part, the last one fewer. A skippable frame ends the file. It holds
//! where each frame begins, where the last ends, the part's length and [`MARK`], each as 8 bytes, little-endian.

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::unix::fs::FileExt;

use zstd::bulk::{Compressor, decompress};
use zstd::zstd_safe::{CParameter, compress_bound};

const FRAME: u64 = 1 << 16;
/// Hashes are most of what remains of a log, so higher levels gain little.
const LEVEL: i32 = 1;
const SKIPPABLE: u32 = 0x184d_2a50;
/// The layout's name and version.
const MARK: u64 = u64::from_le_bytes(*b"cgpart01");

pub(super) struct Compressed {
    file: File,
    /// Where the frames' offsets begin.
    index: u64,
    pub(super) length: u64,
}

/// Stops with [`ErrorKind::Interrupted`] as soon as `is_wanted` says no.
pub(super) fn compress(plain: &File, out: &File, is_wanted: impl Fn() -> bool) -> io::Result<()> {
    let mut compressor = Compressor::new(LEVEL)?;
    compressor.set_parameter(CParameter::ChecksumFlag(true))?;
    let (mut out, mut text) = (BufWriter::new(out), Vec::new());
    let (mut index, mut end, mut length) = (vec![0], 0, 0);
    while plain.take(FRAME).read_to_end(&mut text)? > 0 {
        if !is_wanted() {
            return Err(ErrorKind::Interrupted.into());
        }
        let frame = compressor.compress(&text)?;
        out.write_all(&frame)?;
        (end, length) = (end + frame.len() as u64, length + text.len() as u64);
        index.push(end);
        text.clear();
    }
    index.extend([length, MARK]);
    let size = u32::try_from(size_of_val(index.as_slice())).map_err(io::Error::other)?;
    [SKIPPABLE, size].iter().try_for_each(|number| out.write_all(&number.to_le_bytes()))?;
    index.iter().try_for_each(|number| out.write_all(&number.to_le_bytes()))?;
    out.flush()
}

impl Compressed {
    pub(super) fn open(file: File) -> io::Result<Self> {
        let cause = "it is cut short, or another program compressed it. `zstd -d` recovers what it holds";
        let unreadable = || io::Error::new(ErrorKind::InvalidData, cause);
        let trailer = file.metadata()?.len().checked_sub(16).ok_or_else(unreadable)?;
        let [length, mark] = two_numbers(&file, trailer)?;
        let index = trailer.checked_sub(8 * (length.div_ceil(FRAME) + 1)).filter(|_| mark == MARK);
        Ok(Self { file, index: index.ok_or_else(unreadable)?, length })
    }

    /// Reads no further than the end of one frame.
    pub(super) fn read_at(&self, chunk: &mut [u8], offset: u64) -> io::Result<usize> {
        if offset >= self.length {
            return Ok(0);
        }
        let text = self.frame(offset / FRAME)?;
        text.get(as_size(offset % FRAME)..).unwrap_or_default().read(chunk)
    }

    /// A damaged frame reads as a damaged line, so that it is reported and hides no other frame.
    fn frame(&self, number: u64) -> io::Result<Vec<u8>> {
        let length = as_size(FRAME.min(self.length - number * FRAME));
        let [start, end] = two_numbers(&self.file, self.index + 8 * number)?;
        let size = end.checked_sub(start).map(as_size);
        if let Some(size) = size.filter(|&size| size <= compress_bound(length) && end <= self.index) {
            let mut frame = vec![0; size];
            self.file.read_exact_at(&mut frame, start)?;
            if let Some(text) = decompress(&frame, length).ok().filter(|text| text.len() == length) {
                return Ok(text);
            }
        }
        Ok(std::iter::repeat_n(b'?', length - 1).chain(*b"\n").collect())
    }
}

fn two_numbers(file: &File, offset: u64) -> io::Result<[u64; 2]> {
    let mut numbers = [[0; 8]; 2];
    file.read_exact_at(numbers.as_flattened_mut(), offset)?;
    Ok(numbers.map(u64::from_le_bytes))
}

fn as_size(number: u64) -> usize {
    number.try_into().unwrap_or(usize::MAX)
}
