//! What a gateway needs to know to keep its owner's things from a running cell.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use crate::sys::socket::network_cookie;
use crate::view::Layout;

/// Which of the host's files a cell was given.
#[derive(Clone)]
pub struct View(pub(crate) Arc<Layout>);

impl View {
    /// Whether the host's `path` is among them, unless it was hidden when the cell was made.
    pub fn shows(&self, path: &Path) -> bool {
        !path.canonicalize().is_ok_and(|real| !self.0.shows(&real) && !self.0.is_writable(&real))
    }
}

/// Whether two sockets are of one network namespace. An accepted Unix socket is of its client's.
pub fn share_a_network(one: impl AsFd, other: impl AsFd) -> io::Result<bool> {
    Ok(network_cookie(one)? == network_cookie(other)?)
}
