//! Calls to the server that `VAULT_ADDR` names.

use std::sync::Arc;

use bytes::Bytes;
use http::header::LOCATION;
use http::{Method, Request, StatusCode};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

use crate::BoxError;
use crate::client::{self, Client, RETRIES, Reply};
use crate::error::Problem;
use crate::slot::header;

pub(super) const VARIABLE_PREFIXES: [&str; 2] = ["BAO_", "VAULT_"];

#[derive(Clone)]
pub(super) struct Api {
    client: Client,
    address: String,
    pub(super) namespace: Option<String>,
    pub(super) retries: u32,
    /// A proxy with auto-auth adds its own.
    pub(super) token: Option<SecretString>,
}

/// `BAO_NAME`, else `VAULT_NAME`.
pub(super) fn setting(name: &str) -> Option<String> {
    VARIABLE_PREFIXES.iter().find_map(|prefix| crate::store::setting(&format!("{prefix}{name}")))
}

/// As [`setting`], for a credential.
pub(super) fn login_setting(name: &str) -> Result<Option<String>, Problem> {
    let read = |prefix| crate::store::login_setting(&format!("{prefix}{name}")).transpose();
    VARIABLE_PREFIXES.iter().find_map(read).transpose()
}

impl Api {
    pub(super) fn from_environment(client: &Client) -> Result<Self, Problem> {
        let address = ["PROXY_ADDR", "AGENT_ADDR", "ADDR"].into_iter().find_map(setting);
        let address = address.ok_or(Problem::Unconfigured("VAULT_ADDR"))?;
        let retries = setting("MAX_RETRIES").map_or(Ok(RETRIES), |number| number.parse());
        let retries = retries.map_err(|_| Problem::NotACount("VAULT_MAX_RETRIES"))?;
        let mut client = client.clone();
        if let Some(path) = setting("CACERT") {
            let tls = trusting_only(&path).map_err(|cause| Problem::BadVaultRoots { path, cause })?;
            client.tls = Arc::new(move || Arc::clone(&tls));
        }
        Ok(Self { client, address, namespace: setting("NAMESPACE"), retries, token: None })
    }

    /// A POST if there is a body.
    pub(super) async fn call(&self, path: &str, body: Option<Value>) -> Result<Reply, Problem> {
        let url = format!("{}/v1/{path}", self.address.trim_end_matches('/'));
        let reply = self.send(self.request(&url, body.as_ref())?).await?;
        // A standby that does not forward requests names the active node.
        let active = reply.headers.get(LOCATION).and_then(|location| location.to_str().ok());
        let is_as_safe = |active: &&str| active.starts_with("https://") || url.starts_with("http://");
        match active.filter(|_| reply.status == StatusCode::TEMPORARY_REDIRECT).filter(is_as_safe) {
            Some(active) => self.send(self.request(active, body.as_ref())?).await,
            None => Ok(reply),
        }
    }

    /// 412 comes from a node that has not yet seen the token or the write.
    async fn send(&self, request: Request<Bytes>) -> Result<Reply, Problem> {
        let is_passing =
            |reply: &Reply| reply.is_passing() || reply.status == StatusCode::PRECONDITION_FAILED;
        self.client.send_again_while(is_passing, self.retries, request).await
    }

    fn request(&self, url: &str, body: Option<&Value>) -> Result<Request<Bytes>, Problem> {
        let mut request = match body {
            Some(body) => client::post(url, "application/json", body.to_string())?,
            None => client::request(Method::GET, url)?,
        };
        #[expect(clippy::disallowed_methods, reason = "the token goes to the server that issued it")]
        let token = self.token.as_ref().map(ExposeSecret::expose_secret);
        // Vault Proxy can be set to insist on `X-Vault-Request`.
        for (name, value) in [
            ("x-vault-token", token),
            ("x-vault-namespace", self.namespace.as_deref()),
            ("x-vault-request", Some("true")),
        ] {
            if let Some(value) = value {
                request.headers_mut().insert(name, header::prefixed("", value)?);
            }
        }
        Ok(request)
    }
}

fn trusting_only(path: &str) -> Result<Arc<ClientConfig>, BoxError> {
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_file_iter(path)? {
        roots.add(certificate?)?;
    }
    if roots.is_empty() {
        return Err("it holds no certificate".into());
    }
    let builder = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    Ok(builder
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth()
        .into())
}
