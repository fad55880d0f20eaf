//! node-oidc-provider, which revokes the whole grant if a refresh token is used twice.

use cellgate_lab::{Finished, KEY, Lab, Server, allow};
use serde_json::Value;

use super::{granting, installed, token_sent};

cellgate_lab::tests![
    client_credentials_buy_a_live_token,
    rotated_refresh_tokens_serve_cells_side_by_side_and_later
];

const TOKEN_URL: &str = "token_url = 'https://login.test:9443/token'";

async fn provider(lab: &Lab) -> Server {
    let script = lab.write("etc/provider.mjs", include_str!("provider.mjs"));
    let (certificate, key) = lab.certificate(&["login.test"]);
    let library = installed("oidc/lib/node_modules/oidc-provider/lib/index.js");
    let mut node = lab.command("node");
    node.current_dir(lab.path("home")).arg(script).arg(library).args([certificate, key]).arg(KEY);
    lab.serve(&mut node, 9443).await
}

async fn client_credentials_buy_a_live_token(lab: Lab) {
    let (_provider, origin) = (provider(&lab).await, lab.https(443).await);

    for method in ["basic", "body"] {
        let client = format!("client_id = '{method}', client_auth = '{method}', scopes = ['read']");
        let cell = lab.start(&format!("{}oauth2 = {{ {TOKEN_URL}, {client} }}", granting("env:LAB_KEY")));
        let token = token_sent(&cell, &origin).await;
        cell.finish().ok();

        let mut curl = lab.command("curl");
        curl.args(["-sS", "--cacert", "../etc/lab-ca.pem", "https://login.test:9443/token/introspection"]);
        for field in ["client_id=body".to_owned(), format!("client_secret={KEY}"), format!("token={token}")] {
            curl.args(["--data-urlencode", &field]);
        }
        let about: Value = serde_json::from_str(&Finished::of(&mut curl).ok()).unwrap();
        assert!(
            about["active"] == true && about["client_id"] == method && about["scope"] == "read",
            "{about}"
        );
    }
}

async fn rotated_refresh_tokens_serve_cells_side_by_side_and_later(lab: Lab) {
    let _provider = provider(&lab).await;
    let rule = allow("hosts = ['login.test']\nports = [9443]\npaths = ['/me']\nsecret = 'key'");
    lab.policy(&format!(
        "{rule}[secret.key]\nfrom = 'file:~/refresh-token'\nttl = '0s'\n\
         oauth2 = {{ {TOKEN_URL}, grant = 'refresh_token', client_id = 'basic', client_secret = 'env:LAB_KEY' }}"
    ));
    let start = || cellgate_lab::Cell::start(lab.cellgate(&["run", "--policy", "policy.toml", "--"]));

    for _run in 0..2 {
        let (first, second) = (start(), start());
        let me = "GET https://login.test:9443/me";
        let answers = tokio::join!(first.fetch(me), second.fetch(me), first.fetch(me), second.fetch(me));

        assert_eq!(<[_; 4]>::from(answers).map(|answer| answer.text().to_owned()), [r#"{"sub":"owner"}"#; 4]);
        for cell in [first, second] {
            cell.finish().ok();
        }
    }
}
