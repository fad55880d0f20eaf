//! The promise "Bound", as types. A secret is added only when the name that was dialled, the SNI, the `Host` and
//! the origin's verified certificate all name one host. Each check gives a proof, and [`Bound`] takes all four.

use bytes::Bytes;
use cellgate_certs::Verified;
use cellgate_policy_lang::{Host, Origin};
use cellgate_vault_adapter::Outgoing;
use http::Request;
use http::uri::Authority;
use http_body::Body;
use rustls::pki_types::ServerName;

use super::{Checkpoint, Clearance, Fault};
use crate::BoxError;

/// Proof that the client's TLS asked for this host.
pub(crate) struct Sni(Host);

/// Proof that a request's `Host`, and its target if that has one, name this host and its port.
pub(crate) struct HostHeader(Host);

/// The right to add the secrets of one clearance to its request.
pub(crate) struct Bound<'a> {
    clearance: &'a Clearance,
}

impl Sni {
    /// `None` if the client named no host. TLS has no way to name an address, so there none is needed.
    pub(crate) fn check(server_name: Option<&str>, origin: &Origin) -> Result<Option<Self>, Fault> {
        match server_name {
            None if matches!(origin.host, Host::Name(_)) => Ok(None),
            Some(name) if name.parse::<Host>().ok().as_ref() != Some(&origin.host) => {
                Err(Fault::host_mismatch(origin, &format!("TLS server name, {name},")))
            }
            _ => Ok(Some(Self(origin.host.clone()))),
        }
    }
}

impl HostHeader {
    /// `authorities` are all that the request gives.
    pub(crate) fn check<'a>(
        mut authorities: impl Iterator<Item = &'a [u8]>,
        origin: &Origin,
    ) -> Result<Self, Fault> {
        if !authorities.all(|authority| names(authority, origin)) {
            return Err(Fault::host_mismatch(origin, "Host header or request target"));
        }
        Ok(Self(origin.host.clone()))
    }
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
        let is_certified = match (verified.name(), dialled) {
            (ServerName::DnsName(certified), Host::Name(name)) => certified.as_ref() == name.as_str(),
            (ServerName::IpAddress(certified), Host::Address(address)) => *certified == address.ip().into(),
            _ => false,
        };
        Self::provided(is_certified && sni.0 == *dialled && host.0 == *dialled, clearance)
    }

    /// For a request that was cleared as plain HTTP, which gets a secret only from a rule with `plaintext = true`.
    pub(crate) fn in_plaintext(clearance: &'a Clearance, host: &HostHeader) -> Result<Self, Fault> {
        let is_plain = clearance.attempt.request().is_some_and(|request| !request.encrypted);
        Self::provided(is_plain && host.0 == clearance.origin().host, clearance)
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

/// Only spellings that every server reads alike: no userinfo, escapes, or odd forms of an address.
fn names(authority: &[u8], origin: &Origin) -> bool {
    let Ok(authority) = Authority::try_from(authority) else { return false };
    let host = authority.host();
    let same_port = match authority.as_str().strip_prefix(host) {
        Some("") => true,
        Some(port) => port
            .strip_prefix(':')
            .is_some_and(|port| !port.starts_with('+') && port.parse() == Ok(origin.port)),
        None => false,
    };
    same_port
        && match &origin.host {
            Host::Name(name) => host.strip_suffix('.').unwrap_or(host).eq_ignore_ascii_case(name.as_str()),
            Host::Address(address) => host
                .trim_matches(['[', ']'])
                .parse::<std::net::IpAddr>()
                .is_ok_and(|ip| ip.to_canonical() == address.ip()),
        }
}
