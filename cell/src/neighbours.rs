//! What a gateway needs to know to keep its owner's things from a running cell.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use cellgate_policy_lang::Policy;

use crate::sys::socket::network_cookie;
use crate::view::Layout;

/// Whether a cell that was made under `policy` has the host's `path` in its view, unless it was hidden then.
pub fn can_see(policy: &Policy, path: &Path) -> bool {
    let (Ok(layout), Ok(real)) = (Layout::declared(policy), path.canonicalize()) else { return true };
    layout.shows(&real) || layout.is_writable(&real)
}

/// Whether two sockets are of one network namespace. An accepted Unix socket is of its client's.
pub fn share_a_network(one: impl AsFd, other: impl AsFd) -> io::Result<bool> {
    Ok(network_cookie(one)? == network_cookie(other)?)
}
