//! The promise "Bound", as types. A secret is added only when the name that was dialled, the SNI, the `Host` and
//! the origin's verified certificate all name one host. Each check gives a proof, and [`Bound`] takes all four.

use std::net::IpAddr;
use std::sync::Arc;

use bytes::Bytes;
use cellgate_certs::{KnownHost, Verified};
use cellgate_policy_lang::{Host, Reason};
use cellgate_vault_adapter::{Channel, Outgoing, Password};
use http::Request;
use http_body::Body;
use russh::client::{Handle, Handler};
use rustls::pki_types::ServerName;
use rustls::sign::CertifiedKey;

use super::{Checkpoint, Clearance, Fault, HostHeader, Sni};
use crate::BoxError;

/// The right to add the secrets of one clearance to its request.
pub(crate) struct Bound<'a> {
    clearance: &'a Clearance,
}

impl<'a> Bound<'a> {
    /// For a request that is to be sent on the stream that `verified` came with.
    pub(crate) fn over_tls(
        clearance: &'a Clearance,
        sni: &Sni,
        host: &HostHeader,
        verified: &Verified,
    ) -> Result<Self, Fault> {
        let dialled = &clearance.origin().host;
        Self::provided(
            certifies(verified, dialled) && sni.host() == dialled && host.host() == dialled,
            clearance,
        )
    }

    /// For a request that was cleared as plain HTTP, which gets a secret only from a rule with `plaintext = true`.
    pub(crate) fn in_plaintext(clearance: &'a Clearance, host: &HostHeader) -> Result<Self, Fault> {
        let is_plain = clearance.attempt.request().is_some_and(|request| !request.encrypted);
        Self::provided(is_plain && *host.host() == clearance.origin().host, clearance)
    }

    /// For a database's login on the stream that `verified` came with. Such a client names no host but the one dialled.
    pub(crate) async fn password_over_tls(
        clearance: &Clearance,
        verified: &Verified,
    ) -> Result<Password, Fault> {
        let bound = Bound::provided(certifies(verified, &clearance.origin().host), clearance)?;
        bound.password(Channel::Verified).await
    }

    /// The same without TLS, which only a rule with `plaintext = true` gets. `address` is the one that answered.
    pub(crate) async fn password_in_plaintext(
        clearance: &Clearance,
        address: Option<IpAddr>,
    ) -> Result<Password, Fault> {
        let bound = Bound::provided(clearance.terms().is_plaintext(), clearance)?;
        bound
            .password(if address.is_some_and(|it| it.is_loopback()) {
                Channel::Loopback
            } else {
                Channel::Open
            })
            .await
    }

    async fn password(self, channel: Channel) -> Result<Password, Fault> {
        let clearance = self.clearance;
        let lacking = || Fault::new(Reason::ProtocolNotAllowed, "The rule for this has no login.");
        let (grant, ..) = clearance.terms().login().ok_or_else(lacking)?;
        Ok(clearance.snapshot().injector.password(grant, channel).await?)
    }

    /// For the handshake with the cleared origin. Its key never leaves, and signs only once that origin is verified.
    pub(crate) async fn client_certificate(
        clearance: &Clearance,
    ) -> Result<Option<Arc<CertifiedKey>>, Fault> {
        Ok(clearance.snapshot().injector.client_certificate(clearance.terms()).await?)
    }

    /// For the SSH session on which `known` was shown.
    pub(crate) fn over_ssh(clearance: &'a Clearance, known: &KnownHost) -> Result<Self, Fault> {
        Self::provided(known.host() == clearance.origin().host.to_string(), clearance)
    }

    /// The one place where an SSH key logs in. False if the origin does not take it.
    pub(crate) async fn log_in_by_ssh(self, session: &mut Handle<impl Handler>) -> Result<bool, Fault> {
        let Some(grant) = self.clearance.terms().grants().first() else { return Ok(false) };
        Ok(self.clearance.snapshot().injector.log_in_by_ssh(grant, session).await?)
    }

    fn provided(all_agree: bool, clearance: &'a Clearance) -> Result<Self, Fault> {
        all_agree
            .then_some(Self { clearance })
            .ok_or_else(|| Fault::host_mismatch(clearance.origin(), "connection"))
    }

    /// The one place where a cell's request gets a secret. It must not be changed afterwards, as it may be signed.
    pub(crate) async fn inject<B>(
        self,
        checkpoint: &Checkpoint,
        request: Request<B>,
    ) -> Result<Request<Outgoing<B>>, Fault>
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static,
    {
        let clearance = self.clearance;
        let reserve = |bytes| async move {
            checkpoint.reserve_memory(bytes).await.map_err(|fault| clearance.fail(fault)).ok()
        };
        Ok(clearance.snapshot().injector.inject(clearance.terms(), request, reserve).await?)
    }
}

fn certifies(verified: &Verified, dialled: &Host) -> bool {
    match (verified.name(), dialled) {
        (ServerName::DnsName(certified), Host::Name(name)) => certified.as_ref() == name.as_str(),
        (ServerName::IpAddress(certified), Host::Address(address)) => *certified == address.ip().into(),
        _ => false,
    }
}
