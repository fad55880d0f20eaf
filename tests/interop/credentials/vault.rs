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
    no_run_leaves_a_token_behind,
    a_lease_is_renewed_while_it_can_be_and_never_outlived,
    leases_are_shared_by_their_fields_and_given_back,
    a_vault_proxy_needs_no_token,
];

const SECRET: &str = "vault:secret/agents/api#key";

struct Vault<'a> {
    lab: &'a Lab,
    _server: Server,
}

impl<'a> Vault<'a> {
    /// Holds [`SECRET`], and the policy `agent`, which may read only that.
    async fn start(lab: &'a Lab) -> Self {
        Self::start_with(lab, &[]).await
    }

    /// With `-dev-leased-kv`, each read of `secret/` takes out a lease, as a dynamic engine's does.
    async fn start_with(lab: &'a Lab, flags: &[&str]) -> Self {
        lab.write("home/tls/made", "");
        let mut command = lab.command("vault");
        command.args(["server", "-dev-tls", "-dev-root-token-id=root", "-dev-no-store-token"]).args(flags);
        command.arg(format!("-dev-tls-cert-dir={}", lab.path("home/tls").display())).stdout(Stdio::null());
        let vault = Self { lab, _server: lab.serve(command.arg("-log-level=error"), 8200).await };
        vault.admin(
            r#"for try in $(seq 200); do vault kv put secret/agents/api key=first-value && break; sleep 0.1; done
            printf 'path "secret/%s" { capabilities = ["read"] }\n' data/agents/api agents/api | vault policy write agent -"#,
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

    /// The variables that log in with a new role.
    fn approle(&self, settings: &str) -> [(&'static str, String); 2] {
        self.admin(&format!(
            "vault auth enable approle; vault write auth/approle/role/agent token_policies=agent {settings}"
        ));
        [
            ("VAULT_ROLE_ID", self.admin("vault read -field=role_id auth/approle/role/agent/role-id")),
            (
                "VAULT_SECRET_ID",
                self.admin("vault write -force -field=secret_id auth/approle/role/agent/secret-id"),
            ),
        ]
    }

    /// The live leases under `prefix`. Vault's own logins are leases too.
    fn leases(&self, prefix: &str) -> Vec<String> {
        let list = self.admin(&format!("vault list -format=json sys/leases/lookup/{prefix} || true"));
        serde_json::from_str(&list).unwrap_or_default()
    }

    /// Vault removes a lease a moment after it is revoked.
    async fn comes_to(&self, count: usize, prefix: &str) {
        for _ in 0..40 {
            if self.leases(prefix).len() == count {
                return;
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        panic!("{prefix} has {:?}", self.leases(prefix));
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
        ("vault:secret/data/agents/api#key", &[("VAULT_TOKEN", "root")], "leave `data/` out"),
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

async fn no_run_leaves_a_token_behind(lab: Lab) {
    let vault = Vault::start(&lab).await;
    let (login, logins) = (vault.approle(""), "auth/approle/login");
    let run = |from| {
        let mut run = vault.run(from, &[]);
        run.envs(login.clone());
        run
    };

    for _ in 0..5 {
        Finished::of(run(SECRET).arg("true")).ok();
    }
    assert_eq!(Finished::of(run("vault:secret/agents/api#other").arg("true")).code, Some(125));
    // This one fails after its secrets were fetched.
    let mut late =
        vault.located(lab.cellgate(&["run", "--policy", "policy.toml", "--log", "/proc/log", "--", "true"]));
    lab.policy(&granting(SECRET));
    assert_eq!(Finished::of(late.envs(login.clone())).code, Some(125));
    vault.comes_to(0, logins).await;

    let cell = Cell::start(run(SECRET));
    assert_eq!(vault.leases(logins).len(), 1);
    for _ in 0..3 {
        Finished::of(&mut lab.cellgate(&["reload", "lab"])).ok();
    }
    // The cell keeps its first vault, to mask files with.
    vault.comes_to(2, logins).await;
    Finished::of(&mut lab.cellgate(&["revoke", "lab"])).ok();
    vault.comes_to(0, logins).await;
    cell.finish();
}

async fn a_lease_is_renewed_while_it_can_be_and_never_outlived(lab: Lab) {
    let (vault, origin) = (Vault::start_with(&lab, &["-dev-leased-kv"]).await, lab.https(443).await);
    vault.admin("vault secrets enable -path=old -version=1 kv");
    let start = |path: &str| {
        let policy = granting(&format!("vault:{path}#key")).replace("ttl = '0s'\n", "");
        let mut run = vault.located(lab.run_command(&policy));
        run.env("VAULT_TOKEN", "root");
        Cell::start(run)
    };

    for path in ["secret/agents/api", "old/api"] {
        vault.admin(&format!("vault kv put {path} key=first-value ttl=2s"));
        let cell = start(path);
        assert_eq!(token_sent(&cell, &origin).await, "first-value");
        vault.admin(&format!("vault kv put {path} key=second-value ttl=2s"));
        tokio::time::sleep(Duration::from_millis(3100)).await;
        assert_eq!(token_sent(&cell, &origin).await, "second-value");
        cell.finish().ok();
    }

    vault.admin("vault kv put secret/agents/api key=first-value ttl=6s");
    let cell = start("secret/agents/api");
    let first = vault.leases("secret/agents/api");
    for _ in 0..16 {
        tokio::time::sleep(Duration::from_millis(500)).await;
        token_sent(&cell, &origin).await;
    }
    assert_eq!((vault.leases("secret/agents/api"), first.len()), (first, 1));
}

async fn leases_are_shared_by_their_fields_and_given_back(lab: Lab) {
    let vault = Vault::start_with(&lab, &["-dev-leased-kv"]).await;
    vault.admin("vault kv put secret/agents/api key=first-value user=some-user ttl=1h");
    let borrowed = vault.admin("vault token create -policy=agent -field=token");
    let policy = granting(SECRET) + "[secret.user]\nfrom = 'vault:secret/agents/api#user'\n";

    // Only root may revoke a lease. The second cuts it short, and the third revokes its token.
    let token = |token: &str| vec![("VAULT_TOKEN", token.to_owned())];
    for login in [token("root"), token(&borrowed), vault.approle("").into()] {
        let mut run = vault.located(lab.run_command(&policy));
        run.envs(login);
        let cell = Cell::start(run);
        assert_eq!(vault.leases("secret/agents/api").len(), 1);
        cell.finish().ok();
        vault.comes_to(0, "secret/agents/api").await;
    }
    vault.admin(&format!("vault token lookup {borrowed}"));
}

async fn a_vault_proxy_needs_no_token(lab: Lab) {
    let (vault, origin) = (Vault::start(&lab).await, lab.https(443).await);
    let token = lab.write("home/proxy-token", vault.admin("vault token create -policy=agent -field=token"));
    let method = json!({ "type": "token_file", "config": { "token_file_path": token } });
    let settings = json!({
        "auto_auth": { "method": [method] },
        "api_proxy": { "use_auto_auth_token": true },
        "listener": [{ "tcp": { "address": "127.0.0.1:8100", "tls_disable": true, "require_request_header": true } }],
    });
    let file = lab.write("home/proxy.json", settings.to_string());
    let mut proxy = vault.located(lab.command("vault"));
    proxy.args(["proxy", "-log-level=error", "-config"]).arg(file).stdout(Stdio::null());
    let _proxy = lab.serve(&mut proxy, 8100).await;
    let ready = "for try in $(seq 99); do VAULT_ADDR=http://127.0.0.1:8100 vault token lookup && break; sleep 0.1; done";
    Finished::of(lab.command("sh").args(["-c", ready])).ok();

    // Twice, since the first must leave the proxy its token.
    for variable in ["VAULT_ADDR", "VAULT_AGENT_ADDR"] {
        let cell = Cell::start(vault.run(SECRET, &[(variable, "http://127.0.0.1:8100")]));
        assert_eq!(token_sent(&cell, &origin).await, "first-value");
        cell.finish().ok();
    }
}
