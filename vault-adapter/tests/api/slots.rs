//! Where a secret goes, and what counts as someone else's credential.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::Request;

use crate::fixture::{Cell, KEY, Owner, PLACEHOLDER, request, values};

const ENCODED_KEY: &str = "sk-real%2F0123%2Babcdef";

fn basic(pair: &str) -> String {
    format!("Basic {}", STANDARD.encode(pair))
}

#[tokio::test]
async fn each_kind_fills_its_empty_header_and_marks_it_sensitive() {
    for (inject, name, expected) in [
        ("'bearer'", "authorization", format!("Bearer {KEY}")),
        ("{ header = 'X-Api-Key' }", "x-api-key", KEY.to_owned()),
        ("{ header = 'x-own', prefix = 'Key ' }", "x-own", format!("Key {KEY}")),
        ("{ basic = 'git' }", "authorization", basic(&format!("git:{KEY}"))),
        ("'basic-user'", "authorization", basic(&format!("{KEY}:"))),
    ] {
        let sent = Cell::with(&format!("inject = {inject}")).await.get("/", &[]).await.unwrap();

        assert_eq!(values(&sent, name), [expected]);
        assert!(sent.headers()[name].is_sensitive());
    }
}

#[tokio::test]
async fn the_placeholder_is_recognised_under_any_scheme() {
    let cell = Cell::with("inject = 'bearer'").await;

    for presented in [
        PLACEHOLDER.to_owned(),
        format!("Bearer {PLACEHOLDER}"),
        format!("token  {PLACEHOLDER}"),
        format!("Basic {PLACEHOLDER}"),
        basic(&format!("x-access-token:{PLACEHOLDER}")),
        basic(&format!("{PLACEHOLDER}:x-oauth-basic")),
        "Bearer ".to_owned(),
        String::new(),
    ] {
        let sent = cell.get("/", &[("authorization", &presented), ("authorization", &presented)]).await;

        assert_eq!(values(&sent.unwrap(), "authorization"), [format!("Bearer {KEY}")], "{presented}");
    }
}

#[tokio::test]
async fn a_prefix_needs_no_space_before_the_placeholder() {
    let cell = Cell::with("inject = { header = 'authorization', prefix = 'Token token=' }").await;
    let sent = cell.get("/", &[("authorization", &format!("Token token={PLACEHOLDER}"))]).await.unwrap();

    assert_eq!(values(&sent, "authorization"), [format!("Token token={KEY}")]);
}

#[tokio::test]
async fn anything_else_in_a_credential_slot_is_foreign() {
    let cell = Cell::with("inject = { header = 'x-own' }").await;

    for (target, headers) in [
        ("/", &[("x-own", "theirs")][..]),
        ("/", &[("x_own", "theirs")]),
        ("/", &[("x-own", PLACEHOLDER), ("x-own", "theirs")]),
        ("/", &[("x-own", &format!("{PLACEHOLDER}, theirs"))]),
        ("/", &[("authorization", "Bearer theirs")]),
        ("/", &[("authorization", &basic("theirs:"))]),
        ("/", &[("x_api_key", "theirs")]),
        ("/?a=1&api_key=theirs", &[]),
        ("/?%4Bey=theirs", &[]),
        ("/?a=1;access_token=theirs", &[]),
    ] {
        let refusal = cell.get(target, headers).await.expect_err(target);

        assert!(refusal.contains("a credential of its own") && !refusal.contains("theirs"), "{refusal}");
    }
}

#[tokio::test]
async fn injection_refuses_a_foreign_credential_even_unscreened() {
    let cell = Cell::with("inject = 'bearer'").await;
    let request: Request<_> = request("GET", "/", &[("x-api-key", "theirs")], "");

    let error = cell.inject(&cell.permit(), request).await.unwrap_err();

    assert!(error.to_string().contains("the `x-api-key` header"), "{error}");
}

#[tokio::test]
async fn a_permit_of_another_policy_gets_no_secret() {
    let (cell, other) = (Cell::with("inject = 'bearer'").await, Cell::with("inject = 'bearer'").await);

    let error = cell.inject(&other.permit(), request("GET", "/", &[], "")).await.unwrap_err();

    assert!(error.to_string().contains("another policy"), "{error}");
}

#[tokio::test]
async fn a_placeholder_is_dropped_from_other_slots_and_never_replaced_elsewhere() {
    let cell = Cell::with("inject = 'bearer'").await;
    let target = format!("/{PLACEHOLDER}?key={PLACEHOLDER}&q={PLACEHOLDER}&token=");
    let sent = cell.get(&target, &[("x-api-key", PLACEHOLDER), ("x-note", PLACEHOLDER)]).await.unwrap();

    assert_eq!(sent.uri().to_string(), format!("/{PLACEHOLDER}?q={PLACEHOLDER}&token="));
    assert_eq!(values(&sent, "x-api-key"), [""; 0]);
    assert_eq!(values(&sent, "x-note"), [PLACEHOLDER]);
}

#[tokio::test]
async fn the_rest_of_the_query_keeps_its_bytes() {
    let cell = Cell::with("inject = { query = 'key' }").await;

    for (target, expected) in [
        ("/a%2fb", "/a%2fb?key=KEY"),
        ("/?", "/?key=KEY"),
        ("/?b=%2f+x&&a&c=;d", "/?b=%2f+x&&a&c=;d&key=KEY"),
        ("/?z=1&key=PLACEHOLDER&a=%7e", "/?z=1&key=KEY&a=%7e"),
        ("/?key=&z=1&KEY=PLACEHOLDER", "/?key=KEY&z=1"),
        ("/?note=x;key=PLACEHOLDER", "/?key=KEY"),
    ] {
        let sent = cell.get(&target.replace("PLACEHOLDER", PLACEHOLDER), &[]).await.unwrap();

        assert_eq!(sent.uri().to_string(), expected.replace("=KEY", &format!("={ENCODED_KEY}")));
    }
}

#[tokio::test]
async fn replace_leaves_no_foreign_credential_anywhere() {
    let cell = Cell::with("inject = 'bearer'\nforeign = 'replace'").await;
    let headers = [("authorization", "Bearer theirs"), ("x-api-key", "theirs")];
    let sent = cell.get("/?key=theirs&a=1&key=theirs", &headers).await.unwrap();

    assert_eq!(values(&sent, "authorization"), [format!("Bearer {KEY}")]);
    assert_eq!(values(&sent, "x-api-key"), [""; 0]);
    assert_eq!(sent.uri(), "/?a=1");
}

#[tokio::test]
async fn pass_lets_a_token_that_the_service_issued_through_unchanged() {
    let cell = Cell::with("inject = 'bearer'\nforeign = 'pass'").await;
    let issued = cell.get("/?token=short", &[("authorization", "Bearer short-lived")]).await.unwrap();

    assert_eq!(values(&issued, "authorization"), ["Bearer short-lived"]);
    assert_eq!(issued.uri(), "/?token=short");
    assert_eq!(cell.bearer().await.unwrap(), KEY);
}

#[tokio::test]
async fn a_secret_goes_only_in_its_own_place_in_the_path() {
    let cell = Cell::with("inject = { path = '/bot{secret}' }").await;

    for (target, expected) in [
        ("/botPLACEHOLDER/send?text=%2f", "/botKEY/send?text=%2f"),
        ("/bot/send", "/botKEY/send"),
        ("/botPLACEHOLDER", "/botKEY"),
        ("/botPLACEHOLDER/files/PLACEHOLDER", "/botKEY/files/PLACEHOLDER"),
    ] {
        let sent = cell.get(&target.replace("PLACEHOLDER", PLACEHOLDER), &[]).await.unwrap();
        let expected = expected.replace("KEY", "sk-real/0123%2Babcdef").replace("PLACEHOLDER", PLACEHOLDER);

        assert_eq!(sent.uri().to_string(), expected);
    }
}

#[tokio::test]
async fn a_path_that_could_hold_another_token_is_foreign() {
    let path = "inject = { path = '/bot{secret}' }";
    let (cell, replacing) =
        (Cell::with(path).await, Cell::with(&format!("{path}\nforeign = 'replace'")).await);

    for target in
        ["/%62ottheirs/send", "//bottheirs/send", "/bot/../bottheirs/send", "/bot/%2e%2e%2fbottheirs"]
    {
        assert!(
            cell.get(target, &[]).await.is_err() && replacing.get(target, &[]).await.is_err(),
            "{target}"
        );
    }
    assert!(cell.get("/bottheirs/send", &[]).await.is_err());
    assert_eq!(replacing.get("/bottheirs/send", &[]).await.unwrap().uri(), "/botsk-real/0123%2Babcdef/send");
}

#[tokio::test]
async fn as_basics_user_a_key_takes_the_placeholders_place_and_has_no_colon() {
    let (cell, owner) = (Cell::with("inject = 'basic-user'").await, Owner::new());
    let sending = async |pair: &str| cell.get("/", &[("authorization", &basic(pair))]).await;
    owner.write("key", "a-user:a-password");

    let sent = sending(&format!("{PLACEHOLDER}:")).await.unwrap();
    assert_eq!(values(&sent, "authorization"), [basic(&format!("{KEY}:"))]);
    assert!(sending("sk-theirs:").await.unwrap_err().contains("a credential of its own"));
    assert!(owner.failure("from = 'file:key'\ninject = 'basic-user'").await.contains("has a colon"));
}

#[tokio::test]
async fn an_echo_that_was_masked_can_be_sent_back() {
    let logins = ["a", "ab", "abc", "x-access-token"].map(|user| format!("{{ basic = '{user}' }}"));
    let others = ["'bearer'", "'basic-user'", "{ header = 'x-own', prefix = 'k=' }", "{ query = 'key' }"];
    let all = logins.iter().map(String::as_str).chain(others).chain(["{ path = '/bot{secret}' }"]);

    for (inject, key) in
        all.flat_map(|it| ["7-key-of-15-byt", "sk-key-of-16-byt", "~key-of-17-bytes?"].map(|key| (it, key)))
    {
        let owner = Owner::new();
        owner.write("key", key);
        let cell = owner.open(&format!("from = 'file:key'\ninject = {inject}")).await.unwrap();
        let scrubber = cell.vault.scrubber(&"api.test".parse().unwrap()).unwrap();
        let echo = |text: &str| {
            scrubber.mask(text.as_bytes()).map_or(text.into(), |it| String::from_utf8(it).unwrap())
        };
        let first = cell.get("/bot/a", &[]).await.unwrap();

        let target = echo(&first.uri().to_string());
        let headers = first.headers().iter().filter(|(name, _)| *name != "host");
        let headers: Vec<_> =
            headers.map(|(name, value)| (name.as_str(), echo(value.to_str().unwrap()))).collect();
        let headers: Vec<_> = headers.iter().map(|(name, value)| (*name, value.as_str())).collect();
        let second = cell.get(&target, &headers).await.unwrap();

        assert!(format!("{target} {headers:?}").contains(['*', 'K']), "{inject}");
        assert_eq!((second.uri(), second.headers()), (first.uri(), first.headers()), "{inject}");
    }
}

#[tokio::test]
async fn each_of_googles_spellings_takes_our_key_and_no_other() {
    let cell = Cell::with("inject = { header = 'x-goog-api-key' }").await;

    for (query, left) in [
        ("key=@", ""),
        ("$key=@", ""),
        ("%24key=@&alt=sse", "?alt=sse"),
        ("access_token=@", ""),
        ("oauth_token=@", ""),
        ("bearer_token=@", ""),
        ("$httpHeaders=X-Goog-Api-Key%3A@%0D%0A", ""),
        ("$httpHeaders=;$httpHeaders=X-Goog-Api-Key:@", ""),
        ("a=b;$httpHeaders=X-Goog-Api-Key:@", ""),
        ("%24httpHeaders=A:b;c%0D%0AAuthorization:Bearer+@%0D%0A", "?%24httpHeaders=A%3Ab%3Bc%0D%0A"),
    ] {
        let sending = async |key| cell.get(&format!("/v1?{}", query.replace('@', key)), &[]).await;

        let sent = sending(PLACEHOLDER).await.unwrap();
        assert_eq!(
            (sent.uri().to_string(), values(&sent, "x-goog-api-key")),
            (format!("/v1{left}"), vec![KEY])
        );
        assert!(sending("AIzaTheirs").await.unwrap_err().contains("a credential of its own"), "{query}");
    }
}
