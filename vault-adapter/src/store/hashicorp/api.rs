//! Calls to the server that `VAULT_ADDR` names.

use std::sync::Arc;

use http::Method;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

use crate::BoxError;
use crate::client::{self, Client, Reply};
use crate::error::Problem;
use crate::slot::header;

pub(super) const VARIABLE_PREFIXES: [&str; 2] = ["BAO_", "VAULT_"];

#[derive(Clone)]
pub(super) struct Api {
    client: Client,
    address: String,
    namespace: Option<String>,
    pub(super) token: Option<SecretString>,
}

/// `BAO_NAME`, else `VAULT_NAME`.
pub(super) fn setting(name: &str) -> Option<String> {
    VARIABLE_PREFIXES.iter().find_map(|prefix| crate::store::setting(&format!("{prefix}{name}")))
}

impl Api {
    pub(super) fn from_environment(client: &Client) -> Result<Self, Problem> {
        let address = setting("ADDR").ok_or(Problem::Unconfigured("VAULT_ADDR"))?;
        let mut client = client.clone();
        if let Some(path) = setting("CACERT") {
            let tls = trusting_only(&path).map_err(|cause| Problem::BadVaultRoots { path, cause })?;
            client.tls = Arc::new(move || Arc::clone(&tls));
        }
        Ok(Self { client, address, namespace: setting("NAMESPACE"), token: None })
    }

    /// A POST if there is a body.
    pub(super) async fn call(&self, path: &str, body: Option<Value>) -> Result<Reply, Problem> {
        let url = format!("{}/v1/{path}", self.address.trim_end_matches('/'));
        let mut request = match body {
            Some(body) => client::post(&url, "application/json", body.to_string())?,
            None => client::request(Method::GET, &url)?,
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
        self.client.send(request).await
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
