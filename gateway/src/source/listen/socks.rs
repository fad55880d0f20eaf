//! SOCKS5's CONNECT (RFC 1928), with a password (RFC 1929).

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use cellgate_policy_lang::{Host, Origin};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::Admission;

pub(super) const VERSION: u8 = 5;
const NO_LOGIN: u8 = 0;
const PASSWORD: u8 = 2;
const NO_METHOD: u8 = 0xff;
const CONNECT: u8 = 1;
const IPV4: u8 = 1;
const NAME: u8 = 3;
const IPV6: u8 = 4;
const SUCCEEDED: u8 = 0;
const UNSUPPORTED_COMMAND: u8 = 7;
const UNSUPPORTED_ADDRESS: u8 = 8;

/// The version byte has been read.
pub(super) async fn greet(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    admission: &Admission,
) -> io::Result<Origin> {
    log_in(stream, admission).await?;
    let [_, command, _, kind] = stream.read_u32().await?.to_be_bytes();
    let host = match kind {
        IPV4 => Some(Host::from(IpAddr::from(Ipv4Addr::from_bits(stream.read_u32().await?)))),
        IPV6 => Some(Host::from(IpAddr::from(Ipv6Addr::from_bits(stream.read_u128().await?)))),
        NAME => String::from_utf8(counted(stream).await?).ok().and_then(|name| {
            name.parse().map(|address: IpAddr| Host::from(address)).or_else(|_| name.parse()).ok()
        }),
        _ => None,
    };
    let port = stream.read_u16().await?;
    let host = if command == CONNECT { host.ok_or(UNSUPPORTED_ADDRESS) } else { Err(UNSUPPORTED_COMMAND) };
    let code = host.as_ref().err().copied().unwrap_or(SUCCEEDED);
    stream.write_all(&[VERSION, code, 0, IPV4, 0, 0, 0, 0, 0, 0]).await?;
    Ok(Origin { host: host.map_err(|_| io::Error::other("not a CONNECT to a host"))?, port })
}

async fn log_in(stream: &mut (impl AsyncRead + AsyncWrite + Unpin), admission: &Admission) -> io::Result<()> {
    let offered = counted(stream).await?;
    let is_usable =
        |method: &u8| offered.contains(method) && (*method == PASSWORD || admission.check(None).is_ok());
    let method = [NO_LOGIN, PASSWORD].into_iter().find(is_usable).unwrap_or(NO_METHOD);
    stream.write_all(&[VERSION, method]).await?;
    let admitted = match method {
        PASSWORD => {
            let (version, _user) = (stream.read_u8().await?, counted(stream).await?);
            let admitted = admission.check(Some(&counted(stream).await?));
            stream.write_all(&[version, u8::from(admitted.is_err())]).await?;
            admitted
        }
        NO_METHOD if admission.check(None).is_ok() => return Err(io::Error::other("no known way to log in")),
        _ => admission.check(None),
    };
    admitted.map_err(io::Error::other)
}

/// A length byte, and that many more.
async fn counted(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; stream.read_u8().await?.into()];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}
