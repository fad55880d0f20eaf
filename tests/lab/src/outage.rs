//! Loses one connection's packets, as a change of network does.

use std::os::fd::AsFd;

use nix::sys::socket::setsockopt;
use nix::{setsockopt_impl, sockopt_impl};

sockopt_impl!(MinTtl, SetOnly, libc::IPPROTO_IP, libc::IP_MINTTL, libc::c_int);
sockopt_impl!(MinHops, SetOnly, libc::IPPROTO_IPV6, libc::IPV6_MINHOPCOUNT, libc::c_int);

/// From now on the kernel drops every packet for this socket, and answers none.
pub fn deafen(socket: &impl AsFd) {
    let set = [setsockopt(socket, MinTtl, &255), setsockopt(socket, MinHops, &255)];
    assert!(set.iter().any(Result::is_ok), "{set:?}");
}
