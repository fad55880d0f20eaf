//! Helpers for tests that speak a protocol byte by byte.

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

pub(crate) async fn accept_tls(listener: &TcpListener, tls: &TlsAcceptor) -> TlsStream<TcpStream> {
    tls.accept(listener.accept().await.unwrap().0).await.unwrap()
}

/// Reads up to and including `end`, and no further.
pub(crate) async fn read_until(stream: &mut (impl AsyncRead + Unpin), end: &str) -> String {
    let mut text = Vec::new();
    while !text.ends_with(end.as_bytes()) {
        text.push(
            stream.read_u8().await.unwrap_or_else(|error| panic!("{error} after {}", text.escape_ascii())),
        );
    }
    String::from_utf8_lossy(&text).into_owned()
}

pub(crate) async fn read_head(stream: &mut (impl AsyncRead + Unpin)) -> String {
    read_until(stream, "\r\n\r\n").await
}

/// All that is left, and whether the stream ended in good order.
pub(crate) async fn read_rest(
    stream: &mut (impl AsyncRead + Unpin),
) -> (String, Result<(), std::io::ErrorKind>) {
    let mut rest = Vec::new();
    let ended = stream.read_to_end(&mut rest).await.map(drop).map_err(|error| error.kind());
    (String::from_utf8_lossy(&rest).into_owned(), ended)
}

/// The first flight of a real TLS client.
pub(crate) fn client_hello(cell: &cellgate_lab::Cell, name: &'static str) -> Vec<u8> {
    let mut client =
        rustls::ClientConnection::new(cell.tls_client(&[]).into(), name.try_into().unwrap()).unwrap();
    let mut hello = Vec::new();
    client.write_tls(&mut hello).unwrap();
    hello
}

pub(crate) async fn dial_loopback(port: u16) -> TcpStream {
    #[expect(clippy::disallowed_methods, reason = "the test is the client")]
    TcpStream::connect(("127.0.0.1", port)).await.unwrap()
}
