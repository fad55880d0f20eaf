//! Tokens minted from a root credential, against a stand-in for each issuer.

use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rsa::{KeyPair, KeySize};
use aws_lc_rs::signature::{KeyPair as _, RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::fixture::{KEY, Owner};
use crate::server::{Server, access_token, form};

pub(crate) fn oauth2(url: &str, more: &str) -> String {
    format!("from = 'file:key'\n[secret.api.oauth2]\ntoken_url = '{url}'\nclient_id = 'my client'\n{more}")
}

/// Moves the clock on, and lets it run again for the sockets.
async fn skip(seconds: u64) {
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(seconds)).await;
    tokio::time::resume();
}

/// Accepts only the latest refresh token, which is at first [`KEY`].
async fn single_use_provider() -> Arc<Server> {
    Server::start(|number, request| {
        let latest = if number == 1 { KEY.to_owned() } else { format!("refresh-token-{}", number - 1) };
        if form(request)["refresh_token"] != latest {
            return (400, json!({ "error": "invalid_grant" }).to_string());
        }
        let (access, refresh) = (format!("access-token-{number}"), format!("refresh-token-{number}"));
        (200, json!({ "access_token": access, "refresh_token": refresh, "expires_in": "3600" }).to_string())
    })
    .await
}

fn refreshing(provider: &Server) -> String {
    oauth2(&provider.url("/token"), "grant = 'refresh_token'")
}

fn pem(label: &str, der: &[u8]) -> String {
    format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", STANDARD.encode(der))
}

/// The header and claims of a JWT that `key` signed.
fn verified(jwt: &str, key: &KeyPair) -> [Value; 2] {
    let decode = |part| URL_SAFE_NO_PAD.decode(part).unwrap();
    let (signed, signature) = jwt.rsplit_once('.').unwrap();
    let public = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, key.public_key());
    public.verify(signed.as_bytes(), &decode(signature)).unwrap();
    <[_; 2]>::from(signed.split_once('.').unwrap()).map(|part| serde_json::from_slice(&decode(part)).unwrap())
}

#[tokio::test]
async fn client_credentials_are_exchanged_and_both_are_masked() {
    let provider = Server::start(access_token).await;
    let keys =
        oauth2(&provider.url("/token?tenant=a"), "scopes = ['a', 'b']\nparameters = { audience = 'api' }");
    let cell = Owner::new().open(&keys).await.unwrap();

    assert_eq!(cell.bearer().await.unwrap(), "access-token-1");
    assert!(cell.masks("access-token-1") && cell.masks(KEY));
    let [request] = &provider.seen()[..] else { panic!("expected one exchange") };
    let login = STANDARD.encode("my+client:sk-real%2F0123%2Babcdef");
    assert_eq!(request.uri(), "/token?tenant=a");
    assert_eq!(request.headers()["authorization"], format!("Basic {login}"));
    assert_eq!(request.body(), "grant_type=client_credentials&scope=a+b&audience=api");
}

#[tokio::test]
async fn the_client_secret_can_go_in_the_form() {
    let provider = Server::start(access_token).await;
    Owner::new().open(&oauth2(&provider.url("/"), "client_auth = 'body'")).await.unwrap();

    let request = &provider.seen()[0];
    assert_eq!([&form(request)["client_id"], &form(request)["client_secret"]], ["my client", KEY]);
    assert!(!request.headers().contains_key("authorization"));
}

#[tokio::test]
async fn a_token_is_renewed_shortly_before_it_expires_and_once_for_all_who_wait() {
    let provider = single_use_provider().await;
    let owner = Owner::new();
    let cell = Arc::new(owner.open(&refreshing(&provider)).await.unwrap());

    skip(3400).await;
    assert_eq!(cell.bearer().await.unwrap(), "access-token-1");
    skip(150).await;
    let requests = (0..20).map(|_| Arc::clone(&cell)).map(|cell| async move { cell.bearer().await.unwrap() });

    assert_eq!(requests.collect::<JoinSet<_>>().join_all().await, ["access-token-2"; 20]);
    assert_eq!(provider.seen().len(), 2);
    assert!(cell.masks("refresh-token-2") && cell.masks("access-token-1"));
}

#[tokio::test]
async fn a_tokens_life_is_read_however_its_issuer_gives_it() {
    let in_20_seconds = || Timestamp::now() + SignedDuration::from_secs(20);
    let claims = URL_SAFE_NO_PAD.encode(json!({ "exp": in_20_seconds().as_second() + 80 }).to_string());
    // Still used after the first number of seconds, and replaced after the second.
    for (fields, kept, replaced) in [
        (json!({ "expires_in": "20", "token_type": "bearer" }), 5, 11),
        (json!({ "expires_in": 20.5, "token_type": "BEARER" }), 5, 11),
        (json!({ "expires_in": " 20.0", "token_type": "BearerToken" }), 5, 11),
        (json!({ "expires_in": 1e300, "token_type": "bot" }), 80_000, 90_000),
        (json!({ "expires_in": 0 }), 250, 301),
        (json!({ "expires_in": null }), 250, 301),
        (json!({}), 250, 301),
        (json!({ "expires_on": (in_20_seconds().as_second() + 80).to_string() }), 20, 51),
        (json!({ "expires_at": (in_20_seconds() + SignedDuration::from_secs(80)).to_string() }), 20, 51),
        (json!({ "access_token": format!("e30.{claims}.c2ln") }), 20, 51),
    ] {
        let mut answer = fields.clone();
        answer.as_object_mut().unwrap().entry("access_token").or_insert("the-access-token".into());
        let provider = Server::start(move |_, _| (200, answer.to_string())).await;
        let owner = Owner::new();
        let cell = owner.open(&oauth2(&provider.url("/"), "")).await.unwrap();

        for (seconds, exchanges) in [(kept, 1), (replaced - kept, 2)] {
            skip(seconds).await;
            cell.bearer().await.unwrap();
            assert_eq!(provider.seen().len(), exchanges, "{fields}");
        }
    }
}

#[tokio::test]
async fn a_token_with_a_tiny_life_is_not_used_past_it() {
    let answer = |number| json!({ "access_token": format!("access-token-{number}"), "expires_in": 0.2 });
    let provider = Server::start(move |number, _| (200, answer(number).to_string())).await;
    let owner = Owner::new();
    let cell = owner.open(&oauth2(&provider.url("/"), "")).await.unwrap();

    tokio::time::sleep(Duration::from_millis(200)).await;

    assert_eq!(cell.bearer().await.unwrap(), "access-token-2");
}

#[tokio::test]
async fn cells_and_later_runs_share_one_line_of_refresh_tokens() {
    let provider = single_use_provider().await;
    let (owner, keys) = (Owner::new(), refreshing(&provider));

    let (first, second) = tokio::join!(owner.open(&keys), owner.open(&keys));
    let mut tokens = [first.unwrap().bearer().await.unwrap(), second.unwrap().bearer().await.unwrap()];
    tokens.sort();

    assert_eq!(tokens, ["access-token-1", "access-token-2"]);
    assert_eq!(owner.open(&keys).await.unwrap().bearer().await.unwrap(), "access-token-3");
}

#[tokio::test]
async fn a_new_refresh_token_from_the_owner_starts_a_new_line() {
    let provider = single_use_provider().await;
    let owner = Owner::new();
    owner.open(&refreshing(&provider)).await.unwrap();
    owner.write("key", "signed-in-again");

    let error = owner.failure(&refreshing(&provider)).await;

    assert_eq!(form(&provider.seen()[1])["refresh_token"], "signed-in-again");
    assert!(error.contains("invalid_grant") && !error.contains("signed-in-again"), "{error}");
}

#[tokio::test]
async fn a_client_that_hangs_up_does_not_lose_the_refresh_token() {
    let provider = single_use_provider().await;
    let owner = Owner::new();
    let cell = owner.open(&refreshing(&provider)).await.unwrap();
    cell.vault.rejected(cell.permit().terms());

    let closed = provider.gate.lock().await;
    tokio::select! {
        answer = cell.bearer() => panic!("answered through a closed gate: {answer:?}"),
        _ = provider.arrivals.acquire_many(2) => drop(closed),
    }
    cell.vault.settle().await;

    assert!(cell.masks("refresh-token-2"));
    assert_eq!(owner.open(&refreshing(&provider)).await.unwrap().bearer().await.unwrap(), "access-token-3");
}

#[tokio::test]
async fn a_refresh_token_is_not_spent_if_its_successor_cannot_be_kept() {
    let provider = single_use_provider().await;
    let owner = Owner::new();
    owner.write("state", "a file where the state directory should be");

    assert!(owner.failure(&refreshing(&provider)).await.contains("CELLGATE_HOME"));
    assert_eq!(provider.seen().len(), 0);
}

#[tokio::test]
async fn a_successor_that_cannot_be_saved_is_reported_and_used_later() {
    let provider = single_use_provider().await;
    let owner = Owner::new();
    let cell = owner.open(&refreshing(&provider)).await.unwrap();
    let obstacle = owner.path("state/secrets/store.new");
    cell.vault.rejected(cell.permit().terms());

    let closed = provider.gate.lock().await;
    let (token, ()) = tokio::join!(cell.bearer(), async {
        drop(provider.arrivals.acquire_many(2).await);
        std::fs::create_dir(&obstacle).unwrap();
        drop(closed);
    });
    std::fs::remove_dir(&obstacle).unwrap();
    skip(3600).await;

    assert!(token.unwrap_err().contains("only in memory"));
    assert_eq!(cell.bearer().await.unwrap(), "access-token-3");
}

#[tokio::test]
async fn a_github_app_proves_itself_and_asks_for_a_narrow_token() {
    let github = Server::start(|number, _| {
        let expiry = Timestamp::now() + SignedDuration::from_hours(1);
        (201, json!({ "token": format!("ghs_minted{number}"), "expires_at": expiry.to_string() }).to_string())
    })
    .await;
    let (owner, key) = (Owner::new(), KeyPair::generate(KeySize::Rsa2048).unwrap());
    // GitHub's files are PKCS#1, which is PKCS#8 less its 26-byte header.
    owner.write("key", pem("RSA PRIVATE KEY", &key.as_der().unwrap().as_ref()[26..]));
    let app = format!("app_id = 12\ninstallation_id = 34\napi_url = '{}'", github.url("/api/v3"));
    let narrowing = "repositories = ['site']\npermissions = { contents = 'read' }";
    let cell =
        owner.open(&format!("from = 'file:key'\n[secret.api.github_app]\n{app}\n{narrowing}")).await.unwrap();

    let request = &github.seen()[0];
    let proof = request.headers()["authorization"].to_str().unwrap().strip_prefix("Bearer ").unwrap();
    let [header, claims] = verified(proof, &key);
    let now = Timestamp::now().as_second();
    assert_eq!([&header["alg"], &claims["iss"]], ["RS256", "12"]);
    assert!(
        claims["iat"].as_i64() < Some(now) && (now..now + 600).contains(&claims["exp"].as_i64().unwrap())
    );
    assert_eq!(request.uri(), "/api/v3/app/installations/34/access_tokens");
    assert_eq!(request.body(), r#"{"permissions":{"contents":"read"},"repositories":["site"]}"#);

    skip(3000).await;
    assert_eq!(cell.bearer().await.unwrap(), "ghs_minted1");
    skip(600).await;
    assert_eq!(cell.bearer().await.unwrap(), "ghs_minted2");
}

#[tokio::test]
async fn a_google_service_account_signs_an_assertion() {
    let google = Server::start(access_token).await;
    let (owner, key) = (Owner::new(), KeyPair::generate(KeySize::Rsa2048).unwrap());
    let key_file = json!({
        "client_email": "agent@project.test",
        "private_key": pem("PRIVATE KEY", key.as_der().unwrap().as_ref()),
        "private_key_id": "key-7",
        "token_uri": google.url("/token"),
    });
    owner.write("key", format!("{key_file:#}"));
    let keys = "from = 'file:key'\ngoogle = { scopes = ['read', 'list'], subject = 'user@corp.test' }";

    assert_eq!(owner.open(keys).await.unwrap().bearer().await.unwrap(), "access-token-1");
    let form = form(&google.seen()[0]);
    let [header, claims] = verified(&form["assertion"], &key);
    assert_eq!(form["grant_type"], "urn:ietf:params:oauth:grant-type:jwt-bearer");
    assert_eq!(header["kid"], "key-7");
    assert_eq!(
        ["iss", "aud", "scope", "sub"].map(|claim| claims[claim].as_str().unwrap()),
        ["agent@project.test", &google.url("/token"), "read list", "user@corp.test"]
    );
}

#[tokio::test]
async fn a_value_of_the_wrong_kind_is_named_but_not_printed() {
    for (kind, cause) in [
        (
            "github_app = { app_id = 1, installation_id = 2, api_url = 'http://127.0.0.1:1' }",
            "not an RSA private key",
        ),
        ("google = { scopes = ['read'] }", "not a service account key"),
        ("inject = 'sigv4'", "not JSON with AccessKeyId"),
    ] {
        let error = Owner::new().failure(&format!("from = 'file:key'\n{kind}")).await;

        assert!(error.contains(cause) && !error.contains(KEY), "{error}");
    }
}
