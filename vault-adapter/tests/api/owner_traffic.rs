//! How stores and token endpoints are reached, and how their failures are told.

use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};

use crate::fixture::{KEY, Owner};
use crate::minting::oauth2;
use crate::server::{Server, access_token};

#[tokio::test]
async fn a_failure_names_its_cause_and_repeats_nothing_the_server_said() {
    for (status, body, cause) in [
        (401, format!(r#"{{"error": "invalid_client", "error_description": "{KEY}"}}"#), "check `client_id`"),
        (200, format!(r#"{{"error": "{KEY}"}}"#), "check the token endpoint"),
        (200, format!(r#""{KEY}""#), "other than the expected JSON"),
        (200, "{}".to_owned(), "no access token"),
        (200, format!(r#"{{"access_token": "{KEY}\r\nx: y"}}"#), "line break"),
        (200, r#"{"access_token": "a-token", "token_type": "dpop"}"#.to_owned(), "a `DPoP` token"),
        (307, String::new(), "307"),
        (501, KEY.to_owned(), "healthy"),
    ] {
        let provider = Server::start(move |_, _| (status, body.clone())).await;
        let error = Owner::new().open(&oauth2(&provider.url("/"), "")).await.err().unwrap();
        let shown = format!("{error} {error:?}");

        assert!(shown.contains(cause) && !shown.contains(KEY), "{shown}");
        assert_eq!(provider.seen().len(), 1);
    }
}

#[tokio::test]
async fn an_answer_is_bounded() {
    let provider = Server::start(|_, _| (200, KEY.repeat(100_000))).await;

    assert!(Owner::new().failure(&oauth2(&provider.url("/"), "")).await.contains("length limit"));
}

#[tokio::test]
async fn a_busy_issuer_is_asked_again_unless_a_refresh_token_may_have_been_spent() {
    let busy_at_first =
        |number, request: &_| if number == 1 { (503, String::new()) } else { access_token(number, request) };
    let (first, second) = (Server::start(busy_at_first).await, Server::start(busy_at_first).await);

    let cell = Owner::new().open(&oauth2(&first.url("/"), "")).await.unwrap();
    let error = Owner::new().failure(&oauth2(&second.url("/"), "grant = 'refresh_token'")).await;

    assert_eq!(cell.bearer().await.unwrap(), "access-token-2");
    assert!(error.contains("503") && second.seen().len() == 1, "{error}");
}

#[test]
fn retry_after_is_seconds_or_a_date() {
    let asked = |text: &str| {
        let headers = [(http::header::RETRY_AFTER, text.parse().unwrap())].into_iter().collect();
        cellgate_vault_adapter::retry_after(&headers).map(|wait| wait.as_secs())
    };

    assert_eq!([asked("7"), asked("Sun, 06 Nov 1994 08:49:37 GMT"), asked("soon")], [Some(7), Some(0), None]);
    assert!(asked("Fri, 01 Jan 2100 00:00:00 GMT").unwrap() > 3600);
}

#[tokio::test]
async fn a_server_that_fails_verification_is_sent_nothing() {
    let provider = Server::start(access_token).await;
    let error = Owner::new().failure(&oauth2(&format!("https://localhost:{}/", provider.port), "")).await;

    assert!(error.contains("certificate"), "{error}");
    assert_eq!(provider.seen().len(), 0);
}

#[tokio::test]
async fn a_server_that_hangs_delays_no_other_secret_and_then_times_out() {
    let provider = Server::start(access_token).await;
    let owner = Owner::new();
    let other = "[secret.other]\nfrom = 'file:key'\ninject = 'bearer'\nttl = '0s'\n\
                 [[allow]]\nprograms = ['*']\nhosts = ['other.test']\nsecret = 'other'";
    let cell = owner.open(&oauth2(&provider.url("/"), other)).await.unwrap();
    cell.vault.rejected(cell.permit().terms());

    let _closed = provider.gate.lock().await;
    let (stuck, ()) = tokio::join!(cell.bearer(), async {
        drop(provider.arrivals.acquire_many(2).await);
        let request = crate::fixture::request("GET", "/", &[], "");
        let sent = cell.inject(&cell.permit_for("other.test"), request).await.unwrap();
        assert_eq!(sent.headers()["authorization"], format!("Bearer {KEY}"));
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(10)).await;
    });

    assert!(stuck.unwrap_err().contains("no answer within 10 seconds"));
}

#[tokio::test]
async fn the_parent_proxy_is_used_with_its_credential() {
    let provider = Server::start(access_token).await;
    let parent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let upstream =
        format!("[upstream]\nproxy = 'http://{}'\nproxy_secret = 'parent'", parent.local_addr().unwrap());
    let owner = Owner::new();
    owner.write("login", "user:password");
    let keys = oauth2("https://token.test/", &format!("[secret.parent]\nfrom = 'file:login'\n{upstream}"));

    let (cell, head) = tokio::join!(owner.open(&keys), tunnel_once(parent, provider.port));

    assert_eq!(cell.unwrap().bearer().await.unwrap(), "access-token-1");
    assert!(head.starts_with("CONNECT token.test:443 "), "{head}");
    assert!(head.contains("Proxy-Authorization: Basic dXNlcjpwYXNzd29yZA==\r\n"), "{head}");
}

/// Joins one CONNECT to `port` on loopback, and returns the request's head.
async fn tunnel_once(listener: TcpListener, port: u16) -> String {
    let mut client = BufReader::new(listener.accept().await.unwrap().0);
    let mut head = String::new();
    while client.read_line(&mut head).await.unwrap() > 2 {}
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
    #[expect(clippy::disallowed_methods, reason = "the test's own proxy, to the test's own server")]
    let mut server = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    tokio::spawn(async move { copy_bidirectional(&mut client, &mut server).await });
    head
}
