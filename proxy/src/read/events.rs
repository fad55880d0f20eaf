//! Cuts a stream of server-sent events into whole events, and keeps their bytes.

use bytes::{Bytes, BytesMut};

#[derive(Default)]
pub(crate) struct Events {
    pending: BytesMut,
    /// No event ends before this.
    scanned: usize,
}

/// With the blank line that ends it.
pub(crate) struct Event(pub(crate) Bytes);

impl Events {
    pub(crate) fn push(&mut self, chunk: &[u8]) {
        self.pending.extend_from_slice(chunk);
    }

    /// How much is held.
    pub(crate) fn len(&self) -> usize {
        self.pending.len()
    }

    pub(crate) fn take_rest(&mut self) -> Bytes {
        std::mem::take(self).pending.freeze()
    }
}

impl Iterator for Events {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        let unscanned = self.pending.get(self.scanned..)?;
        let end = memchr::memchr_iter(b'\n', unscanned).map(|at| self.scanned + at + 1).find(|&end| {
            matches!(self.pending.get(..end), Some([.., b'\n', b'\n'] | [.., b'\n', b'\r', b'\n']))
        });
        self.scanned = if end.is_some() { 0 } else { self.pending.len() };
        Some(Event(self.pending.split_to(end?).freeze()))
    }
}

impl Event {
    /// The lines of one field, joined.
    pub(crate) fn field(&self, name: &str) -> Vec<u8> {
        let values = self.lines().filter_map(|line| line.strip_prefix(name.as_bytes())?.strip_prefix(b":"));
        values.map(|value| value.strip_prefix(b" ").unwrap_or(value)).collect::<Vec<_>>().join(&b'\n')
    }

    /// The same event, with other data.
    pub(crate) fn with_data(&self, data: &str) -> Bytes {
        let others = self.lines().filter(|line| !line.is_empty() && !line.starts_with(b"data:"));
        let lines = others.map(|line| [line, b"\n"].concat());
        lines
            .chain(data.lines().map(|line| format!("data: {line}\n").into()))
            .flatten()
            .chain(*b"\n")
            .collect()
    }

    fn lines(&self) -> impl Iterator<Item = &[u8]> {
        self.0.split(|byte| *byte == b'\n').map(|line| line.strip_suffix(b"\r").unwrap_or(line))
    }
}
