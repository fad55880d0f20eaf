//! A real HashiCorp Vault, over TLS with a private CA.

use std::process::{Command, Stdio};
use std::time::Duration;

use cellgate_lab::{Cell, Finished, Http, Lab, Server, full};
use http::Response;
use serde_json::json;

use super::{granting, token_sent};

cellgate_lab::tests![
    both_key_value_versions_are_read_and_rotate,
    each_mistake_is_named,
    approle_logs_in_again_when_its_token_is_revoked,
    a_kubernetes_service_account_logs_in,
    a_token_is_renewed_before_it_runs_out,
];

const SECRET: &str = "vault:secret/agents/api#key";

struct Vault<'a> {
    lab: &'a Lab,
    _server: Server,
}

impl<'a> Vault<'a> {
    /// Holds [`SECRET`], and the policy `agent`, which may read only that.
    async fn start(lab: &'a Lab) -> Self {
        lab.write("home/tls/made", "");
        let mut command = lab.command("vault");
        command.args(["server", "-dev-tls", "-dev-root-token-id=root", "-dev-no-store-token"]);
        command.arg(format!("-dev-tls-cert-dir={}", lab.path("home/tls").display())).stdout(Stdio::null());
        let vault = Self { lab, _server: lab.serve(command.arg("-log-level=error"), 8200).await };
        vault.admin(
            r#"for try in $(seq 200); do vault kv put secret/agents/api key=first-value && break; sleep 0.1; done
            echo 'path "secret/data/agents/api" { capabilities = ["read"] }' | vault policy write agent -"#,
        );
        vault
    }

    fn located(&self, mut command: Command) -> Command {
        command
            .env("VAULT_ADDR", "https://127.0.0.1:8200")
            .env("VAULT_CACERT", self.lab.path("home/tls/vault-ca.pem"));
        command
    }

    fn admin(&self, script: &str) -> String {
        Finished::of(self.located(self.lab.command("sh")).args(["-ec", script]).env("VAULT_TOKEN", "root"))
            .ok()
    }

    fn run(&self, from: &str, login: &[(&str, &str)]) -> Command {
        let mut command = self.located(self.lab.run_command(&granting(from)));
        command.envs(login.iter().copied());
        command
    }
}

async fn both_key_value_versions_are_read_and_rotate(lab: Lab) {
    let (vault, origin) = (Vault::start(&lab).await, lab.https(443).await);
    vault.admin(
        "vault secrets enable -path=team/old -version=1 kv; vault kv put team/old/data/api key=first-value",
    );
    lab.write("home/.vault-token", "root");

    for path in ["secret/agents/api", "team/old/data/api"] {
        let cell = Cell::start(vault.run(&format!("vault:{path}#key"), &[]));
        assert_eq!(token_sent(&cell, &origin).await, "first-value");
        vault.admin(&format!("vault kv put {path} key=second-value"));
        assert_eq!(token_sent(&cell, &origin).await, "second-value");
        cell.finish().ok();
    }
}

async fn each_mistake_is_named(lab: Lab) {
    let vault = Vault::start(&lab).await;
    let token = vault.admin("vault token create -policy=agent -field=token");
    let valid = ("VAULT_TOKEN", token.as_str());

    for (from, login, cause) in [
        ("vault:secret/agents/api#other", &[valid][..], "no such field"),
        ("vault:secret/agents/other#key", &[("VAULT_TOKEN", "root")], "no such secret"),
        ("vault:secret/agents/other#key", &[valid], "may read the path"),
        (SECRET, &[("VAULT_TOKEN", "hunter2")], "the token is valid"),
        (SECRET, &[("VAULT_ROLE_ID", "hunter2")], "the login failed"),
        (SECRET, &[], "no way to log in"),
        (SECRET, &[valid, ("VAULT_CACERT", "")], "certificate"),
        (SECRET, &[valid, ("VAULT_ADDR", "")], "needs $VAULT_ADDR"),
        (SECRET, &[valid, ("VAULT_ADDR", "https://127.0.0.1:8209")], "cannot be reached"),
    ] {
        let run = Finished::of(vault.run(from, login).arg("true"));

        assert!(run.code == Some(125) && run.stderr.contains(cause), "{cause}: {run:?}");
        assert!(!run.stderr.contains("hunter2") && !run.stderr.contains(&token));
    }
}

async fn approle_logs_in_again_when_its_token_is_revoked(lab: Lab) {
    let (vault, origin) = (Vault::start(&lab).await, lab.https(443).await);
    vault.admin(
        "vault auth enable -path=robots approle; vault write auth/robots/role/agent token_policies=agent",
    );
    let role_id = vault.admin("vault read -field=role_id auth/robots/role/agent/role-id");
    let secret_id = vault.admin("vault write -force -field=secret_id auth/robots/role/agent/secret-id");
    let login =
        [("VAULT_AUTH_MOUNT", "robots"), ("VAULT_ROLE_ID", &role_id), ("VAULT_SECRET_ID", &secret_id)];
    let cell = Cell::start(vault.run(SECRET, &login));
    let logins = || vault.admin("vault list -format=yaml sys/leases/lookup/auth/robots/login");

    assert_eq!(token_sent(&cell, &origin).await, "first-value");
    let first = logins();
    vault.admin("vault lease revoke -sync -prefix auth/robots/login");
    assert_eq!(token_sent(&cell, &origin).await, "first-value");

    assert_eq!([first.trim().lines().count(), logins().trim().lines().count()], [1, 1]);
    assert_ne!(logins(), first);
}

/// Vault is real; the API server that vouches for the account is a stand-in.
async fn a_kubernetes_service_account_logs_in(lab: Lab) {
    let review = |_| async {
        let user = json!({ "username": "system:serviceaccount:jobs:agent", "uid": "7" });
        Response::new(full(json!({ "status": { "authenticated": true, "user": user } }).to_string()))
    };
    let cluster = lab.https_with(6443, &Http::BOTH, review).await;
    let (vault, origin) = (Vault::start(&lab).await, lab.https(443).await);
    vault.admin(
        r#"vault auth enable kubernetes
        vault write auth/kubernetes/config kubernetes_host=https://cluster.test:6443 \
            kubernetes_ca_cert=@../etc/lab-ca.pem disable_local_ca_jwt=true
        vault write auth/kubernetes/role/agent token_policies=agent \
            bound_service_account_names=agent bound_service_account_namespaces=jobs
        part() { printf %s "$1" | basenc --base64url -w0 | tr -d =; }
        account='{"kubernetes.io": {"namespace": "jobs", "serviceaccount": {"name": "agent", "uid": "7"}}}'
        echo "$(part '{"alg": "RS256"}').$(part "$account").$(part signature)" > account.jwt"#,
    );
    let file = lab.path("work/account.jwt");
    let login = [("VAULT_KUBERNETES_ROLE", "agent"), ("VAULT_KUBERNETES_TOKEN_FILE", file.to_str().unwrap())];
    let cell = Cell::start(vault.run(SECRET, &login));

    assert_eq!(token_sent(&cell, &origin).await, "first-value");
    assert_eq!(cluster.lines(), ["POST /apis/authentication.k8s.io/v1/tokenreviews"]);
    assert!(cell.read("account.jwt").unwrap_or_default().is_empty());
}

async fn a_token_is_renewed_before_it_runs_out(lab: Lab) {
    let (vault, origin) = (Vault::start(&lab).await, lab.https(443).await);
    let create = || vault.admin("vault token create -policy=agent -ttl=8s -field=token");
    let cell = Cell::start(vault.run(SECRET, &[("VAULT_TOKEN", &create())]));

    // A younger token that nobody renews shows when the first would have run out.
    let twin_is_alive = format!("vault token lookup {} || true", create());
    while !vault.admin(&twin_is_alive).is_empty() {
        tokio::time::sleep(Duration::from_millis(500)).await;
    }

    assert_eq!(token_sent(&cell, &origin).await, "first-value");
}
