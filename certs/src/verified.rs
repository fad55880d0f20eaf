//! TLS to an origin, and the proof of whose certificate it showed.

use std::io;
use std::sync::Arc;

use rustls::pki_types::ServerName;
use rustls::sign::CertifiedKey;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::Roots;

/// Proof that a stream's peer showed a trusted certificate for one name. Only [`Roots::connect`] makes one.
#[derive(Clone, Debug)]
pub struct Verified(Arc<ServerName<'static>>);

impl Verified {
    /// The name or address that the certificate is good for.
    pub fn name(&self) -> &ServerName<'static> {
        &self.0
    }
}

impl Roots {
    /// Starts TLS on `stream`, offering the protocols in `alpn`. It fails unless the peer is `name`.
    /// Only a peer that has passed that check is shown `identity`.
    pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        stream: S,
        name: ServerName<'static>,
        alpn: &[&str],
        identity: Option<Arc<CertifiedKey>>,
    ) -> io::Result<(TlsStream<S>, Verified)> {
        let alpn = alpn.iter().map(|protocol| protocol.as_bytes().to_vec()).collect();
        let client = identity.map_or_else(|| self.client(), |identity| self.client_as(identity));
        let stream = TlsConnector::from(client).with_alpn(alpn).connect(name.clone(), stream).await?;
        Ok((stream, Verified(Arc::new(name))))
    }
}
