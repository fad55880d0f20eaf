//! Ends a response or a connection early, in the way that tells the client the truth.

use std::fmt;

use tokio::io::AsyncWriteExt;

use super::tls::TlsStream;
use crate::net::{Client, Duplex};

/// How an HTTP/1 connection ends, once the client has all that came before. Neither has TLS's goodbye.
/// Over HTTP/2, each is a reset of the one stream.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Ending {
    Close,
    /// For a body that a close would make look whole.
    Reset,
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the origin broke off")
    }
}

impl std::error::Error for Ending {}

/// The cell's connection, with or without TLS.
pub(super) trait FromCell: Duplex + 'static {
    fn beneath_tls(&mut self) -> &mut Client;
}

impl FromCell for Client {
    fn beneath_tls(&mut self) -> &mut Client {
        self
    }
}

impl FromCell for Box<TlsStream<Client>> {
    fn beneath_tls(&mut self) -> &mut Client {
        &mut self.socket
    }
}

impl Ending {
    pub(super) async fn apply(self, mut stream: impl FromCell) -> std::io::Result<()> {
        stream.flush().await?;
        let client = stream.beneath_tls();
        if self == Self::Close {
            client.shutdown().await?;
        }
        client.delivered().await;
        Ok(())
    }
}
