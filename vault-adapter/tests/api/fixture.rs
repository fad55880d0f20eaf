//! A policy in a temporary directory, and requests through its vault.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use bytes::Bytes;
use cellgate_policy_lang::{self as policy, Action, Caller, Decision, Origin, Permit, Policy};
use cellgate_vault_adapter::{Injector, Outgoing, Surroundings, Vault, VaultError};
use http::Request;
use http_body_util::Full;
use tempfile::TempDir;

pub(crate) const KEY: &str = "sk-real/0123+abcdef";
pub(crate) const PLACEHOLDER: &str = "cellgate-placeholder-api";

pub(crate) type Sent = Request<Outgoing<Full<Bytes>>>;

/// The owner's machine, where the file `key` holds [`KEY`].
pub(crate) struct Owner(TempDir);

impl Owner {
    pub(crate) fn new() -> Self {
        let owner = Self(TempDir::new().unwrap());
        owner.write("key", format!("{KEY}\n"));
        owner
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    /// Writes a shell script.
    pub(crate) fn script(&self, name: &str, body: &str) {
        // Through a child, since a file that this process holds open for writing cannot be executed.
        let install = r#"mkdir -p "${1%/*}" && printf '%s\n' "$2" > "$1" && chmod +x "$1""#;
        let text = if body.starts_with("#!") { body.to_owned() } else { format!("#!/bin/sh\n{body}") };
        assert!(
            Command::new("sh")
                .args(["-c", install, "sh"])
                .arg(self.path(name))
                .arg(text)
                .status()
                .unwrap()
                .success()
        );
    }

    /// Opens a policy that grants secret `api`, which `keys` describe, to `api.test`.
    pub(crate) async fn open(&self, keys: &str) -> Result<Cell, VaultError> {
        let rule = "[[allow]]\nprograms = ['*']\nhosts = ['api.test']\nsecret = 'api'";
        let text = format!("version = 1\n{rule}\n[secret.api]\n{keys}");
        let policy = Arc::new(Policy::parse(&self.path("policy.toml"), &text).unwrap());
        let surroundings = Surroundings {
            state_dir: self.path("state"),
            cell_writable: vec![self.path("work")],
            tls: Arc::new(crate::server::trusting_config),
        };
        let injector = Vault::open(Arc::clone(&policy), surroundings).await?;
        Ok(Cell { vault: Arc::clone(injector.vault()), injector, policy })
    }

    /// Why the vault does not open.
    pub(crate) async fn failure(&self, keys: &str) -> String {
        self.open(keys).await.err().expect("an error").to_string()
    }
}

pub(crate) struct Cell {
    pub(crate) vault: Arc<Vault>,
    injector: Injector,
    policy: Arc<Policy>,
}

impl Cell {
    /// A cell whose secret is [`KEY`].
    pub(crate) async fn with(keys: &str) -> Self {
        Owner::new().open(&format!("from = 'file:key'\n{keys}")).await.unwrap()
    }

    pub(crate) fn permit(&self) -> Permit {
        self.permit_for("api.test")
    }

    pub(crate) fn permit_for(&self, host: &str) -> Permit {
        let origin = Origin { host: host.parse().unwrap(), port: 443 };
        let request = policy::Request { method: "GET", path: "/", encrypted: true };
        let decision = self.policy.decide(&Caller::Unknown, &origin, Action::Request(request));
        let Decision::Allow(permit) = decision else { panic!("{decision:?}") };
        permit
    }

    pub(crate) async fn inject(
        &self,
        permit: &Permit,
        request: Request<Full<Bytes>>,
    ) -> Result<Sent, VaultError> {
        self.injector.inject(permit.terms(), request, async |_| Some(())).await
    }

    /// Screens and injects as the proxy does. An error is its message.
    pub(crate) async fn forward(&self, request: Request<Full<Bytes>>) -> Result<Sent, String> {
        let permit = self.permit();
        let (head, body) = request.into_parts();
        self.vault.screen(permit.terms(), &head).map_err(|foreign| foreign.to_string())?;
        let injected = self.inject(&permit, Request::from_parts(head, body)).await;
        injected.map_err(|error| error.to_string())
    }

    pub(crate) async fn get(&self, target: &str, headers: &[(&str, &str)]) -> Result<Sent, String> {
        self.forward(request("GET", target, headers, "")).await
    }

    /// The token in the `Authorization` header of a plain request.
    pub(crate) async fn bearer(&self) -> Result<String, String> {
        let sent = self.get("/", &[]).await?;
        Ok(values(&sent, "authorization").concat().strip_prefix("Bearer ").unwrap().to_owned())
    }

    pub(crate) fn masks(&self, text: &str) -> bool {
        self.vault.scrubber(&"api.test".parse().unwrap()).unwrap().mask(text.as_bytes()).is_some()
    }
}

pub(crate) fn request(
    method: &str,
    target: &str,
    headers: &[(&str, &str)],
    body: &str,
) -> Request<Full<Bytes>> {
    let builder = Request::builder().method(method).uri(target).header("host", "api.test");
    let builder = headers.iter().fold(builder, |builder, (name, value)| builder.header(*name, *value));
    builder.body(Full::from(body.to_owned())).unwrap()
}

pub(crate) fn values<'a>(sent: &'a Sent, name: &str) -> Vec<&'a str> {
    sent.headers().get_all(name).iter().map(|value| value.to_str().unwrap()).collect()
}
