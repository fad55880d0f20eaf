//! The descriptors that a gateway holds for its life, and that an upgrade hands to the next: its lock, its control
//! socket and its ports. They belong to the process, as they would if they were passed by `exec`.

use std::io;
use std::os::fd::OwnedFd;

use parking_lot::Mutex;

static INHERITED: Mutex<Vec<(String, OwnedFd)>> = Mutex::new(Vec::new());
static HELD: Mutex<Vec<(String, OwnedFd)>> = Mutex::new(Vec::new());

/// What the previous gateway had under this name, or else what `open` makes. The next one will get it in turn.
pub fn inherit_or(name: &str, open: impl FnOnce() -> io::Result<OwnedFd>) -> io::Result<OwnedFd> {
    let inherited = INHERITED.lock().extract_if(.., |(known, _)| known == name).next();
    let descriptor = inherited.map_or_else(open, |(_, descriptor)| Ok(descriptor))?;
    HELD.lock().push((name.to_owned(), descriptor.try_clone()?));
    Ok(descriptor)
}

pub(crate) fn receive(all: impl IntoIterator<Item = (String, OwnedFd)>) {
    *INHERITED.lock() = all.into_iter().collect();
}

/// In the order in which they were opened.
pub(crate) fn copies() -> io::Result<Vec<(String, OwnedFd)>> {
    HELD.lock().iter().map(|(name, descriptor)| Ok((name.clone(), descriptor.try_clone()?))).collect()
}

/// There will be no further upgrade, so each closes when its user is done with it.
pub(crate) fn release() {
    HELD.lock().clear();
}
