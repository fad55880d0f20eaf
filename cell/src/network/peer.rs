//! Asks the kernel which user holds the other end of a local TCP connection.

use std::io;
use std::net::{IpAddr, SocketAddr};

use super::netlink::{self, Attributes, IPV4, IPV6, field};
use super::octets;
use super::routes::LOOPBACK;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const ANY_STATE: [u8; 4] = [0xff; 4];
const ANY_COOKIE: [u8; 8] = [0xff; 8];
/// Offsets in `struct inet_diag_msg`.
const REMOTE_PORT_AT: usize = 6;
const USER_AT: usize = 64;
const INODE_AT: usize = 68;

/// The user who made the socket at `client` that is connected to `server`, in this network namespace.
pub fn local_user(client: SocketAddr, server: SocketAddr) -> io::Result<u32> {
    let (from, to) = (client.ip().to_canonical(), server.ip().to_canonical());
    let padded = |address: IpAddr| octets(address).into_iter().chain([0; 12]).take(16).collect::<Vec<_>>();
    let request = [
        &[if from.is_ipv4() { IPV4 } else { IPV6 }, super::nftables::TCP, 0, 0][..],
        &ANY_STATE,
        &client.port().to_be_bytes(),
        &server.port().to_be_bytes(),
        &padded(from),
        &padded(to),
        &LOOPBACK.to_ne_bytes(),
        &ANY_COOKIE,
    ];
    let question = netlink::message(SOCK_DIAG_BY_FAMILY, 0, &request.concat(), &Attributes::new());
    let answers = netlink::query(&netlink::open(Some(rustix::net::netlink::SOCK_DIAG))?, &question)?;
    let user = answers.first().and_then(|socket| user_of(socket, server.port()));
    user.ok_or_else(|| io::Error::other("the client has closed its socket"))
}

fn user_of(socket: &[u8], server_port: u16) -> Option<u32> {
    let number = |at| field(socket, at).map(u32::from_ne_bytes);
    // If the connection is gone, the kernel answers with any listener on the client's port.
    let is_connection = field(socket, REMOTE_PORT_AT)? == server_port.to_be_bytes();
    // A socket that was closed has no inode, and may be reported as root's whoever made it.
    let (user, is_open) = (number(USER_AT)?, number(INODE_AT)? != 0);
    (is_connection && (is_open || user != 0)).then_some(user)
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn neither_a_closed_socket_nor_a_listener_passes_for_root() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().unwrap();
        #[expect(clippy::disallowed_methods, reason = "the test is the client")]
        let client = TcpStream::connect(server).unwrap();
        let (mut accepted, address) = listener.accept().unwrap();
        assert_eq!(local_user(address, server).unwrap(), rustix::process::geteuid().as_raw());
        assert!(local_user(server, ([127, 0, 0, 1], 9).into()).is_err());

        drop(client);
        assert_eq!(accepted.read(&mut [0]).unwrap(), 0);
        assert_ne!(local_user(address, server).ok(), Some(0));
    }
}
