//! What a gateway needs to know to keep its owner's things from a running cell.

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::sys::socket::network_cookie;
use crate::view::{Layout, Trail};

/// Which of the host's files a cell was given.
#[derive(Clone)]
pub struct View(pub(crate) Arc<Layout>);

impl View {
    /// Whether the host's `path` is among them, unless it was hidden when the cell was made.
    pub fn shows(&self, path: &Path) -> bool {
        !path.canonicalize().is_ok_and(|real| !self.0.shows(&real) && !self.0.is_writable(&real))
    }
}

/// The real path of each folder, link and file that following `path` looks up. The last is where it ends,
/// which may not exist.
pub fn steps_to(path: &Path) -> Vec<PathBuf> {
    let Trail { mut steps, end, .. } = Trail::of(path);
    steps.extend((steps.last() != Some(&end)).then_some(end));
    steps
}

/// The real path of each link that following `path` goes through, and of where it ends. Both are from one look.
pub fn links_and_end(path: &Path) -> (Vec<PathBuf>, PathBuf) {
    let Trail { links, end, .. } = Trail::of(path);
    (links.into_iter().map(|(link, _)| link).collect(), end)
}

/// Whether two sockets are of one network namespace. An accepted Unix socket is of its client's.
pub fn share_a_network(one: impl AsFd, other: impl AsFd) -> io::Result<bool> {
    Ok(network_cookie(one)? == network_cookie(other)?)
}
